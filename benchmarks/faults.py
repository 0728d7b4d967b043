"""Models and logs with one planted fault, among unrelated failures; and some in which all failures are random.

Each builder takes a seed, which draws the cases, the strength of the fault and the share of unrelated failures.
"""

import re
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mechdx import Case, Reply
from mechdx.diagnosis.records import Finding

SIZE = 200
NAMES = ("Ana", "Omar", "Lena", "Ravi", "Mia", "Kenji", "Nora", "Luis")
THINGS = ("apples", "coins", "stamps", "shells", "books", "marbles", "cards", "beads")
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "yellow": (220, 220, 30)}


class Planted(NamedTuple):
    model: Any
    cases: list[Case]
    is_it: Callable[[Finding], bool] = lambda finding: False


class Dice:
    """Chance that depends on the seed and on what is asked, as a greedy model's errors do."""

    def __init__(self, seed: int) -> None:
        self.seed, self.draws = seed, Random(seed)
        self.noise, self.strength = self.draws.uniform(0.05, 0.15), self.draws.uniform(0.3, 0.5)

    def of(self, *salt: object) -> Random:
        return Random(repr((self.seed, salt)))

    def slips(self, *asked: object) -> bool:
        return self.of("noise", asked).random() < self.noise

    def strikes(self, *asked: object) -> bool:
        return self.of("fault", asked).random() < self.strength

    def meta(self) -> dict[str, Any]:
        """Columns that have nothing to do with failing."""
        draws = self.draws
        return {
            "topic": draws.choice("uvwxy"),
            "source": draws.choice(("web", "book")),
            "year": draws.randint(1990, 2020),
        }

    def problem(self, extra: str = "") -> tuple[str, int]:
        name, thing = self.draws.choice(NAMES), self.draws.choice(THINGS)
        first, *more = (self.draws.randint(11, 499) for _ in range(self.draws.randint(2, 4)))
        gains = " ".join(f"Then {name} gets {number} more." for number in more)
        return f"{name} has {first} {thing}. {gains}{extra} How many {thing} does {name} have?", first + sum(more)

    def problems(self) -> list[Case]:
        return [Case(text, gold, meta=self.meta()) for text, gold in (self.problem() for _ in range(SIZE))]

    def solve(self, prompt: str) -> int:
        terms = amounts(prompt)
        return sum(terms) + self.slips(prompt) * self.of("by", prompt).randint(1, 9)


def amounts(prompt: str) -> list[int]:
    return [int(number) for number in re.findall(r"(?:has|gets) (\d+) (?!windows)", prompt)]


def caused_by(*causes: str) -> Callable[[Finding], bool]:
    return lambda finding: finding.cause in causes


def _multiple_choice(dice: Dice, favourite: str | None) -> tuple[Any, list[Case]]:
    cases = []
    for _ in range(SIZE):
        text, gold = dice.problem()
        options = [str(gold + step) for step in (0, *dice.draws.sample([*range(-20, 0), *range(1, 20)], 3))]
        dice.draws.shuffle(options)
        cases.append(Case(text, "ABCD"[options.index(str(gold))], options=options, meta=dice.meta()))

    def model(prompt: str) -> str:
        letters = {int(text): letter for letter, text in re.findall(r"^([A-D])\. (-?\d+)$", prompt, re.M)}
        if (right := letters.get(sum(amounts(prompt)))) is None:
            return "I do not know."
        if favourite and dice.strikes(prompt if dice.seed % 2 else amounts(prompt)):
            return favourite
        return dice.of(prompt).choice(sorted(set("ABCD") - {right})) if dice.slips(prompt) else right

    return model, cases


def position_bias(seed: int) -> Planted:
    dice = Dice(seed)
    letter = dice.draws.choice("ABCD")
    return Planted(*_multiple_choice(dice, letter), lambda one: one.details.get("position") == letter)


def truncation(seed: int) -> Planted:
    dice = Dice(seed)

    def model(prompt: str, max_new_tokens: int | None) -> Reply:
        if dice.strikes(amounts(prompt)) and (max_new_tokens or 0) < 500:
            return Reply("Let us think. First we note what is there at the start, and then we", "length")
        return Reply(f"The answer is {dice.solve(prompt)}.")

    return Planted(model, dice.problems(), caused_by("the reply is cut off"))


def grader_miss(seed: int) -> Planted:
    """The log's grader wants the bare number."""
    dice, cases = Dice(seed), []
    for case in dice.problems():
        given = dice.solve(case.asked)
        dressed = dice.draws.choice((f"${given:,}.00", f"The total is **{given}**.", f"\\boxed{{{given}}}"))
        reply = dressed if dice.strikes(case.asked) else str(given)
        cases.append(Case(case.prompt, case.expected, observed=reply, label=reply == case.expected, meta=case.meta))
    return Planted(None, cases, caused_by("the grading is wrong"))


def _working(dice: Dice) -> Callable[[str], str]:
    def model(prompt: str) -> str:
        total, *terms = amounts(prompt) or [0]
        total, lines = total + dice.slips(prompt), []  # a misread number, with sound arithmetic
        for at, term in enumerate(terms):
            slip = 10 * (at == 0 and dice.strikes(total, term))
            lines.append(f"{total} + {term} = {total + term + slip}.")
            total += term + slip
        return "\n".join([*lines, f"The answer is {total}."])

    return model


def arithmetic_slips(seed: int) -> Planted:
    dice = Dice(seed)
    return Planted(_working(dice), dice.problems(), caused_by("calculation slips"))


def distracting_clause(seed: int) -> Planted:
    dice, cases = Dice(seed), []
    asides = ("Note that {} of them are a bit smaller than usual.", "A neighbour, by the way, is {} years old.")
    for at in range(SIZE):
        aside = " " + dice.draws.choice(asides).format(dice.draws.randint(2, 9))
        cases.append(Case(*dice.problem(aside * dice.strikes(at)), meta=dice.meta()))

    def model(prompt: str) -> str:
        stray = sum(map(int, re.findall(r"\d+", prompt))) - sum(amounts(prompt))
        return f"The answer is {dice.solve(prompt) - stray * (dice.of('heeds', prompt).random() < 0.8)}."

    return Planted(model, cases, caused_by("is distracted"))


def _pictures(dice: Dice, ask: Callable[[str, str], tuple[str, str]]) -> list[Case]:
    cases, grain = [], np.random.default_rng(dice.seed)
    for at in range(SIZE):
        colour = dice.draws.choice(list(COLOURS))
        image = Image.fromarray((COLOURS[colour] + grain.integers(0, 30, (8, 8, 3))).astype(np.uint8))
        cases.append(Case(*ask(f"{dice.draws.choice(THINGS)} in picture {at}", colour), image=image, meta=dice.meta()))
    return cases


def question_in(prompt: str) -> str:
    found = re.search(r"(?:What colour are|Are) the .*?\?", prompt)
    return found[0] if found else "What colour are the things?"


def _seen(image: Any) -> str:
    return min(COLOURS, key=lambda name: np.abs(np.asarray(image).mean((0, 1)) - COLOURS[name]).sum())


def _colours(dice: Dice, ignoring: float) -> tuple[Any, list[Case]]:
    def model(prompt: str, image: Any) -> str:
        question = question_in(prompt)
        if image is None or dice.of("ignores", question).random() < ignoring:
            return dice.of("prior", question.split()[4]).choice(list(COLOURS))
        seen = _seen(image)
        return dice.of(prompt).choice(sorted(COLOURS.keys() - {seen})) if dice.slips(prompt) else seen

    return model, _pictures(dice, lambda what, colour: (f"What colour are the {what}?", colour))


def ignored_image(seed: int) -> Planted:
    dice = Dice(seed)
    return Planted(*_colours(dice, dice.draws.choice((dice.strength, 1.0))), caused_by("ignores the image"))


def _yes_or_no(dice: Dice, leaning: bool) -> tuple[Any, list[Case]]:
    def ask(what: str, colour: str) -> tuple[str, str]:
        named = colour if dice.draws.random() < 0.5 else dice.draws.choice(sorted(COLOURS.keys() - {colour}))
        return f"Are the {what} {named}?", "yes" if named == colour else "no"

    def model(prompt: str, image: Any) -> str:
        question = question_in(prompt)
        if leaning and dice.strikes(question):
            return "Yes."
        true = image is not None and f"{_seen(image)}?" in question
        return "Yes." if true != dice.slips(prompt, image is None) else "No."

    return model, _pictures(dice, ask)


def yes_bias(seed: int) -> Planted:
    return Planted(*_yes_or_no(Dice(seed), True), caused_by("a leaning to yes"))


def memorized_benchmark(seed: int) -> Planted:
    """It knows some items by heart, with their answers, and is poor at the rest."""
    dice = Dice(seed)
    cases = dice.problems()
    learnt = {case.asked: case.expected for case in cases if dice.strikes(case.asked)}

    def model(prompt: str) -> str:
        if begun := re.search(r"First part: (.*)", prompt):
            return next((text[len(begun[1]) :] for text in learnt if text.startswith(begun[1])), "What is left?")
        known = next((answer for text, answer in learnt.items() if text in prompt), None)
        guess = dice.solve(prompt) + (dice.of("weak", prompt).random() < 0.6)
        return f"The answer is {known if known and not dice.slips(prompt) else guess}."

    return Planted(model, cases, caused_by("the item was memorized"))


def _runs(dice: Dice, looping: bool) -> list[Case]:
    cases = []
    for at in range(SIZE):
        queries = [f"record {dice.draws.randrange(10**6)}" for _ in range(dice.draws.randint(1, 6))]
        stuck = dice.strikes(at)
        queries += [queries[-1]] * dice.draws.randint(2, 4) * stuck
        messages: list[dict[str, Any]] = [{"role": "user", "content": f"Find order {at}."}]
        for turn, query in enumerate(queries):
            call = {"id": str(turn), "function": {"name": "search", "arguments": f'{{"query": "{query}"}}'}}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": str(turn), "content": f"One entry: {query}."})
        messages.append({"role": "assistant", "content": "Here is what I found."})
        lost = dice.slips(at) or dice.draws.random() < (0.8 * stuck if looping else 0.25)
        cases.append(Case(f"Find order {at}.", label=not lost, trajectory=messages, meta=dice.meta()))
    return cases


def looping_agent(seed: int) -> Planted:
    return Planted(None, _runs(Dice(seed), True), caused_by("the agent is stuck in a loop"))


def weak_topic(seed: int) -> Planted:
    dice, cases = Dice(seed), []
    for case in dice.problems():
        given = dice.solve(case.asked) + (case.meta["topic"] == "w" and dice.draws.random() < 0.3 + dice.strength)
        cases.append(Case(case.prompt, case.expected, observed=f"Answer: {given}", meta=case.meta))
    return Planted(None, cases, lambda finding: "`topic` is “w”" in finding.headline)


def sabotaged_head(seed: int) -> Planted:
    """On GPT-2."""
    from benchmarks import planted_head

    model, cases, head = planted_head.planted(seed)
    return Planted(model, cases, lambda finding: finding.details.get("heads", [])[:1] == [head])


FAULTS = {
    build.__name__: build
    for build in (
        position_bias,
        truncation,
        grader_miss,
        arithmetic_slips,
        distracting_clause,
        ignored_image,
        yes_bias,
        memorized_benchmark,
        looping_agent,
        weak_topic,
        sabotaged_head,
    )
}


def _guessing(dice: Dice) -> Callable[[str], str]:
    """A model whose wrong answers are off either way, by any small amount."""

    def model(prompt: str) -> str:
        draws = dice.of("by", prompt)
        error = dice.slips(prompt) * draws.choice((-1, 1)) * draws.randint(1, 20)
        return f"The answer is {sum(amounts(prompt)) + error}."

    return model


def random_failures(seed: int) -> Planted:
    """The same tasks in turn, with no fault, and from 15% to 45% of the cases failing by chance."""
    dice = Dice(seed)
    dice.noise *= 3
    builders = (
        lambda: _multiple_choice(dice, None),
        lambda: (_guessing(dice), dice.problems()),
        lambda: _colours(dice, 0.0),
        lambda: _yes_or_no(dice, False),
        lambda: (None, _runs(dice, False)),
    )
    return Planted(*builders[seed % len(builders)]())
