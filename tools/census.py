"""The architectures in four of transformers' tables, built tiny and put through the checks and plain hooks.

python -m tools.census                  rewrites docs/census.md, of causal models, and fails below the promised shares
python -m tools.census gptj opt         prints only those
python -m tools.census stacks           the same for docs/census-stacks.md: masked, seq2seq and image models
python -m tools.census stacks t5 swin   prints only those, or with "masked", "seq2seq" or "image", that table
"""

import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import mechdx
from mechdx.engine.worker.sweep.run import SHORTCUTS
from tests.support import tiny
from tools import stack_census
from tools.plain_hooks import patched_logits, restore_token
from tools.shrink import architectures, build, out_of_scope

PAGE = Path(__file__).parents[1] / "docs" / "census.md"
COLUMNS = {
    "residual": ["resid_pre"],
    "attention and MLP outputs": ["attn_out", "mlp_out"],
    "heads": ["head"],
    "attention patterns": [],
    "attention edits": [],
    "edges": [],
}
CASE = tiny.CASES[0]


def hooked(twin: Any, layout: dict[str, Any], component: str, words: Any, cell: tuple[int, ...]) -> float:
    """The margin after one patch by plain torch hooks."""
    site = layout["layers"][cell[0]]["sites"]["heads" if component == "head" else component]
    sides = [
        {"input_ids": torch.tensor([words.encode(text)]), "use_cache": False} for text in (CASE.prompt, CASE.corrupted)
    ]

    def restore(value: torch.Tensor, clean: torch.Tensor) -> None:
        if site.get("streams") == 0:
            value[:, 0, cell[1]] = clean[:, 0, cell[1]]
        else:
            by_token = (len(words.encode(CASE.prompt)), -1)
            restore_token(site.get("heads", 1), cell[1:], value.view(by_token), clean.view(by_token))

    logits = patched_logits(twin, site, sides, restore)[0, -1]
    return float(logits[words.encode(" Mary")[0]] - logits[words.encode(" John")[0]])


def against_hooks(model: Any, twin: Any, component: str, words: Any) -> float:
    """The largest difference from hooks, over the sweep's strongest sites and some at random."""
    result = mechdx.run("causal_trace", model, [CASE], component=component, by="position", min_effect=0, progress=False)
    patched = result.arrays["patched"].values[0]
    moved = np.nan_to_num(np.abs(patched - result.arrays["corrupted"].item()), nan=-1).ravel()
    picks = [*np.argsort(-moved)[:3], *np.random.default_rng(0).choice(np.flatnonzero(moved >= 0), 5)]
    cells = [tuple(map(int, np.unravel_index(pick, patched.shape))) for pick in picks]
    return max(abs(patched[cell] - hooked(twin, model.layout, component, words, cell)) for cell in cells)


def against_identities(model: Any, passed: set[str]) -> list[float]:
    """How far scores are from what they must be: after a full knockout, and in the empty and the whole circuit."""
    run, gaps = partial(mechdx.run, model=model, cases=[CASE], min_effect=0, progress=False), []
    if "attention edits" in passed:
        summary = run("attention_knockout").summary
        gaps.append(abs(summary["effect_left"] * summary["effect"]))
    if "edges" in passed:
        arrays = run("circuit", ig_steps=2, sizes=20).arrays.isel(case=0)
        gaps += [abs(float(arrays["patched"][at] - arrays[end])) for at, end in ((0, "corrupted"), (-1, "clean"))]
    return gaps


def examine(name: str, words: Any) -> dict[str, Any]:
    try:
        module, twin = build(name), build(name)
    except RuntimeError as error:
        return {"unbuilt": str(error)}
    attends = any("Attention" in type(part).__name__ and "Rwkv" not in type(part).__name__ for part in module.modules())
    row: dict[str, Any] = {"attends": attends, "passed": set(), "gap": 0.0, "notes": []}
    try:
        model = mechdx.load(module, tokenizer=words)
    except mechdx.MechdxError as error:
        return row | {"notes": [str(error).split(". ")[0]]}
    levels = {check["name"]: check for check in model.inspect()["levels"]["text"]}
    row["passed"] = {level for level, check in levels.items() if check["passed"]}
    row["notes"] = [levels[level]["detail"] for level in COLUMNS if level not in row["passed"]][:1]
    has_mlp = any("mlp_out" in layer["sites"] for layer in model.layout["layers"])
    parts = [part for level, some in COLUMNS.items() for part in some if level in row["passed"]]
    gaps = [against_hooks(model, twin, part, words) for part in parts if has_mlp or part != "mlp_out"]
    gaps += against_identities(model, row["passed"])
    return row | {"gap": float(np.max(gaps, initial=0))}


def line(name: str, row: dict[str, Any]) -> str:
    marks = " | ".join("yes" if level in row["passed"] else "no" for level in COLUMNS)
    shortcuts = sum(f"shortcut {shortcut}" in row["passed"] for shortcut in SHORTCUTS)
    gap = f"{row['gap']:.0e}" if "residual" in row["passed"] else ""
    return f"| `{name}` | {marks} | {shortcuts} | {gap} | {' '.join(row['notes']).replace('|', '/')} |"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if sys.argv[1:2] == ["stacks"]:
        return stack_census.main(sys.argv[2:])
    words, rows, unbuilt = tiny.tokenizer(), {}, {}
    outside = {name: why for name in architectures() if (why := out_of_scope(name))}
    for name in sys.argv[1:] or [name for name in architectures() if name not in outside]:
        try:
            row = examine(name, words)
        except Exception as error:  # a crash is no refusal: it counts as wrong
            row = {"attends": True, "passed": set(), "gap": np.nan, "notes": [f"crashed: {error!r:.150}"]}
        if "unbuilt" in row:
            unbuilt[name] = row["unbuilt"]
        else:
            rows[name] = row
        print(unbuilt.get(name) or line(name, row), flush=True)
    if sys.argv[1:]:
        return
    residual = sum("residual" in row["passed"] for row in rows.values())
    attending = [row for row in rows.values() if row["attends"]]
    heads = sum("heads" in row["passed"] for row in attending)
    wrong = [name for name, row in rows.items() if not row["gap"] <= 1e-3]
    summary = (
        f"Of the {len(architectures())} entries in the causal-LM table of transformers {transformers.__version__}, "
        f"{len(outside)} are not decoder-only causal models and {len(unbuilt)} could not be built small. Of the "
        f"other {len(rows)}, **{residual} ({residual / len(rows):.0%}) pass at the residual level**. Of the "
        f"{len(attending)} with attention, **{heads} ({heads / len(attending):.0%}) pass at the head level**. "
        f"{len(wrong)} that pass differ from plain hooks, or from an identity, by more than 1e-3."
    )
    reasons = sorted(set(outside.values()))
    page = [
        "# Census of architectures\n\n<!-- Written by `python -m tools.census`. -->\n",
        summary + "\n",
        "Each is a tiny random model in float32, built from its real classes; no real weights were run. Every level\n"
        "that passes is then swept by `causal_trace`, and eight sites of each sweep are patched again with plain\n"
        "torch hooks at the modules that were discovered. A full knockout must leave no effect, and the empty and the\n"
        "whole circuit must give the corrupted and the clean score. The note is about the first level that fails.\n",
        f"| Model type | Residual | Attention and MLP outputs | Heads | Patterns | Attention edits | Edges "
        f"| Shortcuts, of {len(SHORTCUTS)} "
        "| Largest difference | Note |\n|---|---|---|---|---|---|---|---|---|---|",
        *(line(name, row) for name, row in rows.items()),
        "\n## Not built\n",
        *(f"- {why}" for why in unbuilt.values()),
        "\n## Out of scope\n",
        *(f"- {why}: {', '.join(f'`{name}`' for name in outside if outside[name] == why)}" for why in reasons),
    ]
    PAGE.write_text("\n".join(page) + "\n")
    print(summary)
    if wrong or residual < 0.9 * len(rows) or heads < 0.8 * len(attending):
        sys.exit(f"The census is below its promise. Wrong: {wrong}")


if __name__ == "__main__":
    main()
