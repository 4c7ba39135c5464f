"""One OpInfo against the dense result."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, opinfo
from subclass_lab._torch.dispatch import tensors_in
from subclass_lab.checks._inference import identical
from subclass_lab.checks._opinfo_trials import (
    Trial,
    copy_of,
    forms,
    instance_like,
    operand_positions,
    replaced,
    trials,
)
from subclass_lab.checks._signals import Refused, Signal, Skip, Violation
from subclass_lab.checks._subject import Subject, seed_torch
from subclass_lab.checks._twins import (
    LOST_WRITE,
    NAMELESS,
    difference,
    takes_writes,
    write_was_lost,
)
from subclass_lab.checks._values import magnitude, mismatch


def expect_dense_results(subject: Subject, op: Any) -> None:
    if isinstance(op, Skip):
        raise op
    subject.require_dense_twin()
    if opinfo.gives_unwritten_memory(op):
        raise Skip("its result is uninitialized memory")
    if op.name.startswith("to_sparse") and subject.stands_for_another_tensor:
        raise Skip("its conversions give the tensor that it stands for, not its own elements")
    endings = [_attempt(subject, op, trial) for trial in trials(subject, op)]
    if None not in endings:
        refusals = [ending for ending in endings if isinstance(ending, Refused)]
        raise next(iter(refusals or endings), None) or Skip("it has no sample of such a dtype")


def _call(op: Any, form: str, arguments: Any) -> Any:
    first, args, kwargs = arguments
    seed_torch(0)
    return (forms(op).get(form) or op.op)(first, *args, **kwargs)


def _attempt(subject: Subject, op: Any, trial: Trial) -> Signal | None:
    """None if the trial agreed, or why it did not run. Raises if it disagreed."""
    arguments = trial.arguments
    try:
        if trial.form == "out=":
            outputs = _call(op, "function", dispatch.tree_map_only(Tensor, copy_of, arguments))
            out = (
                tuple(map(torch.ones_like, outputs))
                if isinstance(outputs, tuple)
                else torch.ones_like(outputs)
            )
            arguments = *arguments[:2], {**arguments[2], "out": out}
    except Exception:
        return Skip("a plain tensor refuses its samples too")
    positions = operand_positions(arguments)
    positions = {"first": positions[:1], "others": positions[1:], "all": positions}[trial.wrapped]
    try:
        ours = [
            instance_like(subject, copy_of(t, trial.strided)) if index in positions else copy_of(t)
            for index, t in enumerate(tensors_in(arguments))
        ]
        before = [copy_of(subject.read(tensor)) for tensor in ours]
        expected, plain, steps = _reference(op, trial, arguments, before, positions)
    except Skip as reason:
        return reason

    def rerun() -> Any:
        return _call(op, trial.form, replaced(arguments, ours))

    try:
        got = rerun()
        problem = _compare(subject, ours, plain, before, got, expected)
    except Skip as reason:
        return reason
    except Exception as error:
        return _refusal(error, rerun)
    if problem is None:
        return None
    if problem.cause != LOST_WRITE and _is_too_sensitive(
        subject, op, trial, arguments, before, got, expected, steps, rerun
    ):
        return Skip("rounding decides its result")
    shown = _describe(op, trial, replaced(arguments, before), [before[i] for i in positions])
    cause = problem.cause or (NAMELESS if NAMELESS in problem.message else None)
    raise Violation(f"{shown}: {problem.message}", cause or _blamed_operators(subject, op, steps))


def _reference(
    op: Any, trial: Trial, arguments: Any, inputs: list[Tensor], positions: list[int]
) -> tuple[Any, list[Tensor], list[Any]]:
    """The dense result, the operands afterwards, and the ATen operators that ran."""
    plain = [copy_of(tensor) for tensor in inputs]
    again = [copy_of(t, trial.strided and index in positions) for index, t in enumerate(inputs)]
    try:
        expected = _call(op, trial.form, replaced(arguments, plain))
        # Under a mode, composite operators take the paths that they take for a subclass.
        with dispatch.Recorder() as recorder:
            repeated = _call(op, trial.form, replaced(arguments, again))
        results = [dispatch.tree_map_only(Tensor, Tensor.to_dense, r) for r in (repeated, expected)]
        differs = mismatch([results[0], again], [results[1], plain])
    except Exception:
        raise Skip("a plain tensor refuses its samples too") from None
    if any(torch.Tag.nondeterministic_seeded in step.tags for step in recorder.operators):
        raise Skip("it is random")
    if differs:
        raise Skip("its result is not reproducible on plain tensors")
    return expected, plain, recorder.operators


def _compare(
    subject: Subject,
    ours: list[Any],
    plain: list[Tensor],
    before: list[Tensor],
    got: Any,
    expected: Any,
) -> Violation | None:
    for index, (tensor, twin, old) in enumerate(zip(ours, plain, before, strict=True)):
        value = subject.read(tensor)
        if identical(value, twin):
            continue
        if write_was_lost(subject, old, value, twin):
            cause = None if takes_writes(subject) else LOST_WRITE
            return Violation(f"the write to tensor {index} was silently lost", cause)
        if problem := difference(subject, tensor, twin):
            return Violation(f"tensor {index} afterwards: {problem}")
    problem = difference(subject, got, expected)
    return Violation(problem) if problem else None


def _is_too_sensitive(
    subject: Subject,
    op: Any,
    trial: Trial,
    arguments: Any,
    inputs: list[Tensor],
    got: Any,
    expected: Any,
    steps: list[Any],
    rerun: Callable[[], Any],
) -> bool:
    """Whether noise of the size of the class's rounding moves the dense result as far."""
    values, wanted = tensors_in(subject.read_all(got)), tensors_in(subject.read_all(expected))
    if [(t.shape, t.dtype) for t in values] != [(t.shape, t.dtype) for t in wanted]:
        return False
    floats = [t for t in inputs if t.is_floating_point() or t.is_complex()]
    if not floats or not mismatch(values, wanted):
        return False
    # Only between two steps can a class round a value; a single step starts from exact inputs.
    several = sum(not step.is_view for step in steps) > 1
    encoding = subject.rounding_error(floats[0].dtype)
    if several and encoding and _encodes_on_the_way(subject, rerun):
        return True
    noise = 4 * torch.finfo(floats[0].dtype).eps
    spread = 0.0
    for _ in range(3):
        shaken = [
            t * (1 + noise * torch.randn(t.shape, device=t.device)).to(t.dtype)
            if any(t is f for f in floats)
            else copy_of(t)
            for t in inputs
        ]
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            moved = tensors_in(subject.read_all(_call(op, trial.form, replaced(arguments, shaken))))
            pairs = [
                (a, b)
                for a, b in zip(moved, wanted, strict=True)
                if b.is_floating_point() or b.is_complex()
            ]
            spread = max([spread, *(magnitude(a - b) for a, b in pairs)])
    return not mismatch(values, wanted, atol=4 * spread)


def _encodes_on_the_way(subject: Subject, call: Callable[[], Any]) -> bool:
    results: list[Any] = []
    recorder = dispatch.Recorder(lambda func, result: results.extend([result] * (not func.is_view)))
    with contextlib.suppress(Exception), recorder:
        results.append(call())
    return any(isinstance(tensor, subject.cls) for tensor in tensors_in(results))


def _blamed_operators(subject: Subject, op: Any, steps: list[Any]) -> str:
    """Operators that are one ATen operator underneath fail for one reason."""
    names = {step.overloadpacket.__name__.rstrip("_") for step in steps if not step.is_view}
    return f"wrong {names.pop() if len(names) == 1 else op.name}"


def _refusal(error: Exception, call: Callable[[], Any]) -> Refused:
    refused = Refused.of(error)
    assert isinstance(refused, Refused)
    with contextlib.suppress(Exception), dispatch.Recorder() as recorder:
        call()
    refused.operator = recorder.raised_in and str(recorder.raised_in)
    return refused


class _Shown(str):
    __repr__ = str.__str__


def _describe(op: Any, trial: Trial, arguments: Any, instances: list[Tensor]) -> str:
    def show(tensor: Tensor) -> _Shown:
        kind = "x" if any(tensor is instance for instance in instances) else "plain"
        return _Shown(f"<{kind} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}>")

    first, args, kwargs = dispatch.tree_map_only(Tensor, show, arguments)
    shown = [*map(repr, (first, *args)), *(f"{name}={value!r}" for name, value in kwargs.items())]
    how = [trial.form] * (trial.form not in ("function", "out=")) + [
        "non-contiguous"
    ] * trial.strided
    return re.sub(" at 0x[0-9a-f]+", "", f"{op.name}({', '.join(shown)[:200]})") + "".join(
        f", {word}" for word in how
    )
