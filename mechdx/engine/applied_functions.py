"""The functions of `Apply` edits: their trial before use, and the analyses that cannot follow a part through one."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from mechdx.core.edits import Apply
from mechdx.core.errors import MechdxError, first_line
from mechdx.core.sites import RESIDUALS, Site
from mechdx.engine.model_sites import sites_in

if TYPE_CHECKING:
    from mechdx.engine.checked_model import CheckedModel

SUMS = ("attn_out", *RESIDUALS)
"""The names whose value is a sum of what several heads or layers have written."""


def try_functions(model: CheckedModel, edits: Sequence[Apply]) -> None:
    """Raise if a user's function cannot be an edit. It is tried where it will run, on its site's own values."""
    from mechdx.engine.worker.checks.functions import objections

    tried = [(edit, site) for edit in edits for site in sites_in(model, edit.site)]
    if not tried:
        return
    functions = [(site.key, site.index, edit.function) for edit, site in tried]
    try:
        reasons = model.execute(objections, model.inputs([model.example]), functions)
    except Exception as error:  # what the function itself raises comes back as a reason
        if isinstance(error, MechdxError) or not model.remote:
            raise
        raise MechdxError(
            f"The function of `Apply` could not be sent to NDIF ({first_line(error)}). It travels with all that it "
            "uses, so let it use only torch, numbers and tensors."
        ) from error
    for (_, site), reason in zip(tried, reasons, strict=True):
        if reason:
            raise MechdxError(f"At {site}, {reason}.")


def function_on_sums(model: CheckedModel, names: Collection[str] = SUMS) -> str | None:
    """Return the name of an edit at one of these names past which the residual is no sum of parts; or None.

    That is an `Apply`, or an edit of the features that are written there. One at a module counts too, since a module's
    value may be any of them.
    """
    layout = model.layout
    for layer, dictionary in layout.get("dictionaries", {}).items():
        written = Site(dictionary["writes"], layer)
        if (layer, "features") in layout["edits"] and (written.name in names or written.is_module):
            return f"the edit of the features of {written}"
    for edit in model.edits:
        if isinstance(edit, Apply) and (edit.site.name in names or edit.site.is_module):
            return f"the `Apply` at {edit.site}"
    return None


def require_sums(model: CheckedModel, names: Collection[str] = SUMS) -> None:
    """Refuse a model whose residual is no sum of parts, or has a user's function on it, where parts are followed."""
    if "streams" in model.layout["layers"][0]["sites"]["resid_pre"]:
        raise MechdxError(
            "This analysis follows each head's own part of the residual, and this model mixes several residual "
            "streams by weights that depend on all the parts. Use `causal_trace` or `attribution_patching`."
        )
    if edit := function_on_sums(model, names):
        raise MechdxError(
            f"This analysis follows each head's own part of the residual, and {edit} is a "
            "function of a sum of such parts, which cannot be divided among them. Use `causal_trace` or "
            "`attribution_patching`; or `Scale`, `Add`, `Project`, `LowRank` or `Ablate` at the site itself."
        )
