"""Devices other than the CPU: finding them, and keeping a process fit to use them."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from subclass_lab._torch import simulated
from subclass_lab.vocabulary.areas import SIMULATED

_REAL = ("cuda", "mps", "xpu")
_opened: set[str] = set()  # the types of device that this process has been told to use
_MIXED = r"(to|must) be on the same device|Expected a '\w+' device type for generator"


def opened(name: str) -> torch.device:
    """The device of that name, with its index. Raises whatever torch raises if there is none."""
    if name.partition(":")[0] == SIMULATED:
        simulated.simulated_device()
    device = torch.empty(1, device=name).device
    _opened.add(device.type)
    return device


def as_the_current(name: str) -> contextlib.AbstractContextManager[Any]:
    """Seeding, synchronizing and ``.cuda()`` go to the current GPU, which is the first."""
    kind, _, index = name.partition(":")
    is_one_of_several = index and kind in ("cuda", "xpu")
    return (
        getattr(torch, kind).device(int(index)) if is_one_of_several else contextlib.nullcontext()
    )


def has_float64(device: torch.device) -> bool:
    """MPS has none."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def available() -> list[str]:
    """Asking makes every later fork of this process a bad one."""
    real = [name for name in _REAL if getattr(torch, name).is_available()]
    return ["cpu", *real, *[SIMULATED] * (not simulated.why_impossible())]


def in_use() -> list[Any]:
    """The modules, such as ``torch.cuda``, of the accelerators that this process has touched."""
    names = _opened - {"cpu", "meta"}
    names |= {"cuda"} if torch.cuda.is_initialized() else set()
    names |= {SIMULATED} if simulated.is_registered() else set()
    return [getattr(torch, name) for name in sorted(names)]


def synchronize() -> None:
    for module in in_use():
        module.synchronize()


def is_poisoned(name: str) -> bool:
    """After a device-side assert, every call on that device fails, for good."""
    try:
        with as_the_current(name):
            synchronize()
    except RuntimeError:
        return True
    return False


def may_be_present() -> bool:
    """Whether this process sees a GPU, asked in a way that spoils no fork."""
    if torch.backends.mps.is_built() or torch.xpu._is_compiled():  # which cannot be hidden
        return True
    if torch.version.hip:
        return os.environ.get("HIP_VISIBLE_DEVICES") != "-1"
    return torch.backends.cuda.is_built() and torch.cuda._device_count_nvml() > 0


def is_a_bad_fork() -> bool:
    """Whether a parent of this process has touched an accelerator, which it then cannot use."""
    return bool(_touched_by_a_parent())


def _touched_by_a_parent() -> list[Any]:
    # Torch 2.6 says so of MPS after any question about it, even where it has no MPS.
    names = (name for name in _REAL if name != "mps" or torch.backends.mps.is_built())
    return [getattr(torch, name) for name in names if getattr(torch, name)._is_in_bad_fork()]


def is_a_useless_fork() -> bool:
    """Whether even work on the CPU fails here, for what a parent did beside an accelerator."""
    if any(module.is_available() for module in _touched_by_a_parent()):
        return True  # an optimizer's step asks the GPU
    try:
        with torch.inference_mode(False):
            torch.ones((), device="cpu", requires_grad=True).backward()
    except RuntimeError:  # the parent's backward pass started a thread for each device
        return True
    return False


@contextlib.contextmanager
def known_to_be_absent() -> Iterator[None]:
    """With no GPU in sight, answer for CUDA. Its own "no" would spoil every later fork too."""
    from unittest import mock  # slow to import

    with contextlib.ExitStack() as undo:
        if torch.backends.cuda.is_built():
            undo.enter_context(mock.patch.object(torch._C, "_cuda_getDeviceCount", lambda: 0))
        yield


def keep_quiet_about_the_runtime() -> None:
    """Beside a CUDA toolkit, a module that OpInfo imports logs that there is no GPU."""
    logging.getLogger("torch.utils.cpp_extension").addFilter(_is_no_complaint)


def _is_no_complaint(record: logging.LogRecord) -> bool:
    return "No CUDA runtime" not in str(record.msg)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """With it, cuDNN keeps ten bits of a float32, and two right kernels no longer agree."""
    with contextlib.ExitStack() as undo:
        for owner, name, off in _tf32_switches() if torch.cuda.is_initialized() else ():
            if (was := getattr(owner, name)) in (True, "tf32"):
                undo.callback(setattr, owner, name, was)
                setattr(owner, name, off)
        yield


def _tf32_switches() -> Iterator[tuple[Any, str, object]]:
    """Once the newer kind is used, reading the older raises. So use the one that is in use."""
    cudnn: Any = torch.backends.cudnn
    for owner in (cudnn, torch.backends.cuda.matmul):
        try:
            owner.allow_tf32  # noqa: B018
        except RuntimeError:
            kernels = (cudnn.conv, cudnn.rnn) if owner is cudnn else (owner,)
            yield from ((one, "fp32_precision", "ieee") for one in kernels)
        else:
            yield owner, "allow_tf32", False


def is_about_mixed_devices(error_text: str) -> bool:
    """Torch has no type for this error."""
    return bool(re.search(_MIXED, error_text))
