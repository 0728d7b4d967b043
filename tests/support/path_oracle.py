"""Path patching by plain torch hooks, one or two whole forwards a path. It shares no code with mechdx."""

from functools import partial, reduce

import torch

from tests.support import oracle, site_hooks
from tests.support.helpers import token


class PathsByHooks:
    """Senders and receivers are (name, layer, index), with `site_hooks`'s names. An index of None is the whole site.

    An MLP receives at its input, "mlp.input".
    """

    def __init__(self, twin, words, case, metric=None):
        self.twin, self.ids = twin, words.encode(case.prompt)
        self.metric = metric or oracle.margin(token(words, f" {case.expected}"), token(words, f" {case.foil}"))
        layers = oracle.layers_of(twin)
        self.layers = range(len(layers))
        dense = not any(hasattr(layer.mlp, "experts") for layer in layers)
        names = ["heads", "mlp_out", "neurons"] if dense else ["heads", "mlp_out"]
        sites = [(layer, name) for name in names for layer in self.layers]
        self.clean, self.corrupted = {}, {}
        for stored, text in ((self.clean, case.prompt), (self.corrupted, case.corrupted)):
            self._run(words.encode(text), [_storing(stored, site) for site in sites])

    def score(self, senders, hold, at=slice(None), receivers=()):
        """`hold` is "heads", "all" or None."""
        held = [(layer, "heads") for layer in self.layers] if hold else []
        if hold == "all":
            inside = {layer for name, layer, _ in senders if name == "neurons"}
            held += [(layer, "neurons" if layer in inside else "mlp_out") for layer in self.layers]
        seen = {}
        changes = [_storing(seen, (layer, name)) for name, layer, _ in receivers]
        changes += [_copying(self.clean, site) for site in held]
        changes += [_copying(self.corrupted, (layer, name), index, at) for name, layer, index in senders]
        final = self._run(self.ids, changes)
        if receivers:
            final = self._run(self.ids, [_copying(seen, (layer, name), index) for name, layer, index in receivers])
        return self.metric(final[None])

    @torch.no_grad()
    def _run(self, ids, changes):
        """`changes` are (site, function), and those of one site are made in order."""
        by_site = {}
        for site, change in changes:
            by_site.setdefault(site, []).append(change)
        chained = {site: partial(reduce, lambda x, change: change(x), steps) for site, steps in by_site.items()}
        return site_hooks.final_logits(self.twin, ids, chained)


def _storing(stored, site):
    return site, lambda x: stored.setdefault(site, x.clone()).clone()


def _copying(stored, site, index=None, at=slice(None)):
    part = (0, at, slice(None) if index is None else index)

    def write(x):
        x[part] = stored[site][part]
        return x

    return site, write
