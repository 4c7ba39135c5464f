"""A subclass with real storage and a ``__torch_function__``."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, distributed, shell
from subclass_lab.reducers import ReducibleMixin


class NonWrapperTensor(ReducibleMixin, Tensor):
    """``extra_state["last_func_called"]`` names the function that last returned this tensor."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        return shell.make_subclass(cls, data, requires_grad, {})

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        self.extra_state: dict[str, str | None] = {"last_func_called": None}

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.chunk and distributed.is_in_a_group():  # as FSDP2 and DTensor make shards
            warnings.warn(
                f"inside a DTensor, a {cls.__name__} becomes a plain tensor", stacklevel=2
            )
        result = super().__torch_function__(func, types, args, kwargs)
        for tensor in dispatch.tree_leaves(result):
            if isinstance(tensor, cls):
                tensor.extra_state = {"last_func_called": func.__name__}
        return result
