"""Shallow and deep copies."""

import copy as stock
import copyreg
from typing import Any, TypeVar

from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.reducers import _state
from subclass_lab.reducers._errors import naming_the_culprit
from subclass_lab.reducers._memo import Memo
from subclass_lab.reducers._state import bare_alias, get_state, overrides, set_state

T = TypeVar("T")


def copy(x: T) -> T:
    """Like ``copy.copy``: a new tensor on the same memory, with the same attribute values."""
    if not isinstance(x, Tensor) or overrides(type(x), "__copy__"):
        return stock.copy(x)
    return copy_tensor(x)  # type: ignore[return-value]


def copy_tensor(tensor: Tensor) -> Tensor:
    cls, kind = type(tensor), shell.kind_of(tensor)
    reduces_itself = _state.reduces_itself(cls) or cls in copyreg.dispatch_table
    if reduces_itself or kind is ShellKind.INTERNAL:
        # What copy.copy does for a class with no __copy__, which the mixin's would hide.
        reduction = copyreg.dispatch_table.get(cls, lambda t: t.__reduce_ex__(4))(tensor)
        return stock._reconstruct(tensor, None, *reduction)  # type: ignore[attr-defined]
    twin = bare_alias(tensor, kind)
    set_state(twin, get_state(tensor, kind))
    return twin


def deepcopy(x: T, memo: dict[Any, Any] | None = None) -> T:
    """Like ``copy.deepcopy``, for every tensor inside ``x``."""
    with naming_the_culprit(x, "copied", _try_deepcopy), Memo(memo) as ours:
        return ours.copy_of(x)


def _try_deepcopy(obj: object, ancestors: list[object]) -> None:
    with Memo({id(ancestor): ancestor for ancestor in ancestors}) as memo:
        memo.copy_of(obj)


def deepcopy_tensor(tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """The layer's ``Tensor.__deepcopy__``, whatever the class overrides."""
    if isinstance(memo, Memo):
        return memo.copy_of_tensor(tensor)
    with Memo(memo) as ours:
        return ours.copy_of_tensor(tensor)
