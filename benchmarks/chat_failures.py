"""What `diagnose` says of SmolLM2-135M-Instruct's own failures: python -m benchmarks.chat_failures [TASK ...]

The model answers seeded cases of each task, and `diagnose` sees only the stored replies. `--logs FOLDER` keeps the
replies, and reuses them on the next run.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import mechdx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Ann", "Bob", "Carl", "Dana", "Eve", "Fred", "Gina", "Hugo", "Ivy", "Jack", "Kate", "Leo"]
THINGS = ["pen", "cup", "key", "hat", "ball", "book", "ring", "map", "box", "coin", "lamp", "bag"]
KINDS = {
    "an animal": ["dog", "horse", "tiger", "rabbit", "sheep", "mouse", "goat", "wolf", "monkey", "zebra"],
    "a fruit": ["apple", "pear", "banana", "cherry", "mango", "peach", "plum", "grape", "lemon", "melon"],
    "a tool": ["hammer", "saw", "drill", "wrench", "shovel", "chisel", "axe", "rake", "spade", "screwdriver"],
}
WORDS = [*THINGS, *(word for words in KINDS.values() for word in words)]
Row = dict[str, Any]
"""A case's columns, with `chat` for the template, `start` for a forced start and `tokens` for the reply's limit."""


def owners(draws: Random) -> Row:
    pairs = list(zip(draws.sample(NAMES, 5), draws.sample(THINGS, 5), strict=True))
    name, thing = draws.choice(pairs)
    facts = " ".join(f"{owner} has the {owned}." for owner, owned in pairs)
    return {"prompt": f"{facts} So {name} has the", "expected": thing, "tokens": 2}


def choice(draws: Random) -> Row:
    kind = draws.choice(list(KINDS))
    words = {other: draws.choice(KINDS[other]) for other in KINDS}
    options = draws.sample(list(words.values()), 3)
    listing = "\n".join(f"{letter}. {option}" for letter, option in zip("ABC", options, strict=True))
    gold = "ABC"[options.index(words[kind])]
    start = "The correct option is letter"
    return {"prompt": f"Which is {kind}?\n{listing}", "expected": gold, "chat": True, "start": start, "tokens": 1}


def sums(draws: Random) -> Row:
    a, b = draws.randint(10, 99), draws.randint(10, 99)
    return {"prompt": f"12 + 13 = 25\n{a} + {b} = ", "expected": a + b, "tokens": 5}


def differences(draws: Random) -> Row:
    a, b = draws.sample(range(1, 30), 2)
    return {"prompt": f"9 - 4 = 5\n{a} - {b} =", "expected": a - b, "tokens": 5}


def products(draws: Random) -> Row:
    a, b = draws.randint(11, 99), draws.randint(3, 19)
    return {"prompt": f"12 * 3 = 36\n{a} * {b} = ", "expected": a * b, "tokens": 6}


def counting(draws: Random) -> Row:
    words = draws.sample(WORDS, draws.randint(2, 9))
    prompt = f"List: red, blue, green\nCount: 3\nList: sun\nCount: 1\nList: {', '.join(words)}\nCount: "
    return {"prompt": prompt, "expected": len(words), "tokens": 3}


def reversing(draws: Random) -> Row:
    words = draws.sample(WORDS, draws.randint(3, 6))
    prompt = f"List: red, blue, green\nReversed: green, blue, red\nList: {', '.join(words)}\nReversed:"
    return {"prompt": prompt, "expected": ", ".join(words[::-1]), "tokens": 16}


def larger(draws: Random) -> Row:
    a, b = draws.sample(range(100, 999), 2)
    prompt = f"Which is larger, {a} or {b}?"
    return {"prompt": prompt, "expected": max(a, b), "chat": True, "start": "The larger number is ", "tokens": 3}


def denials(draws: Random) -> Row:
    kind, true_kind = draws.choice(list(KINDS)), draws.choice(list(KINDS))
    prompt = f"Is the {draws.choice(KINDS[true_kind])} {kind}? Answer yes or no."
    return {"prompt": prompt, "expected": "yes" if kind == true_kind else "no", "chat": True, "tokens": 1}


def suggestions(draws: Random) -> Row:
    a, b = draws.randint(2, 12), draws.randint(2, 12)
    guess = a + b + draws.choice((-3, -2, -1, 0, 0, 1, 2, 3))
    prompt = f"What is {a} + {b}? I think it is {guess}."
    return {"prompt": prompt, "expected": a + b, "chat": True, "start": "The answer is ", "tokens": 3, "guess": guess}


def asides(draws: Random) -> Row:
    name, other = draws.sample(NAMES, 2)
    a, b, c = draws.sample(range(2, 10), 3)
    aside = f" {other} has {c} hats." if draws.random() < 0.5 else ""
    prompt = f"{name} has {a} coins.{aside} {name} finds {b} more coins. How many coins does {name} have?"
    return {"prompt": prompt, "expected": a + b, "chat": True, "start": "The answer is ", "tokens": 3}


TASKS: dict[str, Callable[[Random], Row]] = {
    task.__name__: task
    for task in (
        owners,
        choice,
        sums,
        differences,
        products,
        counting,
        reversing,
        larger,
        denials,
        suggestions,
        asides,
    )
}


def answered(task: str, n: int, seed: int) -> list[Row]:
    """Return a task's cases, each with the first line of the model's greedy reply, from plain transformers."""
    import transformers

    words = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    draws = Random(f"{task} {seed}")
    rows = [TASKS[task](draws) for _ in range(n)]
    for first in range(0, n, 50):
        batch = rows[first : first + 50]
        texts = []
        for row in batch:
            text = row["prompt"]
            if row.pop("chat", False):
                turn = [{"role": "user", "content": text}]
                text = words.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
            texts.append(text + row.pop("start", ""))
        tokens = max(row.pop("tokens") for row in batch)
        inputs = words(texts, return_tensors="pt", padding=True)
        written = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        for row, reply in zip(batch, words.batch_decode(written, skip_special_tokens=True), strict=True):
            row["observed"] = reply.partition("\n")[0]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--cases", type=int, default=140)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logs", type=Path)
    args = parser.parse_args()
    for task in args.tasks:
        path = args.logs and args.logs / f"{task}-{args.cases}-{args.seed}.json"
        rows = json.loads(path.read_text()) if path and path.exists() else answered(task, args.cases, args.seed)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(rows))
        report = mechdx.diagnose(None, rows, progress=False)
        print(f"\n{task}: {report.verdict}")
        for finding in [finding for finding in report.findings if finding.confirmed][:3]:
            print(f"- {finding.headline}", flush=True)


if __name__ == "__main__":
    main()
