"""Circuits, against a Llama that is written out here with an input of its own for every receiver."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as tf
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import mechdx
from mechdx import CheckFailed, MechdxError
from tests.support import oracle, tiny
from tests.support.contract import assert_same_result
from tests.support.helpers import analyze, token
from tests.support.packed import Packed
from tests.support.patching import NOISED, UNEQUAL
from tests.support.tiny import uneven


def split_forward(module, embedded, arriving):
    """`arriving(receiver, outputs)` is the residual that a receiver reads. Returns the logits, and the outputs."""
    outputs, n = {"input": embedded}, len(embedded)
    cos, sin = module.model.rotary_emb(embedded[None], torch.arange(n)[None])
    for index, layer in enumerate(module.model.layers):
        attention, before = layer.self_attn, dict(outputs)

        def read(role, heads, own, index=index, layer=layer, before=before):
            normed = layer.input_layernorm(arriving(f"{index}.{heads}.{role}", before))
            return getattr(layer.self_attn, f"{role}_proj")(normed)[None, None, :, 8 * own : 8 * own + 8]

        for shared in range(2):
            k, v = (read(role, f"{2 * shared}-{2 * shared + 1}", shared) for role in "kv")
            for head in (2 * shared, 2 * shared + 1):
                q, rotated = apply_rotary_pos_emb(read("q", head, head), k, cos, sin)
                z = torch.nn.functional.scaled_dot_product_attention(q, rotated, v, is_causal=True)[0, 0]
                outputs[f"{index}.{head}"] = z @ attention.o_proj.weight[:, 8 * head : 8 * head + 8].T
        outputs[f"mlp {index}"] = layer.mlp(layer.post_attention_layernorm(arriving(f"mlp {index}", dict(outputs))))
    return module.lm_head(module.model.norm(arriving("logits", outputs)))[-1], outputs


def whole(receiver, outputs):
    return sum(outputs.values())


@pytest.fixture(scope="module")
def llama(words):
    return mechdx.load(uneven(tiny.llama()), tokenizer=words), uneven(tiny.llama())


def ends(twin, words, case):
    embedded = [twin.model.embed_tokens(torch.tensor(words.encode(text))) for text in (case.prompt, case.corrupted)]
    right, wrong = (token(words, f" {name}") for name in (case.expected, case.foil))
    return (
        embedded,
        [split_forward(twin, embeddings, whole)[1] for embeddings in embedded],
        lambda x: x[right] - x[wrong],
    )


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("shortcuts", [True, False])
def test_edge_scores_are_eap_ig(llama, words, steps, shortcuts):
    model, twin = llama
    ours = analyze("circuit", model, tiny.WIDE, ig_steps=steps, sizes=5, shortcuts=shortcuts).arrays["edge_score"]
    expected = ours.to_pandas() * np.nan
    for case in tiny.WIDE:
        embedded, (clean, corrupted), margin = ends(twin, words, case)
        for share in [1.0] if steps == 1 else (np.arange(steps) + 0.5) / steps:
            inputs = {}

            def noting(receiver, outputs, inputs=inputs):
                inputs[receiver] = (whole(receiver, outputs) + 0, list(outputs))
                return inputs[receiver][0]

            score = margin(split_forward(twin, torch.lerp(embedded[1], embedded[0], share), noting)[0])
            gradients = torch.autograd.grad(score, [value for value, _ in inputs.values()], retain_graph=True)
            for (receiver, (_, senders)), gradient in zip(inputs.items(), gradients, strict=True):
                scores = [
                    ((clean[sender] - corrupted[sender]) * gradient).sum().item() / steps / 2 for sender in senders
                ]
                expected.loc[receiver, senders] = expected.loc[receiver, senders].fillna(0) + scores
    np.testing.assert_allclose(ours, expected, atol=1e-4)
    assert np.nanmax(np.abs(expected)) > 0.1


@pytest.mark.parametrize("size", [8, 40, 200])
def test_a_circuit_is_really_run(llama, words, size):
    model, twin = llama
    arrays = analyze("circuit", model, tiny.WIDE, sizes=size).arrays
    kept = set()
    for score in arrays["circuit"].values:
        (at,) = np.argwhere(arrays["edge_score"].values == score)
        kept.add((arrays["receiver"].values[at[0]], arrays["sender"].values[at[1]]))
    assert len(kept) == size
    for case, ours in zip(tiny.WIDE, arrays["patched"].sel(size=size), strict=True):
        embedded, (_, corrupted), margin = ends(twin, words, case)

        def mixed(receiver, outputs, corrupted=corrupted):
            return sum((outputs if (receiver, sender) in kept else corrupted)[sender] for sender in outputs)

        assert ours == pytest.approx(margin(split_forward(twin, embedded[0], mixed)[0]).item(), abs=1e-4)
    reached = {"logits"}
    for sender, receiver in zip(arrays["from"].values, arrays["to"].values, strict=True):
        assert receiver in reached or any(name.split(".")[0] == receiver.split(".")[0] for name in reached)
        reached.add(sender)


def test_all_edges_give_exactly_one_and_none_zero(family, words):
    model, twin = family
    for cases in (tiny.WIDE, [NOISED]):
        result = analyze("circuit", model, cases, sizes=[20], ig_steps=1)
        assert result.arrays["size"].values.tolist() == [0, 20, result.summary["n_edges"]]
        assert result.arrays["faithfulness"].values[[0, -1]].tolist() == [0, 1]
    margin = oracle.margin(token(words, " Mary"), token(words, " John"))
    runs = [margin(oracle.logits(twin, words.encode(text))) for text in (tiny.WIDE[0].corrupted, tiny.WIDE[0].prompt)]
    np.testing.assert_allclose(analyze("circuit", model, tiny.WIDE, sizes=1).arrays["patched"][0, ::2], runs, atol=1e-4)


def test_the_inputs_edges_add_up_to_the_effect(smooth):
    """Every path from the input starts with one of its edges, in a hybrid's linear layers too."""
    result = analyze("circuit", smooth, tiny.WIDE[:1], ig_steps=64, sizes=1)
    assert result.arrays["edge_score"].sel(sender="input").sum() == pytest.approx(result.summary["effect"], rel=0.02)


def test_rough_scores_are_called_rough(words):
    result = analyze("circuit", mechdx.load(tiny.qwen3_5(), tokenizer=words), tiny.WIDE[:1], ig_steps=32, sizes=1)
    assert abs(result.summary["completeness"] - 1) > 1 and any("are rough" in caveat for caveat in result.caveats)


@pytest.mark.parametrize("steps", [1, 5])
def test_under_kl_edges_that_carry_the_effect_are_positive_shares(model, steps):
    result = analyze("circuit", model, tiny.WIDE, metric="kl", ig_steps=steps, sizes=30)
    assert result.summary["effect"] < 0 < 0.1 < result.summary["completeness"]
    assert result.views[1].value == "circuit_share" and result.arrays["circuit_share"].sum() > 0.1


def test_gradients_are_taken_under_inference_mode(model, words):
    fresh = mechdx.load(tiny.llama(), tokenizer=words)
    with torch.inference_mode():
        assert "gradients" in fresh.capabilities
        ours = analyze("circuit", fresh, tiny.WIDE, sizes=5)
    assert_same_result(ours, analyze("circuit", model, tiny.WIDE, sizes=5))


def test_receivers_of_a_hybrid(words):
    names = analyze("circuit", mechdx.load(tiny.qwen3_5(), tokenizer=words), tiny.WIDE, sizes=1).arrays["receiver"]
    linear = {f"0.{heads}.in" for heads in (*range(6), "0-2", "3-5")}
    softmax = {f"1.{head}.q" for head in range(4)} | {f"1.{heads}.{role}" for heads in ("0-1", "2-3") for role in "kv"}
    assert {name for name in names.values if name[:2] in ("0.", "1.")} == linear | softmax


def test_packed_weights_are_called(llama, words):
    module = uneven(tiny.llama())
    for name in ("q_proj", "o_proj"):
        setattr(module.model.layers[1].self_attn, name, Packed(getattr(module.model.layers[1].self_attn, name)))
    plain = uneven(tiny.llama())
    for name in ("q_proj", "o_proj"):
        getattr(plain.model.layers[1].self_attn, name).weight.data = (
            getattr(module.model.layers[1].self_attn, name)(torch.eye(32)).detach().T
        )
    ours, reference = (
        analyze("circuit", mechdx.load(m, tokenizer=words), tiny.WIDE, sizes=30) for m in (module, plain)
    )
    for name in ("edge_score", "patched"):
        np.testing.assert_allclose(ours.arrays[name], reference.arrays[name], atol=1e-4)


def test_a_receiver_that_is_wired_wrongly_is_refused(words):
    model = mechdx.load(tiny.llama(), tokenizer=words)
    model.layout["layers"][2]["branches"]["mixer"]["inlets"].pop()
    with pytest.raises(CheckFailed, match="edges FAILED: a circuit's run does not reproduce"):
        analyze("circuit", model, tiny.WIDE)


def test_a_found_circuit_can_be_handed_back(llama, tmp_path):
    found = analyze("circuit", llama[0], tiny.WIDE, sizes=40, ig_steps=1)
    stored = mechdx.read_result(found.save(tmp_path / "found"))
    again = analyze("circuit", llama[0], tiny.WIDE, edges=stored.arrays["edge_name"], ig_steps=1)
    np.testing.assert_allclose(again.arrays["patched"], found.arrays["patched"], atol=1e-5)
    assert again.about["options"]["edges"] == found.arrays["edge_name"].values.tolist()
    assert "The given circuit, with 40 of the" in again.finding and again.views[0].name == "graph"
    assert not any("chose the edges" in caveat for caveat in again.caveats)
    top = analyze("circuit", llama[0], tiny.WIDE, edges=found.summary["top_edges"], ig_steps=1)
    assert top.summary["top_edges"] == found.summary["top_edges"]


def by_hand(twin, words, case, edges):
    """The score of a circuit of (sender, receiver) names."""
    embedded, (_, corrupted), margin = ends(twin, words, case)

    def mixed(receiver, outputs):
        return sum(outputs[sender] if (sender, receiver) in edges else corrupted[sender] for sender in outputs)

    return margin(split_forward(twin, embedded[0], mixed)[0]).item()


EDGES = [("input", "0.1.q"), ("input", "0.0-1.v"), ("0.1", "mlp 0"), ("input", "mlp 0"), ("mlp 0", "2.2-3.k")]
EDGES += [("mlp 0", "2.2-3.v"), ("2.3", "logits"), ("0.1", "logits"), ("mlp 0", "3.1.q")]


def test_given_edges_are_really_run(llama, words):
    written = [*EDGES[:2], "0.1 -> mlp_out.0", *(f"{sender} → {receiver}" for sender, receiver in EDGES[1:])]
    result = analyze("circuit", llama[0], tiny.WIDE, edges=written, ig_steps=1)
    expected = [by_hand(llama[1], words, case, EDGES) for case in tiny.WIDE]
    np.testing.assert_allclose(result.arrays["patched"].sel(size=len(EDGES)), expected, atol=1e-4)
    assert abs(result.summary["faithfulness"]) > 0.01
    assert "3.1" in result.arrays["to"].values, "an edge into a head that sends nothing still ends at that head"


def test_the_areas_are_mibs(llama, words):
    """CPR ranks edges by their scores and CMD by the sizes of those; the axis is linear."""
    case = tiny.WIDE[0]
    result = analyze("circuit", llama[0], [case], areas=True, sizes=5, ig_steps=1)
    scores = result.arrays["edge_score"].transpose("sender", "receiver").to_series().dropna()
    clean, corrupted = (by_hand(llama[1], words, case, edges) for edges in (set(scores.index), ()))
    shares = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
    curves = []
    for ranking in (scores / (clean - corrupted), scores.abs()):
        tops = (set(ranking.nlargest(int(share * len(scores))).index) for share in shares)
        curves.append([(by_hand(llama[1], words, case, top) - corrupted) / (clean - corrupted) for top in tops])
    np.testing.assert_allclose(result.arrays["ranked_faithfulness"], curves, atol=1e-3)
    for name, heights in (("cpr", np.array(curves[0])), ("cmd", np.abs(1 - np.array(curves[1])))):
        assert result.summary[name] == pytest.approx(np.diff(shares) @ (heights[1:] + heights[:-1]) / 2, abs=1e-3)
    assert np.abs(np.subtract(*curves)).max() > 0.1 and result.plot("areas").data


def test_a_weak_effect_has_no_areas(llama):
    result = analyze("circuit", llama[0], tiny.WIDE[:1], areas=True, sizes=5, ig_steps=1, min_effect=1000)
    assert (result.summary["cpr"], result.summary["cmd"]) == (None, None) and "CPR" not in result.finding


def assert_nodes_agree(model, twin, words, nodes, heads, mlps, **options):
    """A circuit of nodes is the model with every other head and MLP given its corrupted output."""
    case = tiny.WIDE[0]
    changes = []
    for layer, value in oracle.activations(twin, words.encode(case.corrupted), "head").items():
        kept = torch.tensor([(layer, head) in heads for head in range(value.shape[2])])[:, None]
        changes.append((layer, "head", lambda x, kept=kept, value=value: torch.where(kept, x, value)))
    for layer, value in oracle.activations(twin, words.encode(case.corrupted), "mlp_out").items():
        if layer not in mlps:
            changes.append((layer, "mlp_out", lambda x, value=value: value))
    margin = oracle.margin(token(words, " Mary"), token(words, " John"))
    expected = margin(oracle.logits(twin, words.encode(case.prompt), changes))
    summary = analyze("circuit", model, [case], nodes=nodes, ig_steps=1, **options).summary
    assert summary["circuit_score"] == pytest.approx(expected, abs=1e-4)
    assert min(abs(expected - summary[run]) for run in ("clean", "corrupted")) > 1e-3


HEADS = [(0, 1), (0, 2), (1, 0), (2, 3), (3, 1)]


def test_given_nodes_agree_with_hooks(family, words):
    assert_nodes_agree(*family, words, [*HEADS, "mlp 0", "mlp_out.2"], HEADS, [0, 2])


def test_given_nodes_of_a_mixture_agree_with_hooks(mixture, words):
    assert_nodes_agree(*mixture, words, [*HEADS, "mlp 0", "mlp_out.2"], HEADS, [0, 2])


def test_heads_alone_keep_the_mlps(llama, words):
    assert_nodes_agree(*llama, words, "0.1, 0.2, 1.0, 2.3, 3.1", HEADS, range(4))
    assert_nodes_agree(*llama, words, HEADS, HEADS, [], keep_mlps=False)


def test_every_node_is_the_whole_model(llama):
    nodes = [(layer, head) for layer in range(4) for head in range(4)]
    summary = analyze("circuit", llama[0], tiny.WIDE, nodes=nodes, ig_steps=1).summary
    assert (summary["size"], summary["faithfulness"]) == (summary["n_edges"], 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": ["3.1", "3.7"]}, "no node '3.7'. It has 'input', '0.0' to '3.3' and 'mlp 0' to 'mlp 3'"),
        ({"nodes": [3.1]}, "3.1 is not a name"),
        ({"nodes": []}, "`nodes` is empty"),
        ({"edges": "mlp 9 -> logits"}, "no sender 'mlp 9'"),
        ({"edges": "0.1 -> 3.1.k"}, "no receiver '3.1.k'.*3.0-1.k"),
        ({"edges": "0.1 -> logit"}, "Did you mean 'logits'"),
        ({"edges": "3.1 -> 3.0.q"}, "does not write before"),
        ({"edges": ["3.1"]}, "is not an edge"),
        ({"edges": "3.1 -> logits", "nodes": "3.1"}, "not both"),
        ({"nodes": "3.1", "areas": True}, "a ranking of all edges"),
        ({"keep_mlps": True}, "none are given"),
    ],
)
def test_mistakes_in_a_given_circuit(llama, options, message):
    with pytest.raises(MechdxError, match=message):
        analyze("circuit", llama[0], tiny.WIDE, **options)


@pytest.mark.parametrize(
    ("clean", "corrupted", "aligned"),
    [
        ("Mary and John went, John", "Mary and John went, Tom and Ann", "Mary and John went, Ann"),
        ("Mary and John went, Tom and Ann", "Mary and John went, John", "Mary and John went, John John John"),
        ("Mary and John went, John", "Mary and John went,", "Mary and John went,,"),
        ("Mary and John went, John", "Tom and James Anna went, Ann", "Tom and Anna went, Ann"),
    ],
)
def test_an_unequal_pair_is_run_with_its_corrupted_prompt_aligned(llama, words, clean, corrupted, aligned):
    clean, corrupted, aligned = (f"When {text} gave a drink to" for text in (clean, corrupted, aligned))
    case = replace(UNEQUAL, prompt=clean, corrupted=corrupted)
    result = analyze("circuit", llama[0], [case, tiny.WIDE[0]], edges=EDGES, ig_steps=1)
    row = result.table.iloc[0]
    assert row.corrupted_text == aligned and np.isnan(result.table["corrupted_as_given"][1])
    margin = oracle.margin(token(words, " Mary"), token(words, " John"))
    given, fitted = (margin(oracle.logits(llama[1], words.encode(text))) for text in (corrupted, aligned))
    expected = [fitted, by_hand(llama[1], words, replace(case, corrupted=aligned), EDGES), row.clean]
    np.testing.assert_allclose(result.arrays["patched"][0], expected, atol=1e-4)
    assert row.corrupted_as_given == pytest.approx(given, abs=1e-4)
    caveats = " ".join(result.caveats)
    assert "dropping or repeating" in caveats and "not patched" not in caveats
    assert ("another corruption" in caveats) == (abs(given - fitted) > 0.25 * abs(row.clean - given))


def test_a_corruption_that_only_adds_tokens_is_skipped(llama):
    longer = replace(UNEQUAL, corrupted=UNEQUAL.prompt.replace(" gave", " and Ann gave"))
    table = analyze("circuit", llama[0], [longer, UNEQUAL], sizes=1, ig_steps=1).table
    assert table["status"].tolist() == ["skipped", "ok"] and "only adds tokens" in table["reason"][0]


@pytest.mark.slow
def test_an_unequal_pair_keeps_its_image(vlm):
    case = mechdx.Case("When Tom gave?", "Yes", "No", "When Mary and Ann gave?", image=tiny.picture())
    ours = analyze("circuit", vlm[0], [case], sizes=10, ig_steps=1)
    aligned = replace(case, corrupted="When Ann gave?")
    assert_same_result(ours, analyze("circuit", vlm[0], [aligned], sizes=10, ig_steps=1))


def gemma4():
    """With per-layer inputs, keys and values that later layers share, and a factor on each layer's output."""
    sizes = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512, "global_head_dim": 8}
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
    torch.manual_seed(0)
    module = tf.Gemma4ForCausalLM(tf.Gemma4TextConfig(**tiny.SIZES | sizes | kinds, sliding_window=5))
    for index, layer in enumerate(module.model.layers):
        layer.layer_scalar.fill_(0.6 + 0.2 * index)
    return uneven(module.eval())


@pytest.mark.slow
def test_gemma_4s_per_layer_inputs_are_nodes_of_a_circuit(words):
    model, twin, case = mechdx.load(gemma4(), tokenizer=words), gemma4(), tiny.WIDE[0]
    layers = twin.model.layers
    right, wrong = (token(words, f" {name}") for name in (case.expected, case.foil))

    def margin(text):
        logits = twin(torch.tensor([words.encode(text)])).logits[0, -1]
        return logits[right] - logits[wrong]

    left_out = {"mlp 1b": layers[1].post_per_layer_input_norm, "mlp 2": layers[2].post_feedforward_layernorm}
    first_outputs = {}
    hooks = [
        part.register_forward_hook(lambda part, _, out: first_outputs.setdefault(part, out))
        for part in left_out.values()
    ]
    margin(case.corrupted)
    expected = margin(case.prompt).item()
    for hook in hooks:
        hook.remove()
    arrays = analyze("circuit", model, [case], ig_steps=1, sizes=5).arrays
    nodes = [str(name) for name in arrays["sender"].values if name not in ("input", *left_out)]
    assert abs(expected - arrays["clean"].item()) > 0.01
    assert analyze("circuit", model, [case], nodes=nodes).summary["circuit_score"] == pytest.approx(expected, abs=1e-4)

    taken = []

    def take(_, args):
        taken.append(args[0].clone())
        return taken[-1]

    def take_side(_, args):
        taken.append(args[1].clone())
        return args[0], taken[-1], *args[2:]

    with layers[0].register_forward_pre_hook(take_side), layers[0].per_layer_input_gate.register_forward_pre_hook(take):
        margin(case.corrupted)
        slopes = torch.autograd.grad(margin(case.prompt), taken[2:])
    by_side, by_residual = (((taken[2 + part] - taken[part]) * slopes[part]).sum().item() for part in (0, 1))
    assert min(abs(by_side), abs(by_residual)) > 1e-3
    assert arrays["edge_score"].sel(receiver="mlp 0b").sum().item() == pytest.approx(by_side + by_residual, abs=1e-4)
