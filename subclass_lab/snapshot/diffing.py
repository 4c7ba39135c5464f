"""Compare two snapshots, path by path."""

import collections
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from subclass_lab.snapshot.taking import Elements, Snapshot
from subclass_lab.vocabulary.causes import Aspect


@dataclass(frozen=True)
class Difference:
    """``aspect`` is "missing", "added", "type", "value", "elements" or another tensor fact.

    ``container`` is the path of the list or dict that gained an item, if one did. ``old_type`` and
    ``new_type`` name the types of a value that changed. A missing attribute ``is_recomputed`` if a
    ``cached_property`` fills it again.
    """

    path: str
    aspect: Aspect
    expected: str
    actual: str
    container: str | None = None
    old_type: str = field(default="", compare=False, repr=False)
    new_type: str = field(default="", compare=False, repr=False)
    is_recomputed: bool = field(default=False, compare=False, repr=False)

    @property
    def became_none(self) -> bool:
        return self.new_type == "NoneType"

    def __str__(self) -> str:
        owner = f"x{self.path}"
        if self.aspect == Aspect.MISSING:
            return f"{owner} is missing; it was {self.expected}"
        if self.aspect == Aspect.ADDED:
            return f"{owner} is new, with {self.actual}"
        what = owner if self.aspect == Aspect.VALUE else f"the {self.aspect} of {owner}"
        return f"{what}: expected {self.expected}, got {self.actual}"


def diff(expected: Snapshot, actual: Snapshot) -> list[Difference]:
    """What differs, outermost first. An attribute that only ``actual`` has is "added"."""
    found: list[Difference] = []
    compared = set()
    pending = collections.deque([("", expected, actual)])
    while pending:
        path, old, new = pending.popleft()
        if (id(old), id(new)) in compared and (old.attributes or old.items):
            continue
        compared.add((id(old), id(new)))
        if old.type != new.type:
            both_tensors = "shape" in old.facts and "shape" in new.facts
            if both_tensors:
                found.append(Difference(path, Aspect.TYPE, old.type, new.type))
            else:
                found.append(_between(path, Aspect.VALUE, old, new))
            continue
        found += _differing_facts(path, old, new)
        for step, old_part, new_part in _paired_parts(old, new):
            if old_part and new_part:
                pending.append((path + step, old_part, new_part))
            elif old_part:
                missing = _between(path + step, Aspect.MISSING, old_part, None)
                found.append(dataclasses.replace(missing, is_recomputed=step in old.recomputed))
            elif new_part:
                owner = path if step in new.items else None
                found.append(_between(path + step, Aspect.ADDED, None, new_part, owner))
    return found


def _between(
    path: str, aspect: Aspect, old: Snapshot | None, new: Snapshot | None, owner: str | None = None
) -> Difference:
    was, now = (_summary(node) if node else "nothing" for node in (old, new))
    old_type, new_type = (node.type if node else "" for node in (old, new))
    return Difference(path, aspect, was, now, owner, old_type, new_type)


def _paired_parts(
    old: Snapshot, new: Snapshot
) -> Iterator[tuple[str, Snapshot | None, Snapshot | None]]:
    for step in old.attributes | new.attributes:
        was, now = (one.attributes.get(step) or one.class_defaults.get(step) for one in (old, new))
        yield step, was, now
    for step in old.items | new.items:
        yield step, old.items.get(step), new.items.get(step)


def _differing_facts(path: str, old: Snapshot, new: Snapshot) -> Iterator[Difference]:
    same_form = all(old.facts.get(name) == new.facts.get(name) for name in ("dtype", "shape"))
    for name, was in old.facts.items():
        now = new.facts.get(name)
        if was == now or (name == "elements" and (not same_form or now is None)):
            continue
        if isinstance(was, Elements) and isinstance(now, Elements):
            yield Difference(path, Aspect(name), *_first_unequal(was, now))
        else:
            shown = _shorten(was), _shorten(now)
            yield Difference(path, Aspect(name), *shown, None, old.type, new.type)


def _first_unequal(old: Elements, new: Elements) -> tuple[str, str]:
    if old.is_digest:
        return f"digest {old.data[:4].hex()}", f"digest {new.data[:4].hex()}"
    width = old.dtype.itemsize
    index = int(np.flatnonzero(np.frombuffer(old.data, "B") != np.frombuffer(new.data, "B"))[0])
    index //= width
    was, now = (_decode(e.data[index * width : (index + 1) * width], e.dtype) for e in (old, new))
    return f"{was} at flat index {index}", now


def _decode(element: bytes, dtype: torch.dtype) -> str:
    try:
        value = torch.frombuffer(bytearray(element), dtype=dtype).item()
    except RuntimeError:  # a packed or bit dtype has no Python value
        return f"0x{element.hex()}"
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def _summary(node: Snapshot) -> str:
    if "value" in node.facts:
        return _shorten(node.facts["value"])
    return f"a {node.type.rpartition('.')[2]}"


def _shorten(fact: object) -> str:
    text = "data" if isinstance(fact, Elements) else str(fact)
    return text if len(text) <= 100 else f"{text[:97]}..."
