"""A dictionary of features, as users hold it."""

from __future__ import annotations

from typing import Any

from jaxtyping import Float
from torch import Tensor

from mechdx.core.digest import digest
from mechdx.core.edits import StoredDictionary
from mechdx.core.errors import MechdxError
from mechdx.engine.dictionaries.coder import Coder, Convention
from mechdx.engine.dictionaries.fit import Fit, measure_fit
from mechdx.engine.dictionaries.placement import unedited
from mechdx.models.loading import load


class Dictionary:
    """A sparse autoencoder or a transcoder, and its place in a model. `mechdx.load_dictionary` makes one.

    Args:
        coder: Its arithmetic. The dictionary takes it over, and moves it to the device of its site.
        convention: What it was trained on.
        name: What messages call it.
        arguments: Those of `load_dictionary` that give it again.
    """

    def __init__(
        self, coder: Coder, convention: Convention, name: str = "unnamed", arguments: dict[str, Any] | None = None
    ) -> None:
        reads, writes = convention.reads, convention.writes
        if reads.layer is None or reads.layer < 0:
            raise MechdxError(f"A dictionary's `site` has a layer, counted from 0, as 'resid_post.8'; got '{reads}'.")
        if writes.layer != reads.layer:
            raise MechdxError(f"A transcoder reads and writes in one layer, and this one has {reads} and {writes}.")
        self.coder = coder.eval().requires_grad_(False)
        self.convention = convention
        self.name = name
        self.layer = reads.layer
        content = [coder.state_dict(), coder.settings, self.site, self.output_site, convention.centre]
        place = f"at {reads}" if reads == writes else f"from {reads} to {writes}"
        summary = f"{self.n_features:,} features {place}{', centred' if convention.centre else ''}"
        self.stored = StoredDictionary(arguments, self.layer, summary, digest(content))

    @property
    def site(self) -> str:
        """What it reads."""
        return str(self.convention.reads)

    @property
    def output_site(self) -> str:
        """What it writes. For an autoencoder that is its `site`."""
        return str(self.convention.writes)

    @property
    def n_features(self) -> int:
        return len(self.coder.directions)

    @property
    def decoder(self) -> Float[Tensor, "feature d"]:
        """What one unit of each feature adds to the output site. Heads are side by side.

        A dictionary that normalises its input at run time multiplies this by a positive factor for each token.
        """
        return self.coder.directions.detach()

    def fit(self, model: Any, text: Any = None) -> Fit:
        """Return the explained variance, the spliced loss and the count of active features on a model, unedited.

        Args:
            model: Anything that `mechdx.load` takes.
            text: A file, a text or a list of paragraphs. By default, twelve English passages on everyday subjects.
        """
        return measure_fit(unedited(load(model)), self.coder, self.convention, text)

    def __repr__(self) -> str:
        return f"Dictionary({self.name!r}, {self.stored.summary})"
