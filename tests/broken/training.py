import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting, without_keywords
from sound import Labelled, Measured

aten = torch.ops.aten


@caught_by("loss-falls[optimizer=sgd]", "accumulation", "moving-average[by=hand]")
class StepsWithoutItsRate(Rewriting):
    rewrites = {"add_": without_keywords}


@caught_by("learns-at-a-small-rate[optimizer=adamw]")
class RoundsToNearest(Measured):
    """On a grid of 1/1024, which a step of 5e-5 never leaves."""

    @classmethod
    def compute(cls, func, args, kwargs):
        result = func(*args, **kwargs)
        return result.mul_(1024).round_().div_(1024) if func is aten.addcdiv_.default else result


@caught_by("mixed-precision")
class IsNeverUnscaled(Measured):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            args = (args[0], args[1].clone(), torch.ones_like(args[2]))
        return super().__torch_dispatch__(func, types, args, kwargs)


@caught_by("clipping[by=norm]")
class NormIsASum(Rewriting):
    rewrites = {"linalg_vector_norm": lambda func, x, *args, **kwargs: func(x, 1)}


@caught_by("resumes[optimizer=sgd]")
class SavesAtHalfPrecision(Measured):
    def __reduce_ex__(self, protocol):
        return type(self), (self.wrapped.bfloat16().float(),)


@caught_by("meta-init[by=to_empty]")
class HalvesWhatItLoads(Rewriting):
    rewrites = {"copy_": lambda func, x, source, *rest: func(x, source / 2, *rest)}


@caught_by("memory-stays-flat", "loops-hold-one-step[step=add]")
class RemembersEveryOperand(Measured):
    history = []

    def inherit(self, source, func):
        super().inherit(source, func)
        self.history.append(source)


@caught_by("batching-keeps-values")
class StacksTheFirstTwice(Rewriting):
    rewrites = {"stack": lambda func, xs, *args, **kw: func([xs[0]] * len(xs), *args, **kw)}


class Sampled(Labelled):
    """Sound: it refuses to mix two rates."""

    rate = 16000

    def __init__(self, dense):
        super().__init__(dense)
        self.rate = 16000

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func is torch.stack:
            result.rate = cls.common([x.rate for x in args[0]])
        return result

    @staticmethod
    def common(rates):
        if len(set(rates)) > 1:
            raise ValueError("the rates differ")
        return rates[0]


@caught_by("batching-mixes-no-quantities")
class TakesTheFirstRate(Sampled):
    common = staticmethod(lambda rates: rates[0])


@caught_by("amp-scenario[variant=usual]")
class DropsANarrowBias(Rewriting):
    rewrites = {"addmm": lambda func, bias, x, w: func(bias * (bias.itemsize == 4), x, w)}


@caught_by("module.inference-scenario[variant=usual]")
class TakesItsInputForContiguous(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        if func is torch.nn.functional.linear and args[0].dim() == 2:
            args = (args[0].as_strided(args[0].shape, (args[0].shape[1], 1)), *args[1:])
        return super().call(func, types, args, kwargs)
