"""Long texts that several prompts share, such as the passage that their questions are about."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from mechdx.core.case import Case, texts_of
from mechdx.diagnosis.columns import level_of
from mechdx.diagnosis.questions import after_examples
from mechdx.prompts.messages import passages_of

SHORTEST = 15
"""In words. A shorter text may be shared by chance."""
_FEW = 6
"""So many texts may be wordings of one question."""
_LONGEST = 20_000
"""Only this many characters at each end of a prompt are read."""
_CLAUSE_END = re.compile(r"[.!?:](?=\s|$)|[\n。！？：]")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]")
_INSTRUCTS = re.compile(
    r"\b(?:you(?: are|'re| will|'ll| must| need| should)|your (?:task|job|answer|response|reply)|th(?:is|e) task"
    r"|the following|the given)\b|^(?:please|given|answer|write|classify|translate|summari[sz]e|rewrite|decide"
    r"|determine|identify|extract|generate|choose|solve|convert)\b"
)


def whole_text(case: Case) -> str:
    """Return all the text that a case gives the model: every message, and any `context`."""
    turns = [] if isinstance(case.prompt, str) else [turn for turn in case.prompt if isinstance(turn, Mapping)]
    parts = [
        f"Assistant: {text}\n" if turn["role"] == "assistant" else text for turn in turns for text in texts_of(turn)
    ]
    context = [passage for passage in passages_of(case) if passage not in case.asked]
    return "\n".join([*context, *(parts or [case.asked])]).strip()


def clauses(text: str) -> list[str]:
    """Return a text's sentences, lines and labels, in lower case and without their closing marks."""
    ends = text if len(text) <= 2 * _LONGEST else f"{text[:_LONGEST]}\n{text[-_LONGEST:]}"
    return [clause for clause in map(level_of, _CLAUSE_END.split(ends)) if clause]


def shared_passages(texts: Sequence[str], most: float) -> dict[tuple[str, ...], list[int]]:
    """Return the rows of each passage that different texts share, by its first clauses.

    A clause that over `most` of the different texts have is their setting, and is passed over. A text counts only if
    what it shares is a third of the rest, so one stock sentence does not link two long questions.
    """
    split = {text: clauses(text) for text in texts}
    frequency = Counter(clause for held in split.values() for clause in set(held))
    holders: defaultdict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for text, held in split.items():
        own = [clause for clause in held if frequency[clause] <= most]
        if 3 * sum(len(clause) for clause in own if frequency[clause] > 1) >= sum(map(len, own)):
            for run in _runs([clause for clause in own if frequency[clause] > 1]):
                holders[run][text] = None
    rows_of = defaultdict(list)
    for row, text in enumerate(texts):
        rows_of[text].append(row)
    openings: dict[tuple[str, ...], tuple[str, ...]] = {}
    for run, sharing in holders.items():
        if len(sharing) > 1:
            openings.setdefault(tuple(sharing), run)
    return {run: [row for text in sharing for row in rows_of[text]] for sharing, run in openings.items()}


def _runs(held: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Yield, from each clause on, the fewest clauses that have `SHORTEST` words."""
    sizes = [clause.count(" ") + 1 + len(_UNSPACED.findall(clause)) // 2 for clause in held]
    stop = words = 0
    for start, size in enumerate(sizes):
        while words < SHORTEST and stop < len(held):
            words += sizes[stop]
            stop += 1
        if words >= SHORTEST:
            yield tuple(held[start:stop])
        words -= size


def without_preambles(texts: Sequence[str], most: float) -> list[str]:
    """Return each text without the worked examples and the long instruction that it shares with others.

    These belong to a subject or a task, which may be the cause of a failure. A text stays whole unless what is left of
    it is its own. `most` is as in `shared_passages`.
    """
    distinct = list(dict.fromkeys(texts))
    frequency = Counter(clause for text in distinct for clause in set(clauses(text)))

    def is_own(rest: Sequence[str]) -> bool:
        return any(frequency[clause] <= _FEW for clause in rest)

    # The earlier turns of a dialogue look like examples, but no two texts have the same ones.
    rests = after_examples(distinct)
    examples = [text[: len(text) - len(rest)] for text, rest in zip(distinct, rests, strict=True)]
    uses = Counter(examples)
    rests = [
        rest if shown and uses[shown] > 1 and is_own(clauses(rest)) else text
        for text, rest, shown in zip(distinct, rests, examples, strict=True)
    ]
    shared = shared_passages(rests, most)
    if 2 * sum(any(map(_INSTRUCTS.search, opening)) for opening in shared) > len(shared):
        for rows in shared.values():
            held = [clauses(rests[row]) for row in rows]
            common = set(held[0]).intersection(*held)
            for row, own in zip(rows, held, strict=True):
                if is_own(rest := [clause for clause in own if clause not in common]):
                    rests[row] = "\n".join(rest)
    by_text = dict(zip(distinct, rests, strict=True))
    return [by_text[text] for text in texts]
