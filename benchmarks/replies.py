"""Replies against transformers' batched `generate`, and the pictures that are encoded: python -m benchmarks.replies

Both sides start from text and pictures with a loaded, warmed-up model, decode greedily on one thread, and end with
text. Times are the process's CPU seconds. Each round has a picture that neither side has seen. The tokens of every
reply are compared, and a difference fails the run.
"""

import argparse
import json
import random
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from PIL import Image, ImageOps

import mechdx
from benchmarks.pictures import drawn_photo
from benchmarks.timing import hardware
from mechdx import Case

THINGS = ["stop sign", "dog", "dining table", "person", "bicycle", "traffic light"]
NOUNS = ["rain", "bread", "music", "iron", "sleep", "rivers", "glass", "bees", "salt", "fire", "maps", "chess"]
PEER_ROWS = 128
"""The peer's batches are as large as the most that mechdx writes at once."""


@dataclass
class Work:
    name: str
    goal: float
    max_new_tokens: int
    prompts: list[str]
    chat: bool = True
    pictured: bool = False


def problems(path: Path | None) -> list[tuple[str, str]]:
    """Return 27 questions with worked answers: GSM8K's first, or made-up ones of about their lengths."""
    if path:
        rows = map(json.loads, path.read_text().splitlines()[:27])
        return [(row["question"], row["answer"]) for row in rows]
    rng = random.Random(0)
    made = []
    for index in range(27):
        counts = [rng.randint(2, 99) for _ in range(rng.randint(2, 7) if index > 2 else 5)]
        days = " ".join(f"On day {day + 1} the shop sells {count} loaves." for day, count in enumerate(counts))
        steps = [f"After day {day + 1} it has sold {sum(counts[: day + 1])}.\n" for day in range(len(counts))]
        made.append((f"Shop {index} opens. {days} How many is that in all?", f"{''.join(steps)}#### {sum(counts)}"))
    return made


def works(gsm8k: Path | None) -> dict[str, Work]:
    solved = problems(gsm8k)
    header = "".join(f"Question: {question}\nAnswer: {answer}\n\n" for question, answer in solved[:3])
    few_shot = [f"{header}Question: {question}\nAnswer:" for question, _ in solved[3:]]
    brief = [f"What is {a} plus {b}? Answer with one number." for a in range(2, 14) for b in range(3, 15)]
    at_length = [
        f"Write {form} about {noun}." for noun in NOUNS for form in ("an essay", "a story", "a poem", "a joke")
    ]
    mixed = random.Random(0).sample(brief + at_length, len(brief) + len(at_length))
    openings = [f"{noun.capitalize()} {rest}" for noun in NOUNS for rest in ("can be", "and the history of our town")]
    source = "GSM8K" if gsm8k else "made-up"
    return {
        "prefix": Work(f"24 {source} prompts that share three worked examples", 3.5, 16, few_shot, chat=False),
        "photo": Work("Six questions about one photo", 4, 16, [f"Is there a {x}?" for x in THINGS], pictured=True),
        "unequal": Work(f"{len(mixed)} replies of very unequal length", 1.5, 96, mixed),
        "short": Work("24 short prompts with nothing shared", 1, 32, openings, chat=False),
    }


@cache
def loaded(name: str, chat: bool, pictured: bool) -> tuple[Any, Any, mechdx.Model]:
    """Return transformers' model, its tokenizer or processor, and mechdx's own copy."""
    if pictured:
        processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
        processor.tokenizer.padding_side = "left"
        plain = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    else:
        processor = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return plain, processor, mechdx.load(name, tokenizer=processor, chat=chat, device="cpu", dtype="float32")


def theirs(model: Any, processor: Any, work: Work, photo: Image.Image | None, ends: list[int]) -> list[list[int]]:
    replies = []
    for start in range(0, len(work.prompts), PEER_ROWS):
        texts = work.prompts[start : start + PEER_ROWS]
        if work.chat:
            contents = [[{"type": "image"}, {"type": "text", "text": text}] if photo else text for text in texts]
            chats = [[{"role": "user", "content": content}] for content in contents]
            texts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        media = {"images": [[photo]] * len(texts)} if photo else {}
        inputs = processor(text=texts, **media, padding=True, return_tensors="pt")
        out = model.generate(**inputs, do_sample=False, max_new_tokens=work.max_new_tokens, eos_token_id=ends)
        for row in out[:, inputs["input_ids"].shape[1] :].tolist():
            replies.append(row[: next((at for at, token in enumerate(row) if token in ends), None)])
    processor.batch_decode(replies)
    return replies


def ours(model: mechdx.Model, work: Work, photo: Image.Image | None) -> list[list[int]]:
    cases = [Case(prompt, image=photo) for prompt in work.prompts]
    return [reply.ids for (reply,) in model.replies(cases, max_new_tokens=work.max_new_tokens)]


def cpu_timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.process_time()
    out = function(*args)
    return time.process_time() - start, out


def unseen(photo: Image.Image, number: int) -> Image.Image:
    return ImageOps.expand(photo, number + 1)


def compare(work: Work, name: str, photo: Image.Image, rounds: int) -> bool:
    """Print a row of the table, and return whether the replies were the same."""
    plain, processor, model = loaded(name, work.chat, work.pictured)
    ends = model.end_tokens
    warm_up = Work("", 0, 2, work.prompts[:2], work.chat)
    theirs(plain, processor, warm_up, photo if work.pictured else None, ends)
    ours(model, warm_up, photo if work.pictured else None)  # runs the checks
    times = []
    n_same = len(work.prompts)
    for number in range(rounds):
        shown = unseen(photo, number) if work.pictured else None
        peer, expected = cpu_timed(theirs, plain, processor, work, shown, ends)
        own, written = cpu_timed(ours, model, work, shown)
        times.append((peer, own))
        n_same = min(n_same, sum(map(list.__eq__, expected, written)))
    peer, own = map(statistics.median, zip(*times, strict=True))
    lengths = sorted(map(len, written))
    print(
        f"| {work.name} | {lengths[0]}, {lengths[len(lengths) // 2]}, {lengths[-1]} | {peer:.1f} s | {own:.1f} s "
        f"| **{peer / own:.2f}x** | {work.goal:g}x | {n_same} of {len(written)} |",
        flush=True,
    )
    return n_same == len(written)


def count_pictures(name: str, photo: Image.Image, keys: list[str]) -> int:
    """Return how many pictures go into the tower's first layer, a convolution, from a model's loading on."""
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    model = mechdx.load(name, tokenizer=processor, device="cpu", dtype="float32")
    cases = [Case(f"Is there a {THINGS[0]}?", "Yes", "No", image=shown) for shown in (photo, ImageOps.invert(photo))]
    with patch("torch.nn.functional.conv2d", wraps=torch.nn.functional.conv2d) as convolution:
        for key in keys:
            assert mechdx.run(key, model, cases, progress=False).summary["n_ok"] == 2
    return sum(len(call.args[0]) for call in convolution.call_args_list)


def main() -> None:
    rows = ["prefix", "photo", "unequal", "short", "pictures"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=rows, default=rows)
    parser.add_argument("--rounds", type=int, default=1, help="the sides take turns; medians are reported")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl; by default problems are made up")
    parser.add_argument("--photo", help="a picture file; by default one is drawn")
    parser.add_argument("--analyzers", nargs="+", default=["causal_trace", "logit_lens", "token_entropy"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--smolvlm", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)

    photo = Image.open(args.photo).convert("RGB") if args.photo else drawn_photo()
    print(hardware("cpu", "float32") + "\n")
    print("| Work | Shortest, median and longest reply | `generate` | mechdx | Speed-up | Goal | Same replies |")
    print("|---|---|---|---|---|---|---|")
    same = [
        compare(work, args.smolvlm if work.pictured else args.model, photo, args.rounds)
        for key, work in works(args.gsm8k).items()
        if key in args.only
    ]
    if "pictures" in args.only:
        count = count_pictures(args.smolvlm, photo, args.analyzers)
        print(f"\n{', '.join(args.analyzers)} on two photos encode **{count}** pictures, checks included (goal 6).")
    if not all(same):
        sys.exit("The two sides wrote different replies.")


if __name__ == "__main__":
    main()
