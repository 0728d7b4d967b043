"""How often `diagnose` confirms something where failure is down to chance: python -m benchmarks.chance [DESIGN ...]

Each seed draws questions of one type (numbers, options, words, yes or no, or labels alone), a failure rate, and columns
that have nothing to do with failing. Where a question occurs several times, its runs mostly fail together, and on odd
seeds they also give the same wrong answer. The designs from `tasks` on hold wrong answers that follow no pattern.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

import mechdx
from mechdx import Case

SYLLABLES = ["ba", "do", "ki", "lu", "me", "no", "pa", "ri", "su", "ta", "vo", "ze"]
WORDS = [first + second + third for first in SYLLABLES for second in SYLLABLES for third in ("n", "l", "s")]
WRAPPERS = [
    "{}",
    "Question: {}\nAnswer:",
    "Please answer the following as well as you can, and keep it short. {}",
    "{} Think carefully before you reply.",
    "You are sitting an exam, and this is item 7. {} Give only the answer.",
]
MODELS = ["falcon-7b", "gemma-2b", "llama-8b", "mistral-7b", "phi-mini", "qwen-4b"]


class Question:
    """A question of one of five types, which can draw wrong answers to itself."""

    def __init__(self, draws: Random, kind: int) -> None:
        self.kind = kind
        # Some words are common and most are rare, as in real text.
        words = draws.choices(WORDS, [1 / (rank + 5) for rank in range(len(WORDS))], k=draws.randint(6, 20))
        numbers = [draws.randint(2, 400) for _ in range(draws.randint(2, 4))]
        self.text = f"What is {' '.join(words)} of {' and '.join(map(str, numbers))}?"
        self.options = draws.sample(WORDS, 4) if kind == 1 else None
        self.gold = [str(sum(numbers)), draws.choice("ABCD"), draws.choice(WORDS), draws.choice(["yes", "no"]), None][
            kind
        ]
        self.meta = {"topic": draws.choice("uvwxy"), "year": draws.randint(1990, 2020), "tags": draws.sample("pqrs", 2)}

    def wrong(self, draws: Random, spread: int) -> str:
        """Return a wrong answer. A number is off by up to `spread` either way, or with 0 is any number at all."""
        while True:
            number = (
                int(self.gold) + draws.randint(-spread, spread) if self.kind == 0 and spread else draws.randint(0, 1500)
            )  # type: ignore[arg-type]
            answer = [str(number), draws.choice("ABCD"), draws.choice(WORDS), draws.choice(["yes", "no"]), "?"][
                self.kind
            ]
            if answer != self.gold:
                return answer


def runs(
    seed: int, n_questions: int, copies: int, *, share_answers: bool = True, rate: float | None = None
) -> list[Case]:
    """Return `copies` runs of each question in a row. A run follows its question's fate nine times in ten."""
    draws = Random(f"{seed} {n_questions} {copies}")
    rate, spread = rate or draws.uniform(0.2, 0.6), draws.choice([0, 5, 20, 200])
    cases = []
    for _ in range(n_questions):
        question = Question(draws, seed % 5)
        fate, usual = draws.random() < rate, question.wrong(draws, spread)
        for _ in range(copies):
            fails = fate if draws.random() < 0.9 else draws.random() < rate
            wrong = usual if share_answers and seed % 2 else question.wrong(draws, spread)
            case = Case(question.text, question.gold, options=question.options, meta=question.meta)
            if question.gold is None:
                cases.append(replace(case, label=not fails))
            else:
                cases.append(replace(case, observed=f"The answer is {wrong if fails else question.gold}."))
    return cases


def rewordings(seed: int) -> dict[str, Any]:
    """60 questions in five wordings, letter cases or system prompts; or in other words, under one `Question ID`."""
    draws, cases = Random(seed), []
    for row, case in enumerate(runs(seed, 60, 5)):
        text, copy, way = case.asked, row % 5, seed // 5 % 4
        if way == 0:
            case = replace(case, prompt=WRAPPERS[copy].format(text))
        elif way == 1:
            case = replace(case, prompt=(str, str.upper, str.lower, str.title, str.swapcase)[copy](text))
        elif way == 2:
            case = replace(case, prompt=[{"role": "system", "content": WORDS[copy]}, {"role": "user", "content": text}])
        else:
            reworded = " ".join(word if draws.random() < 0.4 else draws.choice(WORDS) for word in text.split())
            case = replace(case, prompt=reworded, meta={**case.meta, "Question ID": f"Q{row // 5}"})
        cases.append(case)
    return {"cases": cases}


def several_models(seed: int) -> dict[str, Any]:
    cases = runs(seed, 60, len(MODELS), share_answers=False)
    return {"cases": [replace(case, meta={**case.meta, "model": MODELS[row % 6]}) for row, case in enumerate(cases)]}


def passages(seed: int, n_passages: int = 30) -> dict[str, Any]:
    """Eight questions on each passage, which mostly fail together. It stands first or last, perhaps with a `title`."""
    draws, cases = Random(seed), []
    for number in range(n_passages):
        sentences = [" ".join(draws.sample(WORDS, draws.randint(6, 14))) for _ in range(draws.randint(3, 6))]
        passage = " ".join(f"{sentence.capitalize()}." for sentence in sentences)
        rate = draws.choice([0.1, 0.1, 0.9])
        for _ in range(8):
            question = Question(draws, seed % 5)
            prompt = f"Passage: {passage}\nQuestion: {question.text}" if seed % 3 else f"{question.text}\n{passage}"
            meta = question.meta | ({"title": WORDS[number]} if seed % 2 else {})
            cases.append(Case(prompt, question.gold, options=question.options, label=draws.random() > rate, meta=meta))
    return {"cases": cases}


def wrong_answers(seed: int) -> dict[str, Any]:
    """Failures alone."""
    return {"cases": runs(seed // 4 * 5 + seed % 4, 150, 1, rate=1)}


def nonsense_judge(seed: int) -> dict[str, Any]:
    """A judge that proposes whatever comes to mind, and marks cases by a word or by the toss of a coin."""

    def judge(prompt: str) -> str:
        draws = Random(f"{seed} {prompt}")
        if "Propose" in prompt:
            return "\n".join(f"Is the prompt about {word} things?" for word in draws.sample(WORDS[:12], 3))
        word = prompt.rpartition("about ")[2].split()[0]
        return "Yes" if (prompt.count(word) > 1 if seed % 2 else draws.random() < 0.4) else "No"

    return {"cases": runs(seed, 200, 1), "judge": judge}


def prose(draws: Random, length: int) -> list[str]:
    """Return words of which some are common and most are rare."""
    return draws.choices(WORDS, [1 / (rank + 2) for rank in range(len(WORDS))], k=length)


def mixed_tasks(seed: int, n: int = 300) -> dict[str, Any]:
    """Tasks with labels of their own, told apart by a column, by their templates, by both or by nothing."""
    draws, way = Random(seed), seed % 4
    tasks = {
        "Give the sentiment of the review": ["positive", "negative", "neutral"],
        "Name the topic of the story": ["sports", "world news", "business news", "science"],
        "Say how the claims relate": ["entailment", "contradiction", "neutral"],
    } | ({"Sort the mail": ["spam", "ham"]} if way < 3 else {})
    cases = []
    for _ in range(n):
        task = draws.choice(list(tasks))
        gold, wrong = draws.sample(tasks[task], 2)
        prompt = f"{task}: " * (way in (1, 2)) + " ".join(prose(draws, 12))
        meta = {"set": task.split()[-1]} if way < 2 else {}
        cases.append(Case(prompt, gold, observed=wrong if draws.random() < 0.5 else gold, meta=meta))
    return {"cases": cases}


def noisy_numbers(seed: int, n: int = 300) -> dict[str, Any]:
    """Estimates that err by a lognormal factor; or on odd seeds by a whole number from a Pareto tail, either way."""
    draws, cases = Random(seed), []
    spread, whole = draws.uniform(0.5, 1.5), draws.choice([int, round])
    for _ in range(n):
        a, b, c = (draws.randint(20, 900) for _ in range(3))
        gold = a + b
        if seed % 2:
            wrong = abs(gold + draws.choice([-1, 1]) * whole(draws.paretovariate(spread + 0.3)))
        else:
            wrong = round(gold * draws.lognormvariate(0, spread))
        prompt = f"Of {a}, {b} and {c} {' '.join(prose(draws, 8))}?"
        cases.append(Case(prompt, gold, observed=str(wrong if draws.random() < 0.7 else gold)))
    return {"cases": cases}


def random_fields(seed: int, n: int = 200) -> dict[str, Any]:
    """JSON answers with one or two fields wrong at random: with another value, or else null or "?"."""
    draws, cases = Random(seed), []
    values = [WORDS, WORDS[:3], ["yes", "no"]][seed % 3]
    for _ in range(n):
        gold = {name: draws.choice(values) for name in ("name", "city", "job", "team")}
        given: dict[str, Any] = dict(gold)
        for name in draws.sample(list(gold), draws.choice([0, 0, 1, 2])):
            given[name] = draws.choice([value for value in values if value != gold[name]] if seed % 2 else [None, "?"])
        cases.append(Case(" ".join(prose(draws, 12)), gold, observed=json.dumps(given)))
    return {"cases": cases}


def random_words(seed: int, n: int = 200) -> dict[str, Any]:
    """Transcripts with a word replaced or left out at random. That much is true of them, and nothing more exact."""
    draws, cases = Random(seed), []
    for at in range(n):
        gold = prose(draws, draws.randint(6, 12))
        given, place = list(gold), draws.randrange(len(gold))
        if draws.random() < 0.7:
            given[place : place + 1] = [prose(draws, 1), [], ["uh"], draws.sample(WORDS[:3], 1)][seed % 4]
        cases.append(Case(f"Clip {at}", " ".join(gold), observed=" ".join(given), label=given == gold))
    return {"cases": cases}


TRUE_OF = {"words": ("puts another word in place", "leaves out a word of"), "fields": ('": null', '"?"')}
"""What may rightly be confirmed in a design."""
DESIGNS: dict[str, Callable[[int], dict[str, Any]]] = {
    "independent": lambda seed: {"cases": runs(seed, 200, 1)},
    "rewordings": rewordings,
    "samples": lambda seed: {"cases": runs(seed, 40, 8)},
    "models": several_models,
    "passages": passages,
    "wrong-answers": wrong_answers,
    "judge": nonsense_judge,
    "tasks": mixed_tasks,
    "numbers": noisy_numbers,
    "fields": random_fields,
    "words": random_words,
}


def false_alarms(report: mechdx.Report, design: str) -> list[str]:
    """Return the confirmed headlines, and those merged into them, that are not true of a design."""
    said = [text for finding in report.findings if finding.confirmed for text in (finding.headline, *finding.also)]
    return [text for text in said if not any(words in text for words in TRUE_OF.get(design, ()))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS), help=", ".join(DESIGNS))
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    for name in args.designs:
        alarms = 0
        for seed in range(args.first, args.first + args.runs):
            report = mechdx.diagnose(None, **DESIGNS[name](seed), seed=seed, progress=False)
            if any(step.broke for step in report.plan.steps):
                raise SystemExit(f"A step broke with seed {seed}:\n{report}")
            if false := false_alarms(report, name):
                alarms += 1
                print(f"  seed {seed}: {false[0]}")
        print(f"{name}: something confirmed in {alarms} of {args.runs}", flush=True)


if __name__ == "__main__":
    main()
