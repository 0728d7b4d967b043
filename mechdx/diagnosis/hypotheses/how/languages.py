"""A reply in another script or language than its gold answer or its prompt."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from typing import Literal, NamedTuple

import numpy as np

from mechdx.diagnosis import latin_languages
from mechdx.diagnosis.examples import Example
from mechdx.diagnosis.hypotheses.rules import Hypothesis, Proposals, Rule
from mechdx.diagnosis.hypotheses.sample import Sample
from mechdx.grading import phrases
from mechdx.stats.bootstrap import Floats

_READ = 600
"""This many characters of a text tell its language."""
_ONE_SCRIPT = {"HIRAGANA": "CJK", "KATAKANA": "CJK", "KATAKANA-HIRAGANA": "CJK", "FULLWIDTH": "LATIN"}


class Language(NamedTuple):
    """What a text is written in. Either part is empty where it cannot be told."""

    script: str
    name: str

    def differs(self, other: Language) -> bool:
        return any(own and theirs and own != theirs for own, theirs in zip(self, other, strict=True))


def language_of(text: str) -> Language:
    """Return the script of most of a text's words, and for Latin script the language of its common words."""
    words = re.findall(r"[^\W\d_]{2,}", text[:_READ].casefold())
    scripts: Counter[str] = Counter()
    for word in words:
        script = "LATIN" if word.isascii() else unicodedata.name(word[-1], "?").split()[0]
        script = _ONE_SCRIPT.get(script, script)
        scripts[script] += len(word) * (3 if script in ("CJK", "HANGUL") else 1)
    script = next((name for name, n in scripts.items() if n >= 0.7 * scripts.total()), "")
    name = latin_languages.language_of(tuple(phrases.tokens(text[:_READ]).words)) if script == "LATIN" else None
    return Language(script, name or "")


def _differs(example: Example, source: str) -> float:
    """Return 1 if a reply is in another language than its gold or its prompt, 0 if not, and NaN if none applies."""
    if not example.reply.strip() or (source == "gold" and example.kind != "text"):
        return np.nan
    if source == "gold":
        return language_of(example.written_answer or example.reply).differs(language_of(example.written_gold))
    reply = language_of(example.reply)
    # Code, formulas and labels are in Latin script in any language; and a translation is meant to differ.
    if (reply.script == "LATIN" and not reply.name) or example.is_passage:
        return 0
    is_asked_for = example.kind == "text" and reply.script == language_of(example.written_gold).script != "LATIN"
    return not is_asked_for and reply.differs(language_of(example.stem[-_READ:]))


class OtherLanguage(Rule, frozen=True):
    """The reply is in another script or language than the gold answer, or than the prompt."""

    kind: Literal["other_language"] = "other_language"
    source: Literal["gold", "prompt"]

    def marks(self, sample: Sample) -> Floats:
        return np.array([_differs(example, self.source) for example in sample.examples], float)


def propose(sample: Sample) -> Proposals:
    """Propose that failing replies are in another language, if any is."""
    hypotheses = []
    has_golds = any(example.kind for example in sample.examples)
    for rule, than in ((OtherLanguage(source="gold"), "right answer"), (OtherLanguage(source="prompt"), "prompt")):
        if any(_differs(sample.examples[row], rule.source) == 1 for row in np.flatnonzero(sample.failed)):
            hypotheses.append(
                Hypothesis(
                    rule=rule,
                    cause="the reply is in another language",
                    clause=f"the reply is in another language or script than the {than}",
                    where=f"whose reply is in another language than the {than}",
                    weight=1.3,
                    floor=0.1 if has_golds else None,  # without a gold or a pass, it may be a translation
                )
            )
    return Proposals(hypotheses, len(hypotheses))
