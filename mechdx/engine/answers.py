"""A case's answers as tokens, and a metric as the data that the engine scores by."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from os.path import commonprefix
from typing import Any, Literal

from mechdx.core.case import Answer, Case
from mechdx.core.errors import CaseError
from mechdx.engine.encoding import Encoder

Metric = Literal["margin", "logprob", "prob_diff", "kl"] | Callable[..., Any]
Target = Literal["gold", "prediction"]

Tokens = list[int]


@dataclass(frozen=True)
class Scoring:
    """How one case is scored."""

    score: dict[str, Any]
    """As `graph.scores` takes it."""
    lead: Tokens = field(default_factory=list)
    """Tokens forced after the prompt because all answers begin with them. The answer position is the last."""
    tail: Tokens = field(default_factory=list)
    """The answer's own tokens but its last, fed in so that all of it can be scored."""
    caveats: list[str] = field(default_factory=list)


def scoring(encoder: Encoder, case: Case, text: str, metric: Metric, target: Target | None) -> Scoring:
    """How to score `case`, whose clean input ends with `text`."""
    if callable(metric):
        function = partial(metric, case=case) if _names_case(metric) else metric
        return Scoring({"metric": "function", "scored": 1, "function": function})
    score = {"metric": metric, "scored": 1}
    if metric == "kl":
        return Scoring(score)
    if target == "gold" and case.expected is None:
        raise CaseError("`target='gold'` needs an `expected` answer.")
    if target == "prediction" or (case.expected is None and case.foil is None):
        return Scoring({**score, "spellings": [], "variants": encoder.variants})
    if case.expected is None:
        raise CaseError("The case has a `foil` but no `expected` answer to weigh it against.")

    right, wrong = _listed(case.expected), [] if metric == "logprob" else _listed(case.foil)
    if metric == "logprob" and len(right) > 1:
        raise CaseError("The 'logprob' metric scores one answer. For a list of answers use 'prob_diff'.")
    spelled = [
        (
            [encoder.continuation(text, spell(a)) for a in right],
            [encoder.continuation(text, spell(a)) for a in wrong],
            usual,
        )
        for spell, usual in _spellings(text, right[0])
    ]
    caveats = []
    if text.endswith(" "):
        caveats.append("The prompt ends with a space, which most tokenizers expect at the start of the answer instead.")
    if encoder.tokenizer.unk_token_id in spelled[0][0][0] and encoder.tokenizer.unk_token not in right[0]:
        raise CaseError(f"The tokenizer cannot write the answer {right[0]!r}.")
    if metric == "logprob" and len(answer := spelled[0][0][0]) > 1:
        return Scoring({**score, "scored": len(answer), "answer": answer}, tail=answer[:-1], caveats=caveats)

    lead = _lead(encoder, *spelled[0][:2])
    spellings = []
    for tokens_for, tokens_against, usual in spelled:
        everything = tokens_for + tokens_against
        whole = all(len(tokens) == len(lead) + 1 for tokens in everything)
        if _lead(encoder, tokens_for, tokens_against) == lead and (whole or (usual and metric != "logprob")):
            firsts = [_next_tokens(side, len(lead)) for side in (tokens_for, tokens_against)]
            if not set(firsts[0]) & set(firsts[1]):
                spellings.append({"for": firsts[0], "against": firsts[1], "natural": usual})
    if not any(spelling["natural"] for spelling in spellings) or any(t == lead for t in spelled[0][0] + spelled[0][1]):
        raise CaseError(
            "`expected` and `foil` cannot be told apart at one token: they are the same, one is the start of the "
            "other, or two lists overlap. Change them, or use metric='logprob'."
        )
    if any(len(tokens) > len(lead) + 1 for tokens in spelled[0][0] + spelled[0][1]):
        caveats.append(
            "An answer has several tokens, and only the first that sets it apart is scored. "
            "metric='logprob' scores all of it."
        )
    return Scoring({**score, "spellings": spellings}, lead=lead, caveats=caveats)


def _names_case(function: Callable[..., Any]) -> bool:
    try:
        return "case" in inspect.signature(function).parameters
    except ValueError:  # a builtin
        return False


def _listed(answer: Answer | None) -> list[str]:
    answers = [] if answer is None else [answer] if isinstance(answer, str) else list(answer)
    if "" in answers:
        raise CaseError("An answer is empty. Fill it in, or leave it out.")
    return answers


def _spellings(text: str, answer: str) -> list[tuple[Callable[[str], str], bool]]:
    """Ways to write an answer after `text`, likeliest first, each with whether the text's ending calls for it.

    After a word comes a space, and after white space none. After anything else, such as the "13" of a year or an
    opening quote, either may be meant, and the model's clean logits choose.
    """
    last, opening = text[-1:], answer.lstrip(" ")[:1]
    if last.isspace():
        usual = [""]
    elif (last.isascii() and last.isalpha() and opening.isalnum()) or (last in ".,:;!?" and opening.isalpha()):
        usual = [" "]
    else:
        spaced = answer.startswith(" ") or (
            last in ",:;=+" or (last.isalpha() and last < "\u0e00" and opening.isalnum())
        )
        usual = [" ", ""] if spaced else ["", " "]
    gaps = [*usual, *({" ", ""} - set(usual))]
    return [(partial(_spell, gap, capital), gap in usual and not capital) for capital in (False, True) for gap in gaps]


def _spell(gap: str, capital: bool, answer: str) -> str:
    core = answer.lstrip(" ")
    return gap + (core[:1].upper() + core[1:] if capital else core) if core.strip() else answer


def _lead(encoder: Encoder, right: list[Tokens], wrong: list[Tokens]) -> Tokens:
    """The tokens that all answers share. With no foil, only a bare space: no rival could be told from it."""
    shared = list(commonprefix(right + wrong))
    if wrong:
        return shared
    spaces = shared[:1] and not encoder.words(shared[:1])[0].strip() and all(len(tokens) > 1 for tokens in right)
    return shared[:1] if spaces else []


def _next_tokens(answers: list[Tokens], position: int) -> Tokens:
    return list(dict.fromkeys(tokens[position] for tokens in answers if len(tokens) > position))
