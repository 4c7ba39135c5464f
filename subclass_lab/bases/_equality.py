"""Whether two values of a field agree."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from subclass_lab._torch import operators


def are_equal(first: Any, second: Any) -> bool:
    """By value, also where ``==`` compares elements or identities."""
    if first is second:
        return True
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return _are_equal_tensors(first, second)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(are_equal(first[k], second[k]) for k in first)
    if type(first) is type(second):
        if isinstance(first, list | tuple):
            return len(first) == len(second) and all(map(are_equal, first, second))
        is_record = dataclasses.is_dataclass(first) or type(first).__eq__ is object.__eq__
        if is_record and hasattr(first, "__dict__") and not callable(first):
            return are_equal(vars(first), vars(second))
    if getattr(first, "shape", None) != getattr(second, "shape", None):
        return False
    answer = (first == second) | ((first != first) & (second != second))  # NaN equals NaN
    return bool(answer.all() if hasattr(answer, "all") else answer)


def _are_equal_tensors(first: Any, second: Any) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    if first.shape != second.shape:
        return False
    second = second.to(first.device)
    is_equal = ((first == second) | (first.isnan() & second.isnan())).all()
    if operators.has_values(is_equal):
        return bool(is_equal)
    operators.assert_when_run(is_equal, "the operands differ in a field that is a tensor")
    return True
