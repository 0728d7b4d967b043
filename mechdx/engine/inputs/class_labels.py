"""A classifier's inputs, and its labels as the answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mechdx.core.case import Prompt, answer_ids
from mechdx.core.errors import CaseError, suggest
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.inputs.whole_inputs import WholeEncoder, another
from mechdx.media.grids import MediaRules
from mechdx.media.items import Media

_OVER_ALL_LABELS = ("logprob", "prob", "prob_diff", "kl")
"""The metrics that take a softmax."""


class ClassifierEncoder(WholeEncoder):
    """Encodes an input for a classifier. Its outputs are labels, and no tokens.

    Args:
        tokenizer: The model's tokenizer.
        context: The most tokens that the model takes, if that is known.
        rules: How the model takes its medium, if it takes that in place of text.
        config: The model's configuration, which names the labels.
    """

    pooled: Callable[[], int | None] | None = None
    """Gives the one position that the head reads, if there is one, once there is a model."""

    def __init__(self, tokenizer: Any, context: int | None, rules: MediaRules | None, config: Any) -> None:
        super().__init__(tokenizer, context, rules)
        self.class_names = [str(config.id2label[index]) for index in range(len(config.id2label))]
        self.has_one_output = len(self.class_names) == 1
        self._labels_compete = config.problem_type not in ("multi_label_classification", "regression")
        self._decoder_start = config.decoder_start_token_id if config.is_encoder_decoder else None
        self.variants = {}

    def whole(self, prompt: Prompt, media: Media) -> Encoded:
        encoded = super().whole(prompt, media)
        if self._decoder_start is not None:  # the model gives its decoder the same tokens, one place later
            ids = [self._decoder_start, *encoded.ids[:-1]]
            encoded = Encoded(ids, offsets=[(0, 0)] * len(ids), form=encoded.form, argument=None, source=encoded)
        pooled = self.pooled() if self.pooled else None
        return replace(encoded, answer_at=() if pooled is None else (pooled % len(encoded),))

    def words(self, ids: Sequence[int]) -> list[str]:
        return [self.class_names[index] if index < len(self.class_names) else "zero" for index in ids]

    def reply_pieces(self, prompt: Encoded, ids: Sequence[int], specials: bool = False) -> list[str]:
        return self.words(ids)

    def check_scorable(self, encoded: Encoded, metric: object) -> None:
        if metric in _OVER_ALL_LABELS and not (self._labels_compete or self.has_one_output):
            raise CaseError(f"This model's outputs are no distribution over labels, so {metric!r} is not defined.")

    def one_answer(self, encoded: Encoded, answer: str) -> int:
        """Return the index of a label: by its name, by one of the synonyms in its name, or by its number."""
        wanted = answer.strip()
        folded = wanted.casefold()
        numbers = answer_ids(answer) or ([int(wanted)] if wanted.isdecimal() else [])
        tests: list[Callable[[int, str], bool]] = [
            lambda _, name: name == wanted,
            lambda _, name: name.casefold() == folded,
            lambda _, name: folded in name.casefold().split(", "),
            lambda index, _: [index] == numbers,
        ]
        for test in tests:
            matches = [index for index, name in enumerate(self.class_names) if test(index, name)]
            if len(matches) > 1:
                listed = ", ".join(f"{index} ({self.class_names[index]})" for index in matches)
                raise CaseError(f"The answer {wanted!r} names several labels: {listed}. Give the number of one.")
            if matches:
                return matches[0]
        synonyms = [synonym for name in self.class_names for synonym in name.split(", ")]
        raise CaseError(f"The model has no label {wanted!r}.{suggest(wanted, synonyms, list_all=len(synonyms) <= 20)}")

    def _probes(self, example: Encoded, filler: list[int]) -> tuple[Encoded, Encoded]:
        if example.source is None:
            return super()._probes(example, filler)
        return example, replace(example, source=another(example.source, filler))
