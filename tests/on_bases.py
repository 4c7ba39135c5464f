"""Classes on the bases, with each kind of field and of format."""

from dataclasses import dataclass

import torch

from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor, field


def scale_of(values, dims, largest=127):
    return values.abs().amax(dims, keepdim=True).clamp(min=1e-12) / largest


class RowScaled(EncodedTensor):
    independent_rows = True

    @staticmethod
    def encode(dense):
        scales = scale_of(dense, -1)
        return {"codes": (dense / scales).round().to(torch.int8), "scales": scales}

    @staticmethod
    def decode(codes, scales):
        return codes * scales


class TensorScaled(RowScaled):
    independent_rows = True
    shared_parts = ("scales",)

    @staticmethod
    def encode(dense):
        scales = scale_of(dense, tuple(range(dense.dim())))
        return {"codes": (dense / scales).round().to(torch.int8), "scales": scales}


class Stochastic(RowScaled):
    independent_rows = True
    keeps_residue = False

    @staticmethod
    def encode(dense):
        scales = scale_of(dense, -1)
        codes = (dense / scales + torch.rand_like(dense)).floor().clamp(-127, 127)
        return {"codes": codes.to(torch.int8), "scales": scales}


class Packed(EncodedTensor):
    """Flat blocks of 4-bit codes, with a scale and an offset each."""

    independent_rows = True
    block: int = 8

    @staticmethod
    def encode(dense, block):
        if dense.numel() % block:
            raise ValueError("it holds whole blocks")
        blocks = dense.reshape(-1, block)
        lows = blocks.amin(1, keepdim=True)
        scales = scale_of(blocks - lows, 1, 15)
        codes = ((blocks - lows) / scales).round().to(torch.uint8)
        return {"data": codes[:, 0::2] * 16 + codes[:, 1::2], "scales": scales, "lows": lows}

    @staticmethod
    def decode(data, scales, lows, shape):
        return (torch.stack([data // 16, data % 16], -1).flatten(1) * scales + lows).view(shape)


class Tiled(EncodedTensor):
    """A scale for each tile of 2 x 8."""

    independent_rows = 2

    @staticmethod
    def encode(dense):
        tiles = dense.view(len(dense) // 2, 2, -1, 8)
        scales = scale_of(tiles, (1, 3))
        return {"codes": (tiles / scales).round().to(torch.int8), "scales": scales}

    @staticmethod
    def decode(codes, scales, shape):
        return (codes * scales).view(shape)


@dataclass
class Origin:
    site: str


class Scan(AnnotatedTensor):
    unit: str = "m"
    tags: list[str] = field(["raw"])
    affine: torch.Tensor | None = None
    ids: list[str] | None = field(None, axis=0)
    quality: float = field(1.0, combine=min)


class WrappedScan(ForwardingTensor):
    unit: str = "m"
    tags: list[str] = field(["raw"])
    affine: torch.Tensor | None = None
    ids: list[str] | None = field(None, axis=0)
    quality: float = field(1.0, combine=min)


class EncodedScan(RowScaled):
    unit: str = "m"
    tags: list[str] = field(["raw"])
    affine: torch.Tensor | None = None
    ids: list[str] | None = field(None, axis=0)
    quality: float = field(1.0, combine=min)


class Tagged(AnnotatedTensor):
    tags: dict[str, list[str]] = field({"steps": ["raw"]})


class WrappedTagged(ForwardingTensor):
    tags: dict[str, list[str]] = field({"steps": ["raw"]})
    affine: torch.Tensor = torch.eye(2)
