"""An n x n matrix stored as n values, below autograd."""

from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import distributed
from subclass_lab.zoo.encoded import EncodedTensor

aten = torch.ops.aten


class DiagTensorBelow(EncodedTensor):
    """Autograd sees a full matrix, so gradients are dense. Most operators return plain tensors."""

    part_names = ("diagonal_values",)  # Tensor has diag() and diagonal()

    @classmethod
    def get_wrapper_properties(
        cls, diagonal: Tensor, requires_grad: bool = False
    ) -> tuple[Tensor, dict[str, Any]]:
        if diagonal.dim() != 1:
            raise ValueError(f"the diagonal must be 1-D, got shape {tuple(diagonal.shape)}")
        if not cls.can_hold(diagonal.dtype):
            raise TypeError(f"a DiagTensorBelow cannot hold {diagonal.dtype}")
        return diagonal, {"size": (len(diagonal), len(diagonal)), "requires_grad": requires_grad}

    def __init__(self, diagonal: Tensor, requires_grad: bool = False) -> None:
        self.diagonal_values = diagonal.detach()

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return (len(self.diagonal_values),) * 2

    def decode(self) -> Tensor:
        return torch.diag(self.diagonal_values)

    @classmethod
    def encode(cls, whole: Tensor) -> tuple[Tensor, ...]:
        diagonal = whole.diagonal().clone()
        if not whole.is_meta and whole.count_nonzero() != diagonal.count_nonzero():
            raise ValueError("a DiagTensorBelow cannot hold a value off its diagonal")
        return (diagonal,)


def _are_whole_diagonals(*operands: Any) -> bool:
    return all(
        isinstance(x, DiagTensorBelow) and x.is_whole() and x.shape == operands[0].shape
        for x in operands
    )


@DiagTensorBelow.implements(aten.add.Tensor)
def _add(left: Any, right: Any, *, alpha: Any = 1) -> Any:
    if not _are_whole_diagonals(left, right) or isinstance(alpha, complex):
        return NotImplemented
    return left.rebuilt([left.diagonal_values.add(right.diagonal_values, alpha=alpha)])


@DiagTensorBelow.implements(aten.mul.Tensor)
def _mul(left: Any, right: Any) -> Any:
    if not _are_whole_diagonals(left, right):
        return NotImplemented
    return left.rebuilt([left.diagonal_values * right.diagonal_values])


@DiagTensorBelow.implements(aten.sum.default)
def _sum(tensor: DiagTensorBelow, *, dtype: torch.dtype | None = None) -> Any:
    return tensor.diagonal_values.sum(dtype=dtype) if tensor.is_whole() else NotImplemented


@DiagTensorBelow.implements(aten.split.Tensor)
def _split(tensor: DiagTensorBelow, rows: int, dim: int = 0) -> Any:
    """A block of rows is not diagonal, so FSDP2 and DTensor would make plain shards of it."""
    if distributed.is_in_a_group() and tensor.is_whole() and rows < len(tensor):
        raise NotImplementedError("a DiagTensorBelow cannot be split among ranks")
    return NotImplemented
