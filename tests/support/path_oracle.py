"""Path patching by plain torch hooks, one or two whole forwards a path. It shares no code with mechdx."""

from contextlib import ExitStack

from tests.support import oracle
from tests.support.helpers import token


class PathsByHooks:
    """Senders and receivers are (kind, layer, index). An index of None is the whole site.

    A sender is a "head", "neurons" or "mlp_out". A receiver is "neurons", the input of an "mlp", or some columns of one
    of the attention's projections, such as "v_proj".
    """

    def __init__(self, twin, words, case, score=None):
        self.twin, self.ids = twin, words.encode(case.prompt)
        self.metric = score or oracle.margin(token(words, f" {case.expected}"), token(words, f" {case.foil}"))
        self.layers = oracle.layers_of(twin)
        kinds = ["head", "mlp_out"] + ["neurons"] * all(self._down(layer) for layer in range(len(self.layers)))
        sites = [(kind, layer) for kind in kinds for layer in range(len(self.layers))]
        self.clean, self.corrupted = {}, {}
        for stored, text in ((self.clean, case.prompt), (self.corrupted, case.corrupted)):
            self._run(words.encode(text), [(site, _storing(stored, site)) for site in sites])

    def score(self, senders, hold, at=slice(None), receivers=()):
        """`hold` is "heads", "all" or None."""
        held = [("head", layer) for layer in range(len(self.layers))] if hold else []
        if hold == "all":
            inside = {layer for kind, layer, _ in senders if kind == "neurons"}
            held += [("neurons" if layer in inside else "mlp_out", layer) for layer in range(len(self.layers))]
        seen = {}
        changes = [(receiver[:2], _storing(seen, receiver[:2])) for receiver in receivers]
        changes += [(site, _copying(self.clean[site])) for site in held]
        changes += [(sender[:2], _copying(self.corrupted[sender[:2]], sender[2], at)) for sender in senders]
        final = self._run(self.ids, changes)
        if receivers:
            final = self._run(self.ids, [(one[:2], _copying(seen[one[:2]], one[2])) for one in receivers])
        return self.metric(final)

    def _down(self, layer):
        mlp = self.layers[layer].mlp
        return getattr(mlp, "down_proj", None) or getattr(mlp, "c_proj", None)

    def _run(self, ids, changes):
        with ExitStack() as stack:
            for site, change in changes:
                stack.enter_context(self._hook(*site, change))
            return oracle.logits(self.twin, ids, keep=1)

    def _hook(self, kind, layer, change):
        if kind in ("head", "mlp_out"):
            return oracle.hook(self.twin, layer, kind, change)
        if kind in ("mlp", "neurons"):
            module = self.layers[layer].mlp if kind == "mlp" else self._down(layer)
            return module.register_forward_pre_hook(lambda _, args: (change(args[0].clone()), *args[1:]))
        return getattr(self.layers[layer].self_attn, kind).register_forward_hook(lambda _, args, out: change(out))


def _storing(stored, site):
    return lambda x: stored.setdefault(site, x.clone()).clone()


def _copying(value, index=None, at=slice(None)):
    part = (0, at, slice(None) if index is None else index)

    def write(x):
        x[part] = value[part]
        return x

    return write
