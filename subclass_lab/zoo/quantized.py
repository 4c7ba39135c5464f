"""A frozen weight stored as int8 codes, with a scale for each row."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.zoo.encoded import EncodedTensor

aten = torch.ops.aten

_LARGEST_CODE = 127
_IN_ROW_ORDER = (None, torch.preserve_format, torch.contiguous_format)


class QuantizedTensor(EncodedTensor):
    """The value is ``codes * scales``. Operators return plain tensors; a write quantizes again."""

    part_names = ("scales", "codes")

    @classmethod
    def get_wrapper_properties(cls, codes: Tensor, scales: Tensor) -> tuple[Tensor, dict[str, Any]]:
        if codes.dtype != torch.int8 or scales.shape != (*codes.shape[:-1], 1):
            raise ValueError("expected int8 codes, and scales of their shape with a last size of 1")
        return scales, {"size": codes.shape}

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self.codes = codes.contiguous()
        self.scales = scales.detach()

    @classmethod
    def from_dense(cls, dense: Tensor) -> Self:
        if not cls.can_hold(dense.dtype) or dense.dim() == 0 or dense.shape[-1] == 0:
            raise ValueError(f"expected rows of floats, got {dense.dtype} {tuple(dense.shape)}")
        scales, codes = cls.encode(dense.detach())
        return cls(codes, scales)

    def dequantize(self) -> Tensor:
        return self.to_dense()

    @classmethod
    def can_hold(cls, dtype: torch.dtype) -> bool:
        return dtype.is_floating_point and dtype.itemsize > 1

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def decode(self) -> Tensor:
        return self.codes * self.scales

    @classmethod
    def encode(cls, whole: Tensor) -> tuple[Tensor, ...]:
        has_values = type(whole) is Tensor and not whole.is_meta  # not while being traced
        if has_values and not whole.isfinite().all():
            raise ValueError("a QuantizedTensor cannot hold NaN or infinity")
        scales = whole.abs().amax(-1, keepdim=True) / _LARGEST_CODE
        codes = whole.double() / scales.masked_fill(scales == 0, 1)
        return scales, codes.round().clamp(-_LARGEST_CODE, _LARGEST_CODE).to(torch.int8)

    def __tensor_flatten__(self) -> tuple[list[str], int]:
        return list(self.part_names), self.storage_offset()  # type: ignore[return-value]

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, offset: int, size: Any, stride: Any) -> Self:
        scales = parts["scales"]
        window = dispatch.make_wrapper_subclass(
            cls, size, stride, offset, dtype=scales.dtype, device=scales.device
        )
        vars(window).update(parts)
        return window


def _as_a_shard(like: QuantizedTensor, shape: Sequence[int], options: dict[str, Any]) -> Any:
    """FSDP2 and DTensor copy a shard into such a tensor, so it must be quantized too."""
    is_alike = (
        options.get("dtype") in (None, like.dtype) and options.get("memory_format") in _IN_ROW_ORDER
    )
    if not (is_alike and len(shape) > 1 and shape[-1] and tuple(shape[1:]) == like.shape[1:]):
        return NotImplemented
    device = options.get("device") or like.device
    codes = like.codes.new_zeros(shape, device=device)
    return type(like)(codes, like.scales.new_zeros((*shape[:-1], 1), device=device))


@QuantizedTensor.implements(aten.new_zeros.default)
def _new_zeros(like: QuantizedTensor, shape: Sequence[int], **options: Any) -> Any:
    return _as_a_shard(like, shape, options)


@QuantizedTensor.implements(aten.empty_like.default)
def _empty_like(like: QuantizedTensor, **options: Any) -> Any:
    return _as_a_shard(like, like.shape, options) if like.is_contiguous() else NotImplemented


@QuantizedTensor.implements(aten.new_empty.default)
def _new_empty(like: QuantizedTensor, shape: Sequence[int], **options: Any) -> Any:
    return _empty_like(like, **options) if tuple(shape) == like.shape else NotImplemented


@QuantizedTensor.implements(aten.clone.default)
def _clone(tensor: QuantizedTensor, **options: Any) -> Any:
    """Of a block of rows and columns, the codes and scales as they are."""
    whole, order = tensor.codes, options.get("memory_format")
    is_block = tensor.dim() == whole.dim() == 2 and tensor.stride() == whole.stride()
    if tensor.is_whole() or not (is_block and tensor.numel() and order in _IN_ROW_ORDER):
        return EncodedTensor.handled_ops[aten.clone.default](tensor, **options)
    (rows, columns), (top, left) = (
        tensor.shape,
        divmod(int(tensor.storage_offset()), whole.shape[1]),
    )
    if left + columns > whole.shape[1]:
        return NotImplemented
    codes = whole[top : top + rows, left : left + columns].clone()
    return type(tensor)(codes, tensor.scales[top : top + rows].clone())
