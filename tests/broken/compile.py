import itertools

import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting
from sound import Labelled, Measured


def is_traced(tensor):
    return type(tensor) is not torch.Tensor


@caught_by("flatten-round-trip", "forward")
class UnflattenDropsTheUnit(Measured):
    @classmethod
    def __tensor_unflatten__(cls, parts, context, size, stride):
        return super().__tensor_unflatten__(parts, (None, context[1]), size, stride)


@caught_by("flatten-lists-every-tensor")
class ScaleRidesInTheContext(Measured):
    def __init__(self, inner, scale=None):
        self.scale = inner.abs().max() if scale is None else scale
        super().__init__(inner / self.scale if scale is None else inner)

    @classmethod
    def get_wrapper_properties(cls, inner, scale=None):
        return inner, {}

    def to_dense(self):
        return self.wrapped * self.scale

    def __tensor_flatten__(self):
        return ["wrapped"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, parts, scale, size, stride):
        return cls(parts["wrapped"], scale)


@caught_by("traces")
class ChecksForNaN(Rewriting):
    rewrites = {"sin": lambda func, x: x if x.isnan().any() else func(x)}


@caught_by("backward")
class TracesOtherFormulas(Rewriting):
    rewrites = {
        "cos": lambda func, x: x.sin() if is_traced(x) else func(x),
    }


@caught_by("mutation")
class SkipsWritesWhileTraced(Rewriting):
    rewrites = {"mul_": lambda func, x, n: x if is_traced(x) else func(x, n)}


@caught_by("dynamic-shapes")
class TracesAFixedWidth(Rewriting):
    rewrites = {
        "sum": lambda func, x, *args, **kwargs: (
            func(x, *args, **kwargs) * (x.shape[-1] / 6 if is_traced(x) else 1)
        )
    }


@caught_by("no-needless-recompile")
class ContextHasASerialNumber(Measured):
    serials = itertools.count()

    def __init__(self, inner):
        super().__init__(inner)
        self.serial = next(self.serials)

    def __tensor_flatten__(self):
        return ["wrapped"], self.serial

    @classmethod
    def __tensor_unflatten__(cls, parts, serial, size, stride):
        tensor = cls(parts["wrapped"])
        tensor.serial = serial
        return tensor


@caught_by("export")
class ExportsAnotherFormula(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is torch.nn.functional.linear and not torch.compiler.is_compiling():
            args = (args[0] * 2, *args[1:])
        return super().call(func, types, args, kwargs)


@caught_by("export-scenario[variant=usual]")
class DecodesInItsHandler(Labelled):
    """Export passes over ``__torch_function__``, and so computes with the stored halves."""

    def __new__(cls, dense, requires_grad=False):
        return super().__new__(cls, dense / 2, requires_grad)

    def as_tensor(self):
        return self.as_subclass(torch.Tensor) * 2

    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is torch.nn.functional.linear and isinstance(args[1], cls):
            return func(args[0], args[1].as_tensor(), *args[2:])
        return super().call(func, types, args, kwargs)


class DecodesNothing(Labelled):
    def as_tensor(self):
        return self.as_subclass(torch.Tensor)


DecodesInItsHandler.fixed = DecodesNothing


@caught_by("one-graph-for-many-sizes")
class KeepsItsRowsInTheContext(Measured):
    def __tensor_flatten__(self):
        names, context = super().__tensor_flatten__()
        return names, (*context, int(self.shape[0]))


@caught_by(*(f"{name}-scenario[variant=usual]" for name in ("compile", "inference")))
class TracesNoBias(Rewriting):
    rewrites = {"addmm": lambda func, bias, x, w: func(bias * (not is_traced(w)), x, w)}
