"""The white-box analyzers on masked models, classifiers, encoder-decoders and towers, against plain hooks."""

from dataclasses import fields, replace
from itertools import combinations

import numpy as np
import pytest
import torch
import transformers as tf

import mechdx
from mechdx import Case
from mechdx.core.errors import MechdxError
from mechdx.engine.worker.measures.attention import diagonality
from mechdx.stats.similarity import cka
from mechdx.testing import check_result
from tests.engine.test_stack_shapes import SEEN, trocr, wav2vec2_classifier
from tests.support import contract, tiny, tiny_stacks
from tests.support.helpers import analyze
from tests.support.stack_oracle import eager, run_hooked, values_at
from tests.support.tiny_stacks import EXAMPLES, MASKED, TEXTS, loaded
from tools import shrink

slow = pytest.mark.slow
ANSWER_AT = {"bert": 6, "bert classifier": 0, "vit": 0, "t5 decoder": -1, "whisper decoder": -1}


class Stack:
    """An example's model, beside a twin that is run with plain hooks."""

    def __init__(self, name):
        self.example = EXAMPLES[name]
        self.case = self.example.case
        self.modules = self.example.modules
        self.model, self.twin, self.preprocessor = loaded(self.example.build)
        self.clean, self.corrupted = (self.example.arguments(self.preprocessor, side) for side in (0, 1))

    def run(self, key, cases=None, **options):
        result = analyze(key, self.model, cases or [self.case], stack=self.example.stack, **options)
        assert result.summary["n_ok"] == result.summary["n_cases"], result.finding
        return result

    def margin(self, logits):
        return self.example.margin(self.preprocessor, logits)

    def values(self, arguments, name, layers=range(3)):
        return values_at(self.twin, arguments, [(self.modules[name], layer) for layer in layers])[0]

    def margin_with(self, arguments, changes):
        placed = {(self.modules[name], layer): change for (name, layer), change in changes.items()}
        return self.margin(run_hooked(self.twin, arguments, placed)).item()

    def eager_output(self):
        return eager(self.example.build()[0])(**self.clean, output_attentions=True)


def close(ours, expected, atol=1e-4):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert np.abs(expected).max() > 10 * atol
    np.testing.assert_allclose(ours, expected, atol=atol, rtol=0)


def with_head(head, donor):
    """A change that gives a head of eight dimensions the values that it has in `donor`."""

    def change(value):
        changed = value.clone()
        changed[..., 8 * head : 8 * head + 8] = donor.expand_as(value)[..., 8 * head : 8 * head + 8]
        return changed

    return change


def brute_force_diagonality(weights):
    keys = torch.arange(weights.shape[-1])
    order = torch.sign(keys - keys[:, None]).float()
    pairs = combinations(weights.unbind(-2), 2)
    return torch.stack([torch.einsum("...i,ij,...j", early, order, late) for early, late in pairs]).mean(0)


def test_diagonality_is_one_in_order_at_any_pace_and_zero_for_a_sink():
    in_order = torch.eye(50)[[0, 1, 2, 30, 31]]
    heads = torch.stack([in_order, in_order.flip(0), torch.eye(50)[[7] * 5], torch.full((5, 50), 0.02)])
    assert diagonality(heads).tolist() == pytest.approx([1, -1, 0, 0], abs=1e-6)


@pytest.mark.parametrize("name", ["bert", *(pytest.param(name, marks=slow) for name in ("vit", "t5 encoder"))])
def test_attention_both_ways(name):
    stack = Stack(name)
    patterns = torch.cat(stack.eager_output()["encoder_attentions" if name == "t5 encoder" else "attentions"])
    result = stack.run("attention")
    close(result.arrays["next_token"][0], patterns.diagonal(1, 2, 3).mean(-1))
    close(result.arrays["previous_token"][0], patterns.diagonal(-1, 2, 3).mean(-1))
    rows = patterns.mean((0, 1))
    close(result.arrays["weight"][0], rows[ANSWER_AT[name]] if name in ANSWER_AT else rows.mean(0))
    assert "last token" not in result.finding

    others = [position for position in range(len(rows)) if position != 3]
    close(stack.run("attention_sink", position=3).arrays["score"][0], patterns[:, :, others, 3].mean(-1))

    product = torch.eye(len(rows))
    for layer in patterns:
        product = (layer.mean(0) + torch.eye(len(rows))) / 2 @ product
    expected = product[ANSWER_AT[name]] if name in ANSWER_AT else product.mean(0)
    close(stack.run("attention_rollout").arrays["weight"][0], expected)


def test_a_masked_model_needs_no_mask_for_its_attention():
    stack = Stack("bert")
    result = stack.run("attention", [Case(TEXTS[0])])
    assert result.about["options"]["queries"] == "all"
    assert "the average token" in result.finding
    assert "no answer position" in analyze("attention", stack.model, [Case(TEXTS[0])], queries="last").finding


@pytest.mark.parametrize("name", ["t5 decoder", pytest.param("whisper decoder", marks=slow)])
def test_cross_attention(name):
    stack = Stack(name)
    response = "Tom and Mary and John"
    ids = getattr(stack.preprocessor, "tokenizer", stack.preprocessor).encode(
        " " * (name == "whisper decoder") + response, add_special_tokens=False
    )
    stack.clean["decoder_input_ids"] = torch.tensor([[0, *ids]])
    patterns = torch.cat(stack.eager_output().cross_attentions)
    arrays = stack.run("attention", [replace(stack.case, response=response)], keep_patterns=True).arrays
    close(arrays["cross_pattern"][0], patterns)
    close(arrays["diagonality"][0], brute_force_diagonality(patterns))
    close(arrays["cross_browser_weight"][0], patterns, atol=1e-3)
    if name == "t5 decoder":  # "France" is its fifth token
        close(arrays["cross_mass"][0].sel(source_span="source"), patterns[..., 4].mean(-1))


@slow
@pytest.mark.parametrize("name", ANSWER_AT)
@pytest.mark.parametrize("shortcuts", [True, False])
def test_the_logit_lens_is_the_model_cut_short(name, shortcuts):
    stack = Stack(name)
    depths = [*stack.values(stack.clean, "resid_pre"), *stack.values(stack.clean, "resid_post", [2])]
    expected = [stack.margin_with(stack.clean, {("resid_post", 2): lambda _, value=value: value}) for value in depths]
    result = stack.run("logit_lens", [stack.case] * 2, shortcuts=shortcuts)
    close(result.arrays["margin"], np.array([expected] * 2))
    if "cat" in stack.case.expected:
        assert result.table["predicted"][0] in tiny_stacks.LABELS.values()
        assert "token" not in result.finding


@slow
def test_the_lens_goes_through_a_head_that_computes_between_its_modules():
    module, words = tiny_stacks.bert(tf.RobertaForMaskedLM, pad_token_id=2)
    states = module(**words(MASKED[0], return_tensors="pt"), output_hidden_states=True).hidden_states
    expected = torch.stack([EXAMPLES["bert"].margin(words, module.lm_head(state)) for state in states])
    close(
        analyze("logit_lens", mechdx.load(module, tokenizer=words), [EXAMPLES["bert"].case]).arrays["margin"][0],
        expected,
    )


@slow
def test_the_lens_refuses_a_classifier_that_reads_earlier_layers():
    module, words = tiny_stacks.bert_classifier()
    early = []
    module.bert.encoder.layer[1].register_forward_pre_hook(lambda _, args: early.append(args[0]))
    module.bert.pooler.register_forward_pre_hook(lambda _, args: (args[0] + early[-1],))
    with pytest.raises(MechdxError, match="readout"):
        analyze("logit_lens", mechdx.load(module, tokenizer=words), TEXTS)


@slow
@pytest.mark.parametrize("name", ["bert", "vit", "t5 encoder", "t5 decoder", "whisper encoder", "tiled tower"])
def test_one_step_of_attribution_is_the_gradient_times_the_difference(name):
    stack = Stack(name)
    for component in {"heads", "cross_heads", "mlp_out"} & stack.modules.keys():
        values, logits = values_at(stack.twin, stack.corrupted, [(stack.modules[component], n) for n in range(3)])
        slopes = torch.autograd.grad(stack.margin(logits), values)
        products = (torch.stack(stack.values(stack.clean, component)) - torch.stack(values)) * torch.stack(slopes)
        by_heads = component.endswith("heads")
        expected = products.unflatten(-1, (-1, 8)).sum((1, 2, 4)) if by_heads else products.sum(-1).flatten(1)
        close(stack.run("attribution_patching", component=component, ig_steps=1).arrays["estimate"][0, :3], expected)


@slow
@pytest.mark.parametrize("name", ["bert", "bert classifier", "t5 encoder", "tower"])
def test_integrated_gradients_at_the_first_layer_add_up_to_the_effect(name):
    arrays = Stack(name).run("attribution_patching", layers=[0], ig_steps=48, confirm=0).arrays
    assert arrays["share"].sum().item() == pytest.approx(1, abs=0.02)


@slow
def test_estimates_are_drawn_over_the_picture():
    arrays = Stack("vit").run("attribution_patching", layers=[1], max_error=10).arrays
    close(arrays["patch_value"], arrays["share"].values[0, 0, 1:])


@slow
@pytest.mark.parametrize("shortcuts", [True, False])
def test_a_decoders_path_runs_between_the_two_outputs_of_its_encoder(shortcuts):
    stack = Stack("t5 decoder")
    ends = [stack.twin.encoder(side["input_ids"])[0] for side in (stack.clean, stack.corrupted)]
    slopes = []
    for share in (0.25, 0.75):
        arguments = stack.clean | {"encoder_outputs": (ends[0].lerp(ends[1], share),)}
        values, logits = values_at(stack.twin, arguments, [(stack.modules["cross_heads"], 1)])
        slopes += torch.autograd.grad(stack.margin(logits), values)
    clean, corrupted = (stack.values(side, "cross_heads", [1])[0] for side in (stack.clean, stack.corrupted))
    expected = ((clean - corrupted) * sum(slopes) / 2).unflatten(-1, (4, -1)).sum((0, 1, 3))
    result = stack.run("attribution_patching", component="cross_heads", layers=[1], ig_steps=2, shortcuts=shortcuts)
    close(result.arrays["estimate"][0, 0], expected)
    longer = replace(stack.case, corrupted=f"So {TEXTS[1]}")
    assert any("one step was used" in caveat for caveat in stack.run("attribution_patching", [longer]).caveats)


@slow
@pytest.mark.parametrize("name", ["bert", "vit", "t5 encoder", "t5 decoder", "tiled tower"])
def test_other_donors(name):
    stack = Stack(name)
    site = "cross_heads" if "cross_heads" in stack.modules else "heads"
    sites = [f"{site}.1.1"]
    clean, corrupted = (stack.values(side, site, [1])[0] for side in (stack.clean, stack.corrupted))

    def margin_given(donor):
        return stack.margin_with(stack.clean, {(site, 1): with_head(1, donor)})

    zeroed = stack.run("causal_trace", sites=sites, ablation="zero")
    close(zeroed.arrays["patched"].item(), margin_given(clean * 0))
    both = [stack.case, replace(stack.case, **stack.case.counterfactual)]
    averaged = stack.run("causal_trace", both, sites=sites, ablation="mean")
    close(averaged.arrays["patched"][0].item(), margin_given((clean + corrupted) / 2))

    module, preprocessor = stack.example.build()
    with torch.no_grad():
        module.get_submodule(stack.modules["mlp_out"][0].format(0)).weight.neg_()
    (donor,), _ = values_at(module, stack.clean, [(stack.modules[site], 1)])
    across = stack.run("causal_trace", sites=sites, source_model=mechdx.load(module, tokenizer=preprocessor))
    close(across.arrays["patched"].item(), margin_given(donor))

    path = stack.modules["neurons"][0].format(1) + ".input"
    (neurons,) = stack.values(stack.clean, "neurons", [1])
    expected = stack.margin_with(stack.corrupted, {("neurons", 1): lambda _: neurons})
    close(stack.run("causal_trace", sites=[path]).arrays["patched"].item(), expected)


@slow
def test_two_classifiers_must_have_the_same_labels():
    module, words = tiny_stacks.bert_classifier(id2label={0: "dog", 1: "cat", 2: "Fox"})
    with pytest.raises(MechdxError, match="in label 0: 'dog'"):
        Stack("bert classifier").run("causal_trace", source_model=mechdx.load(module, tokenizer=words))


@slow
@pytest.mark.parametrize("name", ["bert", "vit", "t5 encoder", "bart decoder"])
def test_a_path_holds_every_other_head(name):
    stack = Stack(name)
    names = [name for name in ("heads", "cross_heads") if name in stack.modules]
    held = {
        (name, layer): lambda _, value=value: value
        for name in names
        for layer, value in enumerate(stack.values(stack.clean, name))
    }
    (donor,) = stack.values(stack.corrupted, names[-1], [0])
    changes = held | {(names[-1], 0): lambda _: with_head(3, donor)(held[names[-1], 0](None))}
    patched = stack.run("path_patching").arrays["patched"][0]
    ours = patched.sel(site="cross_heads.0.3") if len(names) > 1 else patched.sel(layer=0, head=3)
    expected = stack.margin_with(stack.clean, changes)
    close(ours.item(), expected)
    assert abs(expected - stack.margin_with(stack.clean, {})) > 1e-3


@slow
def test_a_class_token_that_is_cut_off_from_the_picture_gives_the_same_for_any():
    result = Stack("vit").run("attention_knockout")
    assert abs(result.summary["effect"]) > 0.1
    assert result.summary["effect_left"] == pytest.approx(0, abs=1e-4)


@slow
@pytest.mark.parametrize("name", ["bert", "bert classifier"])
def test_a_knockout_is_a_mask_in_both_directions(name):
    stack = Stack(name)
    length = stack.clean["input_ids"].shape[1]
    mask = torch.zeros(1, 1, length, length)
    mask[..., torch.arange(length) != 4, 4] = -1e9  # "France"
    expected = stack.margin(stack.twin(**stack.clean | {"attention_mask": mask}).logits)
    result = stack.run("attention_knockout")
    close(result.arrays["edited"][0].sel(cut="all").item(), expected)
    assert result.summary["effect_left"] == pytest.approx(0, abs=1e-3)
    assert "later" not in result.finding


@slow
@pytest.mark.parametrize("name", ["bert", "vit"])
def test_generic_attention_starts_at_the_answer_position(name):
    stack = Stack(name)
    out = stack.eager_output()
    relevance = torch.eye(out.attentions[0].shape[-1])
    for pattern, slope in zip(
        out.attentions, torch.autograd.grad(stack.margin(out.logits), out.attentions), strict=True
    ):
        relevance = relevance + (pattern * slope)[0].relu().mean(0) @ relevance
    row = relevance[ANSWER_AT[name]].detach()
    row[ANSWER_AT[name]] = 0
    close(stack.run("generic_attention").arrays["relevance"][0], row / row.sum())


@slow
@pytest.mark.parametrize("name", ["vit", "tiled tower"])
def test_gradcam_in_a_pictures_own_stack(name):
    stack = Stack(name)
    (states,), logits = values_at(stack.twin, stack.clean, [(stack.modules["resid_pre"], 1)])
    (slopes,) = torch.autograd.grad(stack.margin(logits), states)
    expected = (states * slopes).sum(-1).relu().flatten()
    result = stack.run("gradcam", layer=1, elementwise=True, mask_share=0.25)
    close(result.arrays["cam"][0][-16:], expected[-16:])


@slow
@pytest.mark.parametrize("name", ["t5 decoder", "whisper decoder"])
def test_a_stored_or_written_reply_is_followed(name):
    stack = Stack(name)
    stored = replace(stack.case, response=None, observed="Tom and Mary and John")
    forced = replace(stack.case, response=stored.observed)
    by_reply, by_response = (stack.run("attention", [case]).arrays["diagonality"] for case in (stored, forced))
    close(by_reply, by_response.values)
    entropy = torch.distributions.Categorical(logits=stack.twin(**stack.clean).logits[0]).entropy()
    close(stack.run("token_entropy", [stored]).arrays["entropy"][0, : len(entropy)], entropy)

    unanswered = replace(stored, observed=None)
    result = stack.run("attention", [unanswered], max_new_tokens=4)
    assert result.table["reply"][0] == stack.run("token_entropy", [unanswered], max_new_tokens=4).table["reply"][0]
    assert result.arrays.sizes["position"] == 5


@slow
def test_cross_attention_heads_write_their_part_of_the_margin():
    stack = Stack("whisper decoder")
    (heads,), (final,) = stack.values(stack.clean, "cross_heads", [1]), stack.values(stack.clean, "resid_post", [2])
    decoder = stack.twin.model.decoder
    written = heads[0, -1, 16:24] @ decoder.layers[1].encoder_attn.out_proj.weight[:, 16:24].T
    normed = decoder.layer_norm.weight * (written - written.mean()) / final[0, -1].std(unbiased=False)
    expected = stack.margin(stack.twin.proj_out(normed)[None, None])
    close(stack.run("head_attribution").arrays["cross_contribution"][0, 1, 2].item(), expected)
    with pytest.raises(MechdxError, match="not a sum of parts"):
        Stack("bart decoder").run("head_attribution")


@slow
@pytest.mark.parametrize("name", ["bert", "vit", "t5 encoder", "tiled tower"])
def test_activations_are_read_at_the_answer_position_or_refused(name):
    stack = Stack(name)
    values = torch.stack(stack.values(stack.clean, "mlp_out")).flatten(1, 2)

    def read(at):
        return mechdx.activations(stack.model, [stack.case], "mlp_out", at, stack=stack.example.stack, progress=False)

    close(read("all")[0, :3], values)
    if name in ANSWER_AT:
        close(read("last")[0], values[:, ANSWER_AT[name]])
    else:
        with pytest.raises(MechdxError, match="no answer position"):
            read("last")


def _masked_cases():
    """Twenty-four texts with the mask at four places. Those that fail have "Italy"."""
    texts = [
        (f"{'So ' * (n % 4)}{MASKED[n // 12]}{' Mary' * (n // 4 % 3)}", "fail" if n // 12 else "pass")
        for n in range(24)
    ]
    return [Case(text, label=label) for text, label in texts]


def _at_masks(stack, cases, name, layer):
    rows = []
    for case in cases:
        arguments = stack.preprocessor(case.prompt, return_tensors="pt")
        rows.append(
            stack.values(arguments, name, [layer])[0][arguments["input_ids"] == stack.preprocessor.mask_token_id]
        )
    return torch.cat(rows).detach().numpy()


@slow
def test_geometry_and_directions_are_taken_at_the_mask():
    stack, cases = Stack("bert"), _masked_cases()
    states = np.stack([_at_masks(stack, cases, "resid_post", layer) for layer in range(3)])
    close(stack.run("cka", cases).arrays["cka"][1:, 1:], cka(states, None, True))

    result = stack.run("direction", cases, at="last", layers=[1])
    fitted = (result.table["split"] == "fit").to_numpy()
    passed = np.arange(24) < 12
    close(result.arrays["vector"], states[1, fitted & passed].mean(0) - states[1, fitted & ~passed].mean(0))
    assert "next token" not in result.finding


@slow
def test_a_probe_finds_what_was_planted_in_a_picture():
    pictures = [np.array(tiny.picture(seed, (32, 32))) for seed in range(20)]
    for picture in pictures[10:]:
        picture[..., 0] = 0
    cases = [Case("", image=picture, label=index < 10) for index, picture in enumerate(pictures)]
    result = Stack("vit").run("linear_probe", cases, n_shuffles=40)
    assert result.arrays["auroc"][0] == 0.5  # the class token has read nothing yet
    assert result.summary["auroc"] > 0.95
    assert list(result.summary["baselines"]) == ["embedding"]


@slow
@pytest.mark.parametrize("name", ["bert", "t5 decoder", "tower"])
def test_a_subspace_is_interchanged_at_the_answer_position_or_in_the_source(name):
    stack = Stack(name)
    at, place = ("last", ANSWER_AT[name]) if name in ANSWER_AT else ("source", slice(None))
    arrays = stack.run("subspace", site="resid_post.1", at=at, train_steps=3).arrays
    basis = torch.tensor(arrays["basis"].values)
    (donor,) = stack.values(stack.corrupted, "resid_post", [1])

    def interchanged(value):
        changed = value.clone()
        changed[0, place] += (donor - value)[0, place] @ basis.T @ basis
        return changed

    close(arrays["patched"][0, 0].item(), stack.margin_with(stack.clean, {("resid_post", 1): interchanged}))


@slow
@pytest.mark.parametrize("name", ["bert classifier", "t5 encoder"])
def test_top_examples_read_a_corpus_both_ways(name):
    stack = Stack(name)
    expected = [stack.values(side, "neurons", [1])[0][0, 1:-1, 5].max() for side in (stack.clean, stack.corrupted)]
    table = stack.run("top_examples", TEXTS, sites=["neurons.1.5"]).table
    close(table["activation"], torch.stack(expected).sort(descending=True).values)


def _variants(case):
    """Ten labelled cases that differ in their text or their medium."""
    variants = []
    for index in range(10):
        changes = {"prompt": case.prompt + " Mary" * index, "corrupted": f"{case.corrupted}{' Mary' * index}"}
        if case.image is not None:
            changes = {"image": tiny.picture(2 + index, (32, 32))}
        elif case.audio is not None:
            changes = {"audio": (case.audio[0] * (1 - index / 20), case.audio[1])}
        variants.append(replace(case, label=index < 5, **changes))
    return variants


def _resnet():
    return shrink.build("resnet", "image"), tf.ViTImageProcessor(size={"height": 64, "width": 96})


def _wav2vec2():
    return wav2vec2_classifier(), tf.Wav2Vec2FeatureExtractor()


def _trocr():
    return trocr(), tf.TrOCRProcessor(tf.ViTImageProcessor(size={"height": 32, "width": 32}), tiny_stacks.tokenizer())


def _llama_classifier():
    config = {**tiny.SIZES, "id2label": tiny_stacks.LABELS, "pad_token_id": 2}
    return tiny_stacks.seeded(tf.LlamaForSequenceClassification, **config), tiny.tokenizer()


_HEARD = replace(EXAMPLES["whisper encoder"].case, expected="cat", foil="dog", response=None)
_READ = replace(SEEN, expected="Mary", foil="John", response="Tom and")
ALL_STACKS = {name: (example.build, example.stack, example.case) for name, example in EXAMPLES.items()} | {
    "stages": (_resnet, "vision", SEEN),
    "mean pooling": (_wav2vec2, "audio", _HEARD),
    "picture reader": (_trocr, "decoder", _READ),
    "picture reader's eyes": (_trocr, "vision", _READ),
    "causal classifier": (_llama_classifier, "decoder", EXAMPLES["bert classifier"].case),
    "padding": (
        lambda: (shrink.build("longformer", "masked"), tiny_stacks.tokenizer()),
        "encoder",
        EXAMPLES["bert"].case,
    ),
}


@slow
def test_gradcam_on_the_last_stage_of_a_convolutional_model_is_the_papers():
    model, twin, processor = loaded(_resnet)
    site = (("resnet.encoder.stages.3.layers.{}", "input"), 1)
    (maps,), logits = values_at(twin, processor(SEEN.image, return_tensors="pt"), [site])
    (slopes,) = torch.autograd.grad(logits[0, 0] - logits[0, 1], maps)
    expected = (maps * slopes.mean((2, 3), keepdim=True)).sum(1).relu().flatten()
    close(analyze("gradcam", model, [SEEN], layer=-1).arrays["cam"][0], expected, atol=1e-5)
    with pytest.raises(MechdxError, match="from stage to stage"):
        analyze("logit_lens", model, [SEEN])


@slow
def test_relevance_under_mean_pooling_is_the_mean_of_all_rows():
    model, _, ears = loaded(_wav2vec2)
    sound = ears(_HEARD.audio[0], sampling_rate=16_000, return_tensors="pt")
    out = eager(wav2vec2_classifier())(**sound, output_attentions=True)
    relevance = identity = torch.eye(out.attentions[0].shape[-1])
    slopes = torch.autograd.grad(out.logits[0, 0] - out.logits[0, 1], out.attentions)
    for pattern, slope in zip(out.attentions, slopes, strict=True):
        relevance = relevance + (pattern * slope)[0].relu().mean(0) @ relevance
    row = (relevance - identity).mean(0)
    close(analyze("generic_attention", model, [_HEARD]).arrays["relevance"][0], row / row.sum())


@slow
@pytest.mark.parametrize("name", ["bert", "bert classifier", "vit"])
def test_a_graphs_nodes_have_the_effects_that_hooks_give(name):
    stack = Stack(name)
    nodes = stack.run("attribution_graph", sizes=6).arrays
    donors = stack.values(stack.corrupted, "neurons")
    clean = stack.margin_with(stack.clean, {})
    expected = []
    is_neuron = nodes["node_kind"].values == "neuron"
    for label, position in zip(
        *(nodes[f"node_{part}"].values[is_neuron] for part in ("site", "position")), strict=True
    ):
        layer, unit = map(int, label.split(".")[-2:])

        def patch(value, at=(0, position, unit), layer=layer):
            changed = value.clone()
            changed[at] = donors[layer][at]
            return changed

        expected.append(clean - stack.margin_with(stack.clean, {("neurons", layer): patch}))
    close(nodes["node_exact"].values[is_neuron], np.array(expected))


@slow
@pytest.mark.parametrize("name", ALL_STACKS)
def test_every_analyzer_gives_a_result_or_a_reason(name, tmp_path):
    build, stack, case = ALL_STACKS[name]
    model, *_ = loaded(build)
    ran = set()
    for kind in (kind for kind in mechdx.list_analyzers() if kind.looks_inside()):
        assert "stack" in {option.name for option in fields(kind)}
        options = contract.quick(kind) | {"stack": stack}
        if kind.key in ("causal_trace", "attribution_patching"):
            options["layers"] = [1]
        cases = _variants(case)[: {"linear_probe": 10, "cka": 4}.get(kind.key, 1)]
        try:
            result = kind(**options).run(model, cases, progress=False)
        except MechdxError as refusal:
            assert kind.stack_limit or "cannot run: it is for" not in str(refusal), kind.key
            continue
        assert result.summary["n_error"] == 0, (kind.key, result.caveats)
        if not result.summary["n_ok"]:
            continue
        ran.add(kind.key)
        check_result(kind(**options), result, tmp_path)
        if model.stack(stack).example.answer_at is not None:
            assert "last token" not in result.finding, kind.key
    assert ran >= {"causal_trace", "attribution_patching", "linear_probe", "cka"}
