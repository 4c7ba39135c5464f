"""What must agree between the instances and their twins after a step."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, shell
from subclass_lab.cell.signals import Signal, Skip
from subclass_lab.fuzz.program import Program, Step, Topic
from subclass_lab.oracle.calls import flaw_in
from subclass_lab.oracle.tolerance import NO_TOLERANCE, Computation, Tolerance
from subclass_lab.oracle.twins import Comparable, Flaw, Operand
from subclass_lab.snapshot import Snapshot, diff, is_under
from subclass_lab.subject import traits
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import Aspect, Cause, Fault
from subclass_lab.vocabulary.outcomes import Outcome, Symptom

Vars = dict[str, Any]


@dataclass(eq=False)
class Diverged(Signal):
    """``expression`` is ``got`` for the instances, and ``expected`` for the twins."""

    topic: Topic
    expression: str
    problem: object
    got: Any
    expected: Any
    allowed: Tolerance = NO_TOLERANCE

    def __str__(self) -> str:
        return f"{self.expression}: {self.problem}"

    def outcome(self, program: Program) -> Outcome:
        return Outcome(
            "wrong",
            str(self),
            Cause(Fault.CHECK, self.topic),
            symptom=Symptom((self.topic,)),
            step=len(program),
        )


class Before(NamedTuple):
    strides_agreed: bool
    largest: float
    state: Snapshot | None


def size_of(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max()) if tensor.dtype is not torch.bool else 1.0


def _strides(tensor: Tensor) -> list[int]:
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def same_strides(tensor: Tensor, twin: Tensor) -> bool:
    try:
        return _strides(tensor) == _strides(twin)
    except Exception:
        return False  # a format with no strides


def note(subject: Subject, step: Step, ours: Vars, twins: Vars) -> Before:
    operand = ours[step.a]
    is_copied = step.family == "round_trip" and type(operand) is subject.cls
    return Before(
        step.family in ("view", "in_place_view") and same_strides(operand, twins[step.a]),
        max(size_of(twins[name]) for name in step.operands),
        subject.snapshot(operand) if is_copied else None,
    )


def compare(subject: Subject, step: Step, ours: Vars, twins: Vars, before: Before) -> None:
    """Raises Diverged. Any other error means that the class cannot read its own result."""
    changed = step.target or step.a
    names = list(dict.fromkeys([changed, *twins]))
    for name in names:
        tensor, twin = ours[name], twins[name]
        _expect_equal(Topic.VALUES, f"torch.is_tensor({name})", isinstance(tensor, Tensor), True)
        _expect_equal(Topic.GEOMETRY, f"{name}.shape", tensor.shape, twin.shape)
        _expect_equal(Topic.GEOMETRY, f"{name}.dtype", tensor.dtype, twin.dtype)
        if subject.trains or type(tensor) is Tensor:
            needs = tensor.requires_grad, twin.requires_grad
            _expect_equal(Topic.GRADIENTS, f"{name}.requires_grad", *needs)
    trained = [name for name in names if twins[name].is_leaf and twins[name].requires_grad]
    computation = _computation(subject, step, twins, before)
    # One at a time, so that a variable which cannot be judged hides no other.
    for name in names:
        operand = Operand(ours[name], twins[name])
        got, due = (operand.ours, operand.twin.detach()) if name == step.target else (None, None)
        operands = {name: operand} if name in trained or name != step.target else {}
        call = Comparable(operands, got, due, computation, [name] if name in trained else [])
        with contextlib.suppress(Skip):
            if (flaw := flaw_in(subject, call)) and not flaw.is_mild:  # which `check` warns of
                raise _divergence(subject, name, operand, flaw)
    _compare_layout(subject, step, ours, twins, before)
    if before.state and type(ours[changed]) is subject.cls:
        _compare_state(subject, step, ours, before.state)
    follow_rounding(subject, ours, twins)
    for name in trained:
        if ours[name].grad is not None and twins[name].grad is not None:
            _overwrite(twins[name].grad, subject.read(ours[name].grad))


def _divergence(subject: Subject, name: str, operand: Operand, flaw: Flaw) -> Diverged:
    problem, got = flaw.problem, operand.ours
    due: Any = operand.twin
    if problem.aspect is Aspect.UNREADABLE:
        return Diverged(Topic.VALUES, name, problem, due.detach(), due.detach())
    topic = Topic.VALUES
    if flaw.is_gradient:
        topic, name, got, due = Topic.GRADIENTS, f"{name}.grad", got.grad, due.grad
    if got is None or due is None:
        return Diverged(topic, f"{name} is None", problem, got is None, due is None)
    return Diverged(topic, name, problem, subject.read(got), due.detach(), problem.allowed)


def _expect_equal(topic: Topic, expression: str, got: Any, expected: Any) -> None:
    if got != expected:
        raise Diverged(topic, expression, f"expected {expected}, got {got}", got, expected)


def _compare_layout(subject: Subject, step: Step, ours: Vars, twins: Vars, before: Before) -> None:
    changed = step.target or step.a
    result, operand = ours[changed], ours[step.a]
    if not subject.info.views or type(result) is not type(operand):
        return  # a plain view of an inner tensor has that tensor's strides and storage
    is_alias = dispatch.share_storage(twins[changed], twins[step.a])
    if is_alias and before.strides_agreed and not same_strides(result, twins[changed]):
        strides = result.stride(), twins[changed].stride()
        _expect_equal(Topic.GEOMETRY, f"{changed}.stride()", *strides)
    # A shallow copy of a wrapper is a new shell; the values show whether writes pass.
    if step.family != "round_trip" and shell.kind_of(result) is not shell.ShellKind.COMPOUND:
        expression = f"share_storage({changed}, {step.a})"
        _expect_equal(Topic.ALIASING, expression, dispatch.share_storage(result, operand), is_alias)


def _compare_state(subject: Subject, step: Step, ours: Vars, state: Snapshot) -> None:
    """A round trip keeps the attributes that a fresh instance has."""
    for change in diff(state, subject.snapshot(ours[step.new])):
        is_lost = change.aspect in (Aspect.MISSING, Aspect.VALUE) and subject.fresh.has(change.path)
        if is_lost and not is_under(change.path, traits.changed_by_reading(subject)):
            raise Diverged(Topic.STATE, step.new, str(change), change.path, ours[step.a])


def _computation(subject: Subject, step: Step, twins: Vars, before: Before) -> Computation:
    """Sums cancel and formats share a scale, so the largest number in play sets the error."""
    largest = max(1.0, before.largest, *map(size_of, twins.values()))
    term = largest**2 if step.family in ("matmul", "backward") else largest
    names = twins if step.family == "backward" else [step.target or step.a, *step.operands]
    involved = [twins[name] for name in names]
    dtypes = {tensor.dtype for tensor in involved if tensor.is_floating_point()}
    # Such a step is several operators, and a class that keeps its type encodes between them.
    is_composite = (
        step.family in ("backward", "indexing", "matmul") and subject.info.closed_under_ops
    )
    terms = [torch.tensor(term, dtype=dtype) for dtype in dtypes]
    return Computation(terms, largest, 2 * is_composite)


def follow_rounding(subject: Subject, ours: Vars, twins: Vars) -> None:
    for name, tensor in ours.items():
        _overwrite(twins[name], subject.read(tensor))


def _overwrite(twin: Tensor, value: Tensor) -> None:
    """Give the twin the rounded value, so that errors do not add up over the steps."""
    with contextlib.suppress(RuntimeError), torch.inference_mode(twin.is_inference()):
        twin.data.copy_(value)  # an expanded tensor raises, but its base gets the value
