"""Shows: non-zero values and their indices, in parts whose size depends on the value.

Trade-off: operators return sparse tensors, however dense their result, and it cannot be compiled.
"""

import functools
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab.zoo.encoded import EncodedSpecimen

aten = torch.ops.aten


class SparseTensor(EncodedSpecimen):
    """``indices`` has a row for each value."""

    traceable = False
    part_names = ("nonzero_values", "nonzero_indices")
    constant_names = ("dense_shape",)

    def __new__(
        cls, size: Sequence[int], values: Tensor, indices: Tensor, requires_grad: bool = False
    ) -> Self:
        if values.dim() != 1 or indices.shape != (len(values), len(size)):
            raise ValueError(
                f"expected n values and n x {len(size)} indices, "
                f"got {tuple(values.shape)} and {tuple(indices.shape)}"
            )
        if not cls.can_hold(values.dtype):
            raise TypeError(f"a SparseTensor cannot hold {values.dtype}")
        parts = {"nonzero_values": values, "nonzero_indices": indices}
        return cls.from_parts(parts, size, values.dtype, requires_grad)

    @classmethod
    def from_dense(cls, dense: Tensor, requires_grad: bool = False) -> Self:
        values, indices = cls.encode(dense.detach()).values()
        return cls(dense.shape, values, indices, requires_grad)

    @staticmethod
    def encode(dense: Tensor) -> dict[str, Tensor]:
        if dense.is_meta:
            indices = dense.new_empty(0, dense.dim(), dtype=torch.int64)
            return {"nonzero_values": dense.new_empty(0), "nonzero_indices": indices}
        stored = dense != 0
        if dense.is_floating_point():
            stored |= dense.signbit()  # -0.0 decides the sign of 1 / x
        return {"nonzero_values": dense[stored], "nonzero_indices": stored.nonzero()}

    @staticmethod
    def decode(nonzero_values: Tensor, nonzero_indices: Tensor, shape: torch.Size) -> Tensor:
        dense = nonzero_values.new_zeros(shape)
        flat_indices = (nonzero_indices * nonzero_indices.new_tensor(dense.stride())).sum(1)
        dense.view(-1)[flat_indices] = nonzero_values
        return dense

    @classmethod
    def can_hold(cls, dtype: torch.dtype) -> bool:
        # A conjugate view is not a window, and torch cannot scatter wide unsigned integers.
        return not dtype.is_complex and (dtype.is_signed or dtype.itemsize == 1)

    @classmethod
    def wrap_result(cls, dense: Tensor) -> Tensor:
        is_plain = type(dense) is Tensor and dense.layout == torch.strided
        if not (is_plain and cls.can_hold(dense.dtype)):
            return dense
        # Encoded in memory order, so that the result has the strides that callers expect.
        packed = dense.permute(sorted(range(dense.dim()), key=dense.stride, reverse=True))
        if dense.is_contiguous() or not packed.is_contiguous():
            return cls.from_dense(dense)
        return cls.from_dense(packed).as_strided(dense.shape, dense.stride())

    @functools.cached_property
    def dense_shape(self) -> tuple[int, ...]:
        """An instance from a file of format v1 may hold this in place of a frame."""
        return self.whole_shape

    def shape_of_the_parts(self) -> tuple[int, ...]:
        return self.dense_shape


@SparseTensor.implements(aten.abs.default)
def _abs(tensor: Any) -> Any:
    if not tensor.is_whole():
        return NotImplemented
    return type(tensor)(tensor.shape, tensor.nonzero_values.abs(), tensor.nonzero_indices.clone())


@SparseTensor.implements(aten.sum.default)
def _sum(tensor: Any, *, dtype: torch.dtype | None = None) -> Any:
    if not tensor.is_whole():
        return NotImplemented
    return tensor.wrap_result(tensor.nonzero_values.sum(dtype=dtype))
