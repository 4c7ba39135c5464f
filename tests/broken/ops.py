import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting, without_keywords
from sound import Labelled, Measured


@caught_by("opinfo[op=logaddexp]")
class LogAddExpIsMax(Rewriting):
    rewrites = {"logaddexp": lambda func, a, b, **kwargs: torch.maximum(a, b, **kwargs)}


@caught_by("python-scalars")
class ScalesByTheMagnitude(Rewriting):
    rewrites = {"mul": lambda func, a, b, **kw: func(a, abs(b) if type(b) is int else b, **kw)}


@caught_by("keyword-arguments")
class DivisionIgnoresRounding(Rewriting):
    rewrites = {"div": lambda func, a, b, **kwargs: a / b}


@caught_by("operators")
class ReflectsSubtraction(Measured):
    __rsub__ = torch.Tensor.__sub__


@caught_by("transposed-operands")
class MultipliesRawMemory(Rewriting):
    rewrites = {"mm": lambda func, a, b: func(a.as_strided(a.shape, (a.shape[1], 1)), b)}


@caught_by("own-precision")
class ComputesInFloat32(Rewriting):
    rewrites = {"exp": lambda func, x: func(x.float()).to(func(x).dtype)}


@caught_by("writes-round-without-bias")
class CopyTruncates(Rewriting):
    rewrites = {"copy_": lambda func, x, source, *rest: func(x, (source * 64).trunc() / 64)}


@caught_by("named-results")
class ReturnsBareTuples(Labelled):
    def topk(self, k):
        return tuple(super().topk(k))


@caught_by("indexing")
class SliceIgnoresTheStep(Rewriting):
    rewrites = {"slice": lambda func, *args: without_keywords(func, *args[:4])}


@caught_by("every-spelling-runs")
class AssumesAPositionalOperand(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        assert args[0] is not None
        return super().call(func, types, args, kwargs)


@caught_by("refuses-mistakes")
class ReshapesToFit(Rewriting):
    rewrites = {"copy_": lambda func, x, source, *rest: func(x, source.reshape(x.shape))}


@caught_by("refuses-mistakes")
class AFailedWriteHalfLands(Measured):
    def add_(self, other):
        self.wrapped.neg_()
        self.wrapped.sub_(other)
        return self.neg_()
