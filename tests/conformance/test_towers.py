"""The towers of every multimodal family, against plain hooks on modules that are named by hand."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import pytest
import torch

import mechdx
from mechdx.core.errors import MechdxError
from mechdx.engine.probe_inputs import stock_case
from mechdx.engine.worker.executor import forward
from tests.support.families import FAMILIES
from tests.support.stack_oracle import patched_logits

pytestmark = pytest.mark.slow

QWEN = ("model.visual.blocks", "attn.proj")
SIGLIP = ("model.vision_tower.encoder.layers", "self_attn.out_proj")
VISION = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_vl", "glm4v", "glm4v_moe"), QWEN),
    **dict.fromkeys(("qwen2_5_omni", "qwen3_omni_moe"), QWEN),
    **dict.fromkeys(("llava", "gemma3"), SIGLIP),
    "llama4": ("vision_model.model.layers", "self_attn.o_proj"),
    "instructblip": ("vision_model.encoder.layers", "self_attn.projection"),
    "smolvlm": ("model.vision_model.encoder.layers", "self_attn.out_proj"),
    "gemma4": ("model.vision_tower.encoder.layers", "self_attn.o_proj"),
    "nemotron_h_omni": ("vision_model.encoder.layer", "attention.o_proj"),
}
AUDIO = {
    **dict.fromkeys(
        ("qwen2_audio", "qwen2_5_omni", "qwen3_omni_moe"), ("model.audio_tower.layers", "self_attn.out_proj")
    ),
    "gemma4": ("model.audio_tower.layers", "self_attn.post"),
    "nemotron_h_omni": ("audio_tower.layers", "self_attn.o_proj"),
}
"""The list of a tower's layers, and the projection of a layer's two heads."""
TOWERS = [(name, medium) for name, family in FAMILIES.items() for medium in family.media if name != "gemma4_unified"]


@lru_cache(maxsize=1)
def loaded(name):
    module, processor = FAMILIES[name].build()
    twin, _ = FAMILIES[name].build()
    return mechdx.load(module, tokenizer=processor), getattr(twin, "thinker", twin)


def pair_of(medium):
    """Return a case, and the case of its corrupted side."""
    case = replace(stock_case(medium), expected="Mary", foil="John", response="So")
    if medium == "audio":
        case = replace(case, audio=(np.tile(case.audio[0], 3), 16_000))
        other = (np.sin(np.arange(48_000) ** 1.1 / 9) / 3, 16_000)
    else:
        other = 255 - getattr(case, medium)[..., ::-1, :]
    return replace(case, **{f"corrupted_{medium}": other}), replace(case, **{medium: other})


def first_region(grids):
    """Return the positions in the first quarter of a sound, the first of two frames, or the top left of a picture."""
    grid = grids[0]
    if grid.boxes is None:
        return grid.positions.ravel()[grid.seconds @ [0.45, 0.55] < grid.seconds.min() + np.ptp(grid.seconds) / 4]
    if len(grid.positions) > 1:
        return grid.positions[0].ravel()
    edges = np.concatenate([grid.boxes.reshape(-1, 4) for grid in grids])
    middle = (edges.min(0)[:2] + edges.max(0)[2:]) / 2
    is_first = (0.45 * edges[:, :2] + 0.55 * edges[:, 2:] < middle).all(1)
    return np.concatenate([grid.positions.ravel() for grid in grids])[is_first]


@pytest.mark.parametrize(("name", "medium"), TOWERS)
def test_a_tower_agrees_with_hooks(name, medium):
    model, twin = loaded(name)
    layers, projection = (AUDIO if medium == "audio" else VISION)[name]
    stack = "audio" if medium == "audio" else "vision"
    cases = pair_of(medium)
    sides = [model.inputs([model.encoder.encode_case(case)]) for case in cases]
    mary, john = model.encoder.tokenizer.encode(" Mary John", add_special_tokens=False)

    def traced(**options):
        result = mechdx.run("causal_trace", model, cases[:1], stack=stack, min_effect=0, progress=False, **options)
        assert result.summary["n_ok"], result.finding
        failed = {check.name.split()[0] for check in result.checks if not check.passed}
        assert failed <= {"reuse_prefix"}, result.caveats
        patched = result.arrays["patched"].values[0]
        assert np.abs(patched - result.summary["corrupted"]).max() > 1e-3
        return patched

    def by_hooks(path, layer, **part):
        logits = patched_logits(twin, (path, "input"), layer, *sides, **part)[0, -1]
        return pytest.approx(float(logits[mary] - logits[john]), abs=1e-4)

    by_region = traced(grid=2)
    tower = model.stack(stack)
    grids = tower.encoder.grids(tower.encoder.encode_case(cases[0]), medium)
    first = first_region(grids)
    for layer, patched in enumerate(by_region[:, 0]):
        assert patched == by_hooks(layers + ".{}", layer, positions=first)

    by_head = traced(component="heads")
    for layer in (0, len(by_head) - 1):
        assert by_head[layer, 1] == by_hooks(f"{layers}.{{}}.{projection}", layer, unit=1, n_units=2)


@pytest.mark.parametrize(("name", "medium"), [tower for tower in TOWERS if tower[1] != "audio"])
def test_a_towers_grid_has_the_patch_that_a_spot_changes(name, medium):
    model, twin = loaded(name)
    case = stock_case(medium)
    spotted = getattr(case, medium).copy()
    spotted[..., 41:47, 25:31, :] ^= 128
    sides = [model.inputs([model.encoder.encode_case(one)]) for one in (case, replace(case, **{medium: spotted}))]
    seen = []
    first_layer = twin.get_submodule(f"{VISION[name][0]}.0")

    def keep(_, args, kwargs):
        seen.append([*args, *kwargs.values()][0].flatten(0, -2))

    with torch.no_grad(), first_layer.register_forward_pre_hook(keep, with_kwargs=True):
        for side in sides:
            twin(**side)
    moved = int((seen[0] - seen[1]).norm(dim=-1).argmax())
    tower = model.stack("vision")
    grids = tower.encoder.grids(tower.encoder.encode_case(case), medium)
    (box,) = [grid.boxes[row, column] for grid in grids for _, row, column in np.argwhere(grid.positions == moved)]
    left, top, right, bottom = box * [96, 64, 96, 64]
    assert left < 31 and right > 25 and top < 47 and bottom > 41


@pytest.mark.parametrize(
    ("name", "medium"),
    [("qwen2_5_vl", "image"), ("smolvlm", "image"), ("qwen2_5_vl", "video"), ("qwen2_audio", "audio")],
)
def test_a_change_late_in_the_second_item_is_found_there(name, medium):
    random = np.random.default_rng(0)
    if medium == "audio":
        first, second = (random.uniform(-0.3, 0.3, length) for length in (16_000, 32_000))
        changed = np.where(abs(np.arange(32_000) - 28_000) < 1000, second / 9, second)
    else:
        frames = (4,) * (medium == "video")
        first, second = (random.integers(0, 256, (*frames, *size, 3), np.uint8) for size in ((64, 64), (64, 96)))
        changed = second.copy()
        changed[(*[slice(2, None)] * len(frames), slice(-12, None), slice(-12, None))] = 0
    media = {medium: [first, second], f"corrupted_{medium}": [first, changed]}
    case = mechdx.Case("Look", "Mary", "John", response="So", **media)
    stack = "audio" if medium == "audio" else "vision"
    result = mechdx.run("causal_trace", loaded(name)[0], [case], stack=stack, grid=2, layers=[0], min_effect=0)
    part = {"image": "bottom right region", "video": "stretch 2 of 2", "audio": "stretch 4 of 4"}[medium]
    assert result.arrays["recovery"].sel(span=f"{part} of {medium} 2").item() == pytest.approx(1, abs=1e-2)
    assert result.plot("overlay")


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_a_pass_that_joins_late_still_feeds_the_decoder_its_earlier_layers(name):
    tower = loaded(name)[0].stack("vision")
    plan = {"entry": "stack", "inputs": tower.inputs([tower.example]), "scored": 1}
    whole = tower.execute(forward, {**plan, "actions": {(3, "resid_pre"): [{"op": "read"}]}})
    joined = tower.execute(forward, {**plan, "joins": {3: list(whole["reads"][3, "resid_pre"])}})
    torch.testing.assert_close(joined["logits"], whole["logits"])


@pytest.mark.parametrize("stack", ["vision", "audio"])
def test_a_model_without_towers_says_so(stack):
    with pytest.raises(MechdxError, match="no list of layers"):
        loaded("gemma4_unified")[0].stack(stack)
