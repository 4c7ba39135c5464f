"""Assertions about the state of instances."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import shell
from subclass_lab.cell.signals import Skip, Violation, gathered, may_refuse
from subclass_lab.oracle.values import Mismatch, expect_close
from subclass_lab.snapshot import Difference, Snapshot
from subclass_lab.snapshot.geometry import is_packed
from subclass_lab.subject import traits
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import VALUE_LOST, Aspect, Cause, Fault

# These have checks of their own. Torch loses them for whole families, so comparing them here would
# blame every round trip on torch.
_JUDGED_ELSEWHERE = (Aspect.IS_LEAF, Aspect.FLAGS, Aspect.OFFSET)
# A class may lay out its inner tensors as it likes.
_OF_THE_OUTER_ONLY = (Aspect.STRIDE, Aspect.REQUIRES_GRAD, Aspect.PARAMETER)


def _is_cache(subject: Subject, change: Difference) -> bool:
    """An attribute that a fresh instance lacks may come and go, and so may a tensor in a table."""
    if change.aspect == Aspect.ADDED:
        return change.container is None or change.new_type == "torch.Tensor"
    absent = change.aspect == Aspect.MISSING or "NoneType" in (change.old_type, change.new_type)
    return change.is_recomputed or (absent and not subject.fresh.has(change.path))


def _report(subject: Subject, changes: list[Difference], what: str, fault: Fault) -> bool:
    """Whether there was anything to report. Each kind of difference is a problem of its own."""
    changes = [change for change in changes if not _is_cache(subject, change)]
    if changes:
        ignored = traits.changed_by_reading(subject)
        changes = [change for change in changes if not snapshot.is_under(change.path, ignored)]
    kinds = {(bool(c.path), c.aspect): c for c in reversed(changes)}
    for change in (change for change in changes if change in kinds.values()):
        more = f" (and {len(changes) - 1} more)" if len(changes) > 1 else ""
        with gathered():
            cause = cause_of_change(fault, change)
            raise Violation(f"{what}: {change}{more}", cause, change.path, change)
    return bool(changes)


@InScripts.LEFT_OUT
def cause_of_change(fault: Fault, change: Difference) -> Cause:
    """All that differs inside one attribute has one cause."""
    if fault in (Fault.FLATTENING, Fault.NO_PARAMETER, Fault.MOVE_CHANGES):
        return Cause(fault)
    return (
        Cause(fault, "", attribute_of(change.path)) if change.path else Cause(fault, change.aspect)
    )


@InScripts.LEFT_OUT
def attribute_of(path: str) -> str:
    return re.sub(r"(?<=.)[.\[].*", "", path)


def report_dropped(change: Difference, what: str, fault: Fault = Fault.OPERATION_DROPS) -> None:
    with gathered():
        raise Violation(f"{what}: {change}", cause_of_change(fault, change), change.path, change)


def expect_same_state(
    subject: Subject, before: Snapshot, after: Snapshot, what: str, ignoring: Collection[str] = ()
) -> bool:
    """Returns whether ``after`` is a faithful copy, apart from the aspects in ``ignoring``."""
    changes = [
        change
        for change in snapshot.diff(before, after)
        if change.aspect not in (*_JUDGED_ELSEWHERE, *ignoring)
        and not (change.path and change.aspect in _OF_THE_OUTER_ONLY)
    ]
    return not _report(subject, changes, what, Fault.ROUND_TRIP_LOSES)


def is_a_faithful_copy(subject: Subject, before: Snapshot, copy: Tensor) -> bool:
    changes = [
        c for c in snapshot.diff(before, subject.snapshot(copy)) if not _is_cache(subject, c)
    ]
    changes = [c for c in changes if c.aspect not in (*_JUDGED_ELSEWHERE, *_OF_THE_OUTER_ONLY)]
    return all(snapshot.is_under(change.path, traits.volatile_paths(subject)) for change in changes)


def _answers_device_itself(tensor: Tensor) -> bool:
    is_simple = shell.kind_of(tensor) is not shell.ShellKind.COMPOUND
    return is_simple and "dispatch_device" in shell.flags_of(tensor)


def expect_preserved(
    subject: Subject, original: Tensor, operation: Callable[[Any], Any], what: str = "the copy"
) -> Any:
    """Run a round trip, and return its result once that is shown to equal ``original``."""
    before = subject.snapshot(original)
    # A copy may close the gaps between elements, as clone() does.
    ignoring: tuple[Aspect, ...] = () if is_packed(original) else (Aspect.STRIDE,)
    result = operation(original)
    if _answers_device_itself(original) and getattr(result, "device", None) == original.device:
        ignoring += (Aspect.DEVICE,)  # the device that C++ holds is then never used
    is_resolved = _has_a_lazy_bit(original) and not _has_a_lazy_bit(result)
    if is_resolved:  # as clone() does; the value and later results are what must stay
        ignoring += (Aspect.BITS, Aspect.ELEMENTS, Aspect.STRIDE)
    if expect_same_state(subject, before, subject.snapshot(result), f"in {what}", ignoring):
        _expect_behaves_alike(subject, original, result, what, Fault.ROUND_TRIP_LOSES)
        if is_resolved and _doubles(original):
            got, due = subject.read(result + result), subject.read(original + original)
            expect_close(got, due, f"`x + x` of {what}", VALUE_LOST)
    return result


@InScripts.LEFT_OUT
def _has_a_lazy_bit(tensor: Any) -> bool:
    is_simple = isinstance(tensor, Tensor) and shell.kind_of(tensor) is not shell.ShellKind.COMPOUND
    return is_simple and bool(shell.shell_of(tensor).bits)


@InScripts.LEFT_OUT
def _doubles(tensor: Tensor) -> bool:
    with may_refuse():
        return not (tensor + tensor).is_meta
    return False


def expect_derived(
    subject: Subject,
    original: Tensor,
    operation: Callable[[Any], Any],
    what: str,
    fault: Fault = Fault.OPERATION_DROPS,
) -> Any:
    """The same for an operation such as ``clone``, whose result is not a Parameter or leaf."""
    before = subject.snapshot(original)
    result = operation(original)
    if type(result) is Tensor and not keeps_type(subject, original):
        expect_close(subject.read(result), subject.read(original), f"the value of {what}")
        return result
    changes = snapshot.diff(before, subject.snapshot(result))
    changes = [c for c in changes if c.aspect not in (*_JUDGED_ELSEWHERE, *_OF_THE_OUTER_ONLY)]
    if changes:
        ignored = traits.set_by_each_operation(subject)
        changes = [change for change in changes if not snapshot.is_under(change.path, ignored)]
    if not _report(subject, changes, f"in {what}", fault):
        _expect_behaves_alike(subject, original, result, what, fault)
    return result


def keeps_type(subject: Subject, instance: Tensor) -> bool:
    return subject.info.closed_under_ops and not issubclass(type(instance), torch.nn.Parameter)


@InScripts.LEFT_OUT
def geometry_mismatch(tensor: Tensor, required: bool = False) -> Mismatch | None:
    """How a wrapper misreports the strides or offset of the tensor that it stands for.

    That is an inner tensor of its shape and dtype. If it has none and one is ``required``, skip.
    """
    memory, kind = snapshot.tensors_with_memory(tensor), (tensor.shape, tensor.dtype)
    inner = {path: t for path, t in memory.items() if path and (t.shape, t.dtype) == kind}
    if not inner and required:
        raise Skip("it wraps no tensor of its own shape and dtype")

    def geometry(t: Tensor) -> str:
        strides = [step if n > 1 else "_" for n, step in zip(t.shape, t.stride(), strict=True)]
        return f"strides ({', '.join(map(str, strides))}) and offset {t.storage_offset()}"

    if not inner or not tensor.numel() or geometry(tensor) in map(geometry, inner.values()):
        return None
    path, part = next(iter(inner.items()))
    text = f"it reports {geometry(tensor)}, but its {path} has {geometry(part)}"
    return Mismatch(Aspect.STRIDE, text, path)


def expect_on_meta(parts: dict[str, Tensor], cause: Cause | Fault) -> None:
    for path, part in parts.items():
        if not part.is_meta:
            raise Violation(f"it reports meta, but x{path} is on {part.device}", cause, path)


@contextlib.contextmanager
def unchanged(
    subject: Subject, instance: Tensor, what: str = "the original", ignoring: Collection[str] = ()
) -> Iterator[None]:
    before = subject.snapshot(instance)
    yield
    changes = snapshot.diff(before, subject.snapshot(instance))
    changes = [change for change in changes if not snapshot.is_under(change.path, ignoring)]
    _report(subject, changes, f"{what} changed", Fault.CHANGES_INPUT)


def _expect_behaves_alike(
    subject: Subject, original: Tensor, result: Tensor, what: str, fault: Fault
) -> None:
    seen = [subject.observe(one, subject.can_use(original)) for one in (original, result)]
    expect_same_behaviour(seen[0], seen[1], what, fault)


def expect_same_behaviour(
    expected: dict[str, Any], actual: dict[str, Any], what: str, fault: Fault
) -> None:
    for name in expected:
        cause = Cause(fault, "" if fault is Fault.FLATTENING else "the value")
        expect_close(actual[name], expected[name], f"{name} of {what}", cause)


def lost_metadata(subject: Subject, before: Snapshot, result: Tensor) -> list[Difference]:
    """The state that an instance had, and that a result of its class lacks or holds as None."""
    if type(result) is not subject.cls:
        return []
    changes = [
        change
        for change in snapshot.diff(before, subject.snapshot(result))
        if (change.aspect == Aspect.MISSING or change.became_none)
        and subject.fresh.has(change.path)
        and not change.is_recomputed
        and not re.search(r"\[\d+\]$", change.path)  # a list of sizes or names follows the shape
    ]
    ignored = traits.volatile_paths(subject) if changes else ()
    return [change for change in changes if not snapshot.is_under(change.path, ignored)]


def expect_metadata_kept(
    subject: Subject, before: Snapshot, result: Tensor, what: str, fault: Fault
) -> None:
    for change in lost_metadata(subject, before, result):
        report_dropped(change, f"after {what}", fault)
