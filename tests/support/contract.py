"""What every analyzer and every runtime must do. The conformance, runtime and live suites all call these."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechdx
from mechdx.testing import check_result
from tests.support import tiny
from tests.support.helpers import analyze, options_among
from tests.support.patching import UNEQUAL

WHITE_BOX = [one for one in mechdx.list_analyzers() if one.requires - {"generate", "logprobs", "tool_calls"}]
TEXT_ANALYZERS, MEDIA_ANALYZERS = (
    pytest.mark.parametrize("analyzer", some, ids=lambda analyzer: analyzer.key)
    for some in ([one for one in WHITE_BOX if bool(one.requires_modalities) == on] for on in (False, True))
)
PICTURED = mechdx.Case("a cat?", "Yes", "No", image=tiny.picture())
CLOSE = {"atol": 1e-3, "rtol": 1e-4, "check_device": False}


def quick(analyzer):
    """The defaults, but for fewer repeats of the same steps; and no effect of a random model counts as weak."""
    fewer = {"min_effect": 0, "ig_steps": 2, "sizes": 30, "max_new_tokens": 3, "n_random": 1}
    fewer |= {"doses": [1], "neutral_text": [tiny.CASES[0].prompt]}
    fewer |= {"train_steps": 2, "n_tokens": 32, "n_shuffles": 20, "decode": True, "beams": 2, "candidates": 2}
    return options_among(analyzer, fewer)


def enough(analyzer, cases):
    """The cases; or, for an analyzer that needs classes of them, ten labelled variants with media of their own.

    They differ at the end: a recurrent layer forgets an early difference, and ranks of equal states are rounding noise.
    """
    variants = []
    for index in range(10):
        case = cases[index % len(cases)]
        media = {name: _dimmed(getattr(case, name), 1 - index / 20) for name in case.modalities - {"text"}}
        variants.append(
            dataclasses.replace(case, prompt=f"{case.prompt} {index}", corrupted=None, label=index < 5, **media)
        )
    return variants if analyzer.why_not(None, cases) and not analyzer.why_not(None, variants) else cases


def _dimmed(medium, factor):
    return (np.asarray(medium) * factor).astype(np.asarray(medium).dtype)


def assert_same_on(model, reference, analyzer, cases, tmp_path):
    ours = assert_contract(analyzer, model, cases, tmp_path)
    assert_same_result(ours, analyzer(**quick(analyzer)).run(reference, enough(analyzer, cases), progress=False))


def assert_contract(analyzer, model, cases, tmp_path):
    assert getattr(mechdx.analyzers, analyzer.__name__) is mechdx.registry.analyzers.get(analyzer.key)
    cases = enough(analyzer, cases)
    if reason := analyzer.why_not(model, cases):
        pytest.skip(reason)
    result = analyzer(**quick(analyzer)).run(model, cases, progress=False)
    assert set(result.table["status"]) == {"ok"}, result.finding
    check_result(analyzer(**quick(analyzer)), result, tmp_path)
    assert result.about["model"]["backend"] == model.backend
    assert "resid_pre" in {check.name.split()[0] for check in result.checks if check.passed}
    if "layers_seen" in result.summary and {one["kind"] for one in model.layout["layers"]} - {"softmax", "mlp"}:
        assert any(caveat.startswith("The stack is hybrid") for caveat in result.caveats)
    return result


def assert_same_result(ours, reference):
    assert ours.arrays.keys() == reference.arrays.keys()
    assert ours.summary.get("layers_seen") == reference.summary.get("layers_seen")
    # A rank moves by a whole step with the last digit of a logit.
    names = [name for name, array in reference.arrays.items() if array.dtype.kind == "f" and "rank" not in name]
    if "effect" in names:  # the ends of a ratio's interval divide by resampled effects, which can be all but zero
        names = [name for name in names if not name.endswith(("_low", "_high"))]
    assert names
    for name in names:
        values = (one.arrays[name].values for one in (ours, reference))
        assert_close(*values, equal_nan=True, **CLOSE, msg=lambda said, name=name: f"{name}: {said}")


SITE_MAPS = {
    "keys and patterns": ("causal_trace", {"sites": ["1.1.k", "1.2.pattern", "q.1", "v.3"], "by": "position"}),
    "neurons": ("attribution_patching", {"component": "neurons", "confirm": 2, "ig_steps": 2}),
    "means": ("causal_trace", {"sites": ["neurons.0.5", "resid_post.1"], "ablation": "mean", "by": "all"}),
    "zeros": ("attribution_patching", {"component": "head", "ablation": "zero", "confirm": 2}),
}
"""Runs that between them take each kind of site and of donor."""


def assert_same_site_maps(model, reference, names=SITE_MAPS):
    for key, options in map(SITE_MAPS.get, names):
        ours, theirs = (analyze(key, one, tiny.WIDE, **options) for one in (model, reference))
        assert ours.summary["n_ok"] == 2, ours.finding
        assert_same_result(ours, theirs)


def read_and_edit(m, prompts, layer, names):
    """Each name's value in a ragged batch, and the logits once every one of them has been halved in turn."""
    with m.trace(prompts):
        values = {}.save()
        for name in names:
            values[name] = getattr(m.layers[layer], name).clone()
            getattr(m.layers[layer], name)[:, 1:] *= 0.5
        m.layers[-1].mlp_out = m.layers[-1].mlp_out + 0.25
        values["lens"] = m.unembed(m.layers[-1].resid_post)
        values["logits"] = m.logits
    return values


def assert_same_traces(model, reference, prompts, layer, leave_out=()):
    """The second prompt is the shorter; what lies at its padding is each runtime's own business."""
    m, plain = mechdx.patch(model), mechdx.patch(reference)
    assert m.layers[layer].names == plain.layers[layer].names
    names = [name for name in plain.layers[layer].names if name not in leave_out]
    ours, theirs = (read_and_edit(one, prompts, layer, names) for one in (m, plain))
    for name, value in theirs.items():
        assert_close(ours[name][0], value[0], **CLOSE, msg=lambda said, name=name: f"{name}: {said}")
    assert_close(ours["logits"][1, -1], theirs["logits"][1, -1], **CLOSE)
    assert_close(m.unembed(ours["resid_post"][0]), plain.unembed(theirs["resid_post"][0]), **CLOSE)

    written = []
    for one in (m, plain):
        with one.generate(prompts, max_new_tokens=3, min_new_tokens=3, do_sample=False) as tracer:
            steps = [].save()
            for step in tracer.iter[:3]:
                one.layers[layer].heads[:, :, step] *= -2
                steps.append(one.layers[-1].resid_post[:, -1])
            ids = tracer.result.save()
        written.append((torch.stack(steps), ids, one.generate(prompts[0], max_new_tokens=2, do_sample=False)))
    assert_close(*written, **CLOSE)


def assert_same_paths(model, reference):
    """Chosen senders, positions and MLP receivers; and a given circuit, on prompts of equal and of unequal length."""
    senders = ["0.1", "mlp_out.0", "neurons.1.5"]
    for key, options in [
        ("path_patching", {"senders": senders}),
        ("path_patching", {"senders": senders, "receivers": ["mlp_out.2", "neurons.3.7", "3.1.v"], "at": "source"}),
        ("circuit", {"nodes": ["0.1", "1.0", "3.1", "mlp 0"], "ig_steps": 2}),
    ]:
        cases = [*tiny.WIDE, UNEQUAL] if key == "circuit" else tiny.WIDE
        assert_same_result(*(analyze(key, one, cases, **options) for one in (model, reference)))


def _edited_outputs(model):
    vector = torch.linspace(-1, 1, 32)
    edited = model.edited(
        mechdx.Ablate("1.1", "mean", tiny.CASES),
        mechdx.Scale("k.3.0", -1, on="prompt"),
        mechdx.Add("resid_pre.2", vector, on="generated"),
        mechdx.Project("mlp_out", torch.stack([vector, vector.square()])),
        mechdx.LowRank("attn_out.2", vector[None] / 8, vector.cos()[None]),
        mechdx.Apply("heads.3.2", lambda x: x.relu() * vector[8].to(x), at=[1, -2]),
    )
    m, prompt = mechdx.patch(edited), tiny.SHORT.prompt
    with m.trace(prompt):
        for layer in m.layers:
            layer.edit_attention([1, 2], weight=0.25)
        logits = m.logits.save()
    options = {"max_new_tokens": 4, "do_sample": False}
    with m.generate(prompt, **options) as tracer:
        ids = tracer.result.save()
    at_span = model.edited(mechdx.Add("resid_pre.1", vector, at="it"))
    return [
        logits,
        ids,
        mechdx.activations(at_span, [mechdx.Case(prompt, spans={"it": "Tom and"})], "3.1", progress=False).values,
        m.generate(prompt, **options),
        mechdx.activations(edited, tiny.CASES, "3.1", progress=False).values,
        analyze("path_patching", edited, tiny.WIDE, receivers=["3.0.q", "3.2.k", "3.1.v"]).arrays["patched"].values,
        analyze("attention_sensitivity", edited, tiny.WIDE, mode="pai").arrays["edited"].values,
    ]


def assert_same_edits(model, reference):
    assert_close(_edited_outputs(model), _edited_outputs(reference), equal_nan=True, **CLOSE)
