"""Shows: a subclass with real storage, whose ``__torch_function__`` stamps each result.

Trade-off: it is quick and works with every library, but nothing below autograd knows the class.
"""

import warnings
from typing import Any, Self

import torch
from torch import Tensor, distributed

from subclass_lab.bases import AnnotatedTensor, field


class NonWrapperTensor(AnnotatedTensor):
    """``extra_state["last_func_called"]`` names the function that last returned this tensor."""

    extra_state: dict[str, str | None] = field(
        {"last_func_called": None}, combine=lambda states: states[0]
    )

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        return super().__new__(cls, data, requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # That is how FSDP2 and DTensor make shards.
        if func is torch.chunk and distributed.is_available() and distributed.is_initialized():
            warnings.warn(
                f"inside a DTensor, a {cls.__name__} becomes a plain tensor", stacklevel=2
            )
        result = super().__torch_function__(func, types, args, kwargs)
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, cls):
                tensor.extra_state = {"last_func_called": func.__name__}
        return result
