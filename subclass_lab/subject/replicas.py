"""Copies of live tensors that run none of their class's code, which is what is in doubt."""

import copy
import io
import math
import operator
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor

from subclass_lab import reducers, snapshot
from subclass_lab._torch import distributed, files, shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.cell.signals import may_refuse
from subclass_lab.reducers import rebuild_v1
from subclass_lab.reducers._reduce import Call

T = TypeVar("T")


class CannotCopy(Exception):
    pass


def tensors_of(root: Any) -> list[Tensor]:
    """All that ``root`` holds, however deep."""
    try:
        parts = [part for _, part in snapshot.walk(root)]
    except snapshot.TooLarge:
        raise CannotCopy("its attributes lead to too many objects") from None
    if any(map(distributed.belongs_to_ranks, parts)):
        raise CannotCopy("it belongs to a process group")
    return [part for part in parts if issubclass(type(part), Tensor)]


def replica(root: T, borrows_from: float = math.inf) -> T:
    """Its tensors are leaves that need no gradient, and share memory as the originals do.

    A replica that is only read may borrow each storage that has so many bytes.
    """
    tensors = tensors_of(root)
    held = [shell.storage_of(x) for x in tensors if shell.kind_of(x) is ShellKind.STORAGE]
    storages = {files.storage_identity(one): one for one in held if one.nbytes() >= borrows_from}
    memo: dict[int, Any] = {id(tensor): _bare(tensor, storages) for tensor in tensors}
    for tensor in tensors:
        if shell.kind_of(tensor) is not ShellKind.INTERNAL:
            twin, slots = memo[id(tensor)], shell.slot_values(tensor)
            for name, value in _attributes(tensor).items():
                vars(twin)[name] = _copied(value, memo)
            for name, value in slots.items():
                object.__setattr__(twin, name, _copied(value, memo))
    return _copied(root, memo)


def _attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: part for name, part in shell.attributes_of(tensor).items() if name != "_is_param"}


def _bare(tensor: Tensor, storages: dict[int, torch.UntypedStorage]) -> Tensor:
    cls, kind = type(tensor), shell.kind_of(tensor)
    if kind is ShellKind.INTERNAL:
        return tensor.detach().clone()  # Python cannot rebuild it in any other way
    if kind is ShellKind.COMPOUND:
        data = shell.plain_alias(tensor).clone()
        return data if cls is Tensor else shell.make_subclass(cls, data, False, {})
    described = shell.shell_of(tensor)._replace(requires_grad=False)
    if kind is ShellKind.WRAPPER:
        return shell.make_wrapper(cls, described)
    storage = shell.storage_of(tensor)
    if (key := files.storage_identity(storage)) not in storages:
        storages[key] = storage.clone()
    data = shell.make_plain(storages[key], described)
    return data if cls is Tensor else shell.make_subclass(cls, data, False, described.flags)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    with may_refuse():
        return copy.deepcopy(value, memo)
    # Something in it, such as a lock, cannot be copied. That alone is shared.
    if type(value) is dict:
        return {key: _copied(one, memo) for key, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(one, memo) for one in value)
    if any(id(part) in memo for part in tensors_of(value)):
        raise CannotCopy(f"its {type(value).__name__} holds tensors, and cannot be copied")
    return value


class _Pickler(reducers.Pickler):
    """Passes over each class's own pickling, and notes the modules that the pickle names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if isinstance(obj, type | FunctionType):
            self.modules.add(obj.__module__)
        if cls is Tensor or not issubclass(cls, Tensor):
            return super().reducer_override(obj)
        if (kind := shell.kind_of(obj)) is ShellKind.INTERNAL:
            return NotImplemented
        if kind is ShellKind.WRAPPER:
            size, stride, offset, dtype, device, layout, *rest = shell.shell_of(obj)
            build = Call(
                rebuild_v1.wrapper, (cls, dtype, size, stride, offset, layout, device, *rest)
            )
        else:
            flags = shell.flags_of(obj) if kind is ShellKind.STORAGE else {}
            build = Call(rebuild_v1.subclass, (cls, shell.plain_alias(obj), False, flags))
        steps = [Call(object.__setattr__, (obj, *slot)) for slot in shell.slot_values(obj).items()]
        steps.append(Call(dict.update, (Call(vars, (obj,)), _attributes(obj))))
        # Unpickling the steps sets the state, so the setter that gets them has nothing to do.
        return *build, steps, None, None, operator.is_


def pickled(root: Any) -> tuple[bytes, set[str]]:
    """A pickle that ``pickle.loads`` opens, and the modules that it needs."""
    pickler = _Pickler(stream := io.BytesIO())
    try:
        pickler.dump(root)
    except Exception as error:
        raise CannotCopy(f"it cannot be pickled ({error!s:.80})") from None
    return stream.getvalue(), pickler.modules
