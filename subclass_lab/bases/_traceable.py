"""What ``ForwardingTensor`` and ``EncodedTensor`` share: fields, flattening and construction."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab.bases import _fields
from subclass_lab.bases._wrapper import WrapperTensor, like_base, require_no_python_geometry


class _Absent:
    """Hides an inherited method: torch asks with ``hasattr`` whether a class can be traced."""

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError(f"{owner.__name__} is not traceable")


class FieldedWrapper(_fields.HasFields, WrapperTensor):
    traceable: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.traceable:
            cls.__tensor_flatten__ = cls.__tensor_unflatten__ = _Absent()  # type: ignore[method-assign, assignment]

    def __new__(cls, dense: Tensor, requires_grad: bool | None = None, **fields: Any) -> Self:
        require_no_python_geometry(cls)
        require_a_tensor(cls, dense)
        values = _fields.given_to(cls, dense, fields)
        return constructed(lambda data: cls._from_dense(data, values), dense, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """``__new__`` does the work, so that a child's ``__init__`` may pass anything on."""

    @classmethod
    def _from_dense(cls, dense: Tensor, fields: dict[str, Any]) -> Self:
        raise NotImplementedError

    @classmethod
    def _is_kin(cls, value: Any) -> bool:
        """Any other subclass stays as it is, so that a call reaches its handler in turn."""
        is_parent = isinstance(value, FieldedWrapper) and issubclass(cls, type(value))
        return is_parent or isinstance(value, cls)

    def _flattened(self) -> tuple[list[str], Any]:
        """The names of the tensors that hold the value, and what else ``_unflattened`` needs."""
        raise NotImplementedError

    @classmethod
    def _unflattened(cls, tensors: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Self:
        raise NotImplementedError

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names, context = self._flattened()
        held = _fields.held_by(self)
        tensors = [name for name, value in held.items() if isinstance(value, Tensor)]
        others = tuple(item for item in held.items() if item[0] not in tensors)
        return names + tensors, (context, others)

    @classmethod
    def __tensor_unflatten__(cls, tensors: Any, context: Any, size: Any, stride: Any) -> Self:
        own = {name: tensor for name, tensor in tensors.items() if name not in cls._fields}
        result = cls._unflattened(own, context[0], size, stride)
        _fields.give(result, {name: tensors[name] for name in tensors if name not in own}, True)
        _fields.give(result, dict(context[1]))
        return result

    @property
    def data(self) -> Tensor:
        return shell.raw_property(self, "data")

    @data.setter
    def data(self, other: Tensor) -> None:
        WrapperTensor.data.fset(self, self._in_its_place(other))  # type: ignore[attr-defined]

    def _in_its_place(self, other: Tensor) -> Self:
        if type(other) is type(self):
            return other  # type: ignore[return-value]
        if type(other) not in (Tensor, torch.nn.Parameter):
            raise TypeError(f"a {type(self).__name__} cannot become a {type(other).__name__}")
        fields = _fields.given_to(type(self), other, _fields.held_by(self))
        return self._from_dense(other.detach(), fields)

    def _become(self, twin: Any) -> None:
        """Take over the geometry and the state of a new instance, from inside a handler."""
        with like_base(self):
            shell.set_raw_property(self, "data", twin)
        self._take_state_of(twin)


def require_a_tensor(cls: type, dense: Any) -> None:
    if not isinstance(dense, Tensor):
        raise TypeError(f"{cls.__name__} is built from a tensor, got a {type(dense).__name__}")


def constructed(build: Callable[[Tensor], Any], dense: Tensor, requires_grad: bool | None) -> Any:
    """A new leaf, or by default a step in the graph of ``dense``, as an operator's result is."""
    if requires_grad is None and dense.requires_grad and torch.is_grad_enabled():
        return _Construction.apply(dense, build)
    result = build(dense.detach() if dense.requires_grad else dense)
    return result.requires_grad_() if requires_grad else result


class _Construction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dense: Tensor, build: Callable[[Tensor], Any]) -> Any:
        context.was_wrapped = isinstance(dense, FieldedWrapper)
        return build(dense.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Sequence[Tensor | None]:  # type: ignore[override]
        unwraps = isinstance(gradient, FieldedWrapper) and not context.was_wrapped
        return gradient.to_dense() if unwraps else gradient, None
