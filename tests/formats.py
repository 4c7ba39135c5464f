"""Lossy formats with one scale. The sound ones differ in how they round, and in what they return."""

import torch

from subclass_lab._torch import dispatch

aten = torch.ops.aten


class Coded(torch.Tensor):
    """Whole steps of ``unit``. Results are plain, writes land, and views are refused."""

    __torch_function__ = dispatch.disabled_torch_function
    largest_code = 127
    keeps_type = False

    def __new__(cls, dense):
        if not dense.is_floating_point():
            raise ValueError("it holds floats")
        return dispatch.make_wrapper_subclass(cls, dense.shape, dtype=dense.dtype)

    def __init__(self, dense):
        self.steps, self.unit = self.coded(dense.detach().contiguous(), torch.round)

    def __repr__(self):
        return f"Coded({self.steps}, {self.unit})"

    @classmethod
    def coded(cls, dense, whole):
        unit = (
            torch.cat([dense.abs().flatten(), dense.new_full([1], 1e-4)]).max() / cls.largest_code
        )
        return whole(dense / unit).clamp(-cls.largest_code, cls.largest_code), unit

    def dequantize(self):
        return self.steps * self.unit

    @staticmethod
    def whole(scaled):
        """How a write rounds."""
        return scaled.round()

    @classmethod
    def compute(cls, func, args, kwargs):
        return func(*args, **kwargs)

    @classmethod
    def view_of(cls, func, x, *args, **kwargs):
        raise NotImplementedError(func)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.clone.default):
            copy = cls.__new__(cls, args[0])
            copy.steps, copy.unit = func(args[0].steps), func(args[0].unit)
            return copy
        if func.is_view:
            return cls.view_of(func, *args, **kwargs)
        if torch.Tag.inplace_view in func.tags or "out" in kwargs:
            raise NotImplementedError(func)
        dense = dispatch.tree_map_only(cls, cls.dequantize, (args, kwargs))
        result = cls.compute(func, *dense)
        written = dispatch.written_arguments(func, args, kwargs)
        for x, value in zip(written, dispatch.written_arguments(func, *dense), strict=True):
            if isinstance(x, cls):
                steps, unit = cls.coded(value, cls.whole)
                x.steps.copy_(steps)
                x.unit.copy_(unit)
        if written and result is dense[0][0]:
            return args[0]
        return dispatch.tree_map_only(torch.Tensor, cls.wrapped_result, result)

    @classmethod
    def wrapped_result(cls, result):
        is_held = result.is_floating_point() and result.layout is torch.strided
        return cls(result) if cls.keeps_type and is_held and result.isfinite().all() else result


class Nibbles(Coded):
    largest_code = 7


class Dithered(Coded):
    @staticmethod
    def whole(scaled):
        return scaled.floor() + (torch.rand_like(scaled) < scaled - scaled.floor())


class Recoded(Coded):
    keeps_type = True


class RecodedNibbles(Nibbles):
    keeps_type = True


def spoiling(base, name, spoil):
    """A format whose operator of this name returns ``spoil(result)``."""

    def compute(cls, func, args, kwargs):
        result = func(*args, **kwargs)
        return spoil(result) if func.overloadpacket.__name__ == name else result

    return type(f"Spoilt{base.__name__}", (base,), {"compute": classmethod(compute)})
