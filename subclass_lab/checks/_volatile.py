"""Find the state that a class changes on purpose, which is no evidence of a fault."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from subclass_lab import snapshot
from subclass_lab.checks._subject import Subject

_READS: tuple[Callable[[Any], Any], ...] = (
    lambda x: (x.shape, x.stride(), x.dtype, x.requires_grad),
    lambda x: x.sum(),
    lambda x: x * 2,
)
_SAME_VALUE: tuple[Callable[[Any], Any], ...] = (
    lambda x: x.detach(),
    lambda x: x.view_as(x),
    lambda x: x * 1,
    lambda x: x + 0,
)


@functools.lru_cache(maxsize=16)
def changed_by_reading(subject: Subject) -> frozenset[str]:
    """Paths that grow when an instance is merely used: call logs, counters, caches."""
    instance = subject.make()
    before = subject.snapshot(instance)
    for read in (*_READS, subject.observe):
        with contextlib.suppress(Exception), torch.no_grad():
            read(instance)
    paths = set()
    for change in snapshot.diff(before, subject.snapshot(instance)):
        if change.aspect == "added":
            # An entry stands for its container, whose other entries come from other calls.
            paths.add(change.container or change.path)
        elif change.aspect == "value" and change.actual != "None":
            paths.add(change.path)
    return frozenset(paths)


@functools.lru_cache(maxsize=16)
def set_by_each_operation(subject: Subject) -> frozenset[str]:
    """Paths where every operation leaves another value: its own name, or a serial number."""
    seen: dict[str, set[str]] = {}
    for operation in _SAME_VALUE:
        with contextlib.suppress(Exception), torch.no_grad():
            instance = subject.make()
            before = subject.snapshot(instance)
            for change in snapshot.diff(before, subject.snapshot(operation(instance))):
                if change.aspect == "value":
                    seen.setdefault(change.path, set()).add(change.actual)
    return frozenset(path for path, values in seen.items() if len(values) >= 3)


def paths(subject: Subject) -> frozenset[str]:
    return changed_by_reading(subject) | set_by_each_operation(subject)
