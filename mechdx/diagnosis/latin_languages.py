"""The language of a text in the Latin script, from its commonest words."""

from __future__ import annotations

from functools import lru_cache

from mechdx.grading import phrases

_COMMON = {
    "English": "the of and to in is are was for with that this what which how many much does has have from by on it a",
    "German": "der die das und ist nicht ein eine einen mit von zu den dem im für auf wie viele was wer hat sind in es",
    "French": "le la les des du de et est un une que qui dans pour sur avec combien quel quelle il elle au en ce pas a",
    "Spanish": "el la los las del de y es un una que en por para con cuántos cuántas cuál tiene se su al más cómo si a",
    "Portuguese": "o os as do da dos das de e é um uma que em para com quantos quantas qual tem não no na se por a",
    "Italian": "il la le gli di del della e è un una che in per con quanti quante qual ha non sono nel si da i a",
    "Dutch": "de het een en van is dat niet met voor op zijn hoeveel wat wie heeft hij zij er aan in welke te",
    "Polish": "i w z na się nie jest że do ile jak co który która ma są dla po od czy oraz to",
    "Turkish": "bir ve bu için ile ne kaç nedir hangi var çok daha olarak olan kadar her ise",
    "Indonesian": "yang dan di dari untuk dengan ini itu adalah berapa apa tidak pada ke dalam memiliki dia",
    "Swahili": "na ya wa kwa ni katika za la ngapi gani kila cha ana kama hii nini",
}
LANGUAGES = {name: frozenset(phrases.key(words)) for name, words in _COMMON.items()}
_LEAST_SHARE = 0.2


@lru_cache(maxsize=2**14)
def language_of(words: tuple[str, ...]) -> str | None:
    """Return the language of some folded words; None unless one has clearly most of its common words among them."""
    distinct = set(words)
    (most, name), (next_most, _), *_ = sorted(
        ((len(distinct & common), name) for name, common in LANGUAGES.items()), reverse=True
    )
    is_prose = sum(word in LANGUAGES[name] for word in words) >= _LEAST_SHARE * sum(map(str.isalpha, words))
    return name if is_prose and most >= 2 and most >= 1.5 * next_most else None
