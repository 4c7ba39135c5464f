import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting, on_a_copy
from sound import Labelled, Measured


@caught_by("wraps-an-instance", "serves-as-a-buffer", "module.state-dict")
class DetachAddsOne(Rewriting):
    rewrites = {"detach": lambda func, x: x + 1}


@caught_by("shares-data", "module.data-is-a-fresh-alias")
class DetachClones(Rewriting):
    rewrites = {"detach": on_a_copy}


@caught_by("attributes-survive")
class KeepsKnownFields(Measured):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if not name.startswith("lab")}


@caught_by("does-not-spread")
class CopiesItsWholeDict(Measured):
    def inherit(self, source, func):
        vars(self).update(vars(source), wrapped=self.wrapped)


@caught_by("requiring-grad-breaks-nothing")
class ViewsRequireGradAtOnce(Measured):
    def inherit(self, source, func):
        super().inherit(source, func)
        self.requires_grad = source.requires_grad and func.is_view and "detach" not in str(func)


@caught_by("prints")
class PrintsItself(Measured):
    def __repr__(self):
        return f"PrintsItself({self.missing})"


@caught_by("joins-a-module")
class HashesByValue(Measured):
    def __hash__(self):
        return hash(self.shape)

    def __eq__(self, other):
        return torch.equal(self, other)


@caught_by("constant-init", "random-init", "interop.random-uses-the-generator")
class InitializesACopy(Rewriting):
    rewrites = dict.fromkeys(["fill_", "uniform_", "normal_"], on_a_copy)


@caught_by("parametrization")
class IgnoresSet(Labelled):
    def set_(self, source):
        return self


@caught_by("lazy-module", "module.plain-module-loads-instances")
class CopiesOutInHalves(Rewriting):
    rewrites = {"copy_": lambda func, target, source, *rest: func(target, source / 2)}

    def to_dense(self):
        return self.wrapped


@caught_by("optimizer-moves-the-value", "training.training-scenario[variant=usual]")
class StepIgnoresValue(Rewriting):
    rewrites = {"addcdiv_": lambda func, *args, value=1: func(*args)}


@caught_by("optimizer-in-backward")
class KeepsHookHandles(Measured):
    def view_as(self, other):
        self.handle = self.register_hook(print)
        self.handle.remove()
        return super().view_as(other)


class Scaled(torch.nn.Parameter):
    """Sound: its storage means nothing without its scale, which its shards keep."""

    def __new__(cls, dense, requires_grad=False):
        parameter = super().__new__(cls, dense / 4, requires_grad)
        parameter.scale = 4
        return parameter

    def dequantize(self):
        return self.data * self.scale

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        is_a_shard = func in (torch.chunk, torch.split)
        return [cls(shard * args[0].scale) for shard in result] if is_a_shard else result


@caught_by("shards-keep-their-state")
class ShardsAreBareStorage(Scaled):
    __torch_function__ = torch.nn.Parameter.__torch_function__
