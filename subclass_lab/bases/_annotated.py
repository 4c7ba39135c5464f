"""A tensor with memory of its own, and fields."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, operators, shell
from subclass_lab.bases import _axes, _fields
from subclass_lab.bases._fields import IMMUTABLE
from subclass_lab.bases._traceable import require_a_tensor

_NOT_WRAPPED = frozenset(torch.overrides.get_default_nowrap_functions())
_RESHAPING = frozenset(
    [
        "t_",
        "transpose_",
        "swapaxes_",
        "swapdims_",
        "squeeze_",
        "unsqueeze_",
        "as_strided_",
        "resize_",
        "resize_as_",
    ]
)
# Each of their results stands for one operand.
_ONE_BY_ONE = ("broadcast_tensors", "atleast_1d", "atleast_2d", "atleast_3d", "meshgrid")


class AnnotatedTensor(_fields.HasFields, Tensor):
    """``Cls(dense, requires_grad=None, **fields)`` uses the memory of ``dense``.

    Every result is an instance, with the fields of its operands.
    """

    def __new__(cls, dense: Tensor, requires_grad: bool | None = None, **fields: Any) -> Self:
        require_a_tensor(cls, dense)
        if shell.has_dispatch(type(dense)):
            raise TypeError(
                f"{cls.__name__} needs memory of its own; a {type(dense).__name__} has none"
            )
        values = _fields.given_to(cls, dense, fields)
        with dispatch.without_subclass_functions():
            if requires_grad is None and dense.requires_grad and torch.is_grad_enabled():
                result = dense.as_subclass(cls)
            else:
                result = shell.make_subclass(cls, dense, bool(requires_grad), {})
        _fields.give(result, values, True)
        return result

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """``__new__`` does the work, so that a child's ``__init__`` may pass anything on."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The commonest calls, in as few steps as can be. ``_call`` does the same for any."""
        if kwargs or len(types) != 1 or cls._has_axes:
            return cls._call(func, types, args, kwargs or {})
        lead = None
        for arg in args:
            if type(arg) is cls:
                if lead is None:
                    lead = arg
                elif arg is not lead:
                    for name in cls._field_names:
                        if getattr(arg, name) is not getattr(lead, name):
                            return cls._call(func, types, args, {})
            elif type(arg) is list or type(arg) is tuple:
                return cls._call(func, types, args, {})
        if lead is None:
            return cls._call(func, types, args, {})

        with dispatch.without_subclass_functions():
            result = func(*args)
            if result is args[0]:
                return args[0]  # to torch.compile, the result is of another class
            if type(result) in IMMUTABLE:
                return result
            if type(result) is not Tensor or result.layout != torch.strided:
                return cls._wrapped(func, result, args, _fields.held_by(lead))
            if func in _NOT_WRAPPED:
                return result
            result = result.as_subclass(cls)
            for name in cls._field_names:
                value = getattr(lead, name)
                is_shared = type(value) in IMMUTABLE
                setattr(result, name, value if is_shared else _fields.copied(value, result.device))
            return result

    @classmethod
    def _call(cls, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operation, given = (
            operators.name_of_function(func),
            _tensors_in([args, list(kwargs.values())]),
        )
        operands = [x for x in given if isinstance(x, AnnotatedTensor)]
        if _fields.is_for_each(operation, args):
            return _fields.for_each_position(func, args, kwargs)
        if any(map(_has_its_own_handler, types)):
            return cls._beside_a_stranger(func, args, kwargs, operands)
        with dispatch.without_subclass_functions():
            if operation in _ONE_BY_ONE and len(given) > 1:
                results = zip(func(*args, **kwargs), given, strict=True)
                return tuple(_like(source, func, result) for result, source in results)
            fields = _fields.agreed(cls, operation, operands)
            result = cls._wrapped(func, func(*args, **kwargs), given, fields)
            if operation in ("data", "set_") and len(args) > 1 and type(args[1]) is type(args[0]):
                _fields.give(args[0], _fields.held_by(args[1]))
            elif cls._has_axes and operation in _RESHAPING:
                _axes.drop(args[0])
            elif cls._has_axes and func not in _NOT_WRAPPED:
                new = [x for x in _tensors_in([result]) if type(x) is cls and _is_new(x, given)]
                if new:
                    _axes.follow(cls, operation, (func, args, kwargs), operands, new)
        return result

    @classmethod
    def _wrapped(cls, func: Any, result: Any, given: Sequence[Any], fields: dict[str, Any]) -> Any:
        if func in _NOT_WRAPPED:
            return result
        if isinstance(result, list | tuple) and _tensors_in(result):
            return type(result)([cls._wrapped(func, one, given, fields) for one in result])
        for operand in given:
            if result is operand:
                return operand
        if type(result) is Tensor and result.layout == torch.strided:
            result = result.as_subclass(cls)
            _fields.give(result, fields)
        return result

    @classmethod
    def _beside_a_stranger(cls, func: Any, args: Any, kwargs: Any, operands: list[Any]) -> Any:
        """Its handler gets the call, with plain tensors in place of these."""
        with dispatch.without_subclass_functions():
            fields = _fields.agreed(cls, operators.name_of_function(func), operands)
            plain = {id(x): x.as_subclass(Tensor) for x in operands}
        args, kwargs = dispatch.tree_map(lambda x: plain.get(id(x), x), (args, kwargs))
        result = func(*args, **kwargs)
        for operand in operands:
            if result is plain[id(operand)]:
                return operand
        with dispatch.without_subclass_functions():
            tied = {name: None for name in fields if cls._fields[name].axis is not None}
            return cls._wrapped(func, result, _tensors_in([args]), fields | tied)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else super().__format__(spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with dispatch.without_subclass_functions():
            text = super().__repr__(tensor_contents=tensor_contents)  # type: ignore[call-arg]
        fields = "".join(f", {name}={value!r}" for name, value in _fields.held_by(self).items())
        return f"{text[:-1]}{fields})"


def _tensors_in(values: Sequence[Any]) -> list[Any]:
    """``torch.compile`` follows this, where it would stop at pytree."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


def _is_new(tensor: Tensor, given: Sequence[Any]) -> bool:
    return not any(tensor is one for one in given)


def _has_its_own_handler(cls: type[Tensor]) -> bool:
    if issubclass(cls, AnnotatedTensor):
        return False
    handler = getattr(cls.__torch_function__, "__func__", cls.__torch_function__)
    return handler not in (Tensor.__torch_function__.__func__, dispatch.disabled_torch_function)  # type: ignore[attr-defined]


def _like(source: Any, func: Any, result: Tensor) -> Any:
    if not isinstance(source, AnnotatedTensor) or result is source:
        return result
    result = source._wrapped(func, result, (), _fields.held_by(source))
    _axes.drop(result)
    return result
