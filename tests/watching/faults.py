"""Classes with one mistake that a short program meets."""

import torch

from broken.rewriting import Rewriting
from formats import Coded
from sound import Labelled, Measured
from subclass_lab.bases import EncodedTensor


class IgnoresAlpha(Rewriting):
    rewrites = {"add": lambda func, a, b, alpha=1, **rest: func(a, b, **rest)}


class WrongForOneShape(Rewriting):
    rewrites = {"neg": lambda func, x: x.clone() if x.shape == (7, 3) else func(x)}


class WrongWhenTransposed(Rewriting):
    rewrites = {"neg": lambda func, x: func(x) if x.is_contiguous() else x.clone()}


class SpoilsItsOperand(Rewriting):
    rewrites = {"mm": lambda func, a, b: (func(a, b), b.zero_())[0]}


class WrongInTheBackwardPass(Rewriting):
    rewrites = {"threshold_backward": lambda func, grad, *rest: grad.clone()}


class WrongInTheOptimizer(Rewriting):
    rewrites = {"addcdiv_": lambda func, x, a, b, value=1: func(x, a, b, value=-value)}


class KeepsItsFirstSum(Measured):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        is_sum = func is torch.ops.aten.sum.default
        return vars(args[0]).setdefault("total", result) if is_sum else result


class SineHasNoSlope(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        return result.detach() + (args[0] - args[0].detach()) if func is torch.sin else result


class CloneIsAnAlias(Rewriting):
    rewrites = {"clone": lambda func, x, **kwargs: x.detach()}


class CloneOnlyDetaches(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        return super().call(
            torch.detach if func is torch.Tensor.clone else func, types, args, kwargs
        )


class IgnoresAdamsStep(Coded):
    @classmethod
    def compute(cls, func, args, kwargs):
        return args[0] if func is torch.ops.aten.addcdiv_.default else func(*args, **kwargs)


class Float8(EncodedTensor):
    """Sound. Its one scale moves with each write, and its residue makes up for that."""

    @staticmethod
    def encode(dense):
        scale = dense.abs().amax().clamp(min=1e-12) / 448
        return {"codes": (dense / scale).to(torch.float8_e4m3fn), "scale": scale}

    @staticmethod
    def decode(codes, scale):
        return codes.float() * scale


class RoundsActivations(Coded):
    """Dynamic quantization, which is sound but coarse."""

    @classmethod
    def compute(cls, func, args, kwargs):
        if func is torch.ops.aten.mm.default:
            args = Coded(args[0]).dequantize(), args[1]
        return cls.spoil(func(*args, **kwargs))

    @staticmethod
    def spoil(result):
        return result
