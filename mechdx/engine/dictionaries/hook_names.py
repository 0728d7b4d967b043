"""The names by which dictionaries' files give their site: TransformerLens's hooks, and transformers' modules."""

from __future__ import annotations

import re
from typing import Any

from mechdx.core.errors import MechdxError
from mechdx.core.sites import NAMES, SIDES, Site

MLP_INPUT = "mlp.hook_in.output"
BEFORE_ACTIVATION = "mlp.hook_pre.output"
NORM_INPUTS = {"hook_attn_in.output": "mixer", "hook_mlp_in.output": "mlp"}
NORMALIZED = {"ln1.hook_normalized.output": "mixer", "ln2.hook_normalized.output": "mlp"}
"""These hooks have no standard name. `placement` finds each one's module in a model; here is the branch it is in."""

_STANDARD = {
    **{f"hook_{name}": name for name in ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")},
    "hook_in": "resid_pre",
    "hook_out": "resid_post",
    "": "resid_post",
    "input": "resid_pre",
    "output": "resid_post",
    "attn.hook_z": "heads",
    "attn.o.hook_in": "heads",
    "attn.hook_v": "v",
    "attn.hook_rot_q": "q",
    "attn.hook_rot_k": "k",
    "mlp.hook_post": "neurons",
    "mlp.out.hook_in": "neurons",
}
_ALIASES = {
    "attn.hook_out": "hook_attn_out",
    "mlp.hook_out": "hook_mlp_out",
    "mlp.in.hook_out": "mlp.hook_pre",
    "ln1.hook_in": "hook_attn_in",
    "ln2.hook_in": "hook_mlp_in",
    "ln2.hook_out": "mlp.hook_in",
}
_EMBEDDINGS = ("hook_embed", "embed.hook_out", "embed_tokens", "embed_in")
_OTHER_STACK = re.compile(r"vision|visual|audio|encoder")
_IN_A_LAYER = re.compile(r"(?:.*\.)?(?:blocks?|layers?|h)[._](\d+)(?:\.(.+))?")


def hook_site(hook: Any, head: int | None = None) -> Site:
    """Return the site of a hook's or a module's name, or of anything else that `Site.parse` takes.

    Args:
        hook: Such as "blocks.8.hook_resid_pre", "transformer.h.8" or "resid_post.8".
        head: The one head that is meant, if any.
    """
    if isinstance(hook, str) and hook.removeprefix("model.") in _EMBEDDINGS:
        return Site("resid_pre", 0)
    if isinstance(hook, str) and _OTHER_STACK.search(hook):
        raise MechdxError(f"A dictionary can be spliced into a decoder alone, and {hook!r:.80} lies in another stack.")
    match = _IN_A_LAYER.fullmatch(hook) if isinstance(hook, str) else None
    if match is None or (match[2] or "").partition(".")[0] in NAMES:
        return Site.parse(hook)
    layer, rest = int(match[1]), match[2] or ""
    rest = _ALIASES.get(rest, rest)
    if rest in _STANDARD:
        return Site(_STANDARD[rest], layer, head)
    site = Site(rest if rest.rpartition(".")[2] in SIDES else f"{rest}.output", layer)
    if "hook_" in rest and site.name not in (MLP_INPUT, BEFORE_ACTIVATION, *NORM_INPUTS, *NORMALIZED):
        raise MechdxError(f"mechdx has no site for the hook {hook!r:.80}. If one holds that value, give it as `site`.")
    return site
