"""The layer for one class, under stock ``pickle``, ``torch.save`` and ``copy``."""

from typing import Any, SupportsIndex

from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab.reducers._copying import copy_tensor, deepcopy_tensor
from subclass_lab.reducers._graph import refers_to_itself
from subclass_lab.reducers._reduce import TensorReducer
from subclass_lab.reducers._state import counts_as_inherited, handles

_under_way: set[int] = set()


class _UnderWay(tuple[Any, ...]):
    """A reduction. A pickler holds it for just as long as it is inside the tensor."""

    key: int

    def __del__(self, forget: Any = _under_way.discard) -> None:
        forget(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class ReducibleMixin:
    """List it first among the bases: ``class MyTensor(ReducibleMixin, torch.Tensor)``."""

    __slots__ = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if Tensor in order and order.index(Tensor) < order.index(ReducibleMixin):
            raise TypeError(
                f"{cls.__name__} lists ReducibleMixin after torch.Tensor, where it has no effect; "
                "put it first among the bases"
            )

    @counts_as_inherited
    def __reduce_ex__(self: Any, protocol: SupportsIndex) -> Any:
        kind = shell.kind_of(self)
        if kind is shell.ShellKind.INTERNAL or handles(type(self), "__reduce_ex__"):
            return Tensor.__reduce_ex__(self, protocol)
        # Looking for a cycle walks all of the state, so only do that when asked a second time.
        if id(self) in _under_way and refers_to_itself(self):
            return TensorReducer().reduce_cyclic(self, kind)
        reduction = _UnderWay(TensorReducer().reduce(self, kind))
        reduction.key = id(self)
        _under_way.add(id(self))
        return reduction

    @counts_as_inherited
    def __deepcopy__(self: Any, memo: dict[Any, Any]) -> Any:
        return deepcopy_tensor(self, memo)

    @counts_as_inherited
    def __copy__(self: Any) -> Any:
        return copy_tensor(self)
