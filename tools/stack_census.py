"""The census of masked models, encoder-decoders and image classifiers. `tools.census` runs it."""

import copy
import re
import sys
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import mechdx
from mechdx.core.sites import AXES, NAMES
from tests.support import tiny_stacks
from tools import shrink
from tools.plain_hooks import patched_logits, restore_cell, restore_token
from tools.stack_sizes import LABELS

PAGE = Path(__file__).parents[1] / "docs" / "census-stacks.md"
TITLES = {"masked": "Masked models", "seq2seq": "Sequence-to-sequence models", "image": "Image classifiers"}
COLUMNS = {
    "Residual": ["resid_pre", "resid_post"],
    "Attention and MLP outputs": ["attn_out", "mlp_out"],
    "Heads": ["heads"],
    "Neurons": ["neurons"],
    "Patterns, q, k, v": ["pattern", "q", "k", "v"],
    "Cross-attention": ["cross_attn_out", "cross_heads"],
}
TOLERANCE = 1e-4
"""Of a difference from hooks, as a share of the largest logit."""
_METHOD = f"""
Each is a tiny random model in float32, built from its real class; no real weights were run. Every name that passes
its check is swept in every layer by `causal_trace`, and is then held to these tests on a twin:

- The clean and corrupted scores are those of the twin's own forward, on inputs made without mechdx.
- Each site is patched again at the module that was discovered, where it matters most and at one other position, with
  plain torch hooks or a wrapper of eager attention. The largest difference is given as a share of the largest logit,
  and above {TOLERANCE:g} it is wrong. A name whose patches move nothing is a "no".
- Each site lies in the sublayer that its name says, by the names of transformers' own modules, and has as many heads
  as the configuration. No module of a layer's class is left out of the stack.

A "no" without a note was not found. Models in stages have the residual sites alone."""
_UNIT = 1
"""The head, neuron or expert that is patched."""
_PICTURES = [shrink.picture(seed) for seed in (0, 1)]
_SUBLAYERS = {
    "attention": ("q", "k", "v", "pattern", "heads", "attn_out", "resid_mid"),
    "cross-attention": ("cross_pattern", "cross_heads", "cross_attn_out", "resid_cross"),
    "MLP": ("router", "experts", "neurons", "mlp_out"),
}
_words = cache(tiny_stacks.tokenizer)


@dataclass
class Stack:
    """What the census found in one stack."""

    name: str
    passed: set[str]
    gap: float = 0.0
    faults: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Row:
    """What became of one class: its stacks; or why it was not built, was refused or crashed."""

    stacks: list[Stack] = field(default_factory=list)
    unbuilt: str = ""
    refused: str = ""
    crashed: str = ""

    @property
    def is_wrong(self) -> bool:
        return bool(self.crashed) or any(stack.faults for stack in self.stacks)

    @property
    def has_residual(self) -> bool:
        has_all = all(set(COLUMNS["Residual"]) <= stack.passed for stack in self.stacks)
        return bool(self.stacks) and has_all and not self.is_wrong


@dataclass(frozen=True)
class Trial:
    """A case, and the same for a twin: its clean and corrupted arguments, made without mechdx."""

    case: mechdx.Case
    twin: Any
    sides: list[dict[str, Any]]
    position: int | None
    """Where the answer is read; None in a classifier."""

    def margin(self, scored: list[str], logits: torch.Tensor) -> float:
        """Return the case's margin. Its answers are spelled as mechdx `scored` them, which follows the top token."""
        if [answer.strip().lower() for answer in scored] != [
            str(self.case.expected).lower(),
            str(self.case.foil).lower(),
        ]:
            raise ValueError(f"other answers were scored: {scored}")
        if self.position is None:
            return float(logits[0, LABELS.index(scored[0])] - logits[0, LABELS.index(scored[1])])
        (expected,), (foil,) = (_words().encode(answer, add_special_tokens=False) for answer in scored)
        return float(logits[0, self.position, expected] - logits[0, self.position, foil])


def examine(model_type: str, table: str, class_name: str | None = None) -> Row:
    """Build a class tiny, and put each of its stacks through the checks and plain hooks."""
    try:
        module = shrink.build(model_type, table, class_name)
    except RuntimeError as error:
        return Row(unbuilt=str(error))
    preprocessor = shrink.image_processor(module.config) if table == "image" else _words()
    trial = _trial(copy.deepcopy(module), table, preprocessor)
    try:
        model = mechdx.load(module, tokenizer=preprocessor)
    except mechdx.MechdxError as error:
        if error.__cause__ is not None:  # the twin runs, so this is a crash in other words
            raise
        return Row(refused=str(error).partition("cannot be traced: ")[2] or str(error))
    stacks = [model.stack("encoder"), model] if module.config.is_encoder_decoder else [model]
    row = Row([_examine_stack(stack, trial) for stack in stacks])
    if left_out := _layers_left_out(trial, [layer["path"] for stack in stacks for layer in stack.layout["layers"]]):
        row.stacks[0].faults.append(f"`{left_out[0]}` is a layer, and is in no stack")
    return row


def _trial(twin: Any, table: str, preprocessor: Any) -> Trial:
    for part in twin.modules():
        if isinstance(getattr(part, "config", None), transformers.PreTrainedConfig):
            part.config._attn_implementation = "eager"
    if table == "image":
        example = tiny_stacks.EXAMPLES["vit"]
        case = replace(example.case, image=_PICTURES[0], corrupted_image=_PICTURES[1])
        sides = [dict(preprocessor(picture, return_tensors="pt")) for picture in _PICTURES]
        return Trial(case, twin, sides, None)
    example = tiny_stacks.EXAMPLES["t5 decoder" if twin.config.is_encoder_decoder else "bert"]
    sides = [dict(example.arguments(preprocessor, side)) for side in (0, 1)]
    for side in sides if twin.config.is_encoder_decoder else ():
        start = twin.generation_config.decoder_start_token_id
        side["decoder_input_ids"][0, 0] = twin.generation_config.bos_token_id if start is None else start
        side["use_cache"] = False
    ids = sides[0]["input_ids"][0].tolist()
    return Trial(
        example.case, twin, sides, -1 if twin.config.is_encoder_decoder else ids.index(preprocessor.mask_token_id)
    )


def _examine_stack(model: Any, trial: Trial) -> Stack:
    layers = model.layout["layers"]
    found = [name for name in NAMES if any(name in layer["sites"] for layer in layers)]
    checks = model.checks.of(model.encoder.encode_case(trial.case), found)
    stack = Stack(model.stack_name, {name for name in found if checks[name].passed})
    stack.notes = [f"`{name}`: {checks[name].detail}" for name in found if name not in stack.passed][:1]
    if "resid_pre" not in stack.passed:  # every analysis rests on it
        return replace(stack, passed=set())
    sites = [
        (index, site)
        for index, layer in enumerate(layers)
        for name, site in layer["sites"].items()
        if name in stack.passed and not site.get("read_only")
    ]
    _compare_with_hooks(model, trial, sites, stack)
    order = _order_of_modules(trial)
    for index, site in sites:
        expected = next((kind for kind, names in _SUBLAYERS.items() if site["name"] in names), None)
        if expected and (actual := _sublayer_of(trial.twin, order, layers[index]["path"], site)) != expected:
            stack.faults.append(f"`{site['name']}` of layer {index} is in the {actual}")
    if "cross_attn_out" not in found and "source" in model.layout["stack"]:
        stack.notes.append("no cross-attention was found apart from its self-attention")
    return stack


def _compare_with_hooks(model: Any, trial: Trial, sites: list[tuple[int, dict[str, Any]]], stack: Stack) -> None:
    """Sweep these sites by position. Patch each again with hooks, where it matters most and at one other position."""
    listed = [f"{site['name']}.{index}" + (f".{_UNIT}" if _has_units(site) else "") for index, site in sites]
    result = mechdx.run("causal_trace", model, [trial.case], sites=listed, by="position", min_effect=0, progress=False)
    if not result.summary["n_ok"]:
        raise RuntimeError(result.table["reason"][0])
    stack.notes += [
        f"the shortcut `{check.name.split()[0]}` is not taken" for check in result.checks if not check.passed
    ]
    margin = partial(trial.margin, list(result.table.loc[0, ["scored_for", "scored_against"]]))
    with torch.no_grad():
        native = [trial.twin(**side).logits for side in trial.sides]
    size = float(native[0][native[0].isfinite()].abs().max())
    clean, corrupted = (margin(logits) for logits in native)
    scores = {"clean": clean, "corrupted": corrupted}
    gaps = {f"the {side} score": abs(result.arrays[side].item() - score) for side, score in scores.items()}
    felt = dict.fromkeys((site["name"] for _, site in sites), 0.0)
    rng = np.random.default_rng(0)
    for (index, site), patched in zip(sites, result.arrays["patched"].values[0], strict=True):
        moved = np.abs(patched - corrupted)
        felt[site["name"]] = max(felt[site["name"]], moved.max())
        for position in {int(moved.argmax()), int(rng.integers(len(moved)))}:
            if "cells" in site:
                restore = partial(restore_cell, len(patched), position)
            elif _has_units(site):
                restore = partial(restore_token, _n_units(model, index, site), (position, _UNIT))
            else:
                restore = partial(restore_token, 1, (position,))
            logits = patched_logits(trial.twin, site, trial.sides, restore)
            gaps[f"`{site['name']}.{index}` at {position}"] = abs(patched[position] - margin(logits))
    stack.gap = float(np.max(list(gaps.values()))) / size
    if not stack.gap <= TOLERANCE:
        stack.faults.append(f"{max(gaps, key=gaps.__getitem__)} differs from the twin's")
        return
    # Where no patch moves the score by much more than the two differ, their agreement shows nothing.
    if idle := [name for name, most in felt.items() if not most > 10 * max(stack.gap, 1e-7) * size]:
        stack.passed -= set(idle)
        if clean == corrupted:
            stack.notes.append("its own forward gives both inputs one score")
        stack.notes.append(f"no patch of {', '.join(f'`{name}`' for name in idle)} moves this model's score")


def _has_units(site: dict[str, Any]) -> bool:
    """Return whether one unit of a site is patched. Neurons are patched together, since many are off."""
    return site["name"] in AXES and AXES[site["name"]][0] == "head"


def _n_units(model: Any, index: int, site: dict[str, Any]) -> int:
    """Return a site's number of heads by the configuration of its module, or of the nearest that holds it."""
    path = site["path"]
    side = "decoder" if "source" in model.layout["stack"] else "encoder"
    names = [f"{side}_attention_heads", f"num_{side}_attention_heads", "num_self_attention_heads"]
    names = ["num_key_value_heads"] * (site["name"] in ("k", "v")) + [*names, "num_attention_heads"]
    while not hasattr(model.module.get_submodule(path), "config"):
        path = path.rpartition(".")[0]
    config = model.module.get_submodule(path).config
    return next(count for name in names if (count := getattr(config, name, None)))


def _order_of_modules(trial: Trial) -> list[tuple[str, str]]:
    """Return each entry into a module and each exit from one, in the order of a run of the twin."""
    order: list[tuple[str, str]] = []
    hooks = []
    for path, module in trial.twin.named_modules():
        hooks.append(module.register_forward_pre_hook(lambda *_, path=path: order.append((path, "input"))))
        hooks.append(module.register_forward_hook(lambda *_, path=path: order.append((path, "output"))))
    with torch.no_grad():
        trial.twin(**trial.sides[0])
    for hook in hooks:
        hook.remove()
    return order


def _sublayer_of(twin: Any, order: list[tuple[str, str]], layer: str, site: dict[str, Any]) -> str:
    """Return where a site is by the names that transformers gives its modules, which discovery does not go by.

    What is added to the residual, and the sum, belong to the last matrix or Fourier transform before them.
    """
    path = site["path"]
    if site["name"].endswith(("_out", "_mid", "_cross")):
        earlier = [other for other, side in order[: order.index((path, site["at"])) + 1] if side == "output"]
        path = next(other for other in reversed(earlier) if "fourier" in other or _has_matrix(twin, other))
    within = path.removeprefix(layer).lower()
    if re.search("cross|encoder_attn|encdec", within):
        return "cross-attention"
    return "attention" if re.search("attn|attention|fourier", within) else "MLP"


def _has_matrix(twin: Any, path: str) -> bool:
    return any(weight.ndim > 1 for weight in twin.get_submodule(path).parameters(recurse=False))


def _layers_left_out(trial: Trial, layers: list[str]) -> list[str]:
    """Return the modules that run in a list and are of a layer's class, but are no layer nor part of one."""
    twin = trial.twin
    classes = {type(twin.get_submodule(path)) for path in layers}
    return [
        path
        for path, side in _order_of_modules(trial)
        if side == "input" and path[-1:].isdigit() and type(twin.get_submodule(path)) in classes
        if not any(f"{path}.".startswith(f"{layer}.") for layer in layers)
    ]


def _lines(class_name: str, row: Row) -> list[str]:
    """Return a class's rows of its table."""
    if not row.stacks:
        why = f"Crashed: {row.crashed}" if row.crashed else f"Refused: {row.refused}"
        return [f"| `{class_name}` | | {' | '.join(['no'] * len(COLUMNS))} | | {why.replace('|', '/')} |"]
    lines = []
    for stack in row.stacks:
        marks = ["yes" if set(names) <= stack.passed else "no" for names in COLUMNS.values()]
        if stack.name != "decoder":
            marks[-1] = ""
        notes = "; ".join(dict.fromkeys([*(f"**Wrong:** {fault}" for fault in stack.faults), *stack.notes]))
        lines.append(f"| `{class_name}` | {stack.name} | {' | '.join(marks)} | {stack.gap:.0e} | {notes} |")
    return lines


def _counts(title: str, rows: list[Row]) -> str:
    """Return a row of the summary. A class that could not be built counts against the share."""
    residual = sum(row.has_residual for row in rows)
    wrong = sum(row.is_wrong for row in rows)
    unbuilt = sum(bool(row.unbuilt) for row in rows)
    refused = len(rows) - residual - wrong - unbuilt
    return f"| {title} | {len(rows)} | **{residual} ({residual / len(rows):.0%})** | {refused} | {unbuilt} | {wrong} |"


def _page(tables: dict[str, dict[str, Row]], everything: list[Row]) -> str:
    page = [
        "# Census of other stacks\n\n<!-- Written by `python -m tools.census stacks`. -->\n",
        f"These are the classes in three tables of transformers {transformers.__version__}. Causal models have a\n"
        "[census of their own](census.md). An encoder-decoder counts only if both its stacks pass, and one that is\n"
        "in two tables counts once in the total.\n",
        "| Table | Classes | Have the residual sites | Refused, or not shown | Not built | Wrong or crashed |",
        "|---|---|---|---|---|---|",
        *(_counts(TITLES[table], list(rows.values())) for table, rows in tables.items()),
        _counts("All", everything),
        _METHOD,
    ]
    for table, rows in tables.items():
        page += [
            f"\n## {TITLES[table]}\n",
            f"| Class | Stack | {' | '.join(COLUMNS)} | Largest difference | Note |\n|{'---|' * (len(COLUMNS) + 4)}",
            *(line for name, row in rows.items() if not row.unbuilt for line in _lines(name, row)),
        ]
    page += [
        "\n## Not built\n",
        *(f"- {row.unbuilt.partition('. ')[0]}" for row in everything if row.unbuilt),
        "\n## Out of scope\n",
    ]
    outside = [name for name in shrink.architectures("seq2seq") if shrink.out_of_scope(name, "seq2seq")]
    listed = ", ".join(f"`{name}`" for name in outside)
    page.append(
        f"The sequence-to-sequence table also lists {len(outside)} decoder-only models with an audio tower: {listed}."
    )
    return "\n".join(page) + "\n"


def main(only: list[str]) -> None:
    """Rewrite the page; or print `only` these tables and model types."""
    rows: dict[str, Row] = {}
    tables: dict[str, dict[str, Row]] = {table: {} for table in TITLES}
    for table in TITLES:
        for model_type in shrink.architectures(table):
            if shrink.out_of_scope(model_type, table) or (only and not {table, model_type} & set(only)):
                continue
            for name in shrink.class_names(model_type, table):
                if name not in rows:
                    try:
                        rows[name] = examine(model_type, table, name)
                    except Exception as error:  # a crash is no refusal: it counts as wrong
                        rows[name] = Row(crashed=f"{error!r:.200}")
                    print(rows[name].unbuilt or "\n".join(_lines(name, rows[name])), flush=True)
                tables[table][name] = rows[name]
    everything = list(rows.values())
    print(_counts("All", everything))
    if only:
        return
    PAGE.write_text(_page(tables, everything))
    wrong = [name for name, row in rows.items() if row.is_wrong]
    if wrong or sum(row.has_residual for row in everything) < 0.8 * len(everything):
        sys.exit(f"The census is below its promise. Wrong: {wrong}")
