"""The assertions that checks share."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import dispatch
from subclass_lab.checks import _volatile as volatile
from subclass_lab.checks._signals import Violation
from subclass_lab.checks._subject import Subject
from subclass_lab.snapshot import Difference, Snapshot

# These have checks of their own. Torch loses them for whole families, which would otherwise put
# every other property of a round trip down to torch.
_JUDGED_ELSEWHERE = ("is_leaf", "dispatch flags", "offset")
# How inner tensors are laid out is the class's own business.
_OF_THE_OUTER_ONLY = ("stride", "requires_grad", "Parameter status")
_AUTOGRAD = ("requires_grad", "Parameter status")


def _is_cache(subject: Subject, change: Difference) -> bool:
    """An attribute that a fresh instance lacks may come and go."""
    if change.aspect == "added":
        return change.container is None
    absent = change.aspect == "missing" or "None" in (change.expected, change.actual)
    return absent and not subject.fresh.has(change.path)


def _report(subject: Subject, changes: list[Difference], what: str, cause: str) -> None:
    changes = [change for change in changes if not _is_cache(subject, change)]
    if changes:
        ignored = volatile.changed_by_reading(subject)
        changes = [change for change in changes if not snapshot.is_under(change.path, ignored)]
    if changes:
        first = changes[0]
        more = f" (and {len(changes) - 1} more)" if len(changes) > 1 else ""
        aspect = "value" if first.aspect == "missing" else first.aspect
        raise Violation(
            f"{what}: {first}{more}", f"{cause} {first.path} {aspect}", first.path or None
        )


def expect_same_state(
    subject: Subject, before: Snapshot, after: Snapshot, what: str, ignoring: Collection[str] = ()
) -> None:
    """``after`` is a faithful copy of ``before``, apart from the aspects in ``ignoring``."""
    changes = [
        change
        for change in snapshot.diff(before, after)
        if change.aspect not in (*_JUDGED_ELSEWHERE, *ignoring)
        and not (change.path and change.aspect in _OF_THE_OUTER_ONLY)
    ]
    _report(subject, changes, what, "lost")


def expect_preserved(
    subject: Subject, original: Tensor, operation: Callable[[Any], Any], what: str = "the copy"
) -> Any:
    """Run a round trip, and return its result once that is shown to equal ``original``."""
    before = subject.snapshot(original)
    # A copy may close the gaps between elements, as clone() does.
    ignoring = () if is_packed(original) else ("stride",)
    result = operation(original)
    expect_same_state(subject, before, subject.snapshot(result), f"in {what}", ignoring)
    expect_same_behaviour(subject.observe(original), subject.observe(result), what)
    return result


def expect_derived(
    subject: Subject, original: Tensor, operation: Callable[[Any], Any], what: str
) -> Any:
    """The same for an operation such as ``clone``, whose result is no Parameter or leaf."""
    before = subject.snapshot(original)
    result = operation(original)
    if type(result) is Tensor and not keeps_type(subject, original):
        expect_close(subject.read(result), subject.read(original), f"the value of {what}")
        return result
    changes = [
        change
        for change in snapshot.diff(before, subject.snapshot(result))
        if change.aspect not in (*_JUDGED_ELSEWHERE, *_AUTOGRAD, "stride")
    ]
    if changes:
        ignored = volatile.set_by_each_operation(subject)
        changes = [change for change in changes if not snapshot.is_under(change.path, ignored)]
    _report(subject, changes, f"in {what}", "dropped by an operation")
    expect_same_behaviour(subject.observe(original), subject.observe(result), what)
    return result


def keeps_type(subject: Subject, instance: Tensor) -> bool:
    return subject.info.closed_under_ops and not issubclass(type(instance), torch.nn.Parameter)


def is_packed(tensor: Tensor) -> bool:
    """Whether the elements fill a block of memory, in any order."""
    facts = snapshot.take(tensor, [f".{name}" for name in vars(tensor)]).facts
    pairs = zip(facts.get("stride", ()), facts["shape"], strict=False)
    step = 1
    for stride, size in sorted(p for p in pairs if type(p[0]) is type(p[1]) is int):
        if stride != step:
            return False
        step *= size
    return True


@contextlib.contextmanager
def unchanged(subject: Subject, instance: Tensor, what: str = "the original") -> Iterator[None]:
    before = subject.snapshot(instance)
    yield
    changes = snapshot.diff(before, subject.snapshot(instance))
    _report(subject, changes, f"{what} changed", f"changed in {what}")


def expect_same_behaviour(expected: dict[str, Any], actual: dict[str, Any], what: str) -> None:
    for name in expected:
        expect_close(actual[name], expected[name], f"{name} of {what}", cause=f"lost {name}")


def tolerance(subject: Subject, expected: Any) -> dict[str, Any]:
    """How far a result that the class encodes again may be from the dense one."""
    info = subject.info
    if info.rtol is not None or info.atol is not None:
        return {"rtol": info.rtol or 0.0, "atol": info.atol or 0.0}
    if not subject.is_lossy:
        return {}
    tensors = [t for t in dispatch.tree_leaves(expected) if isinstance(t, Tensor) and t.numel()]
    sizes = [t.to(torch.complex128).abs().nan_to_num(0, 0, 0).max().item() for t in tensors]
    return {"rtol": 0.0, "atol": 3 * subject.encoding_error * max([1.0, *sizes])}


def mismatch(actual: Any, expected: Any, rtol: float = 0, atol: float = 0) -> str | None:
    """How two results differ, beyond rounding and the tolerance. They hold plain tensors only."""
    got, wanted = dispatch.tree_leaves(actual), dispatch.tree_leaves(expected)
    if len(got) != len(wanted):
        return f"expected {len(wanted)} results, got {len(got)}"
    for one, other in zip(got, wanted, strict=True):
        if isinstance(one, float | complex) and type(one) is type(other):
            one, other = torch.tensor(one), torch.tensor(other)
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            problem = _tensor_mismatch(one, other, rtol, atol)
        elif isinstance(one, Tensor) or isinstance(other, Tensor):
            problem = f"expected a {type(other).__name__}, got a {type(one).__name__}"
        else:
            changes = snapshot.diff(snapshot.take(other), snapshot.take(one))
            problem = f"expected {other!r:.80}, got {one!r:.80}" if changes else None
        if problem:
            return problem
    return None


def _tensor_mismatch(actual: Tensor, expected: Tensor, rtol: float, atol: float) -> str | None:
    if actual.shape != expected.shape:
        return f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}"
    if actual.dtype != expected.dtype:
        return f"expected {expected.dtype}, got {actual.dtype}"
    actual, expected = actual.cpu(), expected.cpu()
    if expected.is_floating_point() or expected.is_complex():
        rounding = torch.finfo(expected.dtype).eps ** 0.7  # a few bits, at each dtype's precision
        wide = torch.complex128 if expected.is_complex() else torch.float64
        close = torch.isclose(
            actual.to(wide), expected.to(wide), rtol + rounding, atol + rounding, equal_nan=True
        )
    else:
        close = actual == expected
    if close.all():
        return None
    index = tuple((~close).nonzero()[0].tolist())
    wanted, got = (_number(tensor[index].item()) for tensor in (expected, actual))
    where = f" at {list(index)}; {int((~close).sum())} of {close.numel()} differ" if index else ""
    return f"expected {wanted}, got {got}{where}"


def _number(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float | complex) else str(value)


def expect_close(
    actual: Any, expected: Any, what: str, cause: str | None = None, **tolerances: float
) -> None:
    if problem := mismatch(actual, expected, **tolerances):
        raise Violation(f"{what}: {problem}", cause)
