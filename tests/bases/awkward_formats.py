"""Formats that declare nothing, and whose rows depend on each other for some values or for all."""

import functools

import torch

from on_bases import Packed, RowScaled, Stochastic, Tiled, scale_of
from subclass_lab.bases import EncodedTensor


class Outliers(EncodedTensor):
    """Int8 rows, and the position and value of each element that is beyond 50."""

    @staticmethod
    def encode(dense):
        is_far = dense.abs() > 50
        parts = RowScaled.encode(dense.masked_fill(is_far, 0))
        return parts | {"at": is_far.flatten().nonzero()[:, 0], "far": dense[is_far]}

    @staticmethod
    def decode(codes, scales, at, far):
        return (codes * scales).flatten().index_put((at,), far).view(codes.shape)


class Repeats(EncodedTensor):
    """A row that equals the one above it is stored as a flag."""

    @staticmethod
    def encode(dense):
        flat = dense.reshape(len(dense), -1)
        again = torch.cat([flat.new_zeros(1, dtype=torch.bool), (flat[1:] == flat[:-1]).all(1)])
        return {"rows": flat * ~again[:, None], "again": again}

    @staticmethod
    def decode(rows, again, shape):
        return rows[(torch.arange(len(rows)) * ~again).cummax(0).values].view(shape)


class ByPeak(EncodedTensor):
    """Rows in the order of their largest values."""

    @staticmethod
    def encode(dense):
        order = dense.reshape(len(dense), -1).amax(1).argsort(stable=True)
        return {"rows": dense[order], "order": order}

    @staticmethod
    def decode(rows, order):
        return rows[order.argsort()]


class Narrowest(EncodedTensor):
    """Sixteenths, in the smallest integers that hold them."""

    @staticmethod
    def encode(dense):
        steps = (dense * 16).round()
        return {"steps": steps.to(torch.int8 if steps.abs().max() < 128 else torch.int32)}

    @staticmethod
    def decode(steps):
        return steps / 16


class DeclaredNarrowest(Narrowest):
    independent_rows = True


class HalfScales(EncodedTensor):
    independent_rows = True

    @staticmethod
    def encode(dense):
        scales = scale_of(dense, -1).clamp(min=1e-4).half()
        codes = (dense / scales).round().clamp(-127, 127).to(torch.int8)
        return {"codes": codes, "scales": scales}

    @staticmethod
    def decode(codes, scales):
        return codes * scales.float()


class Codebook(EncodedTensor):
    """Its table is as long as some instances have rows."""

    @staticmethod
    def encode(dense):
        scales, table = scale_of(dense, -1, 1), torch.linspace(-1, 1, 129)
        picks = ((dense / scales + 1) * 64).round().to(torch.uint8)
        return {"picks": picks, "scales": scales, "table": table[:128].view(8, 16)}

    @staticmethod
    def decode(picks, scales, table):
        return torch.cat([table.flatten(), table.new_ones(1)])[picks.long()] * scales


class DeclaredCodebook(Codebook):
    independent_rows = True
    shared_parts = ("table",)


@functools.cache
def undeclared(cls):
    """As it was written before there was anything to declare."""
    name = f"Undeclared{cls.__name__}"
    members = {"independent_rows": False, "__module__": __name__}
    return globals().setdefault(name, type(name, (cls,), members))


UNDECLARED = [undeclared(cls) for cls in (RowScaled, Stochastic, Packed, Tiled)]


class Offset(EncodedTensor):
    """Only large values have the second part."""

    encode = staticmethod(lambda x: {"a": x} if x.min() < 5 else {"a": x - 5, "b": x * 0 + 5})
    decode = staticmethod(lambda a, b=0: a + b)
