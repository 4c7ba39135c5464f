"""The attributes of an instance that say something about its value, and do not encode it."""

import contextlib
from typing import Any

import numpy as np
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import shell
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.subject import traits
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.writes import scribbled


def _edited(old: Any, with_numbers: bool) -> Any:
    if with_numbers and type(old) in (int, float):
        return 2 * old + 1
    return f"{old}'" if type(old) is str else {**old, "lab": 1} if type(old) is dict else None


def edit_labels(subject: Subject, x: Tensor, with_numbers: bool = False) -> list[str]:
    """Give ``x`` metadata that no constructor would, where that leaves its value alone.

    Returns the names of the attributes.
    """
    value, edited = subject.read(x), []
    ignored = (*subject.info.ignore, *traits.volatile_paths(subject))
    # Any other number may be worked out from the data.
    options = traits.default_attributes(subject)
    for name, old in snapshot.attributes(x).items():
        new = _edited(old, with_numbers or (type(old) is float and name in options))
        if type(old) is int and name.startswith("_"):  # its own count, which no user sets
            continue
        if new is None or name in ignored or any(snapshot.is_under(p, [name]) for p in ignored):
            continue
        with may_refuse(), contextlib.ExitStack() as undo:
            setattr(x, name, new)
            undo.callback(setattr, x, name, old)
            if identical(subject.read(x), value):
                undo.pop_all()
                edited.append(name)
    if not edited:
        raise Skip("it has no text or dict attribute to edit")
    return edited


@InScripts.LEFT_OUT
def other_labels(subject: Subject, kinds: tuple[type, ...]) -> dict[str, Any]:
    """Another value for each such attribute. The numbers of a lossy class belong to its format."""
    x = subject.make(variant=1)
    edited = {name: getattr(x, name) for name in edit_labels(subject, x, not subject.is_lossy)}
    if found := {name: label for name, label in edited.items() if type(label) in kinds}:
        return found
    raise Skip("it has no such attribute to edit")


@InScripts.LEFT_OUT
def labels_of(subject: Subject, x: Tensor) -> dict[str, Any]:
    """Its attributes that hold no tensor, and that the lab compares."""
    ignored = (*subject.info.ignore, *traits.volatile_paths(subject))
    return {
        name: value
        for name, value in snapshot.attributes(x).items()
        if subject.fresh.has(f".{name}")
        and not any(snapshot.is_under(path, [name]) for path in ignored)
        and not any(isinstance(part, Tensor) for _, part in snapshot.walk(value))
    }


@traits.trait
def with_an_entry_for_each_row(subject: Subject) -> tuple[str, ...]:
    """The attributes that are as long as the instance, whatever its length."""
    with may_refuse():
        rows, *rest = subject.recipe.shape
        both = subject.make(), subject.make_shaped((2 * rows + 1, *rest))
        first, second = (
            {n for n, v in snapshot.attributes(x).items() if _is_as_long(v, x)} for x in both
        )
        return tuple(n for n in sorted(first & second) if not _encodes(subject, both[0], n))
    return ()


def _is_as_long(value: Any, x: Tensor) -> bool:
    has_length = isinstance(value, list | tuple) or (
        isinstance(value, Tensor | np.ndarray) and value.ndim
    )
    return bool(has_length) and len(value) == len(x)


def _encodes(subject: Subject, x: Tensor, name: str) -> bool:
    """Whether the value depends on it. The operator checks then see any mistake in it."""
    part, value = getattr(x, name), subject.read(x)
    if not isinstance(part, Tensor):
        return False
    if shell.kind_of(part) is not shell.ShellKind.STORAGE:
        return True
    with may_refuse(), scribbled(part):
        return not identical(subject.read(x), value)
    return True
