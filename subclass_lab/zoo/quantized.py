"""Shows: a frozen weight stored as int8 codes, with a scale for each row.

Trade-off: a write is rounded to the nearest code, so small steps of training are lost.
"""

from typing import Self

import torch
from torch import Tensor

from subclass_lab.zoo.encoded import EncodedSpecimen

_LARGEST_CODE = 127


class QuantizedTensor(EncodedSpecimen):
    """The value is ``codes * scales``. Operators return plain tensors; a write quantizes again."""

    independent_rows = True
    part_names = ("scales", "codes")

    def __new__(cls, codes: Tensor, scales: Tensor) -> Self:
        if codes.dtype != torch.int8 or scales.shape != (*codes.shape[:-1], 1):
            raise ValueError("expected int8 codes, and scales of their shape with a last size of 1")
        parts = {"codes": codes.contiguous(), "scales": scales}
        return cls.from_parts(parts, codes.shape, scales.dtype)

    @classmethod
    def from_dense(cls, dense: Tensor) -> Self:
        if not cls.can_hold(dense.dtype) or dense.dim() == 0 or dense.shape[-1] == 0:
            raise ValueError(f"expected rows of floats, got {dense.dtype} {tuple(dense.shape)}")
        has_values = type(dense) is Tensor and not dense.is_meta
        if has_values and not dense.isfinite().all():
            raise ValueError("a QuantizedTensor cannot hold NaN or infinity")
        return cls(**cls.encode(dense.detach()))

    @staticmethod
    def encode(dense: Tensor) -> dict[str, Tensor]:
        scales = dense.abs().amax(-1, keepdim=True) / _LARGEST_CODE
        wide = dense.to(torch.promote_types(dense.dtype, torch.float32))  # MPS has no float64
        codes = (wide / scales.masked_fill(scales == 0, 1)).round()
        return {
            "codes": codes.clamp(-_LARGEST_CODE, _LARGEST_CODE).to(torch.int8),
            "scales": scales,
        }

    @staticmethod
    def decode(codes: Tensor, scales: Tensor) -> Tensor:
        return codes * scales

    def dequantize(self) -> Tensor:
        return self.to_dense()

    def shape_of_the_parts(self) -> tuple[int, ...]:
        return tuple(self.parts["codes"].shape)
