"""The question in each of a log's prompts, without the worked examples before it and the instructions around it."""

from __future__ import annotations

import re
from collections.abc import Sequence

Words = tuple[str, ...]

_WORD = re.compile(r"\d+(?:[.,]\d+)*|\w+|\S|\n")
_PHRASE_ENDS = {"\n", ":", "：", ".", "。", "?", "？", "!"}
_LABEL = re.compile(r"[^\n:：]{1,30}[:：]")
_ANSWER_LABEL = r"(?:A|Answer|Output|Solution|Response|Assistant):(?![^\n]*\nB:)"
"""What opens an example's answer, where the log's prompts do not end in a label of their own. Option A is none."""


def readings(prompts: Sequence[str]) -> list[list[Words]]:
    """Return the words of each prompt's question, in two readings.

    The first takes off all the words that the prompts begin and end with. Some of those may belong to the questions,
    and be shared by chance in one log alone, so the second takes off only whole phrases.
    """
    words = [tuple(_WORD.findall(text)) for text in after_examples([prompt.strip() for prompt in prompts])]
    start = len(_shared_start(words))
    ending = _shared_start([prompt[start:][::-1] for prompt in words])[::-1]
    phrases_before = max((at + 1 for at, word in enumerate(words[0][:start]) if word in _PHRASE_ENDS), default=0)
    phrases_after = max((len(ending) - at for at, word in enumerate(ending) if word in _PHRASE_ENDS), default=0)
    return [
        [tuple(word for word in prompt[before : len(prompt) - after] if word != "\n") for prompt in words]
        for before, after in ((start, len(ending)), (phrases_before, phrases_after))
    ]


def after_examples(prompts: Sequence[str]) -> list[str]:
    """Return each prompt from where its own question begins.

    Worked examples have the form of the question, and an answer. So the question begins at the last line that opens
    as the first example does; or, if it has no such opening, after the last answer.
    """
    shared = _shared_text(prompts)
    opening = shared.rpartition("\n")[2]
    if label := _LABEL.match(opening):
        opening = label[0]
    elif len(words := opening.split(" ")[:-1]) >= 3:
        opening = " ".join(words)
    else:
        opening = ""
    _, is_line, closing = _shared_text([prompt[::-1] for prompt in prompts])[::-1].rpartition("\n")
    cue = _LABEL.match(closing) if is_line else None
    answers = re.compile(rf"^(?:{re.escape(cue[0]) if cue else _ANSWER_LABEL})", re.M)
    line_start = shared.rfind("\n") + 1
    starts = []
    for prompt in prompts:
        last = prompt.rfind(f"\n{opening}", line_start) if opening else -1
        before = max(prompt.rfind(f"\n{opening}", 0, max(last, 0)), line_start)
        # Lines that open alike with nothing between them are a list within one question.
        has_answer = last >= 0 and ("\n" in prompt[before + 1 : last] or re.search("[-=]>|→", prompt[before:last]))
        starts.append(
            max(last + 1 if has_answer else 0, _after_last_answer(prompt, answers, len(closing) if cue else 0))
        )
    return [prompt[start:] for prompt, start in zip(prompts, starts, strict=True)]


def _after_last_answer(prompt: str, answers: re.Pattern[str], closing: int) -> int:
    """Return where the text after the last labelled answer begins; 0 if there is none. `closing` characters end it."""
    text = prompt[: len(prompt) - closing].rstrip()
    last = max((answer.start() for answer in answers.finditer(text, 0, max(text.rfind("\n"), 0))), default=None)
    if last is None:
        return 0
    end = text.find("\n\n", last)
    return len(text) - len(text[end if end >= 0 else text.find("\n", last) :].lstrip())


def _shared_text(texts: Sequence[str]) -> str:
    return "".join(_shared_start(texts))


def _shared_start(sequences: Sequence[str] | Sequence[Words]) -> Words:
    """Return the items that all the sequences begin with."""
    first, last = min(sequences), max(sequences)
    size = next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))
    return tuple(first[:size])
