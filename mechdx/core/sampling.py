"""`max_cases`: the one way in which analyzers draw a sample."""

from collections.abc import Sequence

from mechdx.core.case import Case, Label


def sample(cases: Sequence[Case], size: int | None, seed: int) -> dict[int, float]:
    """Draw half failures and half others, topping up from the larger group.

    Returns each drawn case's index with its weight: how many cases of its group it stands for. The draw depends
    on the seed and on which cases there are, not on their order.
    """
    if size is None or size >= len(cases):
        return dict.fromkeys(range(len(cases)), 1.0)
    shuffled = sorted(range(len(cases)), key=lambda index: cases[index].seed(seed, "sample"))
    failures = [index for index in shuffled if cases[index].label == Label.FAIL]
    others = [index for index in shuffled if cases[index].label != Label.FAIL]
    n_failures = min(len(failures), max((size + 1) // 2, size - len(others)))
    weights = {
        index: len(group) / count
        for group, count in ((failures, n_failures), (others, size - n_failures))
        for index in group[:count]
    }
    return dict(sorted(weights.items()))
