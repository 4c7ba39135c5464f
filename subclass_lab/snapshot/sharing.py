"""Find the memory and the mutable objects that two objects have in common."""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab.snapshot import walking

_CONTAINERS = (dict, list, set, bytearray, collections.deque, np.ndarray)


def tensors_with_memory(root: Any, ignore: Iterable[str] = ()) -> dict[str, Tensor]:
    """By path, the tensors in ``root``'s state that hold real bytes."""
    return {
        path: obj
        for path, obj in walking.walk(root, ignore)
        if issubclass(type(obj), Tensor)
        and shell.kind_of(obj) is shell.Kind.STORAGE
        and shell.storage_of(obj).data_ptr() != 0
    }


def shared_memory(first: Any, second: Any, ignore: Iterable[str] = ()) -> dict[str, Tensor]:
    """The tensors in ``second`` whose storage overlaps one in ``first``."""
    taken = [_span(tensor) for tensor in tensors_with_memory(first, ignore).values()]
    return {
        path: tensor
        for path, tensor in tensors_with_memory(second, ignore).items()
        if any(_overlap(_span(tensor), span) for span in taken)
    }


def _span(tensor: Tensor) -> tuple[int, int]:
    storage = shell.storage_of(tensor)
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _overlap(first: tuple[int, int], second: tuple[int, int]) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def shared_containers(first: Any, second: Any, ignore: Iterable[str] = ()) -> dict[str, Any]:
    """The containers and mutable plain objects in ``second`` that ``first`` holds too."""
    taken = {id(obj): obj for _, obj in walking.walk(first, ignore)}
    return {
        path: obj
        for path, obj in walking.walk(second, ignore)
        if id(obj) in taken and _mutable(obj)
    }


def _mutable(obj: Any) -> bool:
    cls = type(obj)
    if issubclass(cls, _CONTAINERS):
        return True
    frozen = cls.__setattr__ is not object.__setattr__
    return not frozen and not issubclass(cls, Tensor) and bool(walking.attributes(obj))
