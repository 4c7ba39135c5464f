"""Few combinations of a factory's options, in which every two values meet."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

MOST_CONFIGURATIONS = 64
_FEW = 8  # up to which every combination is tried

Combination = tuple[int, ...]  # for each option, the position of its value
_Pair = tuple[tuple[int, int], ...]


def combinations(
    counts: Sequence[int], accepts: Callable[[Combination], bool] = lambda _: True
) -> Iterator[Combination]:
    """The default first. The pairs of one that is not accepted are tried in others."""
    if math.prod(counts) <= _FEW or len(counts) <= 2:
        every = [*_diagonal(counts), *itertools.product(*map(range, counts))]
        yield from filter(accepts, dict.fromkeys(every))
        return
    values = [[(option, n) for n in range(count)] for option, count in enumerate(counts)]
    two = itertools.combinations(values, 2)
    unmet: dict[_Pair, None] = {pair: None for both in two for pair in itertools.product(*both)}
    tried: set[Combination] = set()

    def takes(combination: Combination) -> bool:
        is_new = combination not in tried
        tried.add(combination)
        if is_taken := is_new and accepts(combination):
            for pair in _pairs(combination):
                unmet.pop(pair, None)
        return is_taken

    yield from filter(takes, _diagonal(counts))
    while unmet:
        pair = next(iter(unmet))
        del unmet[pair]
        beside_defaults = tuple(dict(pair).get(option, 0) for option in range(len(counts)))
        candidates = _meeting_most(pair, counts, unmet), beside_defaults
        if taken := next((one for one in candidates if takes(one)), None):
            yield taken


def are_too_many(counts: Sequence[int]) -> bool:
    if math.prod(sorted(counts)[-2:]) > MOST_CONFIGURATIONS:
        return True
    return any(True for _ in itertools.islice(combinations(counts), MOST_CONFIGURATIONS, None))


def _diagonal(counts: Sequence[int]) -> list[Combination]:
    """Each value once, in as few combinations as that takes."""
    return [tuple(min(n, count - 1) for count in counts) for n in range(max(counts, default=1))]


def _pairs(combination: Combination) -> Iterator[_Pair]:
    return itertools.combinations(enumerate(combination), 2)


def _meeting_most(pair: _Pair, counts: Sequence[int], unmet: dict[_Pair, None]) -> Combination:
    chosen = dict(pair)
    for option, count in enumerate(counts):
        if option not in chosen:
            gains = [
                sum(tuple(sorted([(option, n), other])) in unmet for other in chosen.items())
                for n in range(count)
            ]
            chosen[option] = gains.index(max(gains))
    return tuple(chosen[option] for option in range(len(counts)))
