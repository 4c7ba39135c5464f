"""Which calls can be compared, and which of those are."""

import time
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.oracle.operators import traits_of

_MOST_COMBINATIONS = 100_000
_ALWAYS = frozenset(32**n for n in range(8))
_FEW_COMBINATIONS = 64  # until then each second call is compared too, where a stale cache shows
# Other repeats are compared while all comparisons have taken no longer than this.
_GRACE_SECONDS, _SHARE_OF_THE_TIME = 0.5, 0.05
_LARGEST_DIMENSION = 4  # a larger int is taken for an index or a size
NOT_AN_OPERATION = "it computes nothing"


def why_not(func: Any) -> str | None:
    """Why no call of it can be compared. It must be safe to run again, on twins."""
    traits = traits_of(func)
    if traits.computes and traits.is_foreign:
        return "it is no ATen operator"
    return traits.why_not if traits.computes and traits.is_known else NOT_AN_OPERATION


def combination_of(values: Any) -> Hashable:
    """The shapes, dtypes and strides of the tensors, and the options that choose a code path."""
    found: list[Any] = []
    for value in values:
        cls = type(value)
        if isinstance(value, Tensor):
            try:
                found += cls, value.dtype, value.shape, value.stride()
            except Exception:  # ragged and compressed tensors have no strides
                found.append(cls)
        elif cls is list or cls is tuple:
            found.append(combination_of(value))
        elif cls is int:
            found.append(value if abs(value) <= _LARGEST_DIMENSION else cls)
        else:
            found.append(value if cls in (bool, str, torch.dtype) else cls)
    return tuple(found)


class Sampler:
    def __init__(self) -> None:
        self._seen: dict[int, int] = {}
        self._start = time.monotonic()
        self.seconds_spent = 0.0

    def taken(self, operator: Hashable, args: Any, kwargs: Any) -> int:
        """How often this combination has come, if this call is to be compared; otherwise 0."""
        with dispatch.without_subclass_functions():
            given = combination_of((*args, *kwargs, *kwargs.values()) if kwargs else args)
        try:
            key = hash((operator, given))
        except TypeError:  # symbolic sizes
            return 1
        count = self._seen[key] = self._seen.get(key, 0) + 1
        if count == 1 and len(self._seen) > _MOST_COMBINATIONS:
            self._seen.clear()
        if count in _ALWAYS or (count == 2 and len(self._seen) <= _FEW_COMBINATIONS):
            return count
        allowed = _GRACE_SECONDS + _SHARE_OF_THE_TIME * (time.monotonic() - self._start)
        return count if self.seconds_spent < allowed else 0
