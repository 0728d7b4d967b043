"""A `HookedTransformer` behind the calling convention of a transformers model, which the engine speaks.

The shell owns no weights: it calls the embeddings, blocks, norm and unembedding of the model that it is given.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from mechdx.engine.user_code import runs_user_code
from mechdx.engine.worker.shared_prefix import folded_attention
from mechdx.engine.worker.types import Branch, Layer, Layout, ResidualSum, ResolvedSite

Heads = Float[Tensor, "batch position head d_head"]
Residual = Float[Tensor, "batch position d_model"]


class _CacheEntry:
    """One layer of a transformers cache, as a block takes it. Stored tensors are never written to."""

    def __init__(self, index: int, values_hook: nn.Module, cache: Any, past: int) -> None:
        self.index = index
        self.values_hook = values_hook
        self.cache = cache
        self.past_keys = torch.empty(0, past)  # only its length is read

    def append(self, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
        """Store new keys and values, and return those of all positions."""
        if self.cache is not None:
            swap = "batch a b d -> batch b a d"
            stored = self.cache.update(rearrange(keys, swap), rearrange(values, swap), self.index)
            keys, values = (rearrange(tensor, swap) for tensor in stored)
            values = values.clone()  # `v` is edited in place
        return keys, self.values_hook(values)


class _Block(nn.Module):
    """A TransformerLens block, called like a transformers layer."""

    def __init__(self, block: nn.Module, index: int) -> None:
        super().__init__()
        self.block = block
        self.index = index
        self.values = nn.Identity()
        """The values of all positions pass through it, so that a trace can reach them."""

    def forward(
        self, hidden: Tensor, past_key_values: Any, past: int, runs: list[int] | None = None, **shared: Any
    ) -> Any:
        hidden = hidden.to(next(self.block.parameters()).device)
        if runs is not None:
            return self._continue_runs(hidden, past_key_values, past, runs)
        return self.block(
            hidden, past_kv_cache_entry=_CacheEntry(self.index, self.values, past_key_values, past), **shared
        )

    def _continue_runs(self, hidden: Residual, cache: Any, past: int, runs: list[int]) -> Residual:
        """Run a Llama's block on unpadded rows, each of which continues one of the `runs` in the cache.

        The block's own `forward` would norm its input three times, and copy, rotate and repeat the cached keys for
        every row. The hook points from `hook_z` on are passed as usual.
        """
        block: Any = self.block
        attention = block.attn
        normed = block.ln1(hidden)
        query, key, value = attention.calculate_qkv_matrices(normed, normed, normed)
        query, key = (attention.apply_rotary(heads, past).transpose(1, 2) for heads in (query, key))
        call = {"query": query, "key": key, "value": value.transpose(1, 2), "scaling": 1 / attention.attn_scale}
        stored = call["key"], call["value"]
        if past:
            cached = cache.layers[self.index]
            stored = attention.apply_rotary(cached.keys.transpose(1, 2)).transpose(1, 2), cached.values
        heads = attention.hook_z(folded_attention(call, stored, runs, past, (), 0))
        outlet = rearrange(attention.W_O, "head d model -> model (head d)")
        attended = block.hook_attn_out(nn.functional.linear(heads.flatten(2), outlet, attention.b_O))
        hidden = block.hook_resid_mid(hidden + attended)
        out: Residual = block.hook_resid_post(hidden + block.apply_mlp(block.ln2(hidden)))
        return out


class _Decoder(nn.Module):
    """The embeddings, blocks and final norm, called like a transformers decoder."""

    def __init__(self, lens: Any) -> None:
        super().__init__()
        self.embed = lens.embed
        self.hook_embed = lens.hook_embed
        self.pos_embed = getattr(lens, "pos_embed", None)
        """`get_residual` calls it. As a child it counts among the model's weights."""
        self.layers = nn.ModuleList(_Block(block, index) for index, block in enumerate(lens.blocks))
        self.norm = lens.ln_final if lens.cfg.normalization_type else nn.Identity()
        self.get_residual = lens.get_residual

    def forward(
        self,
        input_ids: Int[Tensor, "batch position"],
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool = False,
    ) -> Any:
        if use_cache and past_key_values is None:
            past_key_values = transformers.DynamicCache()
        past = 0 if past_key_values is None else past_key_values.get_seq_length()
        embedded = self.hook_embed(self.embed(input_ids))
        hidden, positions = self.get_residual(embedded, past, attention_mask=attention_mask, tokens=input_ids)
        for layer in self.layers:
            hidden = layer(
                hidden, past_key_values, past, shortformer_pos_embed=positions, attention_mask=attention_mask
            )
        return BaseModelOutputWithPast(last_hidden_state=self.norm(hidden), past_key_values=past_key_values)


class HookedShell(transformers.PreTrainedModel, transformers.GenerationMixin):  # type: ignore[misc]
    """A `HookedTransformer`, called like a transformers causal language model."""

    def __init__(self, lens: Any, end_token: int | list[int] | None) -> None:
        cfg = lens.cfg
        sizes = {"num_hidden_layers": cfg.n_layers, "vocab_size": cfg.d_vocab, "max_position_embeddings": cfg.n_ctx}
        super().__init__(transformers.PreTrainedConfig(**sizes, attn_implementation="eager"))
        self.model = _Decoder(lens)
        self.unembed = lens.unembed
        self.softcap = max(cfg.output_logits_soft_cap or 0, 0) or None
        self.generation_config.eos_token_id = end_token

    def forward(
        self,
        input_ids: Int[Tensor, "batch position"],
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool = False,
        logits_to_keep: int = 0,
        **ignored: Any,
    ) -> Any:
        out = self.model(input_ids, attention_mask, past_key_values, use_cache)
        logits = self.unembed(out.last_hidden_state[:, -logits_to_keep:])
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        return CausalLMOutputWithPast(logits=logits, past_key_values=out.past_key_values)


def hooked_layout(shell: HookedShell, cfg: Any) -> Layout:
    """Return the shell's layout. TransformerLens has named the parts already, so nothing is probed."""
    return {
        "decoder": "model",
        "decoder_args": ["input_ids", "attention_mask", "past_key_values", "use_cache"],
        "embed": "model.embed",
        "vocabulary": cfg.d_vocab,
        "width": cfg.d_model,
        "keeps_logits": True,
        "takes_positions": False,
        "sandbox": False,
        "gradients": True,
        "towers": [],
        "head": "unembed",
        "head_weights": {"weight": "W_U", "bias": "b_U", "transposed": True},
        "final": ["model.norm"],
        "after_decoder": [],
        "scale": 1.0,
        "softcap": shell.softcap,
        "layers": [
            {**_layer_layout(f"model.layers.{index}", cfg), "takes_runs": _is_plain_llama(layer.block, cfg)}
            for index, layer in enumerate(shell.model.layers)
        ],
    }


def _is_plain_llama(block: Any, cfg: Any) -> bool:
    """Return whether `_Block._continue_runs` computes what this block does, and skips no hook of the user's."""
    is_split = cfg.use_split_qkv_input or cfg.use_attn_in
    is_llama = cfg.original_architecture == "LlamaForCausalLM" and not (is_split or cfg.load_in_4bit)
    return is_llama and not any(map(runs_user_code, block.modules()))


def _layer_layout(path: str, cfg: Any) -> Layer:
    block = f"{path}.block"
    sites = _layer_sites(path, cfg)
    norms = {name: f"{block}.{name}" if cfg.normalization_type else None for name in ("ln1", "ln2", "ln1_post")}
    branches: dict[str, Branch] = {
        "mixer": {"reads": "resid_pre", "norm": norms["ln1"], "inlets": ["_inlet0", "_inlet1", "_inlet2"]}
    }
    if not cfg.attn_only:
        reads = "resid_pre" if cfg.parallel_attn_mlp else "resid_mid"
        branches["mlp"] = {"reads": reads, "norm": norms["ln2"], "inlets": ["_feed0"]}
    norm_after_attention = norms["ln1_post"] if cfg.use_normalization_before_and_after else None
    return {
        "path": path,
        "wraps": block,
        "kind": "softmax",
        "arity": None,
        "mixers": [f"{block}.attn"],
        "mixer": f"{block}.attn",
        "mlp": None if cfg.attn_only else f"{block}.mlp",
        "sites": sites,
        "sums": _residual_sums(sites),
        "branches": branches,
        "outlet": {"path": f"{block}.attn", "weight": "W_O", "norm": norm_after_attention},
    }


def _layer_sites(path: str, cfg: Any) -> dict[str, ResolvedSite]:
    """Return a layer's sites, in the order of execution."""
    block = f"{path}.block"
    sites: dict[str, ResolvedSite] = {
        "resid_pre": {"path": path, "at": "input"},
        **_inlets(f"{block}.attn", cfg),
        **attention_sites(f"{block}.attn", f"{path}.values", rotated=cfg.positional_embedding_type == "rotary"),
        "heads": {"path": f"{block}.attn.hook_z", "at": "output", "heads": cfg.n_heads},
        "attn_out": {"path": f"{block}.hook_attn_out", "at": "output"},
    }
    if not cfg.attn_only:
        if not cfg.parallel_attn_mlp:
            sites["resid_mid"] = {"path": f"{block}.hook_resid_mid", "at": "output"}
        sites["_feed0"] = {"path": f"{block}.mlp", "at": "input"}
        if not cfg.num_experts:
            sites["neurons"] = {"path": f"{block}.mlp.hook_post", "at": "output"}
        sites["mlp_out"] = {"path": f"{block}.hook_mlp_out", "at": "output"}
    sites["resid_post"] = {"path": path, "at": "output"}
    return {name: {**site, "name": name} for name, site in sites.items()}


def _residual_sums(sites: dict[str, ResolvedSite]) -> dict[str, ResidualSum]:
    """Return the sum that each of a layer's addends is checked against."""
    if "resid_mid" in sites:
        after_mlp: ResidualSum = {"parts": ["resid_mid", "mlp_out"], "gain": 1.0, "total": "resid_post"}
        after_attention: ResidualSum = {"parts": ["resid_pre", "attn_out"], "gain": 1.0, "total": "resid_mid"}
        return {"resid_mid": after_mlp, "mlp_out": after_mlp, "attn_out": after_attention}
    addends = [name for name in ("attn_out", "mlp_out") if name in sites]
    return {name: {"parts": ["resid_pre", *addends], "gain": 1.0, "total": "resid_post"} for name in addends}


def _inlets(attention: str, cfg: Any) -> dict[str, ResolvedSite]:
    """Return the sites of the query, key and value projections. Those are no modules, so their weights are named."""
    n_kv_heads = None if cfg.ungroup_grouped_query_attention else cfg.n_key_value_heads
    inlets: dict[str, ResolvedSite] = {}
    for number, role in enumerate("qkv"):
        grouped = n_kv_heads and role != "q"
        inlets[f"_inlet{number}"] = {
            "path": f"{attention}.hook_{role}",
            "at": "output",
            "role": role,
            "holder": attention,
            "weight": f"_W_{role.upper()}" if grouped else f"W_{role.upper()}",
            "width": cfg.d_head * (n_kv_heads if grouped else cfg.n_heads),
        }
    return inlets


def attention_sites(attention: str, values: str, rotated: bool) -> dict[str, ResolvedSite]:
    """Return the sites `q`, `k`, `v` and `pattern`, from an attention module's hook points.

    Values are made before the rotation of queries and keys, and handed out after it, to keep the standard order.
    """
    sites: dict[str, ResolvedSite] = {
        name: {"path": f"{attention}.hook_{name}", "at": "output"} for name in ("q", "k", "v", "pattern")
    }
    sites["v"]["path"] = values
    sites["pattern"]["before"] = f"{attention}.hook_attn_scores"
    if rotated:
        sites |= {name: {**sites[name], "path": f"{attention}.hook_rot_{name}", "before": values} for name in "qk"}
        sites["v"] = {"path": sites["k"]["path"], "at": "output", "aside": values}
    return sites
