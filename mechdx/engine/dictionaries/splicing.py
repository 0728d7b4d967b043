"""`Splice`: a twin of a model that has dictionaries' features among its sites."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

from mechdx.core.edits import Splice, StoredDictionary
from mechdx.core.errors import MechdxError, require_extra
from mechdx.core.notices import get_logger
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.dictionaries.dictionary import Dictionary
from mechdx.engine.dictionaries.fit import Fit
from mechdx.engine.dictionaries.loading import load_dictionary
from mechdx.engine.dictionaries.misfit import judge
from mechdx.engine.dictionaries.placement import Placement, place, unedited

M = TypeVar("M", bound=CheckedModel)

_WEAK = 0.5

logger = get_logger(__name__)


def dictionaries_of(model: CheckedModel) -> dict[int, Dictionary]:
    """Return a model's spliced dictionaries by layer."""
    spliced = {edit.dictionary.layer: edit.dictionary for edit in model.edits if isinstance(edit, Splice)}
    return dict(sorted(spliced.items()))


def with_dictionaries(model: M, splices: Sequence[Splice]) -> M:
    """Return a twin of the model with these dictionaries spliced in, or raise if one does not fit."""
    if not splices:
        return model
    plain = unedited(model)
    twin = copy(model)
    spliced = dict(model.layout.get("dictionaries", {}))
    for splice in splices:
        dictionary = _loaded(splice.dictionary)
        if other := dictionaries_of(twin).get(dictionary.layer):
            if other.stored.digest == dictionary.stored.digest:
                continue
            raise MechdxError(
                f"Layer {other.layer} has the dictionary at {other.site} already, and `features.{other.layer}` can "
                "name only one. Splice each into a model of its own. Or, as resid_post of one layer is resid_pre of "
                "the next, load a residual dictionary with that `site`."
            )
        placement = place(plain, dictionary.coder, dictionary.convention)
        fit = _checked_fit(plain, dictionary, placement) if splice.check else None
        spliced[dictionary.layer] = placement.spliced(fit.active_features if fit else None)
        twin.edits = (*twin.edits, replace(splice, dictionary=dictionary))
        twin.caveats = (*twin.caveats, *_caveats(plain, dictionary, fit))
    spliced = dict(sorted(spliced.items()))
    twin.layout = {**model.layout, "dictionaries": spliced}
    if not model.edits:
        twin.name = f"{model.name} (edited)"
    checked = copy(plain)
    checked.layout = {**plain.live.opened.layout, "dictionaries": spliced}
    twin.checks = model.checks.spliced(checked, [one.stored.digest for one in dictionaries_of(twin).values()])
    return twin


def _loaded(given: Dictionary | StoredDictionary) -> Dictionary:
    """Return the dictionary, loaded again if a file of edits has only named it."""
    if isinstance(given, Dictionary):
        return given
    require_extra("sae", "A stored `Splice`", "sae_lens")
    dictionary = load_dictionary(**(given.arguments or {}))
    if dictionary.stored.digest != given.digest:
        raise MechdxError(
            f"{dictionary.name} is not the dictionary that these edits were saved with: its weights or its "
            "configuration have changed, so its features may mean something else."
        )
    return dictionary


def _checked_fit(model: CheckedModel, dictionary: Dictionary, placement: Placement) -> Fit:
    """Return the dictionary's figures, or raise if it does not fit. They are measured and reported once a model."""
    verdicts: dict[Any, tuple[Fit, str | None]] = model.live.opened.proofs.setdefault("fits", {})
    key = (model.setup, dictionary.stored.digest)
    if key not in verdicts:
        verdicts[key] = fit, cause = judge(model, placement, dictionary.convention)
        if cause is None:
            logger.info("%r on %s: %s.", dictionary, model.name, fit)
    fit, cause = verdicts[key]
    if cause is not None:
        raise MechdxError(
            f"{dictionary!r} does not fit {model.name}: {fit}. {cause} If you know that it belongs here, as one for "
            "another kind of text may, use `Splice(dictionary, check=False)`."
        )
    return fit


def _caveats(model: CheckedModel, dictionary: Dictionary, fit: Fit | None) -> list[str]:
    caveats = []
    if fit is None:
        caveats.append(f"The fit of the dictionary at {dictionary.site} was not checked.")
    elif fit.explained_variance < _WEAK:
        caveats.append(
            f"The dictionary at {dictionary.site} explains only {fit.explained_variance:.0%} of the variance. The rest "
            "is in the error term, which no feature shows."
        )
    if dictionary.convention.start_token and not model.chat and not model.encoder.tokenizer("").input_ids:
        caveats.append(
            f"The dictionary at {dictionary.site} was trained on texts that begin with a start token, which this "
            "tokenizer does not add. Unless a prompt begins with it, the features of its first token mean little."
        )
    return caveats
