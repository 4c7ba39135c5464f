"""Non-zero values and their indices."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab.zoo.encoded import EncodedTensor

aten = torch.ops.aten


class SparseTensor(EncodedTensor):
    """``indices`` has a row for each value. Operators return sparse tensors."""

    part_names = ("nonzero_values", "nonzero_indices")  # Tensor has values() and indices()
    constant_names = ("dense_shape",)

    @classmethod
    def get_wrapper_properties(
        cls, size: Sequence[int], values: Tensor, indices: Tensor, requires_grad: bool = False
    ) -> tuple[Tensor, dict[str, Any]]:
        if values.dim() != 1 or indices.shape != (len(values), len(size)):
            raise ValueError(
                f"expected n values and n x {len(size)} indices, "
                f"got {tuple(values.shape)} and {tuple(indices.shape)}"
            )
        if not cls.can_hold(values.dtype):
            raise TypeError(f"a SparseTensor cannot hold {values.dtype}")
        return values, {"size": size, "requires_grad": requires_grad}

    def __init__(
        self, size: Sequence[int], values: Tensor, indices: Tensor, requires_grad: bool = False
    ) -> None:
        self.dense_shape = tuple(size)
        self.nonzero_values = values.detach()
        self.nonzero_indices = indices

    @classmethod
    def from_dense(cls, dense: Tensor, requires_grad: bool = False) -> Self:
        values, indices = cls.encode(dense.detach())
        return cls(dense.shape, values, indices, requires_grad)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.dense_shape

    def decode(self) -> Tensor:
        whole = self.nonzero_values.new_zeros(self.dense_shape)
        strides = self.nonzero_indices.new_tensor(whole.stride())
        flat_indices = (self.nonzero_indices * strides).sum(1)
        whole.view(-1)[flat_indices] = self.nonzero_values
        return whole

    @classmethod
    def encode(cls, whole: Tensor) -> tuple[Tensor, ...]:
        if whole.is_meta:
            return whole.new_empty(0), whole.new_empty(0, whole.dim(), dtype=torch.int64)
        stored = whole != 0
        if whole.is_floating_point():
            stored |= whole.signbit()  # -0.0 decides the sign of 1 / x
        return whole[stored], stored.nonzero()

    @classmethod
    def wrap_result(cls, dense: Tensor) -> Tensor:
        is_plain = type(dense) is Tensor and dense.layout == torch.strided
        if not (is_plain and cls.can_hold(dense.dtype)):
            return dense
        # Encoded in memory order, so that the result has the strides that callers expect.
        order = sorted(range(dense.dim()), key=dense.stride, reverse=True)
        packed = dense.permute(order)
        if not packed.is_contiguous() or dense.storage_offset():
            return cls.from_dense(dense)
        sparse = cls.from_dense(packed)
        return sparse.rebuilt(sparse.parts, dense)


@SparseTensor.implements(aten.abs.default)
def _abs(tensor: SparseTensor) -> Any:
    if not tensor.is_whole():
        return NotImplemented
    return tensor.rebuilt([tensor.nonzero_values.abs(), tensor.nonzero_indices.clone()])


@SparseTensor.implements(aten.sum.default)
def _sum(tensor: SparseTensor, *, dtype: torch.dtype | None = None) -> Any:
    if not tensor.is_whole():
        return NotImplemented
    return tensor.wrap_result(tensor.nonzero_values.sum(dtype=dtype))
