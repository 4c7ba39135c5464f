"""Turn one tensor into a pickle reduction.

Torch's own rebuild functions are used wherever they lose nothing, so that most files open without
this package.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from subclass_lab._torch import files, shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.reducers import rebuild_v1
from subclass_lab.reducers._state import overrides, split_state, state_to_store


class Call(NamedTuple):
    """A call that unpickling will make. It can be a reduction, or an argument of one."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


class TensorReducer:
    """Reduces the tensors of one pickle, which must agree on the type of a shared storage."""

    def __init__(self) -> None:
        self._storages: dict[int, torch.TypedStorage] = {}

    def start_again(self) -> None:
        """For a pickler's next ``dump``."""

    def reduce(self, tensor: Tensor, kind: ShellKind) -> tuple[Any, ...]:
        files.warn_if_has_hooks(tensor)
        cls = _stored_class(type(tensor))
        state = state_to_store(tensor, kind)
        own_setstate = overrides(cls, "__setstate__")
        if kind is ShellKind.WRAPPER:
            state = state if own_setstate else _portable(cls, state)
            return _with_state(_wrapper(tensor), cls, state)

        data, requires_grad, flags = self._data(tensor, kind)
        if cls is Tensor and not state and not requires_grad:
            return tuple(data)
        if cls is Tensor and not state and data.function is files.rebuild_typed:
            return data.function, (*data.args[:4], True, *data.args[5:])  # which libtorch reads
        if cls is Parameter:
            if not state:
                return files.rebuild_parameter, (data, requires_grad, None)
            args = data, requires_grad, None, _portable(cls, state)
            return files.rebuild_parameter_with_state, args
        # Torch changes the type with as_subclass, which takes no flags, needs strides, and makes
        # a non-leaf of data that requires grad. So requires_grad is set afterwards, as a slot.
        has_no_strides = kind is ShellKind.COMPOUND and cls is not Tensor
        if flags or has_no_strides or (own_setstate and requires_grad):
            data = Call(rebuild_v1.subclass, (cls, data, requires_grad, flags))
            requires_grad = False
        state = state if own_setstate else _portable(cls, state, requires_grad)
        return _with_state(data, cls, state)

    def reduce_cyclic(self, tensor: Tensor, kind: ShellKind) -> tuple[Any, ...]:
        """Build first and set the state afterwards, so that the state can refer to the tensor.

        ``weights_only`` rejects the opcodes of this form, so it is kept for cycles.
        """
        if kind is ShellKind.WRAPPER:
            build = _wrapper(tensor)
        else:
            cls = _stored_class(type(tensor))
            build = Call(rebuild_v1.subclass, (cls, *self._data(tensor, kind)))
        return *build, state_to_store(tensor, kind), None, None, rebuild_v1.state

    def _data(self, tensor: Tensor, kind: ShellKind) -> tuple[Call, bool, shell.Flags]:
        """The elements as a plain tensor outside autograd; requires_grad; the dispatch flags."""
        if kind is ShellKind.COMPOUND:
            data = Call(*shell.plain_alias(tensor).__reduce_ex__(2))
            return data, shell.raw_property(tensor, "requires_grad"), {}
        described = shell.shell_of(tensor)
        data = self._strided(shell.storage_of(tensor), described)
        return data, described.requires_grad, described.flags

    def _strided(self, storage: torch.UntypedStorage, described: shell.Shell) -> Call:
        size, stride, offset, dtype, device, _, _, bits, _ = described
        if device.type == "meta":
            if offset or bits:
                return Call(rebuild_v1.meta_tensor, (dtype, size, stride, offset, False, bits))
            return Call(files.rebuild_meta, (dtype, size, stride, False))
        return self.over_storage(storage, described)

    def over_storage(self, storage: torch.UntypedStorage, described: shell.Shell) -> Call:
        size, stride, offset, dtype, _, _, _, bits, _ = described
        typed = self._typed(storage, dtype)
        args = typed, offset, size, stride, False, None
        extra = (bits,) if bits else ()
        if typed.dtype is dtype:
            return Call(files.rebuild_typed, args + extra)
        return Call(files.rebuild_retyped, (*args, dtype, *extra))

    def _typed(self, storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
        # torch.save refuses one storage under two dtypes, so the first to come names it for all.
        key = files.storage_identity(storage)
        if key not in self._storages:
            fits = dtype in files.STORAGE_DTYPES and storage.nbytes() % dtype.itemsize == 0
            self._storages[key] = files.typed_storage(storage, dtype if fits else torch.uint8)
        return self._storages[key]


class Rewritten:
    """A storage that an earlier ``dump`` has written. Its bytes may have changed since."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage


class PickleReducer(TensorReducer):
    """For a pickle that holds the memory itself, and so needs this package in any case."""

    def __init__(self) -> None:
        super().__init__()
        self._earlier: set[int] = set()
        self._current: dict[int, object] = {}

    def start_again(self) -> None:
        self._earlier.update(self._current)
        self._current = {}

    def over_storage(self, storage: torch.UntypedStorage, described: shell.Shell) -> Call:
        size, stride, offset, dtype, _, _, _, bits, _ = described
        key = files.storage_identity(storage)
        if key not in self._current:
            self._current[key] = Rewritten(storage) if key in self._earlier else storage
        memory = self._current[key]
        return Call(rebuild_v1.strided, (memory, dtype, size, stride, offset, bits or None))


def _stored_class(cls: type[Tensor]) -> type[Tensor]:
    """Torch stores any Parameter as a plain one, so a class that has no name must not fail."""
    if cls is not Parameter and issubclass(cls, Parameter):
        found: Any = sys.modules.get(cls.__module__)
        for name in cls.__qualname__.split("."):
            found = getattr(found, name, None)
        if found is not cls and not overrides(cls, "__setstate__"):
            warnings.warn(
                f"{cls.__qualname__} cannot be imported; it is stored as a Parameter", stacklevel=2
            )
            return Parameter
    return cls


def _wrapper(tensor: Tensor) -> Call:
    size, stride, offset, dtype, device, layout, requires_grad, bits, flags = shell.shell_of(tensor)
    args = type(tensor), dtype, size, stride, offset, layout, device, requires_grad
    if bits or flags:
        return Call(rebuild_v1.wrapper, (*args, bits, flags))
    return Call(files.rebuild_wrapper, args)


def _with_state(build: Call, cls: type[Tensor], state: Any) -> tuple[Any, ...]:
    return files.rebuild_with_state, (build.function, cls, build.args, state)


def _portable(cls: type[Tensor], state: Any, requires_grad: bool = False) -> Any:
    """``state`` in a form that torch, which assigns each name with setattr, restores exactly."""
    attributes, slots = split_state(state)
    if not _data_descriptors(cls).isdisjoint(attributes):
        attributes, slots = {}, {"__dict__": attributes, **slots}  # past a property of that name
    if requires_grad:
        slots = {**slots, "requires_grad": True}
    return (attributes or None, slots) if slots else attributes or None


@functools.lru_cache(maxsize=256)
def _data_descriptors(cls: type) -> frozenset[str]:
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return frozenset(
        name
        for name, value in members.items()
        # A slot named in a flat state is meant to be assigned.
        if inspect.isdatadescriptor(value) and not inspect.ismemberdescriptor(value)
    )
