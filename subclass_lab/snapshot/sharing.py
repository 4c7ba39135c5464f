"""Find the memory and the mutable objects that two objects have in common."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch import shell
from subclass_lab.snapshot import walking

_CONTAINERS = (dict, list, set, bytearray, collections.deque, np.ndarray)


@InScripts.FINDS_PARTS
def tensors_with_memory(root: Any, ignore: Iterable[str] = ()) -> dict[str, Tensor]:
    """By path, the tensors in ``root``'s state that hold real bytes."""
    return {
        path: obj
        for path, obj in walking.walk(root, ignore)
        if issubclass(type(obj), Tensor)
        and shell.kind_of(obj) is shell.ShellKind.STORAGE
        and shell.storage_of(obj).data_ptr() != 0
    }


@script_form_of(tensors_with_memory)
def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    return {name: part for name, part in vars(tensor).items() if isinstance(part, Tensor)}


@InScripts.FINDS_PARTS
def shared_memory(first: Any, second: Any, ignore: Iterable[str] = ()) -> dict[str, Tensor]:
    """The tensors in ``second`` whose storage overlaps one in ``first``."""
    taken = [_span(tensor) for tensor in tensors_with_memory(first, ignore).values()]
    memory = tensors_with_memory(second, ignore).items()
    return {path: t for path, t in memory if any(_overlap(_span(t), span) for span in taken)}


def _span(tensor: Tensor) -> tuple[int, int]:
    storage = shell.storage_of(tensor)
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return first[0] < second[1] and second[0] < first[1]


@InScripts.FINDS_PARTS
def shared_containers(first: Any, second: Any, ignore: Iterable[str] = ()) -> dict[str, Any]:
    """The containers and mutable plain objects in ``second`` that ``first`` holds too."""
    taken = {id(obj): obj for _, obj in walking.walk(first, ignore)}
    parts = walking.walk(second, ignore)
    return {path: obj for path, obj in parts if id(obj) in taken and _mutable(obj)}


def _mutable(obj: Any) -> bool:
    cls = type(obj)
    if issubclass(cls, _CONTAINERS):
        return True
    frozen = cls.__setattr__ is not object.__setattr__
    return not frozen and not issubclass(cls, Tensor) and bool(walking.attributes(obj))


@InScripts.LEFT_OUT
def is_a_copy(view: Tensor, base: Tensor) -> bool:
    """Whether the largest tensor inside the view has memory of its own. Scales may be shared."""
    memory = tensors_with_memory(view)
    largest = max(memory, key=lambda path: memory[path].numel(), default=None)
    return largest is not None and largest not in shared_memory(base, view)
