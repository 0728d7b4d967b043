"""What a repair is fitted on: for each case, the input on which it is graded, and the tokens that would be right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from mechdx.core.case import Answer, Case
from mechdx.core.errors import CaseError
from mechdx.diagnosis.evaluator import Evaluator
from mechdx.diagnosis.margins import scored_pair
from mechdx.diagnosis.mechanism.foils import contested
from mechdx.engine.inputs.spacing import after_prompt
from mechdx.engine.teaching import Lesson
from mechdx.grading import extract
from mechdx.grading.gold_answers import is_blank
from mechdx.prompts import multiple_choice
from mechdx.prompts.messages import posed

if TYPE_CHECKING:
    from mechdx.engine.model import WhiteBoxModel

_LONGEST_ANSWER = 32
"""Tokens of an answer that are taught."""
_MOST_ORDERS = 4


def usual_ending(model: WhiteBoxModel, cases: Sequence[Case]) -> str | None:
    """Return what follows the answer in most of these replies, if one thing does.

    Teaching it for all spares a fit from learning by heart which answer took a comma and which a full stop.
    """
    endings: Counter[str] = Counter()
    for case in cases:
        with suppress(CaseError):
            endings[_around_answer(_contest(model, case))[1]] += 1
    return next((ending for ending, n in endings.items() if 2 * n > endings.total()), None)


def lessons_of(evaluator: Evaluator, model: WhiteBoxModel, case: Case, ending: str | None = None) -> list[Lesson]:
    """Return a graded case's lesson; and for a multiple-choice question, more with its options in other orders.

    Those keep a fit from learning each question's letter by heart. `ending` is what follows the answer; by default,
    what followed it in the case's own reply.
    """
    if is_blank(case.expected):
        raise CaseError("There is no `expected` answer to fit to.")
    if evaluator.by_margin(case):
        (margin,) = evaluator.margins([case])
        if isinstance(margin, Exception):
            raise margin
        return [Lesson(scored_pair(model, case).clean, [margin.expected_token])]

    contest = _contest(model, case)
    gap, own_ending = _around_answer(contest)
    ending = own_ending if ending is None else ending
    lessons = [_lesson(model, contest, gap, ending)]
    with suppress(CaseError):
        listed, block = multiple_choice.listed(replace(contest, foil=None))
        is_label = _answers(contest.expected)[0] in block.labels
        opening = (contest.response or "").lower()
        is_neutral = not any(re.search(rf"\b{re.escape(text.lower())}\b", opening) for text in block.options.values())
        if is_label and is_neutral and listed.asked == contest.asked and not multiple_choice.why_not_reorderable(block):
            for order in multiple_choice.rotations(len(block.labels))[1:_MOST_ORDERS]:
                lessons.append(_lesson(model, multiple_choice.reordered(listed, block, order), gap, ending))
    return lessons


def _contest(model: WhiteBoxModel, case: Case) -> Case:
    """Return the case with its reply forced up to the place where the right answer should come."""
    shown = multiple_choice.with_options(posed(replace(case, foil=None)))
    if shown.observed is not None and extract(shown.observed, shown.expected, shown.options) is None:
        shown = replace(shown, observed=None)  # a reply without an answer is no pattern to follow
    return contested(model, shown)


def _lesson(model: WhiteBoxModel, contest: Case, gap: str | None, ending: str) -> Lesson:
    """Return the lesson of a case whose `response` is its reply up to the answer.

    One more token is taught after the answer, or 85 could as well go on to 850.
    """
    encoder = model.encoder
    prompt = encoder.encode_case(contest, writing=True)
    answer = _answers(contest.expected)[0]
    text = after_prompt(prompt.text, answer) if gap is None else gap + answer
    tokens = encoder.continuation(prompt.text, text)
    if ending or model.is_base_model:
        tokens = encoder.continuation(prompt.text, text + (ending or "\n"))[: len(tokens) + 1]
    else:
        end = encoder.tokenizer.eos_token_id
        tokens += model.end_tokens[:1] if end is None else [end]
    tokens = tokens[:_LONGEST_ANSWER]
    encoder.fitting(prompt.followed_by(tokens))
    return Lesson(prompt, tokens)


def _around_answer(contest: Case) -> tuple[str | None, str]:
    """Return the space that the model wrote before its own answer, if that is known, and the word or mark after it."""
    reply, opening = contest.observed or "", contest.response or ""
    if not reply.startswith(opening):
        return None, ""
    rest = reply[len(opening) :]
    gap = rest[: len(rest) - len(rest.lstrip())]
    answers = [answer for side in (contest.expected, contest.foil) for answer in _answers(side)]
    own = max((answer for answer in answers if rest.lstrip().startswith(answer)), key=len, default=None)
    following = None if own is None else re.match(r"(?s) ?\w+|.", rest.lstrip().removeprefix(own))
    ending = following[0] if following else ""
    return (gap if rest and (gap or opening) else None), ending


def _answers(side: Answer | None) -> list[str]:
    return [answer.strip() for answer in ([side] if isinstance(side, str) else side or ())]
