"""Which calls can be compared, and which of those are."""

import functools
import time
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, operators

_MOST_COMBINATIONS = 100_000
_ALWAYS = frozenset(32**n for n in range(8))
_FEW_COMBINATIONS = 64  # until then each second call is compared too, where a stale cache shows
# Other repeats are compared while all comparisons have taken no longer than this.
_GRACE_SECONDS, _SHARE_OF_THE_TIME = 0.5, 0.05
_LARGEST_DIMENSION = 4  # a larger int is taken for an index or a size
_OF_MEMORY = ("empty", "strided", "resize", "storage", "pin", "stream")
_ITS_OWN_MEANING = ("to_dense", "dequantize", "values", "indices", "coalesce", "set", "data")
_NO_OPERATION = ("backward", "requires_grad", "retain_grad", "retains_grad", "len", "str", "format")
_OTHER_NAMES = ("getitem", "setitem", "truediv", "floordiv", "mod", "invert", "type", "cpu", "cuda")
_CASTS = ("float", "double", "half", "bfloat16", "int", "long", "bool", "tolist")
_OF_FUNCTIONS = ("torch.nn.functional", "torch.functional")
NOT_AN_OPERATION = "it computes nothing"


@functools.lru_cache(maxsize=8192)
def why_not(func: Any) -> str | None:
    """Why no call of it can be compared. It must be safe to run again, on twins."""
    overloads = operators.overloads_of(func)
    name = overloads[0].overloadpacket.__name__ if overloads else getattr(func, "__name__", "")
    bare, home = name.strip("_"), getattr(func, "__module__", None) or "torch"
    if dispatch.names_a_query(bare) or bare.startswith("is_") or bare in _NO_OPERATION:
        return NOT_AN_OPERATION
    if overloads and overloads[0].namespace not in ("aten", "prims"):
        return "it is no ATen operator"
    if not overloads:
        if home.startswith("torch.distributed") or home.partition(".")[0] != "torch":
            return "it is no ATen operator"
        names = (bare, bare[1:]) if name.startswith(("__r", "__i")) else (bare, name)
        is_known = any(n in _OTHER_NAMES + _CASTS or operators.is_aten(n) for n in names)
        if name in ("__get__", "__set__") or not (is_known or home in _OF_FUNCTIONS):
            return NOT_AN_OPERATION
    if bare in _ITS_OWN_MEANING or any(word in bare for word in _OF_MEMORY):
        return "it is about memory, and not values"
    return None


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
