"""Topics by meaning: clusters of the prompts' embeddings, fitted on the discovery half."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np

from mechdx.core.formatting import any_of, shortened
from mechdx.diagnosis.hypotheses.rules import Hypothesis, Proposals, Rule
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.diagnosis.hypotheses.where import search
from mechdx.stats.bootstrap import Floats

_SIZES = (3, 6, 12, 24)
"""The numbers of clusters that are tried."""
_FEWEST = 8
"""Cases in a cluster, on average."""


def embeddings(sample: Sample) -> Floats:
    """Return a unit vector for each case's question."""
    from mechdx.engine.sentence_vectors import sentence_vectors

    return sentence_vectors([example.stem for example in sample.examples])


class Topic(Rule, frozen=True):
    """The centre that is nearest to a question's embedding is one of the `chosen`."""

    kind: Literal["topic"] = "topic"
    centres: tuple[tuple[float, ...], ...]
    chosen: tuple[int, ...]

    def nearest(self, sample: Sample) -> np.ndarray:
        centres = np.array(self.centres)
        return np.asarray(np.argmax(sample.kept(embeddings) @ centres.T - np.square(centres).sum(1) / 2, 1))

    def marks(self, sample: Sample) -> Floats:
        return np.isin(self.nearest(sample), self.chosen).astype(float)


def propose(sample: Sample, seed: int) -> Proposals:
    """Propose the clusters that fail most, at the number of clusters where they stand out most."""
    from sklearn.cluster import KMeans

    outcome, everywhere = search.outcomes(sample), np.ones(len(sample), bool)
    distinct = len({example.stem for example in sample.examples})
    rules = []
    for size in (size for size in _SIZES if size * _FEWEST <= distinct):
        fitted = KMeans(size, n_init=4, random_state=seed % 2**32).fit(sample.kept(embeddings))
        rule = Topic(centres=np.round(fitted.cluster_centers_.astype(float), 4).tolist(), chosen=())
        rows = {str(index): np.flatnonzero(rule.nearest(sample) == index).tolist() for index in range(size)}
        chosen = tuple(map(int, search.joined(sample, rows, everywhere)))
        rules.append(rule.model_copy(update={"chosen": chosen}))
    if not rules:
        return Proposals()
    best = max(rules, key=lambda rule: search.score(rule.marks(sample), outcome))
    inside = best.marks(sample) == 1
    typical = int(np.argmax(sample.kept(embeddings) @ np.array(best.centres[best.chosen[0]])))
    where = (
        f"on a topic with words such as {any_of(_telling_words(sample, inside))}, "
        f"as in “{shortened(sample.examples[typical].stem, 90)}”"
    )
    hypothesis = Hypothesis(rule=best, cause="the slice by topic", where=where, weight=0.75)
    return Proposals([hypothesis], sum(len(rule.centres) for rule in rules))


def _telling_words(sample: Sample, inside: np.ndarray) -> Sequence[str]:
    """Return the words that are commonest inside some cases, beside how common they are outside."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    held = [set(example.words) for example in sample.examples]
    within, overall = (
        Counter(word for row in rows for word in held[row]) for rows in (np.flatnonzero(inside), range(len(held)))
    )
    content = [word for word in within if word.isalpha() and word not in ENGLISH_STOP_WORDS] or list(within) or [""]
    return sorted(content, key=lambda word: (overall[word] * inside.mean() - within[word], word))[:5]
