"""The native-logit check: each path must reproduce the model's own logits, and must be able to change them.

A verdict is {passed, difference, tolerance, detail}.
"""

from __future__ import annotations

from typing import Any

import torch

from mechdx.engine.graph import Spec
from mechdx.engine.graph.executor import apply, decoder_inputs, forward, model_inputs
from mechdx.engine.graph.runs import noise_action
from mechdx.engine.graph.sites import unembed
from mechdx.engine.graph.sweep import SHORTCUTS, difference, sweep

_COMPARED = 4
"""Final positions whose logits are compared, over the whole vocabulary."""
_LOOSEST = 0.1
"""However much a model's own rounding moves it, no larger difference passes."""


def verify(root: Any, layout: Spec, probe: list[Spec], wanted: list[str], settings: Spec) -> dict[str, Spec]:
    """Verdicts on what is `wanted`: standard names, "unembed", and "sweep:NAME" for the shortcuts at that name.

    `probe` holds two inputs that differ in a token. The verdict on a shortcut is named "SHORTCUT:NAME".
    """
    native = apply(root, _native, root, layout, probe[0])
    verdicts = {"decoder_entry": _attempt(_check_entry, root, layout, probe[0], native, settings["tolerance"])}
    plan = verdicts["decoder_entry"].pop("plan", None) or {"entry": "model", "inputs": probe[0], "scored": _COMPARED}
    if settings["half"]:
        settings = {**settings, "tolerance": _calibrated(root, layout, plan, settings["tolerance"])}
    tolerance = settings["tolerance"]
    for name in wanted:
        if name == "unembed":
            verdicts[name] = _attempt(_check_unembed, root, layout, plan, native, tolerance)
        elif not name.startswith("sweep:"):
            verdicts[name] = _attempt(_check_name, root, layout, plan, native, name, tolerance)
        elif verdicts.get(name[6:], {"passed": True})["passed"] and verdicts["decoder_entry"]["passed"]:
            found = _check_shortcuts(root, layout, _probe_case(layout, probe, name[6:], native), settings)
            verdicts.update({f"{shortcut}:{name[6:]}": verdict for shortcut, verdict in found.items()})
    return {name: {"tolerance": tolerance, **verdict} for name, verdict in verdicts.items()}


def _calibrated(root: Any, layout: Spec, plan: Spec, floor: float) -> float:
    """In half precision, two correct orders of arithmetic can differ by several percent after many layers.

    So the tolerance is three times what this model's output moves when its embeddings move in their last place.
    """
    plain = forward(root, layout, plan)
    gaps = [floor / 3]
    for seed in range(2):
        nudge = {**noise_action(root, layout, plan, {"seed": seed}), "row": 0}
        nudged = forward(root, layout, {**plan, "actions": {(0, "resid_pre"): [nudge]}})
        gaps += [float(difference(nudged[name], plain[name])) for name in ("logits", "hidden") if name in plain]
    return min(3 * max(gaps), _LOOSEST)


def verify_padding(root: Any, layout: Spec, alone: Spec, padded: Spec, settings: Spec) -> Spec:
    """Whether the first row of `padded` gives the logits that it gives `alone`."""
    native = apply(root, _native, root, layout, alone)
    plan = {"entry": "model", "inputs": padded, "scored": native.shape[1]}
    tolerance = settings["tolerance"]
    return {"tolerance": tolerance, **_attempt(_check_padding, root, layout, plan, native, tolerance)}


def _check_padding(root: Any, layout: Spec, plan: Spec, native: torch.Tensor, tolerance: float) -> Spec:
    gap = difference(forward(root, layout, plan)["logits"][:1], native)
    return _compare(gap, tolerance, "a padded prompt", "the logits that it has alone")


def _native(root: Any, layout: Spec, inputs: Spec) -> torch.Tensor:
    """The plain transformers forward: called from inside a trace, a module runs with nnsight switched off."""
    moved = {
        name: value.to(root.device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()
    }
    logits: torch.Tensor = root(**model_inputs(layout, moved, _COMPARED))["logits"][:, -_COMPARED:]
    return logits


def _attempt(check: Any, *args: Any) -> Spec:
    try:
        verdict: Spec = check(*args)
    except (MemoryError, torch.OutOfMemoryError):
        raise  # says nothing about the path, so it must not be remembered as a verdict
    except Exception as error:
        said = (str(error).strip().splitlines() or [""])[0][:200]
        return {"passed": False, "difference": None, "detail": f"it cannot run ({type(error).__name__}: {said})"}
    return verdict


def _compare(gap: Any, tolerance: float, subject: str, reference: str = "the native logits") -> Spec:
    passed = float(gap) <= tolerance
    verb = "reproduces" if passed else "does not reproduce"
    return {"passed": passed, "difference": float(gap), "detail": f"{subject} {verb} {reference}"}


def _check_entry(root: Any, layout: Spec, inputs: Spec, native: torch.Tensor, tolerance: float) -> Spec:
    plan = {"entry": "decoder", "inputs": decoder_inputs(root, layout, inputs), "scored": _COMPARED}
    gap = difference(forward(root, layout, plan)["logits"], native)
    verdict = _compare(gap, tolerance, "entering at the decoder")
    return {**verdict, "plan": plan} if verdict["passed"] else verdict


def _check_unembed(root: Any, layout: Spec, plan: Spec, native: torch.Tensor, tolerance: float) -> Spec:
    last = (len(layout["layers"]) - 1, "resid_post")
    residual = _read(root, layout, plan, [last])[last][:, -_COMPARED:]
    gap = difference(apply(root, unembed_residual, root, layout, residual), native)
    return _compare(gap, tolerance, "unembedding the last residual")


def unembed_residual(root: Any, layout: Spec, residual: torch.Tensor) -> torch.Tensor:
    return unembed(root, layout, root.get(layout["final_norm"])(residual))


def _read(root: Any, layout: Spec, plan: Spec, sites: list[tuple[int, str]]) -> dict[tuple[int, str], torch.Tensor]:
    actions = {site: [{"op": "read"}] for site in sites}
    reads: dict[tuple[int, str], torch.Tensor] = forward(root, layout, {**plan, "actions": actions, "scored": 0})[
        "reads"
    ]
    return reads


def _check_name(root: Any, layout: Spec, plan: Spec, native: torch.Tensor, name: str, tolerance: float) -> Spec:
    """Two passes, whatever the depth: one with edits that change nothing, one with edits that must be felt."""
    depth = len(layout["layers"])
    layers = [index for index, layer in enumerate(layout["layers"]) if name in layer["sites"]]
    if not layers:
        return {"passed": False, "difference": None, "detail": "no layer of this model has it"}
    watched = _with_witnesses(layout)
    actions = {(index, "resid_pre"): [{"op": "read"}] for index in range(depth)}
    for index in layers:
        for witness in _witnesses(name, watched["layers"][index]):
            actions[index, witness] = [{"op": "read"}]
        actions.setdefault((index, name), []).append({"op": "touch"})
    quiet = forward(root, watched, {**plan, "actions": actions})
    verdict = _compare(difference(quiet["logits"], native), tolerance, "an edit that changes nothing")
    if not verdict["passed"]:
        return verdict
    for index in layers:
        gap, claim = _meaning(name, {site: value for (at, site), value in quiet["reads"].items() if at == index})
        if not gap <= tolerance:
            return {"passed": False, "difference": gap, "detail": f"in layer {index}, {claim}"}
    if dead := _dead_layers(root, layout, plan, quiet, name, layers):
        where = f"layer {dead[0]}" + (f" and {len(dead) - 1} more" if dead[1:] else "")
        return {
            "passed": False,
            "difference": 0.0,
            "detail": f"an edit that must change the logits does not, in {where}",
        }
    return {**verdict, "detail": f"{verdict['detail']}, and a real edit is felt in each of {len(layers)} layers"}


def _with_witnesses(layout: Spec) -> Spec:
    """The layout with more names to read: the outputs of the attention call, the heads' projection and the mixer."""
    layers = []
    for layer in layout["layers"]:
        sites = {}
        for name, site in layer["sites"].items():
            sites[name] = site
            if name == "pattern":
                sites["attended"] = {**site, "name": "attended", "at": "output"}
            if name == "heads":
                sites["projected"] = {"name": "projected", "path": site["path"], "at": "output"}
                sites["mixed"] = {"name": "mixed", "path": layer["mixer"], "at": "output"}
        layers.append({**layer, "sites": sites})
    return {**layout, "layers": layers}


def _witnesses(name: str, layer: Spec) -> list[str]:
    if name in ("attn_out", "mlp_out"):
        return [other for other in ("attn_out", "mlp_out", "resid_post") if other in layer["sites"]]
    wanted = {"heads": ["attended", "heads", "projected", "mixed"], "pattern": ["mixed"]}.get(name, [])
    return [other for other in wanted if other in layer["sites"]]


def _meaning(name: str, reads: dict[str, torch.Tensor]) -> tuple[float, str]:
    """How far one layer is from an identity that holds if the name means what it should, and what fails if not."""
    if name in ("attn_out", "mlp_out"):
        total = sum(reads[part].float() for part in ("resid_pre", "attn_out", "mlp_out") if part in reads)
        gap = difference(torch.as_tensor(total), reads["resid_post"])
        return float(gap), "resid_pre + attn_out + mlp_out is not resid_post"
    if name == "heads" and reads.get("attended", reads["heads"]).shape[2] != reads["heads"].shape[2]:
        return 1.0, "the attention call has another number of heads"
    if name == "heads":
        gap = difference(reads["projected"], reads["mixed"])
        return float(gap), "the projection of the heads is not what the attention module returns"
    return 0.0, ""


def _dead_layers(root: Any, layout: Spec, plan: Spec, quiet: Spec, name: str, layers: list[int]) -> list[int]:
    """Disturb every layer in one pass. Each is judged by what the next one receives, which is then put right."""
    actions: dict[tuple[int, str], list[Spec]] = {}
    for index in range(1, len(layout["layers"])):
        value = quiet["reads"][index, "resid_pre"][0]
        restore = {"op": "copy", "row": 0, "ranges": [(0, len(value))], "value": value}
        actions[index, "resid_pre"] = [{"op": "read"}, restore]
    for index in layers:
        actions.setdefault((index, name), []).append({"op": "disturb"})
    loud = forward(root, layout, {**plan, "actions": actions})
    dead = []
    for index in layers:
        before, after = (
            out["reads"].get((index + 1, "resid_pre"), out.get("hidden", out["logits"])) for out in (quiet, loud)
        )
        mixed = quiet["reads"].get((index, "mixed"))
        silenced = mixed is not None and bool((mixed == mixed[:, :1]).all())  # its projection has been zeroed
        # Rounding leaves most values as they were, or moves them by a unit in the last place.
        moved = (after.float() - before.float()).abs() > 8 * torch.finfo(before.dtype).eps * before.float().abs()
        if not silenced and not (moved.any() and float(difference(after, before)) > 1e-5):
            dead.append(index)
    return dead


def _probe_case(layout: Spec, probe: list[Spec], name: str, native: torch.Tensor) -> Spec:
    """Real patches at several depths and cuts, into two runs of different tokens, with suffixes of many and of one."""
    length, vocabulary = probe[0]["input_ids"].shape[1], native.shape[-1]
    layers = [index for index, layer in enumerate(layout["layers"]) if name in layer["sites"]]
    early, late, head = length // 3, max(length - 3, 0), 0 if name == "heads" else None
    places = [
        (layers[0], early, length),
        (layers[len(layers) // 2], early, early + 1),
        (layers[-1], early, length),
        (layers[len(layers) // 3], late, length),
        (layers[len(layers) // 2], length - 1, length),
    ]
    variants = [[{"layer": layer, "site": name, "ranges": [(a, b)], "head": head}] for layer, a, b in places]
    noise = {"positions": list(range(early, length)), "seed": 0, "scale": 1.0, "std": None}
    tokens = [*native[0, -1].topk(min(8, vocabulary)).indices.tolist(), *range(0, vocabulary, -(-vocabulary // 56))]
    return {
        "inputs": probe,
        "runs": [{"input": 0}, {"input": 0, "noise": noise}, {"input": 1}],
        "score": {"metric": "logits", "scored": 1, "for": tokens, "against": []},
        "trials": [{"base": 1, "donor": 0, "variants": variants}, {"base": 2, "donor": 1, "variants": variants[1:4:2]}],
    }


def _check_shortcuts(root: Any, layout: Spec, case: Spec, settings: Spec) -> dict[str, Spec]:
    """All at once; if that fails, one more at a time, keeping those that pass."""
    whole = _scores(sweep(root, layout, [case], {**settings, "shortcuts": ["decoder_entry"]}))
    together = _attempt(_check_sweep, root, layout, case, {**settings, "shortcuts": list(SHORTCUTS)}, whole)
    kept, verdicts = ["decoder_entry"], {}
    for name in SHORTCUTS[1:]:
        trying = {**settings, "shortcuts": [*kept, name]}
        verdicts[name] = together if together["passed"] else _attempt(_check_sweep, root, layout, case, trying, whole)
        kept += [name] if verdicts[name]["passed"] else []
    return verdicts


def _check_sweep(root: Any, layout: Spec, case: Spec, settings: Spec, whole: torch.Tensor) -> Spec:
    out = sweep(root, layout, [case], settings)
    gap = torch.tensor([float(difference(_scores(out), whole)), out["drift"] or 0.0]).max()
    return _compare(gap, settings["tolerance"], "the shortened pass", "the logits of whole passes, patched and not")


def _scores(out: Spec) -> torch.Tensor:
    case = out["cases"][0]
    return torch.tensor(case["runs"] + [scores for trial in case["trials"] for scores in trial])
