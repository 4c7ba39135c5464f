import contextlib
import threading

import torch
from torch.autograd.graph import saved_tensors_hooks

from broken.registry import caught_by
from sound import Labelled, Measured
from subclass_lab._torch import shell

aten = torch.ops.aten
autograd = torch._C._autograd


@caught_by("pack-and-unpack-counts", "backward-uses-unpacked")
class InstallsItsOwnHooks(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        with saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
            return super().call(func, types, args, kwargs)


class StashingProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.operands = shell.plain_alias(x), w.detach()
        return ctx.operands[0] * w

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.operands[1], grad * ctx.operands[0]


@caught_by("backward-uses-unpacked")
class SavesOnTheContext(Labelled):
    def __mul__(self, other):
        return StashingProduct.apply(self, other)


@caught_by("backward-receives-the-subclass")
class DetachRounds(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        return args[0].round() if func is aten.detach.default else func(*args, **kwargs)


@caught_by("offload-to-cpu")
class OffloadsAsIntegers(Measured):
    def cpu(self):
        return self.round()


@caught_by("checkpoint-gradients")
class DriftsWithEveryCall(Measured):
    calls = 0

    @classmethod
    def compute(cls, func, args, kwargs):
        if func is aten.sin.default:
            cls.calls += 1
        return (
            func(*args, **kwargs) + cls.calls if func is aten.mul.Tensor else func(*args, **kwargs)
        )


@caught_by("checkpoint-replays-randomness")
class HasItsOwnGenerator(Measured):
    generator = torch.Generator()

    @classmethod
    def compute(cls, func, args, kwargs):
        if func.overloadpacket is aten.bernoulli_:
            kwargs = {"generator": cls.generator}
        return func(*args, **kwargs)


@caught_by("stay-disabled")
class EnablesHooksAgain(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        autograd._saved_tensors_hooks_enable()
        return super().call(func, types, args, kwargs)


@caught_by("func-grad")
class CountsOnBackwardToScale(Measured):
    def requires_grad_(self, requires_grad=True):
        super().requires_grad_(requires_grad)
        if requires_grad:
            self.register_post_accumulate_grad_hook(lambda x: x.grad.mul_(2) is None or None)
        return self


# The remaining checks involve no subclass, so their specimens break torch itself.


def replace_disabling(monkeypatch, replacement):
    target = "subclass_lab.checks.hooks.disable_saved_tensors_hooks"
    monkeypatch.setattr(target, contextlib.contextmanager(replacement))


@caught_by("disabling-raises-the-message")
def disabling_does_nothing(monkeypatch):
    replace_disabling(monkeypatch, lambda message: iter([None]))


@caught_by("disabling-nests", "disabling-ends-after-an-exception")
def disabling_restores_carelessly(monkeypatch):
    def disable(message):
        autograd._saved_tensors_hooks_disable(message)
        yield
        autograd._saved_tensors_hooks_enable()

    replace_disabling(monkeypatch, disable)


@caught_by("disabling-is-thread-local")
def disabling_reaches_every_thread(monkeypatch):
    enter = saved_tensors_hooks.__enter__

    def enter_in_main_thread_only(self):
        if threading.current_thread().name.startswith("ThreadPool"):
            raise RuntimeError("not here")
        enter(self)

    monkeypatch.setattr(saved_tensors_hooks, "__enter__", enter_in_main_thread_only)


@caught_by("func-transforms-refuse-hooks")
def func_grad_allows_hooks(monkeypatch):
    monkeypatch.setattr(autograd, "_saved_tensors_hooks_disable", lambda *args: None)
