"""Whether a dictionary belongs where it is put, and if not, the likely cause.

No threshold on the figures tells a layer from its neighbour, since dictionaries differ more than layers do. So the
dictionary is also tried under the conventions that it may have been confused with, and compared with itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from mechdx.core.errors import MechdxError
from mechdx.core.sites import Site
from mechdx.engine.checked_model import CheckedModel
from mechdx.engine.dictionaries.coder import Coder, Convention
from mechdx.engine.dictionaries.fit import Fit, Reconstruction, Sample
from mechdx.engine.dictionaries.placement import Placement, place, subtracts_mean

_LEAST_EXPLAINED = 0.1
_LEAST_RECOVERED = 0.25
"""Of the loss that replacing the site by its mean adds, the share that the reconstruction has to win back."""
_TELLING_LOSS = 1.0
"""Nats. Where the site's mean adds less, that share is mostly noise."""
_CLEARLY_BETTER = 0.005
"""Explained variance by which another convention has to be ahead."""
_MEAN_IGNORED = 0.25
"""A dictionary ignores each token's mean if it gives back less of it than this share of its explained variance."""
_ROUNDING = 1e-4
_OTHER_NAMES = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "heads", "mlp.output")


def judge(model: CheckedModel, placement: Placement, convention: Convention) -> tuple[Fit, str | None]:
    """Return a dictionary's figures, and why it does not fit; None if it does."""
    sample = Sample(model, convention)
    coder = placement.coder
    near = _placed(model, coder, _other_conventions(model, convention, 1))
    sample.read([placement, *near.values()])
    own = sample.reconstruct(placement)
    fit = sample.fit(placement, own)
    if _is_poor(fit) or _best(sample, near, own):
        others = [*_other_conventions(model, convention, model.n_layers), *_other_sites(convention)]
        best = _best(sample, _placed(model, coder, others), own)
        return fit, _remedy(convention, *best) if best else _without_remedy(coder, convention)
    if _lacks_centring(model, placement, own):
        return fit, (
            "The likely cause is missing centring: its output has next to none of each token's mean over d_model, as "
            "if it was trained with TransformerLens's `center_writing_weights`. Load it with `centre=True`."
        )
    return fit, None


def _is_poor(fit: Fit) -> bool:
    at_stake = fit.ablated_loss - fit.loss
    loses_much = at_stake >= _TELLING_LOSS and not fit.ablated_loss - fit.spliced_loss >= _LEAST_RECOVERED * at_stake
    return loses_much or not fit.explained_variance >= _LEAST_EXPLAINED


def _other_conventions(model: CheckedModel, convention: Convention, reach: int) -> Iterator[Convention]:
    """Yield the convention with its centring switched, and in the other layers within `reach` of its own."""
    yield replace(convention, centre=not convention.centre)
    reads, writes = convention.reads, convention.writes
    own = reads.key[0]
    for layer in range(own - reach, own + reach + 1):
        if 0 <= layer < model.n_layers and layer != own:
            yield replace(convention, reads=replace(reads, layer=layer), writes=replace(writes, layer=layer))
        elif reads == writes and (reads.name, layer) in (("resid_post", -1), ("resid_pre", model.n_layers)):
            end = Site("resid_pre", 0) if layer < 0 else Site("resid_post", layer - 1)
            yield replace(convention, reads=end, writes=end)


def _other_sites(convention: Convention) -> Iterator[Convention]:
    """Yield the convention with other sites of its layer as what it reads."""
    if convention.reads == convention.writes:
        sites = (Site(name, convention.reads.layer) for name in _OTHER_NAMES)
        return (replace(convention, reads=site, writes=site) for site in sites)
    names = ("resid_mid", "mlp.hook_in.output", "ln2.hook_normalized.output")
    return (replace(convention, reads=Site(name, convention.reads.layer)) for name in names)


def _placed(model: CheckedModel, coder: Coder, conventions: Iterable[Convention]) -> dict[Convention, Placement]:
    """Return the placements of those conventions whose sites the model has, in the right width."""
    placements = {}
    for convention in conventions:
        with suppress(MechdxError):
            placements[convention] = place(model, coder, convention)
    return placements


def _best(sample: Sample, others: dict[Convention, Placement], own: Reconstruction) -> tuple[Convention, float] | None:
    """Return the convention that fits best and its explained variance, if it fits, and clearly better than `own`.

    An earlier layer may simply be easier to reconstruct. But training brings the mean error to zero at a dictionary's
    own site alone, so that has to be smaller too.
    """
    sample.read(others.values())
    better = {}
    for convention, placement in others.items():
        other = sample.reconstruct(placement)
        if not own.unexplained <= other.unexplained + _CLEARLY_BETTER and not own.offset <= other.offset:
            better[convention] = 1 - other.unexplained
    fitting = [(convention, explained) for convention, explained in better.items() if explained >= _LEAST_EXPLAINED]
    return max(fitting, key=lambda item: item[1], default=None)


def _lacks_centring(model: CheckedModel, placement: Placement, own: Reconstruction) -> bool:
    """Return whether a dictionary that is not centred ignores each token's mean, on a model whose norms do so too.

    On GPT-2 that mean is too small a part of the variance to show in the figures, and still it moves the features.
    """
    centred = place(model, placement.coder, Convention(placement.reads, placement.writes, centre=True))
    branches = model.layout["layers"][placement.reads.key[0]]["branches"].values()
    norms = [model.module.get_submodule(branch["norm"]) for branch in branches if branch["norm"]]
    if placement.centres_output or not centred.centres_input or not any(map(subtracts_mean, norms)):
        return False
    means, given_back = own.target.mean(1), own.output.mean(1)
    if means.square().mean() <= _ROUNDING**2 * own.target.square().mean():  # the model's own weights are centred
        return False
    return float(given_back @ means / (means @ means)) < _MEAN_IGNORED * (1 - own.unexplained)


def _remedy(convention: Convention, better: Convention, explained: float) -> str:
    share = f"{100 * explained:.1f}%"
    if better.centre != convention.centre:
        cause, way = ("missing", "with") if better.centre else ("needless", "without")
        return (
            f"The likely cause is {cause} centring: {way} each token's mean over d_model taken out, it explains "
            f"{share}. Load it with `centre={better.centre}`."
        )
    cause = "layer" if better.reads.name == convention.reads.name else "site"
    options = f"site='{better.reads}'" + ("" if better.reads == better.writes else f", output_site='{better.writes}'")
    return f"The likely cause is a wrong {cause}: at {better.reads} it explains {share}. Load it with `{options}`."


def _without_remedy(coder: Coder, convention: Convention) -> str:
    if coder.expects_scaling:
        return (
            "The likely cause is its scale: it was trained on activations times a constant, which its configuration "
            "calls 'expected_average_only_in', and which was not folded into its weights."
        )
    trained = f" It says that it was trained on {convention.model_name}." if convention.model_name else ""
    return (
        "No other layer, site or centring helps, so the likely cause is that it belongs to another model, or was "
        f"hardly trained.{trained}"
    )
