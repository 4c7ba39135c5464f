"""Shallow and deep copies."""

import contextlib
import copy as stock
import copyreg
from typing import Any, TypeVar

from torch import Tensor

from subclass_lab._torch import files, shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.reducers import _memory, _state
from subclass_lab.reducers._errors import naming_the_culprit
from subclass_lab.reducers._graph import ATOMS, reachable_tensors, refers_to_itself
from subclass_lab.reducers._state import bare_alias, get_state, overrides, set_state

T = TypeVar("T")


def copy(x: T) -> T:
    """Like ``copy.copy``: a new tensor on the same memory, with the same attribute values."""
    if not isinstance(x, Tensor) or overrides(type(x), "__copy__"):
        return stock.copy(x)
    return copy_tensor(x)  # type: ignore[return-value]


def copy_tensor(tensor: Tensor) -> Tensor:
    cls, kind = type(tensor), shell.kind_of(tensor)
    reduces_itself = overrides(cls, "__reduce_ex__") or cls in copyreg.dispatch_table
    if reduces_itself or kind is ShellKind.INTERNAL:
        # What copy.copy does for a class with no __copy__, which the mixin's would hide.
        reduction = copyreg.dispatch_table.get(cls, lambda t: t.__reduce_ex__(4))(tensor)
        return stock._reconstruct(tensor, None, *reduction)  # type: ignore[attr-defined]
    twin = bare_alias(tensor, kind)
    set_state(twin, get_state(tensor, kind))
    return twin


def deepcopy(x: T, memo: dict[Any, Any] | None = None) -> T:
    """Like ``copy.deepcopy``, for every tensor inside ``x``."""
    with naming_the_culprit(x, "copied", _try_deepcopy), _Memo(memo) as ours:
        return ours.copy_of(x)


def _try_deepcopy(obj: object, ancestors: list[object]) -> None:
    with _Memo({id(ancestor): ancestor for ancestor in ancestors}) as memo:
        memo.copy_of(obj)


def deepcopy_tensor(tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
    """The layer's ``Tensor.__deepcopy__``, whatever the class overrides."""
    if isinstance(memo, _Memo):
        return memo.copy_of_tensor(tensor)
    with _Memo(memo) as ours:
        return ours.copy_of_tensor(tensor)


class _CopiesItsOwnCycle(Exception):
    """A ``__getstate__`` deep-copies, without our memo, a state that leads back to its tensor."""


def _own_state(tensor: Tensor, kind: ShellKind) -> Any:
    try:
        state = get_state(tensor, kind)
    except RecursionError:
        raise _CopiesItsOwnCycle from None
    kin = [found for found in reachable_tensors(state, {}) if type(found) is type(tensor)]
    if kin and not any(found is tensor for found in kin) and refers_to_itself(tensor):
        raise _CopiesItsOwnCycle
    return state


class _Memo(dict[Any, Any]):
    """A deepcopy memo that has an answer for every tensor that the layer copies.

    ``copy.deepcopy`` has no hook, but it asks its memo first. The tensors are indexed beforehand
    and copied only when asked for, so one that an owner's ``__deepcopy__`` shares costs nothing.
    """

    def __init__(self, outer: dict[Any, Any] | None) -> None:
        super().__init__()
        self._outer = {} if outer is None else outer
        self._indexed: dict[int, Any] = {}
        self._ours: dict[int, Tensor] = {}
        self["torch"] = files.copied_storages(self._outer)

    def __enter__(self) -> "_Memo":
        return self

    def __exit__(self, *error: object) -> None:
        # The originals must outlive the entries that are keyed by their ids.
        self._outer.setdefault(id(self._outer), []).extend(self.pop(id(self), ()))
        self._outer.update(self)

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or key in self._outer or key in self._ours

    def __missing__(self, key: Any) -> Any:
        if key in self._outer or key not in self._ours:
            return self._outer[key]
        return self.copy_of_tensor(self._ours[key])

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy_of(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in ATOMS:
            return obj
        if issubclass(cls, Tensor) and not overrides(cls, "__deepcopy__"):
            return self.copy_of_tensor(obj)
        for tensor in reachable_tensors(obj, self._indexed):
            if not overrides(type(tensor), "__deepcopy__"):
                self._ours[id(tensor)] = tensor
        return stock.deepcopy(obj, self)

    def copy_of_tensor(self, tensor: Tensor, *, is_grad: bool = False) -> Tensor:
        key = id(tensor)
        if super().__contains__(key) or key in self._outer:
            return self[key]
        kind = shell.kind_of(tensor)
        is_leaf = shell.raw_property(tensor, "is_leaf")
        if kind is ShellKind.INTERNAL:
            self._ours.pop(key, None)
            return Tensor.__deepcopy__(tensor, self)
        if not is_leaf and not is_grad:
            raise RuntimeError(
                "only graph leaves can be deep-copied, as in torch; detach() this tensor first"
            )
        # Entered before the state is copied, so that a cycle finds it.
        twin = self[key] = self._bare_copy(tensor, kind)
        self.setdefault(id(self), []).append(tensor)

        self._copy_state(tensor, kind, twin)
        grad = shell.raw_property(tensor, "grad") if is_leaf else None
        if grad is not None:
            shell.set_raw_property(twin, "grad", self._copy_of_grad(grad))
        return twin

    def _copy_state(self, tensor: Tensor, kind: ShellKind, twin: Tensor) -> None:
        cls = type(tensor)
        # A __getstate__ written for the class's own __reduce_ex__ may need that to be read back.
        readable = overrides(cls, "__getstate__") and not overrides(cls, "__reduce_ex__")
        if readable or overrides(cls, "__setstate__"):
            with contextlib.suppress(_CopiesItsOwnCycle):
                set_state(twin, self.copy_of(_own_state(tensor, kind)))
                return
        state = get_state(tensor, kind, own_getstate=False)
        if type(state) is dict:  # value by value, which spares a walk over each tensor
            twin.__dict__.update({name: self.copy_of(value) for name, value in state.items()})
        elif state:
            _state.set_default_state(twin, self.copy_of(state))

    def _copy_of_grad(self, grad: Tensor) -> Tensor:
        if overrides(type(grad), "__deepcopy__"):
            return self.copy_of(grad)
        return self.copy_of_tensor(grad, is_grad=True)  # create_graph leaves a non-leaf here

    def _bare_copy(self, tensor: Tensor, kind: ShellKind) -> Tensor:
        cls = type(tensor)
        if kind is ShellKind.WRAPPER:
            return bare_alias(tensor, kind)
        if kind is ShellKind.COMPOUND:
            alias = shell.plain_alias(tensor)
            data = stock.deepcopy(alias, self) if alias.is_quantized else alias.clone()
            return shell.make_subclass(cls, data, shell.raw_property(tensor, "requires_grad"), {})
        described = shell.shell_of(tensor)
        data = shell.make_plain(_memory.deep_copy(shell.storage_of(tensor), self), described)
        if cls is Tensor and not described.requires_grad:
            return data
        return shell.make_subclass(cls, data, described.requires_grad, described.flags)
