"""What the benchmarks share."""

import gc
import time
from collections.abc import Callable


def best_times(*candidates: Callable[[], object], rounds: int = 9) -> list[float]:
    best = [float("inf")] * len(candidates)
    for _ in range(rounds):
        for index, candidate in enumerate(candidates):
            gc.collect()
            start = time.perf_counter()
            result = candidate()
            best[index] = min(best[index], time.perf_counter() - start)
            del result  # freeing is not part of the work
    return best


def report(name: str, ratio: float, *, at_least: float = 0, at_most: float = 0) -> bool:
    met = ratio >= at_least if at_least else ratio <= at_most
    target = f"at least {at_least}x" if at_least else f"at most {at_most}x"
    print(f"  {name:34}{ratio:7.2f}x   {target}{'' if met else '   MISSED'}")
    return met
