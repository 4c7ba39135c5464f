"""The deep copy of a tensor, as a memo that answers for it."""

import contextlib
import copy as stock
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary

from subclass_lab._torch import dispatch, files, shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.reducers import _memory, _state
from subclass_lab.reducers._graph import ATOMS, reachable_tensors, refers_to_itself
from subclass_lab.reducers._state import bare_alias, get_state, handles, overrides, set_state

T = TypeVar("T")


@dataclass
class _Index:
    """What is known of the originals. It lives in the caller's memo, so nothing is walked twice.

    Attributes:
        with_handler: tensors whose ``__torch_function__`` is deciding how they are copied.
        failures: by id, what turned out not to be copyable, so that it is not tried again.
    """

    visited: dict[int, Any] = field(default_factory=dict)
    tensors: dict[int, Tensor] = field(default_factory=dict)
    with_handler: set[int] = field(default_factory=set)
    failures: dict[int, str] = field(default_factory=dict)


class Memo(dict[Any, Any]):
    """A deepcopy memo that has an answer for every tensor that the layer copies.

    ``copy.deepcopy`` has no hook, but it asks its memo first. The tensors are indexed beforehand
    and copied only when asked for, so one that an owner's ``__deepcopy__`` shares costs nothing.
    """

    def __init__(self, outer: dict[Any, Any] | None) -> None:
        super().__init__()
        self._outer = {} if outer is None else outer
        self._index: _Index = self._outer.get(__name__) or _Index()
        self[__name__], self["torch"] = self._index, files.copied_storages(self._outer)
        self[id(self)] = []
        # Such a mode decides what a copy is: under FakeCopyMode, a fake tensor.
        self._is_left_to_torch = any(
            handles(type(m), "__deepcopy__") for m in dispatch.function_modes()
        )

    def __enter__(self) -> "Memo":
        return self

    def __exit__(self, *error: object) -> None:
        # The originals must outlive the entries that are keyed by their ids.
        self._outer.setdefault(id(self._outer), []).extend(self.pop(id(self), ()))
        self._outer.update(self)

    def __contains__(self, key: Any) -> bool:
        if super().__contains__(key) or key in self._outer:
            return True
        index = self._index
        if key in index.with_handler:  # no answer until the handler has passed the call on
            return not has_torch_function_unary(index.tensors[key])
        return key in index.tensors and not self._is_left_to_torch

    def __missing__(self, key: Any) -> Any:
        if key in self._outer or key not in self._index.tensors:
            return self._outer[key]
        return self.copy_of_tensor(self._index.tensors[key])

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy_of(self, obj: Any) -> Any:
        cls = type(obj)
        if cls in ATOMS:
            return obj
        if issubclass(cls, Tensor) and not overrides(cls, "__deepcopy__"):
            return self.copy_of_tensor(obj)
        self._newly_indexed(obj)
        return stock.deepcopy(obj, self)

    def _newly_indexed(self, obj: object) -> list[Tensor]:
        found = list(reachable_tensors(obj, self._index.visited))
        ours = (tensor for tensor in found if not overrides(type(tensor), "__deepcopy__"))
        self._index.tensors.update((id(tensor), tensor) for tensor in ours)
        return found

    def copy_of_tensor(self, tensor: Tensor, *, is_grad: bool = False) -> Tensor:
        key, cls = id(tensor), type(tensor)
        if super().__contains__(key) or key in self._outer:
            return self[key]
        if not self._is_left_to_torch and (parts := shell.ordinary_parts(tensor)):
            # The short cut for most tensors: plain, with no state, and outside autograd.
            twin = self[key] = shell.make_plain(_memory.deep_copy(parts[0], self), parts[1])
            self[id(self)].append(tensor)
            self._copy_grad(tensor, twin, is_optional=False)
            return twin
        kind, is_parameter = shell.kind_of(tensor), issubclass(cls, Parameter)
        if kind is ShellKind.INTERNAL or self._is_left_to_torch:
            self._index.tensors.pop(key, None)
            return self._by_torch(tensor)
        if is_parameter or not (_state.has_own_handler(cls) and has_torch_function_unary(tensor)):
            return self._by_the_layer(tensor, kind, is_grad or is_parameter)
        if handles(cls, "__deepcopy__"):
            return self._by_its_handler(tensor)
        try:
            return self._undone_if_it_fails(lambda: self._by_the_layer(tensor, kind, is_grad))
        except Exception as error:
            # Its handler may know how, in code that does not name the method.
            if key not in self._index.failures:
                self._index.failures[key] = str(error)
                with contextlib.suppress(Exception):  # the first error says more
                    return self._undone_if_it_fails(lambda: self._by_its_handler(tensor))
            raise

    def _by_the_layer(self, tensor: Tensor, kind: ShellKind, may_have_a_graph: bool) -> Tensor:
        key, is_leaf = id(tensor), shell.raw_property(tensor, "is_leaf")
        if not (is_leaf or may_have_a_graph):
            raise RuntimeError(
                "only graph leaves can be deep-copied, as in torch; detach() this tensor first"
            )
        # Entered before the state is copied, so that a cycle finds it.
        twin = self[key] = self._bare_copy(tensor, kind)
        self[id(self)].append(tensor)
        self._copy_state(tensor, kind, twin)
        if is_leaf:
            if shell.raw_property(twin, "requires_grad"):
                shell.copy_grad_dtype(tensor, twin)
            # After `weight.data = ...` the old gradient may not fit, and torch copies none.
            self._copy_grad(tensor, twin, is_optional=issubclass(type(tensor), Parameter))
        return twin

    def _by_its_handler(self, tensor: Tensor) -> Tensor:
        """If that passes the call on, torch asks this memo, and gets the layer's copy."""
        self._index.tensors[id(tensor)] = tensor
        self._index.with_handler.add(id(tensor))
        return self._by_torch(tensor)

    def _by_torch(self, tensor: Tensor) -> Tensor:
        base: Any = Parameter if issubclass(type(tensor), Parameter) else Tensor
        twin = self[id(tensor)] = base.__deepcopy__(tensor, self)
        self[id(self)].append(tensor)
        return twin

    def _undone_if_it_fails(self, work: Callable[[], T]) -> T:
        """A half-built copy must not be found by whatever else refers to its original."""
        size = len(self)
        try:
            return work()
        except Exception:
            while len(self) > size:
                self.popitem()
            raise

    def _copy_state(self, tensor: Tensor, kind: ShellKind, twin: Tensor) -> None:
        if _state.state_is_readable(type(tensor)):
            with contextlib.suppress(Exception):  # torch does not ask for that state at all
                self._undone_if_it_fails(lambda: set_state(twin, self._own_state(tensor, kind)))
                return
        state = get_state(tensor, kind, own_getstate=False)
        if state and issubclass(type(tensor), Parameter):
            parts = tuple(self._copyable(twin, part) for part in _state.split_state(state))
            _state.set_default_state(twin, parts)
        elif type(state) is dict:  # value by value, which spares a walk over each tensor
            twin.__dict__.update({name: self.copy_of(value) for name, value in state.items()})
        elif state:
            _state.set_default_state(twin, self.copy_of(state))

    def _own_state(self, tensor: Tensor, kind: ShellKind) -> Any:
        self._newly_indexed(tensor)
        state = get_state(tensor, kind)
        has_new_kin = any(type(found) is type(tensor) for found in self._newly_indexed(state))
        if has_new_kin and refers_to_itself(tensor):
            raise RecursionError("__getstate__ has copied a cycle without the memo")
        return self.copy_of(state)

    def _copyable(self, twin: Tensor, attributes: dict[str, Any]) -> dict[str, Any]:
        """Torch copies no attribute of a Parameter, so none may make the copy fail."""
        copies, failures = {}, self._index.failures
        for name, value in attributes.items():
            if id(value) not in failures:
                try:
                    copies[name] = self._undone_if_it_fails(lambda v=value: self.copy_of(v))  # type: ignore[misc]
                    continue
                except Exception as error:
                    failures[id(value)] = str(error)
            if name in (fresh := _as_constructed(twin)):
                copies[name] = fresh[name]
            else:
                said = f"the copy of a {type(twin).__name__} lacks its attribute {name!r}"
                warnings.warn(f"{said}: {failures[id(value)]}", stacklevel=2)
        return copies

    def _copy_grad(self, tensor: Tensor, twin: Tensor, is_optional: bool) -> None:
        if (grad := shell.raw_property(tensor, "grad")) is None:
            return

        def copy_and_assign() -> None:
            is_own = overrides(type(grad), "__deepcopy__")
            # create_graph leaves a non-leaf here.
            copy = self.copy_of(grad) if is_own else self.copy_of_tensor(grad, is_grad=True)
            shell.set_raw_property(twin, "grad", copy)

        with contextlib.suppress(*[Exception] * is_optional):
            self._undone_if_it_fails(copy_and_assign)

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


def _as_constructed(twin: Any) -> dict[str, Any]:
    """The attributes that torch's copy would have, since it calls the constructor."""
    with contextlib.suppress(Exception):  # the constructor may want other arguments
        fresh = type(twin)(shell.plain_alias(twin), twin.requires_grad)
        return vars(fresh) | shell.slot_values(fresh)
    return {}
