"""The base of analyzers that read a corpus as a stream, and keep nothing for each of its documents."""

from __future__ import annotations

import heapq
import os
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from mechdx.analyzers.base.analyzer import Analyzer, Prepared
from mechdx.analyzers.base.types import RunEstimate
from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError
from mechdx.core.formatting import count
from mechdx.core.journal import Journal
from mechdx.models.base import Model

if TYPE_CHECKING:
    import pandas as pd

    from mechdx.results.result import Result

_PATIENCE = 1000
"""A corpus is refused if none of its first so many documents can be used."""
_MOST_REASONS = 5


@dataclass(frozen=True, kw_only=True)
class CorpusAnalyzer(Analyzer[Prepared]):
    """An analyzer whose `measure` adds each batch of documents to a summary in `journal.kept`.

    So `resolve_options` and `start` are given no cases, `conclude` no measurements, and a batch that fails is not tried
    again. `journal.kept["documents"]` counts those that were measured.
    """

    reads_corpus: ClassVar[bool] = True
    rows: ClassVar[str]
    """What the rows of its table are, as a heading."""

    @abstractmethod
    def table(self, model: Any, journal: Journal) -> pd.DataFrame:
        """Return the result's table, after `conclude`: `id`, `status`, `reason` and the signals of each row."""

    def run(self, model: Any, cases: Any, *, progress: bool = True, checkpoint: str | Path | None = None) -> Result:
        from mechdx.analyzers.base.runner import about_run
        from mechdx.core.progress import progress_bar
        from mechdx.engine.corpus import in_chunks
        from mechdx.models.resuming import resumable
        from mechdx.results.accounting import with_account
        from mechdx.results.result import Result

        journal = Journal(kept={"documents": 0})
        documents, total, loaded = self._open(model, cases, journal)
        skipped: Counter[str] = Counter()
        with resumable(self.key, (), checkpoint) as meter, loaded.in_use():
            analyzer = self.resolve_options(loaded, [])
            with progress_bar(self.key, total, journal, progress) as set_done:
                analyzer.start(loaded, {}, journal)
                for batch in in_chunks(analyzer._prepared(loaded, documents, skipped), loaded.batch_cases):
                    deque(analyzer.measure(loaded, batch, journal), maxlen=0)
                    journal.kept["documents"] += len(batch)
                    set_done(journal.kept["documents"] + skipped.total())
                conclusion = analyzer.conclude(loaded, [], journal)
        n_ok = journal.kept["documents"]
        counts = {"n_cases": n_ok + skipped.total(), "n_ok": n_ok, "n_skipped": skipped.total(), "n_error": 0}
        result = Result(
            analyzer=self.key,
            finding=conclusion.finding,
            summary=counts | conclusion.summary,
            table=analyzer.table(loaded, journal),
            arrays=conclusion.arrays,
            checks=list(journal.checks.values()),
            caveats=journal.caveats + [f"{count(n, 'document')} skipped: {reason}" for reason, n in skipped.items()],
            views=conclusion.views,
            about=about_run(analyzer, loaded, journal) | {"rows": self.rows},
        )
        return with_account(result, meter)

    def estimate(self, model: Any, cases: Any) -> RunEstimate:
        documents, _, loaded = self._open(model, cases, Journal())
        skipped: Counter[str] = Counter()
        n_documents = calls = 0
        with loaded.in_use():
            analyzer = self.resolve_options(loaded, [])
            for prepared in analyzer._prepared(loaded, documents, skipped):
                n_documents += 1
                calls += analyzer.cost(loaded, prepared)
        return RunEstimate(self.key, n_documents, calls, 0, dict(skipped))

    def _open(self, model: Any, corpus: Any, journal: Journal) -> tuple[Iterable[Case], int | None, Model]:
        """Return the documents to read, each with an id; their number, if it is known; and the loaded model."""
        from mechdx.analyzers.base.runner import load_for
        from mechdx.readers.corpus import documents

        read = enumerate(documents(corpus))  # first: a mistyped path should not wait for a model to load
        named: Iterable[Case] = (replace(case, id=str(index)) if case.id is None else case for index, case in read)
        is_file = isinstance(corpus, str | os.PathLike)
        total = len(corpus) if isinstance(corpus, Sized) and not is_file else None
        if self.max_cases and total is None and not is_file:  # it may have no end
            named = islice(named, self.max_cases)
            total = self.max_cases
            journal.caveat(f"No more than the first {count(total, 'document')} of the stream were read.")
        elif self.max_cases:
            drawn = heapq.nsmallest(self.max_cases + 1, named, key=lambda case: case.seed(self.seed, "sample"))
            if len(drawn) > self.max_cases:
                journal.caveat(f"A seeded sample of {count(self.max_cases, 'document')} was analyzed.")
            named = drawn[: self.max_cases]
            total = len(named)
        loaded = load_for(self, model)
        assert loaded is not None, "an analyzer of a corpus requires a model"
        return named, total, loaded

    def _prepared(self, model: Model, documents: Iterable[Case], skipped: Counter[str]) -> Iterator[Prepared]:
        """Yield the documents that can be used, and count the others in `skipped` by their reason."""
        any_used = False
        for case in documents:
            try:
                if reason := self.why_not_case(case):
                    raise CaseError(reason)
                prepared = self.prepare(model, case)
            except CaseError as error:
                skipped[str(error) if str(error) in skipped or len(skipped) < _MOST_REASONS else "Other reasons."] += 1
                if not any_used and skipped.total() >= _PATIENCE:
                    break
            else:
                any_used = True
                yield prepared
        if not any_used:
            reason = skipped.most_common(1)[0][0]
            raise MechdxError(f"No document can be used, of {skipped.total():,} read. {reason}")
