import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting, on_a_copy
from sound import Labelled, Measured
from subclass_lab._torch import shell


@caught_by("gradients", "requires-grad-propagates")
class CatDetaches(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        return result.detach() if func is torch.cat else result


@caught_by("accumulates")
class AddsIntoACopy(Rewriting):
    rewrites = {"add_": on_a_copy}


@caught_by("dense-onto-sparse-grad")
class DropsSparseOperands(Rewriting):
    rewrites = {
        "add": lambda func, a, b, **kw: (
            a.clone() if getattr(b, "is_sparse", 0) else func(a, b, **kw)
        )
    }


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.as_subclass(torch.Tensor).sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.slope = inputs[0].detach().as_subclass(torch.Tensor).cos()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


@caught_by("double-backward", "forward-mode")
class SineHasAConstantSlope(Labelled):
    def sin(self):
        return Sine.apply(self)


@caught_by("gradcheck")
class CosineIsOff(Rewriting):
    rewrites = {"cos": lambda func, x: func(x) * 1.1}


@caught_by("version-counter", "leaf-refuses-in-place")
class WritesPastAutograd(Measured):
    def mul_(self, other):
        self.wrapped.mul_(other)
        return self


@caught_by("inner-tensors-are-detached")
class KeepsTheInnerGraph(Measured):
    def __init__(self, inner):
        super().__init__(inner)
        self.wrapped = inner


@caught_by("values-in-every-mode")
class HasAnInferenceFastPath(Measured):
    def softmax(self, dim):
        return self.exp() if torch.is_inference_mode_enabled() else super().softmax(dim)


@caught_by("runs-in-every-mode")
class ReadsTheVersionCounter(Measured):
    def sum(self, *args, **kwargs):
        assert shell.raw_property(self, "_version") >= 0
        return super().sum(*args, **kwargs)


@caught_by("grad-is-one-object")
class WrapsItsGrad(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        return result.as_subclass(cls) if type(result) is torch.Tensor else result


@caught_by("tensor-hooks")
class HooksGoToAnAlias(Labelled):
    def register_hook(self, hook):
        return self.as_subclass(torch.Tensor).register_hook(hook)
