"""`self_consistency` against one `generate` call a sample: python -m benchmarks.sampling

Both sides start from text with a loaded, warmed-up model, and sample the whole distribution with the same temperature
and token limit. mechdx also writes a greedy reply to each question, grades, and builds its `Result`. The sides draw
different replies, so the tokens that each wrote are given too.
"""

import argparse
import statistics
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

import mechdx
from benchmarks.timing import hardware, timed
from mechdx import Case

TARGET = 4
CASES = [
    Case("A baker has 24 rolls and sells 9. How many are left? Think step by step.", 15),
    Case("A train covers 60 km in an hour. How far does it go in 3 hours? Think step by step.", 180),
    Case("What is the capital of Australia?", "Canberra"),
    Case("Which planet is closest to the Sun?", "Mercury"),
]


def ours(model: mechdx.Model, cases: list[Case], args: argparse.Namespace) -> np.ndarray:
    options = {name: getattr(args, name) for name in ("n", "temperature", "max_new_tokens")}
    result = mechdx.run("self_consistency", model, cases, progress=False, **options)
    assert result.summary["n_ok"] == len(cases), result.caveats
    return np.array(result.about["calls"]["reply_tokens"])


def theirs(model: Any, tokenizer: Any, cases: list[Case], args: argparse.Namespace) -> np.ndarray:
    """Like mechdx, it does not count the token that ends a reply."""
    torch.manual_seed(0)
    settings = {"temperature": args.temperature, "max_new_tokens": args.max_new_tokens}
    written = 0
    for case in cases:
        message = {"role": "user", "content": case.prompt}
        inputs = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")
        for _ in range(args.n):
            out = model.generate(**inputs.to(model.device), do_sample=True, top_k=0, top_p=1.0, **settings)
            reply = out[0, inputs["input_ids"].shape[1] :].tolist()
            tokenizer.decode(reply)
            written += len(reply) - (reply[-1] == tokenizer.eos_token_id)
    return np.array(written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1, help="the sides take turns; medians are reported")
    parser.add_argument("--cases", type=int, default=len(CASES), choices=range(1, len(CASES) + 1))
    parser.add_argument("--n", type=int, default=10)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)

    cases, tokenizer = CASES[: args.cases], transformers.AutoTokenizer.from_pretrained(args.model)
    plain = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).to(args.device)
    model = mechdx.load(args.model, device=args.device, dtype=args.dtype)
    sides = partial(theirs, plain, tokenizer, cases), partial(ours, model, cases)
    for side in sides:  # runs the native-logit check
        side(argparse.Namespace(**vars(args) | {"n": 2, "max_new_tokens": 4}))
    rounds = [[timed(partial(side, args)) for side in sides] for _ in range(args.rounds)]
    seconds, tokens = (
        [statistics.median(float(pair[side][part]) for pair in rounds) for side in (0, 1)] for part in (0, 1)
    )
    ratios = [a[0] / b[0] for a, b in rounds]
    spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" if ratios[1:] else ""
    peer, own = (f"{took:.2f} s, {wrote:,.0f} tokens" for took, wrote in zip(seconds, tokens, strict=True))

    print(hardware(args.device, args.dtype) + "\n")
    print("| Work | One `generate` a sample | mechdx | Speed-up | Speed-up a token | Target |")
    print("|---|---|---|---|---|---|")
    print(
        f"| {len(cases)} questions x {args.n} samples, up to {args.max_new_tokens} tokens | {peer} | {own} "
        f"| **{seconds[0] / seconds[1]:.1f}x**{spread} | {seconds[0] / tokens[0] * tokens[1] / seconds[1]:.1f}x "
        f"| {TARGET}x |"
    )


if __name__ == "__main__":
    main()
