import copyreg

import torch

from broken.registry import caught_by
from subclass_lab._torch import dispatch


@caught_by("copy.torch-copies-slots", "module.torch-swaps-slots")
def no_class_has_slots(monkeypatch):
    monkeypatch.setattr(copyreg, "_slotnames", lambda cls: [])


@caught_by("autograd.torch-runs-gradient-hooks")
def removed_hooks_stay(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "remove", lambda self: None)


@caught_by("interop.torch-asks-handlers-in-order")
def operands_are_asked_from_the_left(monkeypatch):
    monkeypatch.setattr(torch.overrides, "_get_overloaded_args", lambda args: list(args)[:2])


@caught_by("module.torch-hands-over-state")
def assigning_copies(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "module_load", lambda x, new, assign: x.copy_(new).detach())


@caught_by("parameter.torch-tells-parameters-apart")
def any_parameter_is_of_every_kind(monkeypatch):
    monkeypatch.setattr(
        type(torch.nn.Parameter), "__instancecheck__", lambda _, x: hasattr(x, "_is_param")
    )


@caught_by("aliasing.torch-returns-each-output")
def outputs_are_not_corrected(monkeypatch):
    monkeypatch.setattr(dispatch, "return_and_correct_aliasing", lambda *call: call[-1])
