"""The levels of support that mechdx has for a model, each proved by the native-logit check."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from mechdx.core.journal import Check
from mechdx.engine.inputs.encoded import Encoded
from mechdx.engine.worker.sweep.run import SHORTCUTS, offered_shortcuts

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel

LEVELS = {
    "residual": ("resid_pre", "resid_post"),
    "attention and MLP outputs": ("attn_out", "mlp_out"),
    "heads": ("heads",),
    "attention patterns": ("pattern",),
    "attention edits": ("attention",),
    "queries, keys and values": ("q", "k", "v"),
    **{name: (name,) for name in ("resid_mid", "neurons", "router", "experts", "unembed", "gradients", "edges")},
}
_CROSS_LEVELS = {
    "cross-attention outputs": ("cross_attn_out", "resid_cross"),
    "cross-attention heads": ("cross_heads",),
    "cross-attention patterns": ("cross_pattern",),
}


def levels(model: CheckedModel, example: Encoded) -> list[Check]:
    """Return a check for every level and shortcut on this kind of input: the worst of those that it rests on."""
    layout = model.layout
    names_by_level = LEVELS | {name: (name,) for name in model.media_sites([example])}
    if model.has_cross_attention:
        names_by_level |= _CROSS_LEVELS
    sums = [layer["sums"] for layer in layout["layers"]]
    if all("attn_out" in layer and layer["attn_out"]["total"] == "resid_post" for layer in sums):
        # A stack of mixers alone has no MLP to find.
        names_by_level["attention and MLP outputs"] = tuple(sums[0]["attn_out"]["parts"][1:])
    checks = model.checks.of(
        example, [*dict.fromkeys(name for names in names_by_level.values() for name in names), "sweep:resid_pre"]
    )
    verdicts = {}
    for level, names in names_by_level.items():
        worst = max((checks[name] for name in names), key=lambda check: (not check.passed, check.difference or 0))
        if not worst.passed and len(names) > 1:
            worst = replace(worst, detail=f"{worst.name}: {worst.detail}")
        verdicts[level] = worst
    for name in offered_shortcuts(layout) if "stack" in layout else SHORTCUTS:
        blocker = "resid_pre" if checks[SHORTCUTS[0]].passed else SHORTCUTS[0]
        needs = "weights that can be read" if checks[blocker].passed else blocker
        untried = replace(checks[blocker], passed=False, difference=None, detail=f"it needs {needs}")
        verdicts[f"shortcut {name}"] = checks.get(name) or checks.get(f"{name}:resid_pre") or untried
    return [replace(check, name=level) for level, check in verdicts.items()]
