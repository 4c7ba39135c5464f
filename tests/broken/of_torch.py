import copyreg

import torch

from broken.registry import caught_by


@caught_by("copy.torch-copies-slots", "module.torch-swaps-slots")
def no_class_has_slots(monkeypatch):
    monkeypatch.setattr(copyreg, "_slotnames", lambda cls: [])


@caught_by("autograd.torch-runs-gradient-hooks")
def removed_hooks_stay(monkeypatch):
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "remove", lambda self: None)


@caught_by("interop.torch-asks-handlers-in-order")
def operands_are_asked_from_the_left(monkeypatch):
    monkeypatch.setattr(torch.overrides, "_get_overloaded_args", lambda args: list(args)[:2])
