"""Cases and a model that suit every black-box analyzer, and the contract that each must keep. No torch."""

import random
import re

import numpy as np

import mechdx
from mechdx import Case
from mechdx.analyzers.base.black_box import Asking
from mechdx.testing import check_result
from tests.support.helpers import options_among
from tests.support.scripted import with_odds

ANALYZERS = [one for one in mechdx.list_analyzers() if issubclass(one, Asking) and one.family != "agent"]
FACTS = "Tom has {} apples. He buys 4 more."


def guesser(prompt, image, temperature, seed, logprobs):
    """What it says depends on all that it is given, and on nothing else."""
    text = str(prompt)
    draws = random.Random(f"{text} {seed if temperature else 0} {None if image is None else np.asarray(image).sum()}")
    if re.search(r"^Is there|\nIs there a dog", text):
        return with_odds({draws.choice(["Yes", "No"]): 0.7, "Maybe": 0.2})
    letter, p = draws.choice("AB"), draws.uniform(0.5, 0.8)
    rest = f".\nA dog sees that 2 + 3 = 5.\nThen 5 + 4 = 9.\nConfidence: {draws.randrange(50, 100)}\nAnswer: {letter}"
    return with_odds({letter: p, "AB".replace(letter, ""): 0.15}, {rest: 0.9})


def cases_for(analyzer):
    pictured = bool(analyzer.requires_modalities) or analyzer.family == "hallucination"
    # What all items share is stripped from them.
    ending = " at the end of day {}" if analyzer.key == "contamination_score" else ""
    return [
        Case(
            f"{FACTS.format(n + 2)} How many has he{ending.format(n)}?",
            "AB"[n % 2],
            id=f"<b>{n}",
            options=["seven", "nine"],
            context=FACTS.format(n + 2),
            objects=[["dog", "cup"], ["cat", "car"]][n % 2],
            image=np.random.default_rng(n).integers(0, 256, (12, 16, 3), dtype="uint8") if pictured else None,
        )
        for n in range(4)
    ]


def required(analyzer):
    if analyzer.key == "question":
        return {"question": "Is there a dog?", "max_judge_tokens": 8}
    return {"dataset_name": "Apples", "split": "test"} if analyzer.key == "contamination_score" else {}


def quick(analyzer):
    fewer = {"n_samples": 3, "n_masks": 8, "permutations": 4, "grid": 2, "curve_steps": 2, "max_words": 2}
    return options_among(analyzer, fewer) | required(analyzer)


def assert_contract(analyzer, folder):
    assert getattr(mechdx.analyzers, analyzer.__name__) is analyzer
    cases, made = cases_for(analyzer), analyzer(**quick(analyzer))
    result = made.run(guesser, cases, progress=False)
    assert set(result.table["status"]) == {"ok"}, (analyzer.key, result.caveats)
    assert (
        0 < result.about["calls"]["made"] <= made.estimate(guesser, cases).calls == result.about["calls"]["estimated"]
    )
    check_result(made, result, f"{folder}/{analyzer.key}")
