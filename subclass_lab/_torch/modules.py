"""The private side of modules and of writes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def convert_tensors(module: nn.Module, conversion: Callable[[Tensor], Tensor]) -> None:
    """What ``Module.to`` does, with any conversion."""
    module._apply(conversion)


def forget_pre_hook_table(module: nn.Module) -> None:
    """Make it like a module from before torch had ``state_dict`` pre-hooks."""
    del module._state_dict_pre_hooks


def version_of(tensor: Tensor) -> int:
    return tensor._version


def multiply_as_a_list(tensor: Tensor, factor: int) -> None:
    """The way in which optimizers write."""
    torch._foreach_mul_([tensor], factor)
