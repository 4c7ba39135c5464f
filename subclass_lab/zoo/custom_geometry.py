"""Shows: wrappers that answer size or stride queries in Python.

Trade-off: each query costs a dispatch, they cannot be compiled, and torch caches each answer in a
PyCapsule inside ``__dict__``, which it must clear before it pickles or copies one.
"""

from typing import Any, ClassVar, Self

from torch import Tensor

from subclass_lab.bases import ForwardingTensor
from subclass_lab.zoo.stock_copying import StockCopying


class _WithAPolicy(StockCopying, ForwardingTensor):  # type: ignore[misc]
    traceable = False

    def __new__(cls, inner: Tensor, requires_grad: bool = False) -> Self:
        return super().__new__(cls, inner, requires_grad)


class WrapperTensorWithCustomSizes(_WithAPolicy):
    """Reports the sizes and strides that ``wrapped`` has now."""

    dispatch_flags: ClassVar[dict[str, Any]] = {"dispatch_sizes_strides_policy": "sizes"}


class WrapperTensorWithCustomStrides(_WithAPolicy):
    """Reports the strides that ``wrapped`` has now."""

    dispatch_flags: ClassVar[dict[str, Any]] = {"dispatch_sizes_strides_policy": "strides"}
