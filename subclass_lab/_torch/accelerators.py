"""Devices other than the CPU: finding them, and keeping a process fit to use them."""

import contextlib
import logging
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


def is_poisoned() -> bool:
    """After a device-side assert, every call on that device fails, for good."""
    try:
        synchronize()
    except RuntimeError:
        return True
    return False


def may_be_present() -> bool:
    """Whether this machine has a GPU, asked in a way that spoils no fork."""
    if torch.version.hip or torch.backends.mps.is_built() or torch.xpu._is_compiled():
        return True
    return torch.backends.cuda.is_built() and torch.cuda._device_count_nvml() > 0


def is_a_bad_fork() -> bool:
    """Whether a parent of this process has touched an accelerator, which it then cannot use."""
    return any(getattr(torch, name)._is_in_bad_fork() for name in _REAL)


@contextlib.contextmanager
def known_to_be_absent() -> Iterator[None]:
    """On a machine with no GPU, answer for CUDA. Its own "no" would spoil every later fork too."""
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
    flags: Any = torch.backends.cudnn, torch.backends.cuda.matmul
    allowed = [one for one in flags if torch.cuda.is_initialized() and one.allow_tf32]
    for one in allowed:
        one.allow_tf32 = False
    try:
        yield
    finally:
        for one in allowed:
            one.allow_tf32 = True


def is_about_mixed_devices(error_text: str) -> bool:
    """Torch has no type for this error."""
    return bool(re.search(_MIXED, error_text))
