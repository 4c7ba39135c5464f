"""Wrappers that answer size or stride queries in Python.

Torch caches each answer in a PyCapsule inside ``__dict__``. These classes do not inherit
ReducibleMixin, so their ``reducer=torch`` cells exercise torch's own clearing of that cache.
"""

from typing import Any, ClassVar

from subclass_lab.zoo.forwarding import ForwardingTensor


class WrapperTensorWithCustomSizes(ForwardingTensor):
    """Reports the sizes and strides that ``wrapped`` has now."""

    dispatch_flags: ClassVar[dict[str, Any]] = {"dispatch_sizes_strides_policy": "sizes"}


class WrapperTensorWithCustomStrides(ForwardingTensor):
    """Reports the strides that ``wrapped`` has now."""

    dispatch_flags: ClassVar[dict[str, Any]] = {"dispatch_sizes_strides_policy": "strides"}
