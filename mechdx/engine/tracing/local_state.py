"""What an opened model remembers of its latest trace."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from torch import Tensor

from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.live import Opened
from mechdx.engine.tracing.other_stacks import OtherStack
from mechdx.engine.worker.types import Envoy

PADDED_SPANS = "`m.spans(cases)` and `m.mask(cases, span)`, given the trace's whole list, count the padding."


@dataclass
class LocalState:
    """What a `Patched` keeps on this machine, when its traces run elsewhere."""

    stacks: dict[str, OtherStack] = field(default_factory=dict)
    batch: Sequence[Encoded] = ()
    """The latest trace's inputs, if they were encoded here."""
    opened: Opened | None = None
    """The state of the model that the names were taken from."""
    traced: Envoy = None
    """The envoy of the latest trace, which holds an edited model's edits for that trace's input."""
    prompts: set[tuple[int, ...]] = field(default_factory=set)
    """The token ids of the latest trace's prompts."""
    unpadded_spans: set[tuple[int, ...]] = field(default_factory=set)
    """Prompts whose spans were asked for one by one since then, and so count no padding."""
    handed_out: WeakValueDictionary[tuple[int, str], Tensor] = field(default_factory=WeakValueDictionary)
    """The tensors that traces were given and that are still alive, by their `id` and name."""

    def start_trace(self, batch: Sequence[Encoded]) -> None:
        """Note a new trace's prompts, and warn if it pads one whose spans were asked for alone."""
        self.batch = batch
        self.prompts = {tuple(encoded.ids) for encoded in batch}
        if any(
            tuple(encoded.ids) in self.unpadded_spans and self.is_padded(encoded, len(encoded)) for encoded in batch
        ):
            warnings.warn(
                f"`m.spans(case)` counts no padding, and this trace pads that case. {PADDED_SPANS}", stacklevel=5
            )
        self.unpadded_spans.clear()

    def is_padded(self, encoded: Encoded, width: int) -> bool:
        """Return whether the latest trace has this prompt, and pads it beyond `width`."""
        is_left_padded = encoded.answer_at is None
        return is_left_padded and tuple(encoded.ids) in self.prompts and max(map(len, self.prompts)) > width
