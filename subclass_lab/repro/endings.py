"""The assertions that state what the lab's comparisons found."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import shell
from subclass_lab.oracle.tolerance import Tolerance
from subclass_lab.repro.recording import Recording
from subclass_lab.repro.script import ScriptStep
from subclass_lab.repro.sources import Value
from subclass_lab.snapshot import walking
from subclass_lab.vocabulary.causes import Aspect

_MOST_PARTS = 5000
_SCALARS = (type(None), bool, int, float, complex, str)
_ASPECTS = {
    Aspect.TYPE: "type({})",
    Aspect.ELEMENTS: "read({})",
    Aspect.STRIDE: "{}.stride()",
    Aspect.OFFSET: "{}.storage_offset()",
    Aspect.PARAMETER: "isinstance({}, torch.nn.Parameter)",
    Aspect.BITS: "({0}.is_conj(), {0}.is_neg())",
}


class Part(NamedTuple):
    """How to reach a part of an object's state, and how to ask whether it is there."""

    reach: str
    is_there: str
    held: Any


def parts_of(root: Any) -> dict[str, Part]:
    """By snapshot path. The code has ``@@`` in place of the root."""
    found = {"": Part("@@", "True", root)}
    pending, seen = [""], {id(root)}
    while pending and len(found) < _MOST_PARTS:
        path = pending.pop(0)
        for step, part in _children(found[path]):
            found[path + step] = part
            if id(part.held) not in seen:
                seen.add(id(part.held))
                pending.append(path + step)
    return found


def _children(parent: Part) -> Iterator[tuple[str, Part]]:
    owner, obj = parent.reach, parent.held
    for name, held in walking.attributes(obj).items():
        reach = f"{owner}.{name}" if str(name).isidentifier() else f"getattr({owner}, {name!r})"
        has_default = hasattr(type(obj), str(name)) and name in getattr(obj, "__dict__", ())
        is_there = f"{name!r} in vars({owner})" if has_default else f"hasattr({owner}, {name!r})"
        yield f".{name}", Part(reach, is_there, held)
    items = walking.items(obj)
    if not issubclass(type(obj), dict):
        for index, (step, held) in enumerate(items.items()):
            yield step, Part(f"{owner}[{index}]", f"len({owner}) > {index}", held)
    elif len(items) == len(obj):
        for index, (key, step) in enumerate(zip(dict.keys(obj), items, strict=True)):
            key = str.__str__(key) if isinstance(key, str) else key
            if type(key) in _SCALARS:
                yield step, Part(f"{owner}[{key!r}]", f"{key!r} in {owner}", items[step])
            else:
                reach = f"list({owner}.values())[{index}]"
                yield step, Part(reach, f"len({owner}) > {index}", items[step])


class Taken(NamedTuple):
    """Where in the script a snapshot was taken. ``at`` puts an expression on its root."""

    taken: snapshot.Snapshot
    at: Callable[[str], str]
    parts: dict[str, Part]
    placeholder: ScriptStep | None
    elsewhere: bool = False


def note_differences(
    recording: Recording, changes: list[snapshot.Difference], old: Taken, new: Taken
) -> None:
    for change in changes:
        part = old.parts.get(change.path) or new.parts.get(change.path)
        if part is None or old.placeholder is None:
            continue
        filled = {}
        if change.aspect in (Aspect.MISSING, Aspect.ADDED):
            code = f"assert {'not' * (change.aspect is Aspect.ADDED)} ({new.at(part.is_there)})"
        else:
            template = _ASPECTS.get(change.aspect, f"{{}}.{change.aspect}")
            if change.aspect == Aspect.VALUE:
                template = "{}" if type(part.held) in _SCALARS else "repr({})"
            question = template.format(part.reach)
            filled[old.placeholder] = old.at(question)
            actual, expected = new.at(question), old.placeholder.target
            code = f"assert {actual} == {expected}"
            if change.aspect == Aspect.ELEMENTS:
                code = f"torch.testing.assert_close({actual}, {expected}, rtol=0, atol=0)"
        ending = recording.ending(change, code, filled=filled, in_two_processes=new.elsewhere)
        recording.endings.append(ending)


def paired_leaves(recording: Recording, got: Value, expected: Value) -> list[tuple[Value, Value]]:
    """The parts of two results, as far down as their structures agree."""
    held, wanted = got.held, expected.held
    both = all(isinstance(one, list | tuple) for one in (held, wanted))
    if not both or len(held) != len(wanted) or isinstance(wanted, torch.Size):
        return [(got, expected)]
    members = [[recording.member(v, k, m) for k, m in enumerate(v.held)] for v in (got, expected)]
    return [pair for two in zip(*members, strict=True) for pair in paired_leaves(recording, *two)]


def agreement(got: str, expected: str, actual: Any, wanted: Any, allowed: Tolerance) -> str:
    """The assertion that two values, ``actual`` and ``wanted`` in this run, agree."""
    if isinstance(actual, Tensor) != isinstance(wanted, Tensor) or actual is None or wanted is None:
        return f"assert isinstance({got}, torch.Tensor) == isinstance({expected}, torch.Tensor)"
    if isinstance(wanted, list | tuple) and not isinstance(wanted, torch.Size):
        return f"assert len({got}) == len({expected})"
    if not isinstance(wanted, Tensor | float | complex):
        return f"assert {got} == {expected}"
    due = shell.plain_alias(wanted) if isinstance(wanted, Tensor) else torch.tensor(wanted)
    limits = allowed.with_rounding(due)
    options = [f"rtol={limits.rtol:.2g}", f"atol={limits.atol:.2g}"] * (limits != allowed)
    if isinstance(wanted, Tensor) and not wanted.is_meta:
        options += ["equal_nan=True"] * bool((shell.plain_alias(wanted).to_dense() != wanted).any())
    return f"torch.testing.assert_close({', '.join([got, expected, *options])})"
