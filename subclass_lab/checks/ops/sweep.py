"""One OpInfo against the dense result."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subclass_lab import _ledger
from subclass_lab._causes import Aspect, Cause, Fault
from subclass_lab._script_forms import InScripts
from subclass_lab._signals import Refused, Signal, Skip, expect_none, refusal
from subclass_lab._torch import dispatch, opinfo
from subclass_lab._torch.dispatch import tensors_in
from subclass_lab._torch.randomness import seed_torch
from subclass_lab._torch.simulated.holes import hole_behind
from subclass_lab.checks.ops import trials
from subclass_lab.checks.ops.trials import Trial, copy_of, instance_like, replaced
from subclass_lab.oracle.following import Rerun, beyond_rounding
from subclass_lab.oracle.tolerance import Computation, magnitude, sensitivity
from subclass_lab.oracle.twins import Disagreement, Operand, cause_of, disagreements
from subclass_lab.oracle.values import mismatch
from subclass_lab.subject.inference import is_inexact
from subclass_lab.subject.instances import Subject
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
    if None not in endings or trials.takes_few_shapes(subject):
        endings += [_attempt(subject, op, trial) for trial in trials.fitted_trials(subject, op)]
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
    """None if the trial ran, or why it did not."""
    arguments = trial.arguments
    _begin(trial)
    try:
        if trial.form == "out=":
            outputs = _call(op, "function", dispatch.tree_map_only(Tensor, copy_of, arguments))
            is_tuple = isinstance(outputs, tuple)
            out = tuple(map(torch.ones_like, outputs)) if is_tuple else torch.ones_like(outputs)
            arguments = *arguments[:2], {**arguments[2], "out": out}
    except Exception as error:
        return Skip(_why_not_plain(error))
    positions = trial.positions_in(arguments)
    try:
        ours = _instances(subject, trial, arguments)
        before = [copy_of(subject.read(tensor)) for tensor in ours]
        expected, plain, steps = _reference(op, trial, arguments, before, positions)
    except Skip as reason:
        return reason
    try:
        got = _call_on(op, trial.form, arguments, ours)
        found = _compare(subject, (ours, plain, before), got, expected)
        found = beyond_rounding(subject, found, _rerun(subject, op, trial, arguments))
    except Skip as reason:
        return reason
    except Exception as error:
        return refusal(error)
    if not found:
        return None
    operand, problem, _ = found[0]
    on = functools.partial(_call_on, op, trial.form, arguments)
    is_numeric = problem.aspect in (Aspect.ELEMENTS, Aspect.PRECISION)
    if is_numeric and _is_too_sensitive(subject, on, before, (got, expected)):
        return Skip("rounding decides its result")
    what = _describe(op, trial, replaced(arguments, before), [before[i] for i in positions])
    what += f": tensor {operand} afterwards" if operand else ""
    expect_none(problem, what, cause_of(subject, problem) or _blamed_operator(op, steps))
    return None


@InScripts.LEFT_OUT
def _begin(trial: Trial) -> None:
    """A control may get other samples than the subject, so its problems are matched by form."""
    if ledger := _ledger.current():
        ledger.program = trial.form


def _instances(subject: Subject, trial: Trial, arguments: Any) -> list[Any]:
    positions = trial.positions_in(arguments)
    return [
        instance_like(subject, copy_of(t, trial.strided)) if index in positions else copy_of(t)
        for index, t in enumerate(tensors_in(arguments))
    ]


def _compare(subject: Subject, tensors: Any, got: Any, expected: Any) -> list[Disagreement]:
    ours, plain, before = tensors
    operands = {str(i): Operand(ours[i], plain[i], before[i]) for i in range(len(ours))}
    return list(disagreements(subject, operands, got, expected, _computation(subject, before)))


@InScripts.LEFT_OUT
def _computation(subject: Subject, inputs: list[Tensor]) -> Computation:
    is_lossy = subject.rounding_error(subject.dtype)
    return Computation(peak=max(map(magnitude, inputs)) if is_lossy else 0.0)


@InScripts.LEFT_OUT
def _rerun(subject: Subject, op: Any, trial: Trial, arguments: Any) -> Rerun:
    def rerun(around_ours: Any, around_plain: Any) -> list[Disagreement]:
        ours = _instances(subject, trial, arguments)
        before = [copy_of(subject.read(tensor)) for tensor in ours]
        plain = [copy_of(tensor) for tensor in before]
        with around_ours:
            got = _call_on(op, trial.form, arguments, ours)
        with around_plain:
            expected = _call_on(op, trial.form, arguments, plain)
        return _compare(subject, (ours, plain, before), got, expected)

    return rerun


def _reference(
    op: Any, trial: Trial, arguments: Any, inputs: list[Tensor], positions: list[int]
) -> tuple[Any, list[Tensor], list[Any]]:
    """The dense result, the operands afterwards, and the ATen operators that ran."""
    plain = [copy_of(tensor) for tensor in inputs]
    again = [copy_of(t, trial.strided and index in positions) for index, t in enumerate(inputs)]
    try:
        _try_on_the_cpu(op, trial.form, arguments, inputs)
        expected = _call(op, trial.form, replaced(arguments, plain))
        # Under a mode, composite operators take the paths that they take for a subclass.
        with dispatch.Recorder() as recorder:
            repeated = _call(op, trial.form, replaced(arguments, again))
        results = [dispatch.map_tensors(Tensor.to_dense, r) for r in (repeated, expected)]
        differs = mismatch([results[0], again], [results[1], plain])
    except Exception as error:
        raise Skip(_why_not_plain(error)) from None
    if any(torch.Tag.nondeterministic_seeded in step.tags for step in recorder.operators):
        raise Skip("it is random")
    if differs:
        raise Skip("its result is not reproducible on plain tensors")
    return expected, plain, recorder.operators


@InScripts.LEFT_OUT
def _try_on_the_cpu(op: Any, form: str, arguments: Any, inputs: list[Tensor]) -> None:
    """Decoded values may lie outside its domain. The CPU raises then, where a GPU would assert."""
    if all(tensor.is_cpu for tensor in inputs):
        return
    first, args, kwargs = replaced(arguments, [copy_of(tensor).cpu() for tensor in inputs])
    kwargs = kwargs | {"device": "cpu"} if kwargs.get("device") else kwargs
    if op.supports_dtype(inputs[0].dtype, "cpu"):
        with contextlib.suppress(NotImplementedError):
            _call(op, form, (first, args, kwargs))


@InScripts.LEFT_OUT
def _why_not_plain(error: Exception) -> str:
    return hole_behind(error) or "a plain tensor refuses its samples too"


@InScripts.LEFT_OUT
def _is_too_sensitive(
    subject: Subject,
    on: Callable[[list[Tensor]], Any],
    inputs: list[Tensor],
    results: tuple[Any, Any],
) -> bool:
    """Whether a change in the last bits of the inputs moves the dense result as far."""
    floats = [t for t in inputs if is_inexact(t)]
    values, wanted = (tensors_in(subject.read_all(result)) for result in results)
    problem = mismatch(values, wanted)
    if not (floats and problem and problem.aspect is Aspect.ELEMENTS):
        return False
    allowed = sensitivity(lambda shaken: subject.read_all(on(shaken)), inputs, wanted)
    return not mismatch(values, wanted, allowed)


@InScripts.LEFT_OUT
def _blamed_operator(op: Any, steps: list[Any]) -> Cause:
    """Operators that are one ATen operator underneath fail for one reason."""
    names = {step.overloadpacket.__name__.rstrip("_") for step in steps if not step.is_view}
    return Cause(Fault.WRONG_OPERATOR, names.pop() if len(names) == 1 else op.name)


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
