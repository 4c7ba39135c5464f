"""The parts of an object, and their paths."""

import collections
import enum
import logging
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import shell

MAX_OBJECTS = 100_000
MAX_DEPTH = 100

# These are known by their names; what they refer to is not state.
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, types.MethodType)
BY_NAME = (type, types.ModuleType, *_FUNCTIONS, enum.Enum, logging.Logger)
SEQUENCES = (list, tuple, collections.deque)


class TooLarge(Exception):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"the state at {path[:60]} goes past {MAX_OBJECTS:,} objects or {MAX_DEPTH} levels, "
            "so it cannot be compared; list that path in SubclassInfo(ignore=...)"
        )


def is_under(path: str, prefixes: Iterable[str]) -> bool:
    """Whether ``path`` is one of the prefixes or lies inside one. Their first dot is optional."""
    for prefix in prefixes:
        prefix = prefix if prefix.startswith((".", "[")) else f".{prefix}"
        if path == prefix or path.startswith((f"{prefix}.", f"{prefix}[")):
            return True
    return False


@InScripts.FINDS_PARTS
def attributes(obj: Any) -> dict[str, Any]:
    """``__dict__`` and ``__slots__``, read past any ``__getattr__`` or property."""
    if issubclass(type(obj), BY_NAME):
        return {}
    try:
        found = dict(object.__getattribute__(obj, "__dict__"))
    except AttributeError:
        found = {}
    if issubclass(type(obj), Tensor):
        found = shell.without_capsules(found)
    return found | shell.slot_values(obj)


def items(obj: Any) -> dict[str, Any]:
    """A container's contents, by path step."""
    if issubclass(type(obj), dict):
        return {_key_step(key): value for key, value in dict.items(obj)}
    if issubclass(type(obj), SEQUENCES):
        return {f"[{index}]": value for index, value in enumerate(obj)}
    return {}


def _key_step(key: Any) -> str:
    if isinstance(key, str) and key.isidentifier():
        return f".{str.__str__(key)}"
    if isinstance(key, Tensor) or type(key).__repr__ is object.__repr__:
        return f"[<{type(key).__name__}>]"  # an address would differ in every copy
    return f"[{key!r}]"


def parts(obj: Any) -> dict[str, Any]:
    return {f".{name}": value for name, value in attributes(obj).items()} | items(obj)


@InScripts.FINDS_PARTS
def walk(root: Any, ignore: Iterable[str] = ()) -> Iterator[tuple[str, Any]]:
    """Every object in ``root``'s state, once, under its shortest path."""
    seen: dict[int, Any] = {}
    pending = collections.deque([("", root)])
    while pending:
        path, obj = pending.popleft()
        if id(obj) in seen or is_under(path, ignore):
            continue
        seen[id(obj)] = obj
        if len(seen) > MAX_OBJECTS:
            raise TooLarge(path)
        yield path, obj
        pending.extend((path + step, part) for step, part in parts(obj).items())
