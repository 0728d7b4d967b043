"""The slices that some cases offer, each a condition with its words. None is chosen by looking at an outcome."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from mechdx.analyzers.base.leads import FOLLOWS_ORDER, Proposal
from mechdx.core.formatting import any_of
from mechdx.diagnosis.columns import LONGEST_LEVEL, Column, words_in
from mechdx.diagnosis.hypotheses.how import choices, sources
from mechdx.diagnosis.hypotheses.rules import Hypothesis
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.diagnosis.hypotheses.where.conditions import (
    Levels,
    Range,
    RightAnswer,
    RightOption,
    Source,
    Wording,
    measured,
    phrases_of,
)
from mechdx.diagnosis.hypotheses.where.prompt_features import PROMPT_FEATURES, PromptFeature

FEWEST = 4
"""The fewest cases in a slice, and outside it."""
COLUMN_WEIGHT = 0.8
_MOST_LEVELS = 200
_FEW_LEVELS = 8
_STOP_WORDS = re.compile(r"(?:(?:#|an?|the|of|to|in|on|at|is|are|was|and|or|it|that|for|with|by|as|be|has|s)(?: |$))+")
_ROW_NUMBERS = {"id", "idx", "index", "uuid", "uid", "hash", "seed", "row", "line"}
_CAUTION = {
    "yes": "Answer yes only if there is clear evidence for it. Otherwise answer no.",
    "no": "Answer no only if there is clear evidence against it. Otherwise answer yes.",
}


def by_columns(sample: Sample, left_out: Collection[str], cuts: int) -> Iterator[Hypothesis]:
    """Yield slices by each column's levels, by its number at up to `cuts` thresholds, and by its size."""
    for name, column in sample.columns.items():
        n_levels = len(column.rows_of)
        numbers_rows = not column.is_list and n_levels > 12 and not _ROW_NUMBERS.isdisjoint(words_in(name)[-1:])
        if name in left_out or numbers_rows:
            continue
        if not column.is_prose and (column.numbers is None or n_levels <= 6):
            yield from _by_level(column)
        if column.numbers is not None and n_levels > 3:
            feature = PromptFeature(lambda _: None, f"whose `{name}` is {{}}", COLUMN_WEIGHT)
            yield from _ranges(sample, "column", name, feature, cuts)
        elif column.is_list or column.is_prose:
            where = f"whose `{name}` has {{}} {'items' if column.is_list else 'lines'}"
            yield from _ranges(sample, "size", name, PromptFeature(lambda _: None, where, 0.6), cuts)


def _by_level(column: Column) -> Iterator[Hypothesis]:
    for level, rows in list(column.rows_of.items())[:_MOST_LEVELS]:
        if FEWEST <= len(rows) <= column.present.sum() - FEWEST and len(level) <= LONGEST_LEVEL:
            yield levels_slice(column, [level])
            if 2 < len(column.rows_of) <= _FEW_LEVELS and not column.is_list:
                yield levels_slice(column, [level], negated=True)


def levels_slice(column: Column, levels: Sequence[str], *, negated: bool = False) -> Hypothesis:
    """Return the slice of the cases that have one of a column's levels."""
    verb = "includes" if column.is_list else "is not" if negated else "is"
    return Hypothesis(
        rule=Levels(column=column.name, levels=tuple(levels), negated=negated),
        cause=f"the slice by `{column.name}`",
        where=f"whose `{column.name}` {verb} {any_of([column.spelling(level) for level in levels])}",
        weight=COLUMN_WEIGHT,
        column=column.name if len(column.rows_of) <= _FEW_LEVELS and not column.is_list else None,
    )


def by_prompt(sample: Sample, cuts: int) -> Iterator[Hypothesis]:
    """Yield slices by each of the `PROMPT_FEATURES`."""
    for name, feature in PROMPT_FEATURES.items():
        yield from _ranges(sample, "prompt", name, feature, cuts)


def _ranges(sample: Sample, source: Source, name: str, feature: PromptFeature, most: int) -> Iterator[Hypothesis]:
    """Yield the slices above and below each threshold, and a few between two."""
    values = sample.kept(measured, source, name)
    values = np.sort(values[np.isfinite(values)])
    cuts = np.unique(values)
    if feature.is_magnitude and len(cuts) > 20:
        cuts = np.array([10.0**power for power in range(1, 10)])
    elif len(cuts) > most + 1:
        cuts = np.unique(np.quantile(values, np.arange(1, most + 1) / (most + 1), method="higher"))
    below = np.searchsorted(values, cuts)
    kept = [float(cut) for cut, n in zip(cuts, below, strict=True) if FEWEST <= n <= len(values) - FEWEST]
    bounds: list[tuple[float | None, float | None]] = [pair for cut in kept for pair in ((cut, None), (None, cut))]
    if len(kept) > 3:
        coarse = kept[:: -(-len(kept) // 8)]
        bounds += [(low, high) for low in coarse for high in coarse if low < high]
    for at_least, under in bounds:
        yield Hypothesis(
            rule=Range(source=source, name=name, at_least=at_least, under=under),
            cause=f"the slice by {name if source == 'prompt' else f'`{name}`'}",
            where=_range_text(feature, at_least, under),
            weight=feature.weight,
        )


def _range_text(feature: PromptFeature, at_least: float | None, under: float | None) -> str:
    if feature.some and (at_least, under) in ((1, None), (None, 1)):
        return feature.some if at_least else feature.none
    parts = [f"{at_least:,.12g} or more"] if at_least is not None else []
    if under is not None:
        parts.append(f"under {under:,.12g}")
    return feature.where.replace("{}", " but ".join(parts))


def by_right_answer(sample: Sample) -> Iterator[Hypothesis]:
    """Yield slices by gold answers that recur. With two possible answers, failing on one is a lean to the other."""
    golds = Counter((example.gold, example.kind) for example in sample.examples if example.gold and not example.options)
    for (answer, kind), size in sorted(golds.items(), key=lambda entry: (-entry[1], entry[0]))[:10]:
        if size < max(FEWEST, len(sample) / 25):
            continue
        label = sources.quoted(sample, answer)
        if sum(other == kind for _, other in golds) > 2:
            rule = RightAnswer(answer=answer, type=kind)
            yield Hypothesis(rule=rule, cause="the slice by answer", where=f"whose right answer is {label}", weight=0.7)
            continue
        remedy = None
        if caution := _CAUTION.get(answer):
            remedy = Proposal(f"Adding “{caution}” to the prompt", "prompt", {"template": f"{{prompt}}\n\n{caution}"})
        yield Hypothesis(
            rule=RightAnswer(answer=answer, type=kind, negated=True),
            cause=f"a leaning to {answer}",
            where=f"whose right answer is not {label}",
            headline=f"The model is biased towards answering {label}.",
            remedy=remedy,
        )


def by_right_option(sample: Sample) -> Iterator[Hypothesis]:
    """Yield slices by the traits of the right option. With two options, failing without a trait is a lean to it."""
    traits = sample.kept(choices.option_traits)
    sizes = Counter(trait for options in traits for trait in set().union(*options.values()))
    has_two_options = 2 * sum(len(options) == 2 for options in traits) > sum(map(bool, traits))
    for trait in sorted(trait for trait, size in sizes.items() if size >= max(2 * FEWEST, len(sample) / 10)):
        option = choices.option_text(trait)
        if has_two_options:
            yield Hypothesis(
                rule=RightOption(trait=trait, negated=True),
                cause=FOLLOWS_ORDER if trait[0] == "position" else f"a leaning to {option}",
                where=f"whose right answer is not {option}",
                headline=f"The model favours {option}, whether or not it is right.",
            )
        elif trait[0] in choices.NAMING_TRAITS:
            where = f"whose right answer is {option}"
            yield Hypothesis(rule=RightOption(trait=trait), cause="the slice by answer", where=where, weight=0.85)


def phrase_rows(sample: Sample) -> dict[str, list[int]]:
    """Return the phrases that part the cases, each with the rows that have it.

    Of phrases that occur in the very same cases, only the most informative is kept.
    """
    rows: defaultdict[str, list[int]] = defaultdict(list)
    for row, held in enumerate(sample.kept(phrases_of)):
        for phrase in held:
            rows[phrase].append(row)
    fewest = max(FEWEST, len(sample) // 50)
    kept: dict[tuple[int, ...], str] = {}
    for phrase, holders in rows.items():
        if fewest <= len(holders) <= len(sample) - fewest and not _STOP_WORDS.fullmatch(phrase):
            kept[tuple(holders)] = max(kept.get(tuple(holders), ""), phrase, key=informativeness)
    return dict(sorted((phrase, list(holders)) for holders, phrase in kept.items()))


def informativeness(phrase: str) -> tuple[int, int, str]:
    """Rank a phrase by the letters in its content words, and then by brevity."""
    return sum(len(word) for word in phrase.split() if not _STOP_WORDS.fullmatch(word)), -len(phrase), phrase


def quoted(phrases: Sequence[str]) -> str:
    return any_of([phrase.replace("#", "<number>") for phrase in phrases])


def wording_slice(phrases: Sequence[str]) -> Hypothesis:
    """Return the slice of the cases whose prompt has one of the phrases."""
    return Hypothesis(
        rule=Wording(phrases=tuple(phrases)),
        cause="the slice by wording",
        where=f"whose prompt says {quoted(phrases)}",
        weight=0.7,
        details={"phrases": list(phrases)},
    )
