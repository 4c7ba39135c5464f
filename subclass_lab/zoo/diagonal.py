"""Shows: an n x n matrix stored as n values, below autograd.

Trade-off: autograd sees a full matrix, so gradients are dense, and a step by one usually raises.
"""

from typing import Any, Self

import torch
from torch import Tensor, distributed

from subclass_lab.zoo.encoded import EncodedSpecimen

aten = torch.ops.aten


class DiagTensorBelow(EncodedSpecimen):
    """Most operators return plain tensors."""

    traceable = False  # whether a write fits depends on its values
    holds_any_value = False
    part_names = ("diagonal_values",)

    def __new__(cls, diagonal: Tensor, requires_grad: bool = False) -> Self:
        if diagonal.dim() != 1:
            raise ValueError(f"the diagonal must be 1-D, got shape {tuple(diagonal.shape)}")
        if not cls.can_hold(diagonal.dtype):
            raise TypeError(f"a DiagTensorBelow cannot hold {diagonal.dtype}")
        shape, parts = (len(diagonal),) * 2, {"diagonal_values": diagonal}
        return cls.from_parts(parts, shape, diagonal.dtype, requires_grad)

    @staticmethod
    def encode(dense: Tensor) -> dict[str, Tensor]:
        if dense.shape != dense.shape[:1] * 2:
            raise ValueError(f"a DiagTensorBelow is square, got shape {tuple(dense.shape)}")
        diagonal = dense.diagonal().clone()
        if not dense.is_meta and dense.count_nonzero() != diagonal.count_nonzero():
            raise ValueError("a DiagTensorBelow cannot hold a value off its diagonal")
        return {"diagonal_values": diagonal}

    @staticmethod
    def decode(diagonal_values: Tensor) -> Tensor:
        return torch.diag(diagonal_values)

    @classmethod
    def can_hold(cls, dtype: torch.dtype) -> bool:
        return not dtype.is_complex  # a conjugate view is not a window

    def shape_of_the_parts(self) -> tuple[int, ...]:
        return (len(self.parts["diagonal_values"]),) * 2


def _are_whole_diagonals(*operands: Any) -> bool:
    return all(
        isinstance(x, DiagTensorBelow) and x.is_whole() and x.shape == operands[0].shape
        for x in operands
    )


@DiagTensorBelow.implements(aten.add.Tensor)
def _add(left: Any, right: Any, *, alpha: Any = 1) -> Any:
    if not _are_whole_diagonals(left, right) or isinstance(alpha, complex):
        return NotImplemented
    return type(left)(left.diagonal_values.add(right.diagonal_values, alpha=alpha))


@DiagTensorBelow.implements(aten.mul.Tensor)
def _mul(left: Any, right: Any) -> Any:
    if not _are_whole_diagonals(left, right):
        return NotImplemented
    return type(left)(left.diagonal_values * right.diagonal_values)


@DiagTensorBelow.implements(aten.sum.default)
def _sum(tensor: Any, *, dtype: torch.dtype | None = None) -> Any:
    return tensor.diagonal_values.sum(dtype=dtype) if tensor.is_whole() else NotImplemented


@DiagTensorBelow.implements(aten._to_copy.default)
def _cast(tensor: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """The base casts between floating dtypes only."""
    keeps_order = options.get("memory_format") in (None, torch.preserve_format)
    if not (dtype and tensor.can_hold(dtype) and tensor.is_whole() and keeps_order):
        return NotImplemented
    return type(tensor)(tensor.diagonal_values.to(device, dtype, copy=True))


@DiagTensorBelow.implements(aten.split.Tensor)
def _split(tensor: DiagTensorBelow, rows: int, dim: int = 0) -> Any:
    """A block of rows is not diagonal, so FSDP2 and DTensor would make plain shards of it."""
    is_in_a_group = distributed.is_available() and distributed.is_initialized()
    if is_in_a_group and tensor.is_whole() and rows < len(tensor):
        raise NotImplementedError("a DiagTensorBelow cannot be split among ranks")
    return NotImplemented
