"""The census's reference: one patch by plain torch hooks, on a twin of the model that nnsight has never touched.

It is told a site's module and side by the layout, and shares no code with the package.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import isqrt
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers.modeling_utils import AttentionInterface

Restore = Callable[[Tensor, Tensor], None]
"""Copies a part of the clean run's tensor, which is its second argument, into the corrupted run's."""
Swap = Callable[[Tensor], Tensor]


def patched_logits(twin: Any, site: dict[str, Any], sides: list[dict[str, Any]], restore: Restore) -> Tensor:
    """The logits of the second of two inputs, with a part of a site restored from the first."""
    kept: list[Tensor] = []

    def swap(value: Tensor) -> Tensor:
        patched = value.clone(memory_format=torch.contiguous_format)
        if kept:
            restore(patched, kept[0])
        kept.append(patched.clone())
        # A sum that the skip connection holds too must change for both.
        return value.copy_(patched) if site["name"] in ("resid_mid", "resid_cross") else patched

    place = _at_attention_call if site["at"] in ("qkv", "attention") else _at_module
    if site["name"] == "experts":
        place = _at_experts
    with torch.no_grad(), place(twin.get_submodule(site["path"]), site, swap):
        twin(**sides[0])
        return twin(**sides[1]).logits


def restore_token(n_units: int, cell: tuple[int, ...], value: Tensor, clean: Tensor) -> None:
    """Restore one (position) or one (position, unit) of a single row."""
    shape = (-1, n_units, value.shape[-1] // n_units)
    value.view(shape)[cell] = clean.view(shape)[cell]


def restore_cell(n_positions: int, position: int, value: Tensor, clean: Tensor) -> None:
    """Restore a class token, or one square of a square picture that is divided into these positions."""
    n_cells = isqrt(n_positions)
    n_class_tokens = n_positions - n_cells**2
    side = value.shape[-1] if value.ndim == 4 else isqrt(value.shape[1])
    along = torch.arange(side) * n_cells // side
    in_cell = (along[:, None] * n_cells + along) == position - n_class_tokens
    if value.ndim == 4:
        value[..., in_cell] = clean[..., in_cell]
    else:
        chosen = torch.cat([torch.arange(value.shape[1] - side**2) == position, in_cell.flatten()])
        value[:, chosen] = clean[:, chosen]


@contextmanager
def _at_module(module: Any, site: dict[str, Any], swap: Swap) -> Iterator[None]:
    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = next(iter(kwargs), "")
        return ((swap(args[0]), *args[1:]), kwargs) if args else (args, {**kwargs, name: swap(kwargs[name])})

    def after(_: Any, args: Any, out: Any) -> Any:
        return swap(out) if isinstance(out, Tensor) else (swap(out[0]), *out[1:])

    is_input = site["at"] == "input"
    with (
        module.register_forward_pre_hook(before, with_kwargs=True) if is_input else module.register_forward_hook(after)
    ):
        yield


@contextmanager
def _at_experts(module: Any, site: dict[str, Any], swap: Swap) -> Iterator[None]:
    """Swap each token's chosen experts and their weights together."""

    def before(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        tokens, chosen, weights = args
        both = swap(torch.cat([chosen.flatten(1).to(weights), weights], 1))
        return tokens, both[:, : -weights.shape[1]].to(chosen).view(chosen.shape), both[:, -weights.shape[1] :]

    with module.register_forward_pre_hook(before):
        yield


@contextmanager
def _at_attention_call(module: Any, site: dict[str, Any], swap: Swap) -> Iterator[None]:
    """Wrap the model's own eager attention, which no hook reaches. `swap` gets [1, position, heads' values joined]."""

    def by_token(value: Tensor) -> Tensor:
        tokens_first = value.transpose(1, 2)
        return swap(tokens_first.flatten(2)).view(tokens_first.shape).transpose(1, 2)

    def wrapped(_: Any, implementation: str, eager: Callable[..., Any]) -> Callable[..., Any]:
        def attend(caller: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
            inputs = {"q": query, "k": key, "v": value}
            if caller is module and site["name"] in inputs:
                inputs[site["name"]] = by_token(inputs[site["name"]])
            out, weights = eager(caller, *inputs.values(), *args, **kwargs)
            if caller is module and site["at"] == "attention":
                values = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
                out = (by_token(weights) @ values).transpose(1, 2).contiguous()
            return out, weights

        return attend

    with mock.patch.object(AttentionInterface, "get_interface", wrapped):
        yield
