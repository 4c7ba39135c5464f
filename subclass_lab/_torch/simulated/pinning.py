"""Pinned memory: a CPU storage with a mark. Torch would ask the backend's C++ side for it."""

import functools
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import shell

_MARK = "is_pinned_for_the_simulated_device"


def install(library: torch.library.Library) -> None:
    library.impl("is_pinned", _is_pinned, "CPU")
    library.impl("_pin_memory", lambda tensor, device=None: _marked(_copy_of(tensor)), "CPU")
    for name in ("empty.memory_format", "empty_strided"):  # every other factory calls these
        stock = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, functools.partial(_allocate, stock), "CPU", with_keyset=True)


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return hasattr(shell.storage_of(tensor), _MARK)


def _copy_of(tensor: Tensor) -> Tensor:
    return shell.plain_alias(tensor).clone()


def _marked(tensor: Tensor) -> Tensor:
    setattr(shell.storage_of(tensor), _MARK, True)
    return tensor


def _allocate(stock: Any, *args: Any, pin_memory: bool | None = None, **kwargs: Any) -> Tensor:
    tensor = stock.call_boxed(*args, **kwargs)
    return _marked(tensor) if pin_memory else tensor
