"""A frozen weight stored as int8 codes, with a scale for each row."""

from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.zoo.encoded import EncodedTensor

_LARGEST_CODE = 127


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
