"""Compare all that a step leaves on instances with what it leaves on their plain twins."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._causes import Aspect, Cause, Fault
from subclass_lab._script_forms import script_form_of
from subclass_lab._signals import Signal, Thrown, expect_none
from subclass_lab._torch import dispatch
from subclass_lab.oracle.encodings import encoded_mismatch, plain_mismatch
from subclass_lab.oracle.tolerance import ONE_STEP, Computation, tolerance
from subclass_lab.oracle.values import Mismatch, mismatch
from subclass_lab.snapshot.geometry import is_packed
from subclass_lab.subject.inference import identical, is_inexact, relative_error
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import lost_write_cause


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
    return torch.empty_strided(
        value.shape, instance.stride(), dtype=value.dtype, device=value.device
    ).copy_(value)


class Operand(NamedTuple):
    """A variable after a step: on the subject's side, on the plain side, and its earlier value."""

    ours: Any
    twin: Tensor
    before: Tensor | None = None


class Disagreement(NamedTuple):
    """``operand`` is None for the step's result."""

    operand: str | None
    problem: Mismatch
    is_gradient: bool = False


def disagreements(
    subject: Subject,
    operands: Mapping[str, Operand],
    got: Any = None,
    expected: Any = None,
    computation: Computation = ONE_STEP,
    gradients: Collection[str] = (),
) -> Iterator[Disagreement]:
    """In the operands, then in the result, then in the gradients of the named operands."""
    for name, operand in operands.items():
        if problem := _problem_in(subject, operand, computation):
            yield Disagreement(name, problem)
    if problem := difference(subject, got, expected, computation):
        yield Disagreement(None, problem)
    for name in gradients:
        grads = operands[name].ours.grad, operands[name].twin.grad
        if problem := gradient_problem(subject, *grads, computation):
            yield Disagreement(name, problem, True)


def _problem_in(subject: Subject, operand: Operand, computation: Computation) -> Mismatch | None:
    ours, twin, before = operand.ours, operand.twin.detach(), operand.before
    try:
        value = subject.read(ours)
    except Signal:
        raise
    except Exception as error:
        return unreadable(error)
    if identical(value, twin) and ours.shape == twin.shape:
        return None
    if before is not None and (problem := lost_write(subject, before, value, twin)):
        return problem
    return difference(subject, ours, twin, computation)


def unreadable(error: Exception) -> Mismatch:
    thrown = Thrown.of(error)
    return Mismatch(Aspect.UNREADABLE, f"it can no longer be read: {thrown}", None, thrown)


def lost_write(subject: Subject, before: Tensor, after: Tensor, due: Tensor) -> Mismatch | None:
    """However lossy a class is, a write well above its resolution must change something."""
    if not mismatch(before, due) or not identical(after, before):
        return None
    if relative_error(before, due) <= 2 * subject.rounding_error(before.dtype):
        return None
    return Mismatch(Aspect.LOST_WRITE, "the write was silently lost")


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
    values, wanted = subject.read_all(got), subject.read_all(expected)
    for tensor, value in zip(dispatch.leaves_of(got), dispatch.leaves_of(values), strict=True):
        if isinstance(tensor, Tensor) and not tensor.is_nested:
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
    if problem is None or problem.aspect not in (Aspect.ELEMENTS, Aspect.NON_FINITE):
        return problem
    value, due = torch.as_tensor(value), torch.as_tensor(due)
    if not is_inexact(due):
        return problem
    is_encoded = isinstance(got, subject.cls) or computation.encodings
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
    expect_none(difference(subject, got, expected, computation), what, cause)


def cause_of(subject: Subject, problem: Mismatch) -> Fault | None:
    """The mistake, where the kind of difference alone tells it."""
    if problem.aspect is Aspect.LOST_WRITE:
        return lost_write_cause(subject)
    return {Aspect.NO_GRADIENT: Fault.GRAPH_CUT, Aspect.NAMES: Fault.NAMES_LOST}.get(problem.aspect)
