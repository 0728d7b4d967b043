"""What edits cost: the loss that they add on text that has nothing to do with their purpose."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np

from mechdx.core.edits import Edit
from mechdx.core.errors import MechdxError
from mechdx.core.journal import Journal
from mechdx.engine.capture import measure_runs
from mechdx.engine.corpus import paragraphs
from mechdx.engine.generation import room
from mechdx.engine.inputs.attended_spans import absences
from mechdx.engine.inputs.encoded import Encoded, Form

if TYPE_CHECKING:
    from jaxtyping import Float

    from mechdx.engine.checked_model import CheckedModel
    from mechdx.engine.model import WhiteBoxModel

PROMPT_TOKENS = 8
SCORED_TOKENS = 32
MOST_PASSAGES = 64
_LONGEST_TOKEN = 32
"""Characters."""

Passage = tuple[Encoded, list[int]]
"""A prompt, and the tokens after it that are scored."""


def added_loss(
    model: WhiteBoxModel,
    variants: Sequence[Sequence[Edit]],
    journal: Journal,
    text: Any = None,
    memory: float | None = None,
) -> Float[np.ndarray, "variant passage"]:
    """Return how much each list of edits raises the model's loss on each passage, in nats per token.

    A passage is plain text, without a chat template. Its first tokens are the prompt, and the next are scored as a
    forced reply, so `on` and `at` act as they would in a generation. If an edit names a span, a medium or a position
    that the passages lack, they cannot show its cost, and its row is NaN.

    Args:
        model: The model to compare with. It may have edits already.
        variants: Each is a list of edits that are made together.
        journal: Takes checks and counts of passes. Its progress bar is not moved.
        text: The user's neutral text, as `corpus.paragraphs` takes it. By default twelve English passages on everyday
            subjects, which a language model wrote for mechdx.
        memory: Gigabytes to plan for.
    """
    passages = neutral_passages(model, text)
    inputs = [prompt.followed_by(ids[:-1]) for prompt, ids in passages]
    work = [(encoded, {"reply": ids}) for encoded, (_, ids) in zip(inputs, passages, strict=True)]

    def losses(variant: WhiteBoxModel) -> Float[np.ndarray, "passage"]:
        from mechdx.engine.worker.measures.teacher_forcing import uncertainty

        measured = measure_runs(variant, uncertainty, [], work, {"top": 1, "memory": memory}, journal, weight=0)
        return np.array([float(out["surprisal"].mean()) for out in measured])

    added = np.full((len(variants), len(passages)), np.nan)
    rows = [row for row, edits in enumerate(variants) if not absences(edits, inputs)]
    if rows:
        before = losses(model)
        added[rows] = [losses(model.edited(*variants[row])) - before for row in rows]
    return added


def text_to_fit_on() -> str:
    """Return the neutral text that fits are held to. It has none of the passages on which `added_loss` is measured."""
    return files("mechdx").joinpath("data/neutral_fit.txt").read_text("utf-8")


def neutral_passages(model: CheckedModel, text: Any = None) -> list[Passage]:
    """Return the start of each of the text's first paragraphs that is long enough, as a prompt and a reply."""
    if text is None:
        text = files("mechdx").joinpath("data/neutral.txt").read_text("utf-8")
    passages: list[Passage] = []
    for paragraph in paragraphs(text):
        if len(passages) < MOST_PASSAGES and (passage := _passage(model, paragraph.strip())):
            passages.append(passage)
    if not passages:
        raise MechdxError(
            f"The neutral text has no paragraph of more than {PROMPT_TOKENS} tokens. Give some of "
            f"{PROMPT_TOKENS + SCORED_TOKENS} or more, with blank lines between them."
        )
    return passages


def _passage(model: CheckedModel, paragraph: str) -> Passage | None:
    encoder = copy(model.encoder)
    encoder.context = None  # the paragraph may be longer, and is cut below
    opening = paragraph[: _LONGEST_TOKEN * (PROMPT_TOKENS + SCORED_TOKENS)]
    if model.example.media:  # a model that needs a medium with every prompt
        prompt, ids = model.example, encoder.continuation("", opening)
    else:
        whole = encoder.encode(opening, form=Form(chat=False)).ids
        prompt, ids = Encoded(whole[:PROMPT_TOKENS]), whole[PROMPT_TOKENS:]
    scored = ids[: room(model, prompt, SCORED_TOKENS)]
    return (prompt, scored) if scored else None
