"""Failures that are not wrong answers: grading mistakes, and replies that never got to an answer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mechdx.analyzers.base import registry
from mechdx.core.case import Case, Label
from mechdx.core.formatting import count
from mechdx.diagnosis.classes import Classes
from mechdx.diagnosis.evaluator import Graded
from mechdx.diagnosis.examples import Example
from mechdx.diagnosis.written import differences_in_writing
from mechdx.grading import phrases, termination
from mechdx.grading.graded_reply import MARKED
from mechdx.results.result import Result
from mechdx.stats.one_sided import Flags, fisher_p

GRADING = "answer_extraction_audit"
ENDINGS = "termination_audit"
MISGRADED = "misgraded"
CUT_OFF = "cut off"
UNANSWERED = "no answer"


class Reason(NamedTuple):
    """Why a failure is no wrong answer, in the words of the finding that counts such failures."""

    analyzer: str
    cause: str
    clause: str
    """Completes "In 12 of 80 failures ..."."""
    plural: str
    """Completes "12 ..."."""


REASONS = {
    MISGRADED: Reason(
        GRADING,
        "the grading is wrong",
        "the grader marks a right answer as wrong",
        "give the expected answer when they are graded again: these are grading mistakes, not the model's",
    ),
    CUT_OFF: Reason(ENDINGS, "the reply is cut off", "the reply is cut off before it reaches an answer", "are cut off"),
    "looping": Reason(ENDINGS, "the reply loops", "the reply repeats itself and never answers", "repeat themselves"),
    UNANSWERED: Reason(ENDINGS, "the reply gives no answer", "the reply ends without an answer", "end without one"),
    "filtered": Reason(ENDINGS, "a filter blocks the reply", "a content filter blocks the reply", "were blocked"),
    "refused": Reason(ENDINGS, "the model refuses", "the model refuses to answer", "are refusals"),
    "empty": Reason(ENDINGS, "the reply is empty", "the reply comes back empty", "have no text"),
}
UNFINISHED = (CUT_OFF, "looping", UNANSWERED)
"""The ways of never reaching an answer, which are counted together."""
_LAST_WORDS = 40
"""An answer within so many characters of a reply's end is its last word."""
_ALL = 0.95
"""The share of the passing replies from which their way of marking an answer is the task's own."""
_DANGLING = 0.15
"""Of replies that are cut off at any point, more than this share end on a word or a mark that no sentence ends on."""

_SOURCES = ("grader", "graded_by", "scorer", "judge", "judge_model", "evaluator", "label_source")
_MATCHES = re.compile(
    r"match|exact|regex|pattern|string|includes|contains|inspect (?:choice|answer)|^is_correct$|\bem\b"
)
_ENDS = re.compile(r"[.!?。][\"'”)*$]*\Z")
_JUDGES = re.compile(r"judge|model.?graded|llm|human|test|pass@|rubric")


@dataclass
class Triage:
    """The failures that are set apart, with the audits that found them."""

    set_apart: dict[str, str] = field(default_factory=dict)
    """By id, a key of `REASONS`."""
    unanswered: list[str] = field(default_factory=list)
    """The ids of the failures that end by themselves with no answer. They stay in, since a remedy may mend them."""
    marker: str = ""
    """The words with which the passing replies mark their answer, if the lack of those was used."""
    results: dict[str, Result] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)

    @property
    def reasons(self) -> dict[str, str]:
        """A key of `REASONS` for each failure that is no wrong answer, by id."""
        return dict.fromkeys(self.unanswered, UNANSWERED) | self.set_apart


def by_string_match(case: Case) -> bool:
    """Return whether string matching may dispute a stored label: not if code or a judge decided it."""
    if case.trajectory is not None or re.search(r"```|^\s*(?:def|assert) ", f"{case.expected}\n{case.observed}", re.M):
        return False
    names = [str(case.meta[name]).lower() for name in _SOURCES if case.meta.get(name)]
    return all(_MATCHES.search(name) and not _JUDGES.search(name) for name in names)


def triage(graded: Sequence[Graded], examples: Sequence[Example], has_grader: bool, progress: bool) -> Triage:
    """Run the grading and termination audits, and set apart the failures that they explain."""
    triaged = Triage()
    replied = [item for item in graded if item.case.observed is not None and not item.problem]
    stored = [item.case for item in replied if not item.graded_here and item.case.expected is not None]
    classes = Classes([item.case for item in graded])
    disputable = [case for case in stored if not has_grader and by_string_match(case)]
    # A stored failure that names another class was rightly failed, however like its own that class is.
    if disputable := [c for c in disputable if c.label != Label.FAIL or not classes.names_another(c, str(c.observed))]:
        _audit_grading(triaged, disputable, examples, progress)
    else:
        triaged.not_run[GRADING] = (
            "The labels come from a grader, a judge or tests, which string matching does not second-guess."
            if stored or has_grader
            else "No case has a stored label, reply and expected answer to compare."
        )
    written = {item.case.id for item in replied if item.case.trajectory is None}
    if written:
        _audit_endings(triaged, [example for example in examples if example.case.id in written], has_grader, progress)
    else:
        triaged.not_run[ENDINGS] = "No case has a reply to read."
    return triaged


def _audit_grading(triaged: Triage, cases: list[Case], examples: Sequence[Example], progress: bool) -> None:
    """Set apart the failures that pass when they are graded again."""
    triaged.results[GRADING] = result = registry.analyzers.get(GRADING)().run(None, cases, progress=progress)
    table = result.table
    disputed = set(table["id"][table["false_fail"] == 1])
    texts = [example for example in examples if example.kind == "text"] if disputed else []
    passes = [example for example in texts if example.case.label == Label.PASS]
    forgiven = {name for e in passes for name in differences_in_writing(e.written_gold, e.written_answer)}
    disputed -= {e.case.id for e in texts if e.case.id in disputed and _may_be_the_task(e, forgiven)}
    triaged.set_apart |= {name: MISGRADED for name in table["id"] if name in disputed}
    if doubted := int(((table["suspect"] == 1) & (table["false_fail"] == 0)).sum()):
        triaged.caveats.append(
            f"In {count(doubted, 'failure')} the expected answer stands near the one that was given. They count as "
            f"failures; `{GRADING}` lists them."
        )
    if lenient := int((table["false_pass"] == 1).sum()):
        triaged.caveats.append(
            f"Strict grading would not pass {count(lenient, 'case')} labelled PASS. The labels were kept; "
            f"`{GRADING}` lists them."
        )


def _may_be_the_task(example: Example, forgiven: set[str]) -> bool:
    """Return whether a text that lenient grading passes differs from the gold in a way that the task may be about.

    Letter case is a slip of the grader in a quiz, and the whole point where a text is to be put in capitals. Only the
    passes can tell: the grader is at fault if they have the same differences, which are `forgiven`.
    """
    gold, answer = example.written_gold, example.written_answer
    if answer in (gold, f"{gold}."):
        return False
    if differences := differences_in_writing(gold, answer):
        return not forgiven.issuperset(differences)
    return example.is_passage and gold in answer


def _is_read_beside_its_gold(example: Example) -> bool:
    """Return whether a passage's gold says more of how the reply ends than the reply's own punctuation does.

    So it does if the reply is as long, if it is the start of the gold, or if the gold has no full stop either.
    """
    gold, reply = example.written_gold, example.reply.strip()
    if not example.is_passage or not example.written_answer or len(reply) > 2 * len(gold):
        return False
    ends_alike = not _ENDS.search(gold) or gold[-1] == reply[-1]
    return ends_alike or gold.startswith(reply) or 0.8 * len(gold) <= len(reply) <= 1.25 * len(gold) + 10


def _audit_endings(triaged: Triage, examples: list[Example], has_grader: bool, progress: bool) -> None:
    """Find the failures whose reply never got to an answer."""
    cases = [example.case for example in examples]
    triaged.results[ENDINGS] = result = registry.analyzers.get(ENDINGS)().run(None, cases, progress=progress)
    table = result.table
    if "class" not in table:
        return
    failed = np.array([case.label != Label.PASS for case in cases])
    guessed = (table["guessed"] == 1).to_numpy(copy=True)
    unmarked = np.zeros(len(cases), bool) if has_grader else _lack_the_marker(triaged, examples, failed)
    # A reply that had stated its answer before it was cut off, or began to loop, is judged by that answer.
    stated = table["answer"].notna().to_numpy() & ~guessed if "answer" in table else np.zeros(len(cases), bool)
    reasons = np.full(len(cases), "", object)
    for row, (example, kind, outcome) in enumerate(zip(examples, table["class"], table["outcome"], strict=True)):
        reason = {"truncated": CUT_OFF, "degenerate": "looping", "filtered": "filtered"}.get(kind, "")
        if outcome in ("refused", "empty") and kind != "truncated":
            reason = outcome
        elif unmarked[row] and not reason and kind != "gave_up":
            guessed[row] = example.case.finish_reason is None and not _ENDS.search(example.reply.rstrip())
            reason = CUT_OFF if guessed[row] else UNANSWERED
        elif kind == "no_answer" and example.kind and not has_grader:
            reason = UNANSWERED
        is_inferred = reason == UNANSWERED or (reason == CUT_OFF and guessed[row])
        if failed[row] and not unmarked[row] and is_inferred and _is_read_beside_its_gold(example):
            continue
        if reason == "looping" and termination.loops(example.written_gold):
            continue
        if unmarked[row] or not stated[row]:
            reasons[row] = reason
        # A reply that mentions the gold answer on its way, and then breaks off, was rightly failed.
        said_in_passing = example.gold not in " ".join(phrases.key(example.reply[-_LAST_WORDS - len(example.gold) :]))
        if unmarked[row] and reason in (CUT_OFF, "looping") and said_in_passing:
            triaged.set_apart.pop(str(example.case.id), None)

    guesses = 0
    for reason, is_guess in sorted(set(zip(reasons, guessed.tolist(), strict=True)) - {("", False), ("", True)}):
        rows = (reasons == reason) & (guessed == is_guess)
        if is_guess and failed.all():
            # With no pass to compare with, a missing full stop may be the model's style.
            dangling = rows & np.array([termination.dangles(example.reply) for example in examples])
            rows = rows if dangling.sum() >= _DANGLING * rows.sum() else dangling
        if _goes_with_failure(rows, failed, needs_proof=is_guess) or unmarked[rows & failed].all():
            ids = [str(cases[row].id) for row in np.flatnonzero(rows & failed)]
            ids = [name for name in ids if name not in triaged.set_apart]
            guesses += is_guess * len(ids)
            if reason == UNANSWERED:
                triaged.unanswered += ids
            else:
                triaged.set_apart |= dict.fromkeys(ids, reason)
    if guesses:
        clues = "its punctuation and its missing answer marker" if triaged.marker else "its punctuation"
        alone = (
            f" By punctuation alone, `{ENDINGS}` counts {(table['guessed'] == 1).sum():,}." if triaged.marker else ""
        )
        triaged.caveats.append(
            f"That a reply is cut off is a guess from {clues} in {count(guesses, 'case')}.{alone} Store "
            "`finish_reason` to be sure."
        )


def _goes_with_failure(rows: Flags, failed: Flags, *, needs_proof: bool) -> bool:
    """Return whether an ending is far rarer in the passing replies. One that they share explains nothing."""
    if failed.all() or not (needs_proof or rows[~failed].any()):
        return True
    return bool(fisher_p(failed, rows, np.arange(len(rows))) < 0.01 and rows[~failed].mean() < rows[failed].mean() / 4)


def _lack_the_marker(triaged: Triage, examples: Sequence[Example], failed: Flags) -> Flags:
    """Return the failures that stop before the answer marker, where nearly all passing replies have one.

    What is read from such a reply is only the last thing that it happened to say. A reply that is short, or that opens
    with a value or ends on a whole sentence with one, has given its answer in another form.
    """
    passes = [example for example, fails in zip(examples, failed, strict=True) if not fails and example.kind]
    marking = [example for example in passes if example.extracted and example.extracted.source in MARKED]
    lacking = np.zeros(len(examples), bool)
    if len(marking) < max(_ALL * len(passes), 10):
        return lacking
    shortest = max(np.quantile([len(example.reply) for example in marking], 0.25) / 2, 80)
    for row in np.flatnonzero(failed).tolist():
        example, answer = examples[row], examples[row].extracted
        if example.kind and len(example.reply) >= shortest and not (answer and answer.source in MARKED):
            is_stated = answer and (answer.source == "opening" or _ENDS.search(example.reply.rstrip()))
            lacking[row] = example.kind == "text" or not is_stated
    if lacking.any():
        leads = (str(example.case.observed)[: example.extracted.start] for example in marking if example.extracted)
        triaged.marker = Counter(" ".join(lead.rsplit("\n", 1)[-1].split()[-3:]) for lead in leads).most_common(1)[0][0]
    return lacking
