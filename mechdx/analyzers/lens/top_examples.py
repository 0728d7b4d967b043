"""On which passages of a corpus is a neuron, a feature or a direction most active?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from annotated_types import Ge

from mechdx.analyzers.base import registry
from mechdx.analyzers.base.corpus_analyzer import CorpusAnalyzer
from mechdx.analyzers.base.options import OfAStack
from mechdx.analyzers.base.types import Conclusion, Measurement, Signal
from mechdx.analyzers.base.white_box import Layers
from mechdx.analyzers.lens._example_report import Evidence, conclusion, example_table
from mechdx.core.case import Case
from mechdx.core.errors import CaseError, MechdxError, suggest
from mechdx.core.formatting import abridged_list
from mechdx.core.groups import column_of, columns_of
from mechdx.core.journal import Journal
from mechdx.core.sites import Site
from mechdx.core.stacks import StackKind
from mechdx.core.validation import Count, pick_layers
from mechdx.engine.corpus import WINDOW_TOKENS, Window, windows_of
from mechdx.engine.top_examples import ExampleSearch
from mechdx.engine.unit_screen import UnitScreen
from mechdx.engine.units import Unit, directions_at, n_units, resolved_sites
from mechdx.models.base import Capability

if TYPE_CHECKING:
    import pandas as pd

    from mechdx.engine.model import WhiteBoxModel

_COMPONENTS = ("features", "neurons", "experts", "resid_post")
"""The first of these that a model has is searched by default."""
_MOST_GROUPS = 32
_OTHERS = "(others)"


@registry.analyzers.register
@dataclass(frozen=True, kw_only=True)
class TopExamples(OfAStack, CorpusAnalyzer[list[Window]]):
    """The passages that activate a unit most, the spread of its activations, and the tokens that it promotes.

    Given a whole component, it first chooses units: by `by`, or else by their strongest activation. The strongest
    passages do not show what a unit does at lower activations, or that the model uses it.
    """

    key: ClassVar[str] = "top_examples"
    family: ClassVar[str] = "lens"
    question: ClassVar[str] = "On which passages of a corpus is a neuron, a feature or a direction most active?"
    paper: ClassVar[str] = "Gurnee et al. 2023"
    applies_to_stacks: ClassVar[frozenset[StackKind]] = frozenset(StackKind) - {StackKind.CROSS_DECODER}
    stack_limit: ClassVar[str] = "A corpus is an encoder-decoder's input, which stack='encoder' reads."
    requires: ClassVar[frozenset[Capability]] = frozenset({Capability.HIDDEN_STATES})
    rows: ClassVar[str] = "Passages"
    signals: ClassVar[tuple[Signal, ...]] = (Signal("activation", "The unit's strongest activation in the passage."),)

    sites: str | Sequence[Any] | None = None
    """The units to show, as ["neurons.3.669", "features.8.123"]; or where a `vector` lies, as "resid_post.8"."""
    vector: Any = None
    """A direction, or several as rows. The activation is the site's projection on it, scaled to length 1."""
    component: str | None = None
    """In place of `sites`, search all units of this. By default a spliced model's "features", or else "neurons"."""
    layers: Layers = None
    """Search only these layers: numbers, or fractions of the depth."""
    by: str | None = None
    """A column of the documents. A search then finds the units that tell each of its values from the rest."""
    target_group: str | int | None = None
    """Look for this one value of `by` alone."""
    n_sites: Count = 8
    """How many units a search shows."""
    n_examples: Count = 10
    """Passages for each unit."""
    lowest: bool = False
    """Look for the lowest activations, which in a gated MLP can mean as much as the highest."""
    context: Annotated[int, Ge(8)] = WINDOW_TOKENS
    """The most tokens that are run together. A longer document is cut into windows."""
    shortcuts: bool = True
    """False runs each window by itself, through the whole model."""
    memory: Annotated[float, Ge(0.001)] | None = None
    """Gigabytes to plan for, beside the weights. By default 2 on a CPU, and half of what a GPU has free."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sites is not None and (self.component is not None or self.layers is not None):
            raise MechdxError("`sites` names the units, and `component` and `layers` search for them. Give one kind.")
        if self.sites is not None and not len(self.sites):
            raise MechdxError('`sites` is empty. Name a unit, as in ["neurons.3.669"], or leave it out to search.')
        if self.vector is not None and self.sites is None:
            raise MechdxError('A `vector` needs the site that it lies in, as in sites="resid_post.8".')
        if self.target_group is not None and self.by is None:
            raise MechdxError("`target_group` is a value of the column that `by` names. Give `by` too.")

    def resolve_options(self, model: WhiteBoxModel, cases: Sequence[Case]) -> Self:
        if model.example.extents:
            raise MechdxError(f"top_examples reads a corpus of text, and the {model.stack_name} stack takes none.")
        if self.sites is not None or self.component is not None:
            return self
        layers = [model.layout["layers"][layer] for layer in pick_layers(self.layers, model.n_layers)]
        return replace(self, component=next(name for name in _COMPONENTS for layer in layers if name in layer["sites"]))

    def start(self, model: WhiteBoxModel, cases: Mapping[str, Case], journal: Journal) -> None:
        """Make the search for the units that are named, or the screen of all those of a component."""
        options = {"shortcuts": self.shortcuts, "memory": self.memory}
        sites = self._sites(model)
        sign = -1 if self.lowest else 1
        journal.kept["groups"] = set()
        if self.vector is not None:
            units = [unit for site in sites for unit in directions_at(model, site, self.vector, sign)]
        elif all(site.index is not None for site in sites):
            for site in sites:
                n_units(model, site)  # refuses a head
            units = [Unit(site, sign=sign) for site in sites]
        elif len({(site.name, site.index) for site in sites}) == 1:
            journal.kept["search"] = UnitScreen(model, sites, self.n_examples, sign, options)
            return
        else:
            raise MechdxError("`sites` takes single units, or whole layers of one component to search, and no mixture.")
        journal.kept["search"] = ExampleSearch(model, units, self.n_examples, options)

    def _sites(self, model: WhiteBoxModel) -> list[Site]:
        if self.sites is not None:
            return resolved_sites(model, [self.sites] if isinstance(self.sites, str) else self.sites)
        layers = pick_layers(self.layers, model.n_layers)
        if sites := [site for site in resolved_sites(model, [self.component]) if site.layer in layers]:
            return sites
        raise MechdxError(f"None of the `layers` has `{self.component}`. Choose others.")

    def prepare(self, model: WhiteBoxModel, case: Case) -> list[Window]:
        windows = windows_of(model, case, str(case.id), self.context, self.seed)
        if self.by is None:
            return windows
        group = column_of(case, self.by)
        if group is None:
            raise CaseError(f"The document has no `{self.by}`.{suggest(self.by, columns_of([case]))}")
        if self.target_group is not None and group != str(self.target_group):
            group = _OTHERS
        held_out = bool(windows[0].key % 2)  # by its text, so that copies fall in one half
        return [replace(window, group=group, held_out=held_out) for window in windows]

    def cost(self, model: WhiteBoxModel, prepared: list[Window]) -> int:
        return len(prepared)

    def measure(self, model: WhiteBoxModel, batch: Sequence[list[Window]], journal: Journal) -> Iterator[Measurement]:
        journal.kept["groups"] |= {windows[0].group for windows in batch}
        if len(journal.kept["groups"]) > _MOST_GROUPS:
            raise MechdxError(f"`{self.by}` has over {_MOST_GROUPS} values. Name the one to find as `target_group`.")
        windows = [window for document in batch for window in document]
        journal.kept["search"].add(windows, journal, len(batch) / len(windows))
        return (Measurement({}) for _ in batch)

    def conclude(self, model: WhiteBoxModel, measured: Sequence[Measurement], journal: Journal) -> Conclusion:
        search = journal.kept["search"]
        groups = self._groups_to_find(sorted(search.moments))
        evidence = Evidence(model, journal.kept["documents"], self.by, groups, search, search.moments)
        if isinstance(search, UnitScreen):
            chosen = self._choose(search, groups, journal)
            journal.announce("running the chosen units' passages again")
            evidence = replace(
                evidence,
                search=search.search(list(chosen), journal),
                moments={group: moments[list(chosen)] for group, moments in search.moments.items()},
                screen=search,
                chosen_for=list(chosen.values()),
            )
        journal.kept["search"] = evidence.search
        return conclusion(evidence, journal)

    def table(self, model: WhiteBoxModel, journal: Journal) -> pd.DataFrame:
        return example_table(model, journal.kept["search"], self.by)

    def _groups_to_find(self, present: list[str]) -> list[str]:
        if self.by is None:
            return []
        if present == [_OTHERS]:
            raise MechdxError(f"No document has {self.target_group!r} as its `{self.by}`.")
        if len(present) < 2:
            raise MechdxError(f"All documents have {present[0]!r} as their `{self.by}`: there is no other group.")
        return [group for group in present if group != _OTHERS]

    def _choose(self, screen: UnitScreen, groups: list[str], journal: Journal) -> dict[int, str]:
        """Return the units to show, by their number in the screen, each with the group that it was chosen for.

        Groups take turns, and the one with the best unit begins.
        """
        sign = -1 if self.lowest else 1
        scores = {group: sign * score for group in groups if (score := screen.separation(group)) is not None}
        if not groups:
            scores = {"": sign * screen.peaks()}
        elif not scores:
            raise MechdxError(
                f"There are too few documents to choose units by `{self.by}` on one half and test them on the other. "
                "Give a dozen or more of each value."
            )
        elif missing := [group for group in groups if group not in scores]:
            journal.caveat(f"No unit was looked for where `{self.by}` has too few documents: {abridged_list(missing)}.")
        rankings = {group: iter(np.argsort(-scores[group], kind="stable").tolist()) for group in scores}
        in_turn = sorted(scores, key=lambda group: -scores[group].max())
        chosen: dict[int, str] = {}
        for group in islice(cycle(in_turn), min(self.n_sites, sum(screen.sizes))):
            chosen[next(column for column in rankings[group] if column not in chosen)] = group
        return chosen
