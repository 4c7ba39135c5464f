import torch

import tabled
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


def guessing_the_axis(func, left, right):
    return func(left, right.t() if right.shape == (32, 32) else right)


@caught_by("special-shapes[shape=32x32]")
class GuessesTheAxisOfASquare(Rewriting):
    rewrites = {"mm": guessing_the_axis}


def unless_it_is_a_tile(func, *operands):
    assert all(one.shape != (64, 64) for one in operands), "a tile needs a tiled activation"
    return func(*operands)


@caught_by("no-gap-among-shapes[size=64]")
class TakesItsShapeForATile(Rewriting):
    rewrites = {"mm": unless_it_is_a_tile}


@caught_by("empty-operands")
class JoinsOnlyWhatHasElements(Rewriting):
    rewrites = {"cat": lambda func, xs, *dim: func([x for x in xs if x.numel()] or xs[:1], *dim)}


@caught_by("dimensions-in-any-order")
class KnowsOnlyMinusOne(Rewriting):
    rewrites = {"cumsum": lambda func, x, dim, **kwargs: func(x, max(dim, -1), **kwargs)}


@caught_by("rows-by-tensor")
class IndexesAListOfNames(Labelled):
    def __getitem__(self, index):
        if isinstance(index, torch.Tensor):
            self.labels["picked"] = list(range(len(self)))[index]
        return super().__getitem__(index)


@caught_by("views-feed-every-consumer[view=columns]")
class MultipliesFromTheStartOfItsStorage(Rewriting):
    rewrites = {"mm": lambda func, x, y: func(x.as_strided(x.shape, x.stride(), 0), y)}


class OverridesContiguous(Measured):
    """Sound."""

    def contiguous(self, memory_format=torch.contiguous_format):
        return super().contiguous(memory_format=memory_format)


@caught_by("overrides-take-every-keyword", "overrides-take-every-spelling")
class ContiguousTakesNoFormat(OverridesContiguous):
    def contiguous(self):
        return super().contiguous()


def copies_in_the_targets_dtype(target, source, non_blocking=False):
    return tabled.copy_(target, source.dequantize(target.dtype))


class Widened(tabled.Tabled):
    """Sound: it decodes straight to the dtype that is asked for."""

    def dequantize(self, dtype=None):
        dtype = dtype or self.dtype
        return self.codes.to(dtype) * self.scale.to(dtype)

    def float(self):
        return self.dequantize(torch.float32)

    operators = tabled.Tabled.operators | {tabled.aten.copy_.default: copies_in_the_targets_dtype}


@caught_by("wider-copies-lose-no-bits")
class RoundsBeforeItWidens(Widened):
    def float(self):
        return self.dequantize().float()
