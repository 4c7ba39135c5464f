"""Properties that serialization and copying have in common."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from subclass_lab import snapshot
from subclass_lab._torch import shell
from subclass_lab.checks import _volatile as volatile
from subclass_lab.checks._compare import expect_close, mismatch
from subclass_lab.checks._signals import Refused, Skip, Violation, expect, refusable
from subclass_lab.checks._subject import Subject
from subclass_lab.checks._writes import overwrite, require_views, scribbled

RoundTrip = Callable[[Any], Any]
NOT_WRITABLE = (Refused, Skip)


def expect_trainable_leaf(original: Any, round_trip: RoundTrip) -> None:
    result = round_trip(original)
    wanted = shell.raw_property(original, "requires_grad")
    got = shell.raw_property(result, "requires_grad")
    expect(got == wanted, f"requires_grad: expected {wanted}, got {got}", "lost  requires_grad")
    expect(
        shell.raw_property(result, "is_leaf"),
        "the copy of a leaf is no leaf: it gets no .grad, and optimizers refuse it",
        "not a leaf",
    )


def expect_note_survives(original: Any, round_trip: RoundTrip) -> None:
    with refusable():
        original.lab_note = {"lr_scale": 0.5}
    note = getattr(round_trip(original), "lab_note", None)
    if note != {"lr_scale": 0.5}:
        message = f"x.lab_note: expected {{'lr_scale': 0.5}}, got {note!r}"
        raise Violation(message, "added attribute lost", ".lab_note")


def expect_views_stay_shared(subject: Subject, round_trip: RoundTrip) -> None:
    require_views(subject)
    base = subject.make()
    with refusable():
        view = base[:1]
    if not snapshot.shared_memory(base, view, subject.info.ignore):
        raise Skip("a slice of it shares no memory with it")
    overwrite(subject, base)
    if mismatch(subject.read(view), subject.read(base)[:1]):
        raise Skip("a slice of it does not follow a write even before the round trip")

    base = subject.make()
    new_base, new_view = round_trip([base, base[:1]])
    overwrite(subject, new_base)
    what = "the copied view, after a write to the copied base"
    expect_close(subject.read(new_view), subject.read(new_base)[:1], what, "views come apart")


def expect_no_shared_memory(subject: Subject, original: Any, copy: Any) -> None:
    shared = snapshot.shared_memory(original, copy, subject.info.ignore)
    _expect_writes_stay_local(subject, original, shared, scribbled)


def expect_no_shared_metadata(subject: Subject, original: Any, copy: Any) -> None:
    shared = snapshot.shared_containers(original, copy, subject.info.ignore)
    _expect_writes_stay_local(subject, original, shared, _edited)


def _expect_writes_stay_local(
    subject: Subject, original: Any, shared: dict[str, Any], write: Callable[[Any], Any]
) -> None:
    """Sharing is a fault only once a write is seen to go through it."""
    if not shared:
        return
    meant = _shared_on_purpose(subject, original)
    before = subject.snapshot(original)
    for path, part in shared.items():
        if snapshot.is_under(path, meant):
            continue
        with write(part):
            reached = snapshot.diff(before, subject.snapshot(original))
        if reached:
            message = f"a write to x{path} in the copy changes the original too"
            raise Violation(message, f"shared {path}", path or None)


def _shared_on_purpose(subject: Subject, original: Any) -> set[str]:
    """Logs, singletons, and what unrelated instances share too, such as a codebook."""
    first, second, ignore = subject.make(), subject.make(variant=1), subject.info.ignore
    singletons = set()
    for path, part in snapshot.walk(original, ignore):
        if not isinstance(part, torch.Tensor | np.ndarray) and hasattr(type(part), "__deepcopy__"):
            with contextlib.suppress(Exception):
                singletons |= {path} if part.__deepcopy__({}) is part else set()
    return {
        *singletons,
        *volatile.changed_by_reading(subject),
        *snapshot.shared_memory(first, second, ignore),
        *snapshot.shared_containers(first, second, ignore),
    }


@contextlib.contextmanager
def _edited(container: Any) -> Iterator[None]:
    """Change a container or a plain object for a while."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(Exception):  # it refuses, so sharing it is safe
            if isinstance(container, np.ndarray):
                saved = container.copy()
                container[...] = container == 0
                undo.callback(np.copyto, container, saved)
            elif isinstance(container, dict):
                container["lab_mark"] = 1
                undo.callback(container.pop, "lab_mark")
            elif isinstance(container, set):
                container.add("lab_mark")
                undo.callback(container.remove, "lab_mark")
            elif hasattr(container, "append"):
                container.append(1)
                undo.callback(container.pop)
            else:
                name, value = next(iter(snapshot.attributes(container).items()))
                setattr(container, name, "lab_mark")
                undo.callback(setattr, container, name, value)
        yield
