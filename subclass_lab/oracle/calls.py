"""One call of a user's program, against the same call on dense twins. It sees copies only."""

import contextlib
import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._causes import Aspect
from subclass_lab._signals import Skip
from subclass_lab._torch import dispatch, operators, randomness
from subclass_lab.oracle import allowances
from subclass_lab.oracle.encodings import nearest_rounding
from subclass_lab.oracle.operators import is_a_copy
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.traces import Arguments, Read, Trace, subject_for, twins_for
from subclass_lab.oracle.twins import Operand, difference, disagreements
from subclass_lab.oracle.values import Mismatch, mismatch
from subclass_lab.subject import inference
from subclass_lab.subject.replicas import replica


class Flaw(NamedTuple):
    """``operand`` is a position among the call's tensors, and None for its result."""

    problem: Mismatch
    operand: int | None = None
    is_written: bool = False
    is_gradient: bool = False
    is_through_a_view: bool = False
    is_shared: bool = False  # the result shares this operand's memory
    output: int | None = None  # its position among several results

    @property
    def is_mild(self) -> bool:
        return self.problem.aspect is Aspect.PRECISION


def on_twins(func: Any, twins: Arguments) -> Any:
    with randomness.restoring():
        state = randomness.state()
        try:
            result = func(*twins[0], **twins[1])
        except Exception:
            raise Skip("plain tensors refuse this call") from None
        if state != randomness.state():
            raise Skip("it draws random numbers")
    return result


def flaw_in(trace: Trace, twins: Arguments, expected: Any, read: Read) -> Flaw | None:
    """``twins`` have been through the call, and gave ``expected``. Raises Skip."""
    now = list(zip(*map(dispatch.tensors_in, (trace.after, twins)), strict=True))
    result, expected = _comparable(trace, expected, dispatch.tensors_in(twins))
    apart = [n for n, (ours, twin) in enumerate(now) if not _holds(ours, twin, read)]
    pairs = list(zip(dispatch.leaves_of(result), dispatch.leaves_of(expected), strict=False))
    is_complete = len(dispatch.leaves_of(result)) == len(dispatch.leaves_of(expected))
    if not apart and is_complete and all(_holds(*pair, read) for pair in pairs):
        return None

    trace = trace._replace(before=replica(trace.before))  # reading may fill a cache
    operands = [(x, *pair) for x, pair in zip(dispatch.tensors_in(trace.before), now, strict=True)]
    earlier = [read(before) for before, _, _ in operands]
    written = [n for n, one in enumerate(operands) if not inference.identical(earlier[n], one[2])]
    # Twins share no memory, so they cannot tell what an alias of a written operand should hold.
    aliases = {
        n
        for n in apart
        for target in written
        if operands[n][0] is not operands[target][0]
        and snapshot.shared_memory(operands[n][0], operands[target][0])
    }
    if aliases & set(written):
        raise Skip("it writes to operands that share memory")
    flaws = []
    for n in (n for n in apart if n not in aliases):
        before, ours, twin = operands[n]
        if problem := _problem_in_operand(
            trace, n, before, Operand(ours, twin, earlier[n]), earlier
        ):
            flaws.append(Flaw(problem, n, n in written))
    for index, (got, due) in enumerate(pairs if is_complete else [(result, expected)]):
        is_same = is_complete and _holds(got, due, read)
        if not is_same:
            problem = difference(subject_for(trace, got), got, due, Computation(earlier))
            output = index if is_complete and len(pairs) > 1 else None
            flaws += [Flaw(problem, output=output)] if problem else []
    flaw = min(flaws, key=lambda one: one.is_mild, default=None)
    if flaw and flaw.problem.aspect in (Aspect.ELEMENTS, Aspect.PRECISION, Aspect.NON_FINITE):
        got = result if flaw.operand is None else operands[flaw.operand][1]
        if allowances.is_within_noise(trace, flaw.operand, dispatch.map_tensors(read, got), read):
            return None
    is_gross = flaw and flaw.operand is None and flaw.problem.aspect is Aspect.ELEMENTS
    if flaw and is_gross and allowances.is_as_if_it_rounded_its_inputs(trace, expected, read):
        text = f"{flaw.problem}, as if it had rounded its plain operands too"
        return Flaw(dataclasses.replace(flaw.problem, aspect=Aspect.PRECISION, text=text))
    return flaw


def _problem_in_operand(
    trace: Trace, n: int, before: Tensor, operand: Operand, earlier: list[Tensor]
) -> Mismatch | None:
    subject = subject_for(trace, before)
    found = next(disagreements(subject, {"x": operand}, computation=Computation(earlier)), None)
    problem = found.problem if found else None
    if not (isinstance(before, subject.cls) and subject.rounding_error(subject.dtype)):
        return problem
    if problem is None and allowances.stands_still(subject, operand):
        problem = Mismatch(Aspect.LOST_WRITE, "the write was silently lost")
    if problem is None or allowances.is_carried_over(trace, n, subject, operand):
        return None
    allowances.require_no_shared_scale(subject, before, operand.ours, operand.twin)
    if problem.aspect is Aspect.LOST_WRITE:  # so that its script passes once the write lands
        return dataclasses.replace(problem, allowed=nearest_rounding(subject, operand.twin))
    return problem


def _comparable(trace: Trace, expected: Any, twins: list[Tensor]) -> tuple[Any, Any]:
    """Nothing, where the result is an operand or no number."""
    result = trace.result
    if operators.returns_a_workspace(trace.func):
        result, expected = dispatch.map_tensors(
            lambda x: None if x.dtype is torch.uint8 else x, (result, expected)
        )
    leaves = dispatch.leaves_of(expected)
    is_numeric = all(isinstance(one, Tensor | int | float | complex | None) for one in leaves)
    is_operand = any(expected is twin for twin in twins)
    return (result, expected) if is_numeric and not is_operand else (None, None)


def _holds(ours: Any, due: Any, read: Read) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(due, Tensor)):
        return not (isinstance(ours, Tensor) or isinstance(due, Tensor)) and ours == due
    is_described = (ours.shape, ours.dtype) == (due.shape, due.dtype)
    return is_described and not mismatch(read(ours), due.to_dense())


def flaw_in_gradients(trace: Trace, trained: list[bool], read: Read) -> Flaw | None:
    """For a handler above autograd, whose backward pass is its own work."""
    gradients = []
    for arguments in (twins_for(trace.before, read), replica(trace.before)):
        tensors = dispatch.tensors_in(arguments)
        leaves = {n: x.requires_grad_() for n, x in enumerate(tensors) if trained[n]}
        with torch.enable_grad(), contextlib.suppress(Exception):
            results = dispatch.tensors_in(trace.func(*arguments[0], **arguments[1]))
            results = [x for x in results if x.requires_grad]
            weights = [inference.dense_values(x.shape, x.dtype, 0).to(x.device) for x in results]
            found = torch.autograd.grad(results, list(leaves.values()), weights, allow_unused=True)
            gradients.append(dict(zip(leaves, found, strict=True)))
    if len(gradients) < 2:
        return None
    for n, due in gradients[0].items():
        got = gradients[1][n]
        if due is None or (got is None and not due.any()) or _holds(got, due, read):
            continue
        if got is None:
            return Flaw(Mismatch(Aspect.NO_GRADIENT, "it gets none"), n, is_gradient=True)
        if problem := difference(subject_for(trace, got), got, due, Computation([due])):
            return Flaw(problem, n, is_gradient=True)
    return None


def flaw_in_the_view(trace: Trace, writer: Any, read: Read) -> Flaw | None:
    """Make the view again, on copies, and see whether a write to it gets to its base."""
    args, kwargs = replica(trace.before)
    before = read(args[0])
    views = dispatch.tensors_in(trace.func(*args, **kwargs))
    views[0].mul_(2).add_(1)
    if not (views[0].numel() and inference.identical(read(args[0]), before)):
        return None
    text = f"its view is a copy, so the write of {dispatch.name_of_operator(writer)} is lost"
    allowed = nearest_rounding(subject_for(trace, args[0]), 4 * before.abs() + 2)  # two writes
    return Flaw(Mismatch(Aspect.LOST_WRITE, text, allowed=allowed), 0, True, is_through_a_view=True)


def flaw_in_the_memory(trace: Trace, twins: Arguments, expected: Any, read: Read) -> Flaw | None:
    """Whether a write to an operand gets to a result, which for plain tensors is a copy."""
    results, operands = dispatch.tensors_in(trace.result), dispatch.tensors_in(trace.after)
    for (n, x), result in itertools.product(enumerate(operands), results):
        if not (isinstance(x, trace.cls) and result.numel()) or is_a_copy(result, x):
            continue
        if snapshot.shared_memory(dispatch.tensors_in(expected), dispatch.tensors_in(twins)):
            return None
        with contextlib.suppress(Exception):
            operand, copy = replica((x, result))
            operand.mul_(2).add_(1)
            if not inference.identical(read(copy), read(result)):
                text = "it shares an operand's memory, so a later write to one changes the other"
                return Flaw(Mismatch(Aspect.ELEMENTS, text), n, is_shared=True)
    return None
