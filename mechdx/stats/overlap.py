"""How much of a text another one reproduces."""

from collections.abc import Sequence


def rouge_l(written: Sequence[str], reference: Sequence[str]) -> float:
    """The F1 of their longest common subsequence (Lin 2004), which is found with a bit for each reference word."""
    places: dict[str, int] = {}
    for at, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << at
    unmatched = every = (1 << len(reference)) - 1
    for word in written:
        matches = unmatched & places.get(word, 0)
        unmatched = ((unmatched + matches) | (unmatched - matches)) & every
    return 2 * (len(reference) - unmatched.bit_count()) / max(len(written) + len(reference), 1)
