"""Which cases are one piece of evidence: the runs and rewordings of a question, and the questions on a passage.

Merging unrelated cases costs a little power. Leaving related ones apart confirms chance patterns, since the same
question then stands in both halves. So the doubtful are merged, as long as enough groups are left to test on.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats
from scipy.sparse.csgraph import connected_components

from mechdx.core.case import MEDIA, Case, texts_of
from mechdx.core.errors import MechdxError, suggest
from mechdx.core.groups import medium_name, related
from mechdx.diagnosis import passages
from mechdx.diagnosis.columns import Column, columns_of, level_of, words_in
from mechdx.diagnosis.examples import TAIL, Example
from mechdx.stats.bootstrap import Floats
from mechdx.stats.one_sided import Groups

FEWEST_GROUPS = 12
"""With fewer groups than this, six a half, no test could confirm anything."""
_SMALL_LEVEL = 6
"""Levels with fewer cases are too small to be tested as slices, so nothing is lost by merging them."""
_FEWEST_UNITS = 5
"""A column or a shared text names questions only if it forms this many groups. Fewer may be a cause."""
_RARE = 100
"""The most prompts that a word may be in, and still link two of them."""
_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[\u0e00-\u0eff\u3040-\u9fff]|[^\W\d]+")


class Relations(NamedTuple):
    """Two numbers for each case."""

    groups: Groups
    """The runs and wordings of one question share a number, and count as one case."""
    clusters: Groups
    """The `groups`, joined where they ask about one passage. Those may fail together, and stay in one half."""


def check_group(cases: Sequence[Case], column: str | None) -> None:
    """Raise unless `column` is None or a column of the cases' metadata."""
    names = list(dict.fromkeys(str(name) for case in cases for name in case.meta))
    if column is not None and column not in names:
        raise MechdxError(f"`group` names {column!r}, which is not a column of the cases.{suggest(column, names)}")


def relations(examples: Sequence[Example], failed: Floats, column: str | None, caveats: list[str]) -> Relations:
    """Number the cases so that related ones share a number.

    Args:
        examples: The cases.
        failed: 1, 0 or NaN for each. It only shows whether the cases that share a value fail together.
        column: The user's own column of groups. With it, no other column is looked at.
        caveats: Takes a sentence if related cases had to be taken as independent.
    """
    given = [passages.whole_text(example.case) for example in examples]
    largest = max(len(examples) / 10, _SMALL_LEVEL)
    questions = passages.without_preambles(given, largest)
    shortened = [None if own == whole else level_of(own) for own, whole in zip(questions, given, strict=True)]
    groups = _by_question(examples, shortened, failed, column, caveats)
    clusters = _joined(groups, _by_passage(questions, largest))
    return Relations(groups, clusters if _enough(clusters) else groups)


def _by_question(
    examples: Sequence[Example], shortened: Sequence[str | None], failed: Floats, column: str | None, caveats: list[str]
) -> Groups:
    """Group the runs and wordings of each question. `shortened` has each prompt that lost a preamble."""
    cases = [example.case for example in examples]
    texts = [_text(case) for case in cases]
    golds = [example.gold_key for example in examples]
    media = [repr([medium_name(getattr(case, name)) for name in MEDIA]) for case in cases]
    offered = [tuple(sorted(example.options.values())) for example in examples]
    groups = _numbered(list(zip(texts, golds, media, offered, strict=True)))
    only_one_input = len(set(groups)) == 1 and len(cases) >= 2 * FEWEST_GROUPS
    if only_one_input:  # runs of one task are independent samples of that task
        groups = np.arange(len(cases))

    # A prompt or a picture that a tenth of the cases share is their setting, and does not make them one question.
    sharing = np.array(related(cases), np.intp)
    common = np.bincount(sharing)[sharing] > max(len(cases) / 10, _SMALL_LEVEL)
    groups = _joined(groups, np.where(common, len(cases) + np.arange(len(cases)), sharing))
    if len(set(groups[common])) > len(set(sharing[common])):
        caveats.append(
            "Many cases share one prompt or medium, and were taken as independent. What is found may not hold for "
            "other prompts or media."
        )
    if only_one_input and column is None:
        return groups

    words = _word_vectors([own or text for text, own in zip(texts, shortened, strict=True)])
    has_media = [case.modalities != {"text"} for case in cases]
    groups = _joined(groups, _rewordings(words, texts, golds, has_media))
    if column is not None:
        values = [level_of(case.meta[column]) if case.meta.get(column) is not None else None for case in cases]
        return _joined(groups, _numbered(values))
    for levels, is_certain in _unit_columns(examples, words, failed):
        if _enough(merged := _joined(groups, levels)) or is_certain:
            groups = merged
    return groups


def _text(case: Case) -> str:
    """Return what a case asks, in lower case and without a system prompt or odd spacing."""
    if isinstance(case.text_prompt, str):
        return level_of(case.text_prompt)
    return level_of(" ".join(text for turn in case.text_prompt if turn["role"] != "system" for text in texts_of(turn)))


def _numbered(keys: Sequence[Hashable]) -> Groups:
    """Give equal keys one number, and each None a number of its own."""
    numbers: dict[Hashable, int] = {}
    return np.array(
        [numbers.setdefault((None, row) if key is None else key, len(numbers)) for row, key in enumerate(keys)], np.intp
    )


def _joined(first: Groups, second: Groups) -> Groups:
    """Return the groups in which two cases are together if they are in either grouping."""
    size = first.max() + second.max() + 2
    links = sparse.coo_matrix((np.ones(len(first)), (first, first.max() + 1 + second)), shape=(size, size))
    return _numbered(connected_components(links, directed=False)[1][first].tolist())


def _enough(groups: Groups) -> bool:
    """Return whether there are enough groups to test on, with none that holds over a third of the cases."""
    sizes = np.bincount(groups)
    return len(sizes) >= FEWEST_GROUPS and sizes.max() <= len(groups) / 3


def _by_passage(questions: Sequence[str], largest: float) -> Groups:
    """Group the cases that ask about one passage, unless that makes a group of over `largest`."""
    shared = passages.shared_passages(questions, largest)
    if len(shared) < _FEWEST_UNITS:
        return np.arange(len(questions))
    starts, stops = np.array([(rows[0], row) for rows in shared.values() for row in rows]).T
    links = sparse.coo_matrix((np.ones(len(starts)), (starts, stops)), shape=(len(questions), len(questions)))
    return _small_components(links, largest)


def _small_components(links: sparse.coo_matrix, largest: float) -> Groups:
    """Group what is linked, directly or not. The members of a group of over `largest` are left apart."""
    components = connected_components(links, directed=False)[1]
    fits = np.bincount(components)[components] <= largest
    return np.where(fits, components, len(components) + np.arange(len(components)))


def _word_vectors(texts: Sequence[str]) -> sparse.csr_matrix:
    """Return a unit vector for each text, over its words and pairs of words, in which the rare ones weigh most.

    A rewording brings new words, so those of one text alone weigh no more than those of five. It brings no new numbers,
    so these weigh more.
    """
    tokens = {text: _TOKEN.findall(text[-TAIL:]) for text in texts}
    terms = {text: {*words, *pairwise(words)} for text, words in tokens.items()}
    frequency = Counter(term for held in terms.values() for term in held)
    weights = {
        term: 2 / n if isinstance(term, str) and term[0].isdigit() else 1 / max(n, 5)
        for term, n in frequency.items()
        if n > 1 or isinstance(term, str)
    }
    place = {term: index for index, term in enumerate(weights)}
    held = [[place[term] for term in terms[text] if term in place] for text in texts]
    indices = np.array([index for row in held for index in row], np.intp)
    starts = np.cumsum([0, *map(len, held)])
    values = np.sqrt(np.array(list(weights.values())))[indices]
    vectors = sparse.csr_matrix((values, indices, starts), shape=(len(texts), max(len(place), 1)))
    lengths = np.sqrt(np.asarray(vectors.power(2).sum(1)).ravel())
    return sparse.csr_matrix(sparse.diags(1 / np.maximum(lengths, 1e-12)) @ vectors)


def _rewordings(
    words: sparse.csr_matrix, texts: Sequence[str], golds: Sequence[str], has_media: Sequence[bool]
) -> Groups:
    """Group the cases that have one gold answer and share most of their rare words.

    A group of over an eighth of the prompts is a template and not a question, and is split by asking for more likeness.
    """
    prompts = _numbered([None if has_media[row] else (text, golds[row]) for row, text in enumerate(texts)])
    first = np.unique(prompts, return_index=True)[1]
    largest = max(len(first) / 8, _SMALL_LEVEL)
    gold = _numbered([None if has_media[row] else golds[row] for row in first])
    entries = words[first].tocoo()
    is_rare = np.bincount(entries.col, minlength=1)[entries.col] <= min(largest, _RARE)
    # A word links only prompts with one gold answer, so each pair of a word and a gold is a dimension of its own.
    row, word = entries.row[is_rare], entries.col[is_rare].astype(np.int64)
    dimension = np.unique(word * len(first) + gold[row], return_inverse=True)[1]
    rare = sparse.csr_matrix((entries.data[is_rare], (row, dimension)), shape=(len(first), len(dimension) + 1))
    pairs = sparse.triu(rare @ rare.T, 1).tocoo()

    groups = np.arange(len(first))
    has_rare_gold = np.bincount(gold)[gold] <= largest  # which is evidence in itself
    for likeness in (0.9, 0.7, 0.45, 0.25):
        alike = (pairs.data >= likeness) & (has_rare_gold[pairs.row] | (likeness > 0.25))
        links = sparse.coo_matrix((pairs.data[alike], (pairs.row[alike], pairs.col[alike])), shape=pairs.shape)
        groups = _joined(groups, _small_components(links, largest))
    return groups[prompts]


def _unit_columns(
    examples: Sequence[Example], words: sparse.csr_matrix, failed: Floats
) -> Iterator[tuple[Groups, bool]]:
    """Yield the grouping of each column whose values name questions, and whether that is beyond doubt.

    The cases that share a value must be few or share their gold answer, as those of a topic do not. They must also be
    worded alike, or fail together. A column that calls itself an id or a group is taken at its word.
    """
    golds = [example.gold_key for example in examples]
    for name, column in sorted(columns_of([example.fields for example in examples]).items()):
        sizes = [len(rows) for rows in column.rows_of.values() if len(rows) > 1]
        if column.is_list or len(sizes) < _FEWEST_UNITS:
            continue
        values = [None if value is None else level_of(value) for value in column.values]
        levels = _numbered(values)
        small = np.median(np.repeat(sizes, sizes)) < _SMALL_LEVEL  # most cases, and not just most levels
        fixes_gold = all(golds) and len(set(zip(levels.tolist(), golds, strict=True))) <= 1.1 * (levels.max() + 1)
        names_questions = fixes_gold and len(set(golds)) >= len(sizes) / 2 and values != golds
        declared = words_in(name)[-1:] in (["id"], ["uid"], ["uuid"]) or words_in(name) == ["group"]
        if declared or ((small or fixes_gold) and _worded_alike(words, levels)):
            yield levels, names_questions
        elif (small or names_questions) and _fail_together(column, levels, failed):
            yield levels, False


def _worded_alike(words: sparse.csr_matrix, levels: Groups) -> bool:
    """Return whether two prompts of one level are, on average, much more alike than any two."""

    def likeness(groups: Groups) -> float:
        sums = sparse.csr_matrix((np.ones(len(groups)), (groups, np.arange(len(groups))))) @ words
        sizes = np.bincount(groups)
        return float((sums.power(2).sum() - words.power(2).sum()) / max((sizes * (sizes - 1)).sum(), 1))

    return likeness(levels) - likeness(np.zeros_like(levels)) > 0.15


def _fail_together(column: Column, levels: Groups, failed: Floats) -> bool:
    """Return whether the outcome varies between levels far more than within them, with no trend along a number."""
    known = np.isfinite(failed) & column.present
    outcomes, codes = failed[known], np.unique(levels[known], return_inverse=True)[1]
    sizes = np.bincount(codes)
    if not 1 < len(sizes) < len(outcomes) or not outcomes.var():
        return False
    if column.numbers is not None:
        ranks = stats.rankdata(np.nan_to_num(column.numbers[known]))
        if ranks.var() and abs(np.corrcoef(ranks, outcomes)[0, 1]) > 0.3:
            return False
    within = np.square(outcomes - (np.bincount(codes, outcomes) / sizes)[codes]).sum()
    between = outcomes.var() * len(outcomes) - within
    ratio = between / (len(sizes) - 1) / max(within / (len(outcomes) - len(sizes)), 1e-12)
    return bool(stats.f.sf(ratio, len(sizes) - 1, len(outcomes) - len(sizes)) < 1e-3)
