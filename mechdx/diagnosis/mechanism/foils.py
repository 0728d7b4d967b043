"""A graded case as a contest at one token: the right answer against the one that the model gave."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from mechdx.core.case import Case, Label
from mechdx.core.errors import CaseError
from mechdx.engine.inputs.spacing import after_prompt
from mechdx.grading import extract
from mechdx.grading.gold_answers import is_blank, read_options
from mechdx.prompts import multiple_choice
from mechdx.prompts.messages import posed

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

LONGEST_OPENING = 100
"""Characters that a reply may have before its answer. Past that, the answer was settled on the way."""
AFTER_A_CHAIN = (
    "The answer comes after a chain of reasoning, which has already settled it, so no one token can be traced. "
    "Ask for the answer first, or give a `response` that ends where the chain goes wrong, with `expected` and `foil`."
)
_OPPOSITE = {"yes": "no", "no": "yes", "true": "false", "false": "true"}


def contested(model: WhiteBoxModel, case: Case) -> Case:
    """Return the case with its reply's opening forced, and `expected` and `foil` written as the reply writes answers.

    With no wrong answer to go by, the foil stays empty, which means the strongest rival.
    """
    if is_blank(case.expected):
        raise CaseError("There is no `expected` answer to trace.")
    if case.foil is not None:
        return case
    if model.stack_kind.gives_one_answer:
        return replace(case, foil=case.observed if case.label == Label.FAIL else None)
    shown = multiple_choice.with_options(posed(case))
    options = read_options(shown.options) or {}
    prefill = case.response or ""
    reply = str(case.observed or "")
    if not reply.startswith(prefill):
        reply = prefill + reply
    answer = extract(reply, shown.expected, shown.options) if case.observed else None
    if case.observed is not None and (answer is None or answer.start < len(prefill)):
        raise CaseError("The reply gives no answer, so there is none to trace.")

    # `opening` is the reply up to its answer, and `written` is the answer as it stands there.
    opening = reply[: answer.start] if answer else prefill
    written = reply[answer.start : answer.stop] if answer else ""
    word = str(shown.expected).strip().lower()
    if word in _OPPOSITE and not options:
        either = re.search(rf"(?i)\b({word}|{_OPPOSITE[word]})\b", reply[len(prefill) :])
        if either:
            opening = reply[: len(prefill) + either.start()]
            written = either[0]
    if len(opening) - len(prefill) > LONGEST_OPENING:
        raise CaseError(AFTER_A_CHAIN)

    expected = shown.expected
    foil = [written] if answer and case.label == Label.FAIL else []
    if options:
        labels = list(options)
        right = multiple_choice.right_option_indices(shown)
        bare = written.lstrip("([*")
        opening += written[: len(written) - len(bare)]
        forms = labels if answer is None or _starts_with_label(bare, answer.text) else list(options.values())
        expected = [forms[place] for place in right]
        wrong = [place for place in range(len(labels)) if place not in right]
        given = [place for place in wrong if answer and labels[place] == answer.text]
        foil = [forms[place] for place in given or wrong]
    elif word in _OPPOSITE and written.lower() in (word, _OPPOSITE[word]):
        expected = _cased(word, written)
        foil = [_cased(_OPPOSITE[word], written)]
    elif answer and case.label == Label.PASS:
        expected = written
    corrupted = case.corrupted_response
    if corrupted is not None:  # it goes on as the reply does, so that the two runs end alike
        corrupted += opening[len(prefill) :] if prefill else after_prompt(corrupted, opening)
        corrupted = corrupted.rstrip(" ")
    response = opening.rstrip(" ") or None
    return replace(shown, expected=expected, foil=foil or None, response=response, corrupted_response=corrupted)


def _starts_with_label(text: str, label: str) -> bool:
    """Return whether the text opens with an option's label, and not with a word that merely begins like it."""
    return text.upper().startswith(label) and not text[len(label) :][:1].isalnum()


def _cased(word: str, like: str) -> str:
    """Return the word in the letter case of `like`."""
    if like.isupper():
        return word.upper()
    return word.capitalize() if like.istitle() else word
