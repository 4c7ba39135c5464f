"""Entering a class's own handlers, at the level where each operator can be caught."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from subclass_lab._torch import dispatch, operators


def register(cls: Any, op: Any, handler: Callable[..., Any]) -> None:
    overloads = operators.overloads_of(op)
    if not (overloads or callable(op)):
        raise TypeError(f"{cls.__name__}.implements needs an operator or a function, got {op!r}")
    functions = [] if overloads else [op]
    if functions and op is getattr(torch, name := getattr(op, "__name__", ""), None):
        functions += [getattr(Tensor, name)] if hasattr(Tensor, name) else []
    # Such as linear: autograd takes it apart before __torch_dispatch__ could see it.
    usual = [one for one in overloads if not one.name().endswith("out")]
    if usual and all(map(operators.has_composite_kernel, usual)):
        name = operators.schema_facts(overloads[0]).name
        functions = [getattr(home, name) for home in (torch, Tensor, F) if hasattr(home, name)]
    cls.handled_ops.update(dict.fromkeys(overloads + functions, handler))
    if functions and cls.__torch_function__ is dispatch.disabled_torch_function:
        cls.__torch_function__ = classmethod(_above_autograd)


def _above_autograd(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if any(one is not cls and _has_another_handler(one) for one in types):
        return NotImplemented  # that class's handler gets its turn
    with dispatch.without_subclass_functions():
        handler = cls.handled_ops.get(func)
        is_for_here = handler and not operators.overloads_of(func)
        tensors = dispatch.tensors_in((args, kwargs)) if is_for_here else []
        trained = [x for x in tensors if x.requires_grad and torch.is_grad_enabled()]
        # A handler computes from the parts, which would give the weight no gradient.
        if is_for_here and not any(isinstance(x, cls) for x in trained):
            result = handler(*args, **kwargs)
            if result is None and func is not Tensor.__setitem__:
                raise TypeError(f"the handler {handler.__name__} of {cls.__name__} returned None")
            is_cut = trained and not any(x.requires_grad for x in dispatch.tensors_in(result))
            if result is not NotImplemented and not is_cut:
                return result
        return func(*args, **kwargs)


def _has_another_handler(cls: type[Tensor]) -> bool:
    usual = dispatch.function_handler_of(Tensor), dispatch.disabled_torch_function, _above_autograd
    return dispatch.function_handler_of(cls) not in usual
