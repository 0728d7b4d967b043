"""`logit_lens` and `attention` on 1,000-token prompts, against `run_with_cache`: python -m benchmarks.long_prompts

Each side runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import resource
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch

import mechdx
from benchmarks.timing import hardware

LENGTH, GRID, EXAMPLES = 1000, 16, 6
SIDES = {"cache": "`run_with_cache`", "filtered": "the same with a `names_filter`", "ours": "mechdx"}


def prompts(tokenizer: Any, n: int) -> list[str]:
    """Seeded whole words, so that the text has exactly LENGTH tokens."""
    words = [word[1:] for word in sorted(tokenizer.get_vocab()) if word[0] == "Ġ" and word[1:].isascii()]
    words = [word for word in words if word.isalpha()]
    texts = [" " + " ".join(np.random.default_rng(seed).choice(words, LENGTH)) for seed in range(n)]
    assert all(len(tokenizer.encode(text, add_special_tokens=False)) == LENGTH for text in texts)
    return texts


def ours(name: str, key: str) -> tuple[Any, Callable[[list[str]], Any]]:
    model = mechdx.load(name, device="cpu")

    def work(texts: list[str]) -> Any:
        arrays = mechdx.run(key, model, texts, progress=False).arrays
        names = ["kl"] if key == "logit_lens" else ["entropy", "previous_token"]
        return np.stack([arrays[name].values for name in names], 1)

    return model.encoder.tokenizer, work


def peer(name: str, key: str, filtered: bool) -> tuple[Any, Callable[[list[str]], Any]]:
    """One prompt at a time, which is the least memory that this route can take."""
    from transformer_lens.model_bridge import TransformerBridge

    lens = TransformerBridge.boot_transformers(name, device="cpu").eval()
    layers = range(lens.cfg.n_layers)
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in layers]
    if key == "logit_lens":
        names = [*(f"blocks.{layer}.hook_resid_pre" for layer in layers), f"blocks.{layers[-1]}.hook_resid_post"]

    def one(text: str, grid: bool) -> Any:
        tokens = lens.to_tokens(text, prepend_bos=False)
        _, cache = lens.run_with_cache(tokens, **({"names_filter": names} if filtered else {}))
        if key == "logit_lens":
            states = torch.stack([cache[name][0, -(GRID if grid else 1) :] for name in names])
            logprobs = lens.unembed(lens.ln_final(states)).log_softmax(-1)
            logprobs.max(-1)
            return (logprobs[-1, -1].exp() * (logprobs[-1, -1] - logprobs[:, -1])).sum(-1)[None]
        entropy = [torch.special.entr(cache[name][0, :, -1]).sum(-1) / np.log(LENGTH) for name in names]
        previous = [cache[name][0].diagonal(-1, -2, -1).mean(-1) for name in names]
        return torch.stack([torch.stack(entropy), torch.stack(previous)])

    return lens.tokenizer, lambda texts: np.stack([one(text, index < EXAMPLES) for index, text in enumerate(texts)])


def measure(args: argparse.Namespace) -> None:
    warnings.simplefilter("ignore")
    torch.set_grad_enabled(False)
    side, key = args.only
    tokenizer, work = ours(args.gpt2, key) if side == "ours" else peer(args.gpt2, key, side == "filtered")
    texts, process = prompts(tokenizer, args.prompts), psutil.Process()
    work([texts[0][:200]])  # warms up, and runs the native-logit checks
    sizes, done = [process.memory_info().rss], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        values = work(texts)
    finally:
        done.set()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = {"time": time.perf_counter() - start, "peak": peak / 1e9, "added": (max(sizes) - sizes[0]) / 1e9}
    print(json.dumps({**figures, "values": values.tolist()}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpt2", default="openai-community/gpt2")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--only", nargs=2, metavar=("SIDE", "ANALYZER"), help="measure one side, and print JSON")
    args = parser.parse_args()
    if args.only:
        return measure(args)

    print(hardware("cpu", "float32") + "\n")
    print(
        "| Analyzer | Route | Time | Peak memory | Added by the run | Largest difference |\n|---|---|---|---|---|---|"
    )
    for key in ("logit_lens", "attention"):
        command = [sys.executable, "-m", "benchmarks.long_prompts", *sys.argv[1:], "--only"]
        outputs = (subprocess.run([*command, side, key], stdout=subprocess.PIPE, check=True).stdout for side in SIDES)
        runs = dict(zip(SIDES, (json.loads(output.splitlines()[-1]) for output in outputs), strict=True))
        for side, run in runs.items():
            gap = np.abs(np.subtract(run["values"], runs["ours"]["values"])).max()
            cells = [f"{run['time']:.1f} s", *(f"{run[name]:.2f} GB" for name in ("peak", "added"))]
            print(f"| `{key}` | {SIDES[side]} | {' | '.join(cells)} | {f'{gap:.0e}' * (side != 'ours')} |", flush=True)
            if not gap <= 1e-3:
                sys.exit("The two sides differ by more than 1e-3.")
    return None


if __name__ == "__main__":
    main()
