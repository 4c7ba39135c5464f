"""The layer for one class, under stock ``pickle``, ``torch.save`` and ``copy``."""

from typing import Any, SupportsIndex

from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab.reducers._copying import copy_tensor, deepcopy_tensor
from subclass_lab.reducers._graph import refers_to_itself
from subclass_lab.reducers._reduce import TensorReducer
from subclass_lab.reducers._state import counts_as_inherited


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
        if kind is shell.ShellKind.INTERNAL:
            return Tensor.__reduce_ex__(self, protocol)
        # The stock pickler does not say whether it is already inside this tensor, so look ahead.
        if refers_to_itself(self):
            return TensorReducer().reduce_cyclic(self, kind)
        return TensorReducer().reduce(self, kind)

    @counts_as_inherited
    def __deepcopy__(self: Any, memo: dict[Any, Any]) -> Any:
        return deepcopy_tensor(self, memo)

    @counts_as_inherited
    def __copy__(self: Any) -> Any:
        return copy_tensor(self)
