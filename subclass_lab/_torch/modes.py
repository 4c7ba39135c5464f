"""Global and thread-local state that a subclass can leak."""

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any

import torch

from subclass_lab._torch import files, randomness


def saved_hooks_disabled_message() -> str | None:
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()


def _set_saved_hooks_disabled(message: str | None) -> None:
    if message is None:
        torch._C._autograd._saved_tensors_hooks_enable()
    else:
        torch._C._autograd._saved_tensors_hooks_disable(message)


@contextlib.contextmanager
def restoring_global_state() -> Iterator[None]:
    """Undo whatever the body leaves behind, so that one cell cannot change the next."""
    grad_mode, default_dtype = torch.is_grad_enabled(), torch.get_default_dtype()
    dispatch_modes = torch._C._len_torch_dispatch_stack()
    function_modes = torch._C._len_torch_function_stack()
    disabled_message, collects = saved_hooks_disabled_message(), gc.isenabled()
    future = torch.__future__
    overwrites = future.get_overwrite_module_params_on_conversion()
    swaps = future.get_swap_module_params_on_conversion()
    try:
        with randomness.restoring(), files.wrapper_locations(None):
            yield
    finally:
        while torch._C._len_torch_dispatch_stack() > dispatch_modes:
            mode: Any = torch.utils._python_dispatch._get_current_dispatch_mode()
            if hasattr(mode, "__exit__"):
                mode.__exit__(None, None, None)
            else:
                torch._C._pop_torch_dispatch_stack(None)
        while torch._C._len_torch_function_stack() > function_modes:
            torch._C._pop_torch_function_stack()
        torch.set_grad_enabled(grad_mode)
        torch.set_default_dtype(default_dtype)
        _set_saved_hooks_disabled(disabled_message)
        future.set_overwrite_module_params_on_conversion(overwrites)
        future.set_swap_module_params_on_conversion(swaps)
        (gc.enable if collects else gc.disable)()


@contextlib.contextmanager
def filling_empty_tensors() -> Iterator[None]:
    """Make ``torch.empty`` give NaN, so that a read of unwritten memory is the same every run."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public one imports inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=warned)


# They override the arguments of torch.load and torch.compile, which are what the cells vary.
_BLINDING = (
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD",
    "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD",
    "TORCHDYNAMO_DISABLE",
)


@contextlib.contextmanager
def without_blinding_switches() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _BLINDING if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
