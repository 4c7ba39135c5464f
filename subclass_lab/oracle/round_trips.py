"""Properties that serialization and copying have in common."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import shell
from subclass_lab.cell.signals import (
    Inconclusive,
    Skip,
    Violation,
    expect,
    expect_none,
    gathered,
    may_refuse,
    refusable,
)
from subclass_lab.oracle.state import attribute_of
from subclass_lab.oracle.values import Mismatch, mismatch
from subclass_lab.subject import traits
from subclass_lab.subject.forms import of_dtype
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.writes import overwrite, require_views, scribbled
from subclass_lab.vocabulary.causes import Aspect, Cause, Fault
from subclass_lab.vocabulary.checks import Param

RoundTrip = Callable[[Any], Any]
_VIEWS: dict[str, Callable[[Any], Any]] = {
    "slice": lambda x: x[:1],
    "parameters": lambda x: x[:1],
    "retyped": lambda x: x.view(torch.uint8),
    "conjugate": lambda x: x.conj(),
}
PAIR = Param.of("pair", *_VIEWS)


def expect_stays_leaf(subject: Subject, as_param: bool, round_trip: RoundTrip) -> None:
    if as_param:
        _expect_leaf(subject.parameter(subject.make(), False), round_trip)
    _expect_leaf(subject.make(as_param=as_param, requires_grad=True), round_trip)


def _expect_leaf(original: Any, round_trip: RoundTrip) -> None:
    result = round_trip(original)
    wanted = shell.raw_property(original, "requires_grad")
    got = shell.raw_property(result, "requires_grad")
    cause = Cause(Fault.ROUND_TRIP_LOSES, Aspect.REQUIRES_GRAD)
    expect(got == wanted, f"requires_grad: expected {wanted}, got {got}", cause)
    message = "the copy of a leaf is not a leaf: it gets no .grad, and optimizers refuse it"
    expect(shell.raw_property(result, "is_leaf"), message, cause._replace(about=Aspect.IS_LEAF))


def expect_note_survives(original: Any, round_trip: RoundTrip) -> None:
    with refusable():
        original.lab_note = {"lr_scale": 0.5}
    note = getattr(round_trip(original), "lab_note", None)
    if note != {"lr_scale": 0.5}:
        message = f"x.lab_note: expected {{'lr_scale': 0.5}}, got {note!r}"
        raise Violation(message, Cause(Fault.ROUND_TRIP_LOSES, "added attributes"), ".lab_note")


def expect_cycle_survives(subject: Subject, round_trip: RoundTrip) -> None:
    original = subject.make()
    with refusable():
        original.lab_self = original
    copy = round_trip(original)
    if not hasattr(copy, "lab_self"):
        raise Inconclusive("its copies drop added attributes; see the added-attribute checks")
    expect(copy.lab_self is copy, "x.lab_self in the copy is another object", Fault.CYCLE_BROKEN)


def expect_views_stay_shared(subject: Subject, pair: str, round_trip: RoundTrip) -> None:
    require_views(subject)
    view_of = _VIEWS[pair]

    def build() -> list[Any]:
        base = of_dtype(torch.complex64)(subject) if pair == "conjugate" else subject.make()
        with refusable():
            tensors = [base, view_of(base)]
        return [subject.parameter(t, False) for t in tensors] if pair == "parameters" else tensors

    def lag(base: Any, view: Any) -> Mismatch | None:
        overwrite(subject, base)
        return mismatch(subject.read(view), view_of(subject.read(base)).resolve_conj())

    if lag(*build()):
        raise Skip("such a view does not follow a write even before the round trip")
    what = "the copied view, after a write to the copied base"
    expect_none(lag(*round_trip(build())), what, Fault.VIEWS_SEPARATE)


def expect_no_shared_memory(
    subject: Subject, original: Any, copy: Any, except_for: Collection[str] = ()
) -> None:
    shared = snapshot.shared_memory(original, copy, subject.info.ignore)
    shared = {path: tensor for path, tensor in shared.items() if path not in except_for}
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
            cause = Cause(Fault.SHARES_STATE, where=attribute_of(path))
            with gathered():
                raise Violation(message, cause, path, reached[0])


@InScripts.LEFT_OUT
def _shared_on_purpose(subject: Subject, original: Any) -> set[str]:
    """Logs, singletons, and what unrelated instances share too, such as a codebook."""
    first, second, ignore = subject.make(), subject.make(variant=1), subject.info.ignore
    singletons = set()
    for path, part in snapshot.walk(original, ignore):
        if not isinstance(part, torch.Tensor | np.ndarray) and hasattr(type(part), "__deepcopy__"):
            with may_refuse():
                singletons |= {path} if part.__deepcopy__({}) is part else set()
    memory = snapshot.shared_memory(first, second, ignore)
    containers = snapshot.shared_containers(first, second, ignore)
    return {*singletons, *traits.changed_by_reading(subject), *memory, *containers}


@contextlib.contextmanager
def _edited(container: Any) -> Iterator[None]:
    """Change a container or a plain object for a while."""
    with contextlib.ExitStack() as undo:
        with may_refuse():  # it refuses, so sharing it is safe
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
