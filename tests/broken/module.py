import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from broken.registry import caught_by
from broken.rewriting import Rewriting
from sound import Labelled, Measured
from subclass_lab._torch import shell


@caught_by("load-state-dict")
class LoadAdoptsTheSource(Measured):
    def copy_(self, source):
        self.wrapped = getattr(source, "wrapped", source)
        return self


@caught_by("marked-as-a-buffer")
class DropsUnknownAttributes(Labelled):
    def __setattr__(self, name, value):
        if name != "_is_buffer":
            super().__setattr__(name, value)


@caught_by("loads-its-own-checkpoint")
class ComparesTagsByIdentity(Measured):
    def copy_(self, source):
        assert source.tags is self.tags
        return super().copy_(source)


@caught_by("checkpoint-loads-from-a-file-too")
class ComparesUnitsByIdentity(Measured):
    def copy_(self, source):
        assert source.unit is self.unit
        return super().copy_(source)


@caught_by("converts-dtype", "metadata.reports-its-value")
class IgnoresDtype(Rewriting):
    rewrites = {"_to_copy": lambda func, x, dtype=None, **options: func(x, **options)}


@caught_by("meta-then-to-empty", "metadata.moves-between-devices")
class IgnoresDevice(Rewriting):
    rewrites = {"_to_copy": lambda func, x, device=None, **options: func(x, **options)}


@caught_by("conversion-keeps-hooks")
class ConversionDropsHooks(Labelled):
    def double(self):
        self._backward_hooks.clear()
        return super().double()


@caught_by("swap-tensors")
class RemembersItsSignById(Measured):
    signs = {}

    def __init__(self, inner):
        self.signs[id(self)] = sign = 1 if inner.flatten()[:1].sum() > 0 else -1
        super().__init__(inner * sign)

    def to_dense(self):
        return self.wrapped * self.signs[id(self)]


@caught_by("data-assignment")
class SetterSkipsTheInnerTensor(Measured):
    @Measured.data.setter
    def data(self, other):
        shell.set_raw_property(self, "data", other)


def wrap_pre_hooks(monkeypatch, change):
    register = nn.Module.register_state_dict_pre_hook
    monkeypatch.setattr(
        nn.Module, "register_state_dict_pre_hook", lambda self, hook: change(register, self, hook)
    )


@caught_by("pre-hook-arguments")
def pre_hooks_get_no_prefix(monkeypatch):
    def change(register, module, hook):
        return register(module, lambda module, prefix, keep_vars: hook(module, "", keep_vars))

    wrap_pre_hooks(monkeypatch, change)


@caught_by("pre-hook-order")
def pre_hooks_run_newest_first(monkeypatch):
    def change(register, module, hook):
        module._state_dict_pre_hooks.move_to_end(register(module, hook).id, last=False)

    wrap_pre_hooks(monkeypatch, change)


@caught_by("pre-hook-removal")
def handles_remove_nothing(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "remove", lambda self: None)


@caught_by("pre-hook-on-old-pickle")
def unpickling_adds_no_tables(monkeypatch):
    monkeypatch.setattr(nn.Module, "__setstate__", lambda self, state: vars(self).update(state))


@caught_by("weak-references-block-nothing[future=default]")
class IsInAWeakTable(Measured):
    used = WeakIdKeyDictionary()

    def inherit(self, source, func):
        super().inherit(source, func)
        self.used[source] = True
