"""One OpInfo against the dense result."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subclass_lab._causes import Aspect, Cause, Fault
from subclass_lab._script_forms import InScripts
from subclass_lab._signals import Refused, Signal, Skip, expect_none
from subclass_lab._torch import dispatch, opinfo
from subclass_lab._torch.dispatch import tensors_in
from subclass_lab.checks.ops import trials
from subclass_lab.checks.ops.trials import Trial, copy_of, instance_like, replaced
from subclass_lab.oracle.tolerance import sensitivity
from subclass_lab.oracle.twins import Operand, cause_of, disagreements
from subclass_lab.oracle.values import mismatch
from subclass_lab.subject.inference import is_inexact
from subclass_lab.subject.instances import Subject, seed_torch
from subclass_lab.subject.traits import require_dense_twin, stands_for_another_tensor


def expect_dense_results(subject: Subject, op: Any) -> None:
    if isinstance(op, Skip):
        raise op
    require_dense_twin(subject)
    if opinfo.gives_unwritten_memory(op):
        raise Skip("its result is uninitialized memory")
    if op.name.startswith("to_sparse") and stands_for_another_tensor(subject):
        raise Skip("its conversions give the tensor that it stands for, not its own elements")
    endings = [_attempt(subject, op, trial) for trial in trials.trials(subject, op)]
    if None not in endings:
        refusals = [ending for ending in endings if isinstance(ending, Refused)]
        raise next(iter(refusals or endings), None) or Skip("it has no sample of such a dtype")


def _call(op: Any, form: str, arguments: Any) -> Any:
    first, args, kwargs = arguments
    seed_torch(0)
    return (trials.forms(op).get(form) or op.op)(first, *args, **kwargs)


def _call_on(op: Any, form: str, arguments: Any, tensors: list[Tensor]) -> Any:
    return _call(op, form, replaced(arguments, tensors))


def _attempt(subject: Subject, op: Any, trial: Trial) -> Signal | None:
    """None if the trial agreed, or why it did not run. Raises if it disagreed."""
    arguments = trial.arguments
    try:
        if trial.form == "out=":
            outputs = _call(op, "function", dispatch.tree_map_only(Tensor, copy_of, arguments))
            is_tuple = isinstance(outputs, tuple)
            out = tuple(map(torch.ones_like, outputs)) if is_tuple else torch.ones_like(outputs)
            arguments = *arguments[:2], {**arguments[2], "out": out}
    except Exception:
        return Skip("a plain tensor refuses its samples too")
    positions = trials.operand_positions(arguments)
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
        operands = {str(i): Operand(ours[i], plain[i], before[i]) for i in range(len(ours))}
        found = next(disagreements(subject, operands, got, expected), None)
    except Skip as reason:
        return reason
    except Exception as error:
        return _refusal(error, rerun)
    if found is None:
        return None
    fault = cause_of(subject, found.problem)
    is_numeric = found.problem.aspect not in (Aspect.UNREADABLE, Aspect.LOST_WRITE)
    on = functools.partial(_call_on, op, trial.form, arguments)
    if is_numeric and _is_too_sensitive(subject, on, before, (got, expected), steps, rerun):
        return Skip("rounding decides its result")
    what = _describe(op, trial, replaced(arguments, before), [before[i] for i in positions])
    what += f": tensor {found.operand} afterwards" if found.operand else ""
    expect_none(found.problem, what, fault or _blamed_operator(op, steps))
    return None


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


@InScripts.LEFT_OUT
def _is_too_sensitive(
    subject: Subject,
    on: Callable[[list[Tensor]], Any],
    inputs: list[Tensor],
    results: tuple[Any, Any],
    steps: list[Any],
    rerun: Callable[[], Any],
) -> bool:
    """Whether noise of the size of the class's rounding moves the dense result as far."""
    floats = [t for t in inputs if is_inexact(t)]
    values, wanted = (tensors_in(subject.read_all(result)) for result in results)
    problem = mismatch(values, wanted)
    if not (floats and problem and problem.aspect is Aspect.ELEMENTS):
        return False
    # Only between two steps can a class round a value; a single step starts from exact inputs.
    several = sum(not step.is_view for step in steps) > 1
    if several and subject.rounding_error(floats[0].dtype) and _encodes_on_the_way(subject, rerun):
        return True
    allowed = sensitivity(lambda shaken: subject.read_all(on(shaken)), inputs, wanted)
    return not mismatch(values, wanted, allowed)


def _encodes_on_the_way(subject: Subject, call: Callable[[], Any]) -> bool:
    results: list[Any] = []
    recorder = dispatch.Recorder(lambda func, result: results.extend([result] * (not func.is_view)))
    with contextlib.suppress(Exception), recorder:
        results.append(call())
    return any(isinstance(tensor, subject.cls) for tensor in tensors_in(results))


@InScripts.LEFT_OUT
def _blamed_operator(op: Any, steps: list[Any]) -> Cause:
    """Operators that are one ATen operator underneath fail for one reason."""
    names = {step.overloadpacket.__name__.rstrip("_") for step in steps if not step.is_view}
    return Cause(Fault.WRONG_OPERATOR, names.pop() if len(names) == 1 else op.name)


@InScripts.LEFT_OUT
def _refusal(error: Exception, call: Callable[[], Any]) -> Refused:
    refused = Refused.of(error)
    with contextlib.suppress(Exception), dispatch.Recorder() as recorder:
        call()
    refused.operator = recorder.raised_in and str(recorder.raised_in)
    return refused


class _Shown(str):
    __repr__ = str.__str__


@InScripts.LEFT_OUT
def _describe(op: Any, trial: Trial, arguments: Any, instances: list[Tensor]) -> str:
    def show(tensor: Tensor) -> _Shown:
        kind = "x" if any(tensor is instance for instance in instances) else "plain"
        return _Shown(f"<{kind} {str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}>")

    first, args, kwargs = dispatch.tree_map_only(Tensor, show, arguments)
    shown = [*map(repr, (first, *args)), *(f"{name}={value!r}" for name, value in kwargs.items())]
    how = [trial.form] * (trial.form not in ("function", "out="))
    how += ["non-contiguous"] * trial.strided
    return ", ".join([re.sub(" at 0x[0-9a-f]+", "", f"{op.name}({', '.join(shown)[:200]})"), *how])
