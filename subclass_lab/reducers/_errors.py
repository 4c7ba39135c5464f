"""Errors that say which attribute, or which file, is at fault."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab.reducers._graph import ATOMS
from subclass_lab.reducers._state import get_state, split_state

Attempt = Callable[[object, list[object]], None]

# What pickle raises for an object that it cannot handle; which one depends on the object.
_REFUSALS = (pickle.PicklingError, TypeError, AttributeError)


class UnpicklableError(pickle.PicklingError, TypeError, AttributeError):
    """Caught by any handler written for the stock error."""


class TruncatedError(pickle.UnpicklingError, EOFError, RuntimeError, OSError):
    """Caught by any handler written for the stock error."""


@contextlib.contextmanager
def naming_the_culprit(root: object, verb: str, attempt: Attempt) -> Iterator[None]:
    """Re-raise a refusal with the path to the part of ``root`` that causes it.

    ``attempt(part, ancestors)`` repeats the failed work on a part, stopping at its ancestors.
    """
    try:
        yield
    except UnpicklableError:
        raise
    except _REFUSALS as error:
        path, culprit = _descend(root, attempt, type(error))
        if not path:
            raise
        raise UnpicklableError(
            f"{type(root).__name__}{path} (a {type(culprit).__name__}) cannot be {verb}: {error}"
        ) from error


def _descend(obj: object, attempt: Attempt, error: type[Exception]) -> tuple[str, object]:
    path = ""
    ancestors: list[object] = []
    while True:
        ancestors.append(obj)
        for step, part in _parts(obj):
            if type(part) not in ATOMS and _raises(error, attempt, part, ancestors):
                path, obj = path + step, part
                break
        else:
            return path, obj


def _raises(error: type[Exception], attempt: Attempt, part: object, above: list[object]) -> bool:
    try:
        attempt(part, above)
    except Exception as raised:
        return isinstance(raised, error)
    return False


def _parts(obj: Any) -> list[tuple[str, object]]:
    if isinstance(obj, Mapping):
        return [(f"[{key!r}]", value) for key, value in obj.items()]
    if isinstance(obj, list | tuple | set | frozenset):
        return [(f"[{index}]", value) for index, value in enumerate(obj)]
    try:
        is_tensor = isinstance(obj, Tensor)
        state = get_state(obj, shell.kind_of(obj)) if is_tensor else obj.__getstate__()
    except Exception:
        return []  # the object itself is the culprit
    try:
        attributes, slots = split_state(state)
    except TypeError:
        return [(".__getstate__()", state)]
    return [(f".{name}", value) for name, value in {**attributes, **slots}.items()]
