"""A call on instances and on their plain twins, and all that differs afterwards."""

import enum
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Inconclusive, Repeated, expect_none, gathered, may_refuse
from subclass_lab.cell.thrown import Thrown
from subclass_lab.oracle.encodings import encoded_mismatch, plain_mismatch
from subclass_lab.oracle.tolerance import ONE_STEP, Computation, is_declared, magnitude, tolerance
from subclass_lab.oracle.values import Mismatch, mismatch
from subclass_lab.snapshot.geometry import is_packed
from subclass_lab.subject.fidelity import factory_is_off
from subclass_lab.subject.inference import (
    ADDITION,
    COPYING,
    identical,
    is_inexact,
    relative_error,
    working_readers,
)
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.replicas import replica
from subclass_lab.subject.traits import lost_write_cause
from subclass_lab.vocabulary.causes import Aspect, Cause, Fault

_ENOUGH = 64  # elements, so that stochastic rounding would have moved one
_NEARER = 0.8


def twin_of(subject: Subject, instance: Tensor) -> Tensor:
    """A plain tensor with the instance's value, and its strides where those leave no gaps."""
    return strided_like(subject.read(instance), instance)


@script_form_of(twin_of)
def _twin_of(subject: Subject, instance: Tensor) -> Tensor:
    value = subject.read(instance)
    return value if instance.is_contiguous() else strided_like(value, instance)


def strided_like(value: Tensor, instance: Tensor) -> Tensor:
    if value.shape != instance.shape or not is_packed(instance):
        return value.contiguous()
    if value.stride() == instance.stride():
        return value
    return torch.empty_strided(
        value.shape, instance.stride(), dtype=value.dtype, device=value.device
    ).copy_(value)


class Operand(NamedTuple):
    """A variable after a step: on the subject's side, on the plain side, and its earlier value."""

    ours: Any
    twin: Tensor
    before: Any = None


class Repeat(NamedTuple):
    """How to make a call again: its operands as they were, and the call on such a list."""

    operands: Callable[[], list[Any]]
    perform: Callable[[list[Any]], Any]


class Source(enum.Enum):
    """Whose operands a call had. The less the lab chose, the more may excuse a difference."""

    LAB = "the lab chose them so that a right result is well defined"
    SAMPLE = "new instances of someone else's values, which may be ill-conditioned"
    PROGRAM = "a running program's, which may also be views, or hold what earlier writes left"


class Comparable(NamedTuple):
    """A call that has been made on both sides.

    Attributes:
        trained: the operands whose gradients are compared too.
        operator: what was called, if that is one operator or function.
    """

    operands: Mapping[Any, Operand]
    got: Any = None
    expected: Any = None
    computation: Computation = ONE_STEP
    trained: Collection[Any] = ()
    source: Source = Source.LAB
    repeat: Repeat | None = None
    operator: Any = None


class Flaw(NamedTuple):
    """``operand`` is None for the call's result."""

    problem: Mismatch
    operand: Any = None
    is_gradient: bool = False

    @property
    def is_mild(self) -> bool:
        return self.problem.aspect is Aspect.PRECISION


def differences(subject: Subject, call: Comparable) -> list[Flaw]:
    """In the operands, then in the result, then in the gradients."""
    found = []
    for name, operand in call.operands.items():
        if problem := _problem_in(subject, operand, call.computation):
            found.append(Flaw(problem, name))
    if problem := difference(subject, call.got, call.expected, call.computation):
        found.append(Flaw(problem))
    for name in call.trained:
        grads = call.operands[name].ours.grad, call.operands[name].twin.grad
        if problem := gradient_problem(subject, *grads, call.computation):
            found.append(Flaw(problem, name, True))
    return found


def _problem_in(subject: Subject, operand: Operand, computation: Computation) -> Mismatch | None:
    ours, twin, before = operand.ours, operand.twin.detach(), operand.before
    try:
        value = subject.read(ours)
    except Exception as error:
        return _unreadable(error, "it can no longer be read")
    if identical(value, twin) and ours.shape == twin.shape:
        return None
    if before is not None and (problem := lost_write(subject, before, value, twin, ours)):
        return problem
    return _difference(subject, ours, value, twin.to_dense(), computation)


@InScripts.LEFT_OUT
def _is_beyond_the_reader(subject: Subject, result: Any) -> bool:
    """It has no values, or the lab only chose a way to read it that suits other instances."""
    instances = [x for x in dispatch.tensors_in(result) if isinstance(x, subject.cls)]

    def needs_another_way(x: Tensor) -> bool:
        parts = (part for _, part in snapshot.walk(x) if isinstance(part, Tensor))
        return any(part.layout is not torch.strided for part in parts) or any(working_readers(x))

    is_the_labs = subject.reader_name in (COPYING, ADDITION)
    return all(x.is_meta or (is_the_labs and needs_another_way(x)) for x in instances)


@InScripts.LEFT_OUT
def _unreadable(error: Exception, what: str) -> Mismatch:
    thrown = Thrown.of(error)
    return Mismatch(Aspect.UNREADABLE, f"{what}: {thrown}", None, thrown)


def lost_write(
    subject: Subject, before: Tensor, after: Tensor, due: Tensor, written: Tensor
) -> Mismatch | None:
    """However lossy a class is, a write must change something if its format could get nearer."""
    if not mismatch(before, due) or not identical(after, before):
        return None
    is_small = relative_error(before, due) <= 2 * subject.rounding_error(before.dtype)
    if is_small and not _could_get_nearer(subject, written, before, due):
        return None
    return Mismatch(Aspect.LOST_WRITE, "the write was silently lost")


def _could_get_nearer(subject: Subject, written: Tensor, before: Tensor, due: Tensor) -> bool:
    with may_refuse(), probing(), torch.no_grad():
        if due.numel() >= _ENOUGH and isinstance(written, subject.cls):
            own = subject.read(replica(written).copy_(due))
            return bool((own - due).float().norm() < _NEARER * (before - due).float().norm())
    return False


def gradient_problem(
    subject: Subject, got: Tensor | None, expected: Tensor | None, computation: Computation
) -> Mismatch | None:
    if got is not None and expected is not None:
        terms = [expected, *computation.terms]
        return difference(subject, got, expected, computation._replace(terms=terms))
    # No gradient and a zero one train alike.
    if expected is not None and subject.read(expected).any():
        return Mismatch(Aspect.NO_GRADIENT, "expected a gradient, got None")
    if got is not None and subject.read(got).any():
        return Mismatch(Aspect.EXTRA_GRADIENT, "expected None, got a gradient")
    return None


def difference(
    subject: Subject, got: Any, expected: Any, computation: Computation = ONE_STEP
) -> Mismatch | None:
    """How a result of the subject differs from that of the plain twins."""
    if type(expected).__module__ == "torch.return_types":
        for field in type(expected).__match_args__:
            if not hasattr(got, field):
                text = f"expected a result with .{field}, got a {type(got).__name__}"
                return Mismatch(Aspect.NAMES, text)
    wanted = subject.read_all(expected)
    try:
        values = subject.read_all(got)
    except Exception as error:
        if _is_beyond_the_reader(subject, got):
            raise
        return _unreadable(error, "its result cannot be read")
    return _difference(subject, got, values, wanted, computation)


def _difference(
    subject: Subject, got: Any, values: Any, wanted: Any, computation: Computation
) -> Mismatch | None:
    for tensor, value in zip(dispatch.leaves_of(got), dispatch.leaves_of(values), strict=True):
        is_packed_by_design = subject.misreports and isinstance(tensor, subject.cls)
        if isinstance(tensor, Tensor) and not (tensor.is_nested or is_packed_by_design):
            reported, held = (f"{t.dtype} {tuple(t.shape)}" for t in (tensor, value))
            if reported != held:
                return Mismatch(Aspect.MISREPORTED, f"it reports {reported} but holds {held}")
    if not mismatch(values, wanted):
        return None
    leaves = [dispatch.leaves_of(tree) for tree in (got, values, wanted)]
    if len(leaves[1]) != len(leaves[2]):
        return mismatch(values, wanted)
    triples = zip(*leaves, strict=True)
    imprecise = None
    for one, value, due in triples:
        problem = _leaf_mismatch(subject, one, value, due, computation)
        if problem and problem.aspect is not Aspect.PRECISION:
            return problem
        imprecise = imprecise or problem
    return imprecise


def _leaf_mismatch(
    subject: Subject, got: Any, value: Any, due: Any, computation: Computation
) -> Mismatch | None:
    if not mismatch(value, due):
        return None
    problem = mismatch(value, due, tolerance(subject, computation))
    if problem and problem.aspect not in (Aspect.ELEMENTS, Aspect.NON_FINITE):
        return problem
    value, due = torch.as_tensor(value), torch.as_tensor(due)
    if problem is None:
        if (
            is_declared(subject)
            and is_inexact(due)
            and 0 < magnitude(due) < 2 * magnitude(value - due)
        ):
            raise Inconclusive("its declared tolerance is over half of the result")
        return None
    if not is_inexact(due):
        return problem
    if subject.misreports:  # its bytes are copied as they are, and never encoded again
        return problem
    is_encoded = isinstance(got, subject.cls) or computation.encodings
    if is_encoded and factory_is_off(subject):
        raise Repeated(Fault.FACTORY_IS_OFF)  # its error is no measure of what rounding does
    if is_encoded and subject.rounding_error(due.dtype):
        return encoded_mismatch(subject, value, due, problem, computation)
    return plain_mismatch(subject, value, due, problem)


def expect_agreement(
    subject: Subject,
    got: Any,
    expected: Any,
    what: str,
    cause: Cause | Fault | None = None,
    computation: Computation = ONE_STEP,
) -> None:
    with gathered(what):
        expect_none(difference(subject, got, expected, computation), what, cause)


def cause_of(subject: Subject, problem: Mismatch) -> Fault | None:
    """The mistake, where the kind of difference alone tells it."""
    if problem.aspect is Aspect.LOST_WRITE:
        return lost_write_cause(subject)
    return {Aspect.NO_GRADIENT: Fault.GRAPH_CUT, Aspect.NAMES: Fault.NAMES_LOST}.get(problem.aspect)
