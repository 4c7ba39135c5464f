"""One OpInfo against the dense result."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab._torch.dispatch import tensors_in
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.paths import for_coverage
from subclass_lab.cell.signals import (
    Inconclusive,
    Raised,
    Signal,
    Skip,
    expect_none,
    no_dense_result,
    refusal,
    settle,
)
from subclass_lab.cell.thrown import after_its_twin
from subclass_lab.checks.ops import trials
from subclass_lab.checks.ops.trials import Trial, copy_of, instance_like, replaced
from subclass_lab.oracle.calls import flaw_in, on_twins
from subclass_lab.oracle.operators import OperatorTraits, traits_of
from subclass_lab.oracle.tolerance import Computation, magnitude
from subclass_lab.oracle.twins import Comparable, Operand, Repeat, Source, cause_of
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.refusals import is_refused_whatever_the_call
from subclass_lab.subject.traits import require_dense_twin, stands_for_another_tensor
from subclass_lab.vocabulary.causes import Cause, Fault


def expect_dense_results(subject: Subject, op: Any) -> None:
    if isinstance(op, Skip):
        raise op
    require_dense_twin(subject)
    if reason := _traits(op).why_not:
        raise Skip(reason)
    if _traits(op).makes_sparse and stands_for_another_tensor(subject):
        raise Skip("its conversions give the tensor that it stands for, not its own elements")
    tried: list[tuple[Trial, Signal | None]] = []
    for trial in _worth_trying(subject, op, tried):
        is_first = all(isinstance(ending, Skip) for _, ending in tried)
        tried.append((trial, _attempt(subject, op, trial, is_first)))
    settle([(t.form, ending) for t, ending in tried], "it has no sample of such a dtype")


@InScripts.LEFT_OUT
def _worth_trying(
    subject: Subject, op: Any, tried: list[tuple[Trial, Signal | None]]
) -> Iterator[Trial]:
    """``tried`` grows meanwhile. An operator that the class does not know is asked for once."""

    def every() -> Iterator[Trial]:
        yield from trials.trials(subject, op)
        if all(ending for _, ending in tried) or trials.takes_few_shapes(subject):
            yield from trials.fitted_trials(subject, op)
        yield from _for_open_forms(subject, op, tried)

    for trial in every():
        yield trial
        ending, family = tried[-1][1], traits_of(op.aten_name or op.name).family
        if isinstance(ending, Raised) and is_refused_whatever_the_call(
            subject, ending.thrown, family
        ):
            return


@InScripts.LEFT_OUT
def _for_open_forms(
    subject: Subject, op: Any, tried: list[tuple[Trial, Signal | None]]
) -> Iterator[Trial]:
    """More samples for each form in which none could tell. ``tried`` grows meanwhile."""
    doubts = {trial.form: trial for trial, ending in tried if type(ending) is Inconclusive}
    for form, doubtful in doubts.items():
        more = trials.like(subject, op, doubtful)
        while not any(t.form == form and not ending for t, ending in tried):
            if (trial := next(more, None)) is None:
                break
            yield trial


@InScripts.LEFT_OUT
def _traits(op: Any) -> OperatorTraits:
    return traits_of(op.name)


def _call(op: Any, form: str, arguments: Any) -> Any:
    first, args, kwargs = arguments
    seed_torch(0)
    return (trials.forms(op).get(form) or op.op)(first, *args, **kwargs)


def _call_on(op: Any, form: str, arguments: Any, tensors: list[Tensor]) -> Any:
    return _call(op, form, replaced(arguments, tensors))


def _attempt(subject: Subject, op: Any, trial: Trial, is_traced: bool) -> Signal | None:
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
        return no_dense_result(error)
    positions = trial.positions_in(arguments)
    perform = functools.partial(_call_on, op, trial.form, arguments)
    try:
        ours = _instances(subject, trial, arguments)
        before = [copy_of(subject.read(tensor)) for tensor in ours]
        twins = [copy_of(t, trial.strided and n in positions) for n, t in enumerate(before)]
        _try_on_the_cpu(op, trial.form, arguments, before)
        expected = on_twins(perform, twins)
    except Skip as reason:
        return reason
    try:
        with _as_an_ordinary_call(op, before, twins), for_coverage(is_traced):
            got = perform(ours)
        operands = {n: Operand(ours[n], twins[n], before[n]) for n in range(len(ours))}
        repeat = Repeat(functools.partial(_instances, subject, trial, arguments), perform)
        how = _computation(subject, before), (), Source.SAMPLE, repeat
        flaw = flaw_in(subject, Comparable(operands, got, expected, *how))
    except Skip as reason:
        return reason
    except Exception as error:
        may_be_a_slip = isinstance(error, IndexError | AttributeError | ArithmeticError)
        return refusal(error, _call_text(op, trial, arguments, before) if may_be_a_slip else None)
    if flaw:
        what = _call_text(op, trial, arguments, before)
        what += "" if flaw.operand is None else f": tensor {flaw.operand} afterwards"
        cause = cause_of(subject, flaw.problem) or _blamed_operator(op, perform, before)
        expect_none(flaw.problem, what, cause)
    return None


@InScripts.LEFT_OUT
def _call_text(op: Any, trial: Trial, arguments: Any, values: list[Tensor]) -> str:
    instances = [values[position] for position in trial.positions_in(arguments)]
    return _describe(op, trial, replaced(arguments, values), instances)


@InScripts.LEFT_OUT
def _as_an_ordinary_call(op: Any, before: list[Tensor], twins: list[Tensor]) -> Any:
    """Torch may rightly stop a class from resizing an operand, or from reaching past its own."""
    resizes = any(old.shape != new.shape for old, new in zip(before, twins, strict=True))
    return contextlib.nullcontext() if resizes or _traits(op).addresses_memory else after_its_twin()


@InScripts.LEFT_OUT
def _begin(trial: Trial) -> None:
    """A control may get other samples than the subject, so its problems are matched by form."""
    if ledger := current_ledger():
        ledger.program = trial.form


def _instances(subject: Subject, trial: Trial, arguments: Any) -> list[Any]:
    positions = trial.positions_in(arguments)
    return [
        instance_like(subject, copy_of(t, trial.strided)) if index in positions else copy_of(t)
        for index, t in enumerate(tensors_in(arguments))
    ]


@InScripts.LEFT_OUT
def _computation(subject: Subject, inputs: list[Tensor]) -> Computation:
    is_lossy = subject.rounding_error(subject.dtype)
    return Computation(peak=max(map(magnitude, inputs)) if is_lossy else 0.0)


@InScripts.LEFT_OUT
def _try_on_the_cpu(op: Any, form: str, arguments: Any, inputs: list[Tensor]) -> None:
    """Decoded values may lie outside its domain. The CPU raises then, where a GPU would assert."""
    if all(tensor.is_cpu for tensor in inputs):
        return
    first, args, kwargs = replaced(arguments, [copy_of(tensor).cpu() for tensor in inputs])
    kwargs = kwargs | {"device": "cpu"} if kwargs.get("device") else kwargs
    if op.supports_dtype(inputs[0].dtype, "cpu"):
        try:
            _call(op, form, (first, args, kwargs))
        except NotImplementedError:
            return
        except Exception as error:
            raise no_dense_result(error) from None


@InScripts.LEFT_OUT
def _blamed_operator(op: Any, perform: Callable[[Any], Any], inputs: list[Tensor]) -> Cause:
    """Operators that are one ATen operator underneath fail for one reason."""
    twins = list(map(copy_of, inputs))
    with dispatch.Recorder() as recorder:
        perform(twins)
    names = {traits_of(step).family for step in recorder.operators if not step.is_view}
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
