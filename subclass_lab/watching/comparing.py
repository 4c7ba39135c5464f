"""What is asked of the oracle about one call of a user's program. It sees copies only."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import may_refuse
from subclass_lab.oracle import calls
from subclass_lab.oracle.encodings import nearest_rounding
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import Operand, Repeat, Source, difference
from subclass_lab.oracle.values import Mismatch, mismatch
from subclass_lab.snapshot.sharing import is_a_copy
from subclass_lab.subject import inference
from subclass_lab.subject.replicas import replica
from subclass_lab.vocabulary.causes import Aspect
from subclass_lab.watching.traces import Read, Trace, for_reading, subject_for, twins_for


class Sighting(NamedTuple):
    """A flaw, and how a script shows it.

    Attributes:
        operand: a position among the call's tensors, or None for its result.
        is_shared: the result shares that operand's memory.
        output: the position among several results.
    """

    problem: Mismatch
    operand: int | None = None
    is_written: bool = False
    is_gradient: bool = False
    is_through_a_view: bool = False
    is_shared: bool = False
    output: int | None = None

    @property
    def is_mild(self) -> bool:
        return self.problem.aspect is Aspect.PRECISION


def flaw_in(trace: Trace, twins: list[Tensor], expected: Any, read: Read) -> Sighting | None:
    """``twins`` have been through the call, and gave ``expected``. Raises Skip."""
    after = dict(enumerate(map(Operand, dispatch.tensors_in(trace.after), twins)))
    call = calls.of_an_operator(trace.func, after, trace.result, expected)
    pairs = (
        [one[:2] for one in after.values()],
        list(itertools.zip_longest(call.got, call.expected)),
    )
    apart = [[n for n, pair in enumerate(some) if not _holds(*pair, read)] for some in pairs]
    if not any(apart):  # as in nearly every call, which then needs no subject to be built
        return None

    def originals() -> list[Tensor]:
        return dispatch.tensors_in(replica(trace.before))

    def perform(tensors: list[Tensor]) -> Any:
        operands = dict(enumerate(map(Operand, tensors, tensors)))
        result = trace.perform(tensors)
        return calls.of_an_operator(trace.func, operands, result, result).expected

    earlier = dispatch.tensors_in(for_reading(trace.before))
    for n, x in enumerate(earlier):
        is_as_it_was = type(x) is Tensor and x.layout is torch.strided  # and is only ever read
        after[n] = after[n]._replace(before=x if is_as_it_was else read(x))
    call = calls.of_an_operator(trace.func, after, trace.result, expected)
    call = call._replace(source=Source.PROGRAM, repeat=Repeat(originals, perform))
    suspects = [earlier[n] for n in apart[0]] + [pairs[1][n][0] for n in apart[1]]
    subject = subject_for(trace, suspects)
    if not (flaw := calls.flaw_in(subject, call)):
        return None
    if flaw.operand is None:
        is_one_of_several = len(call.got) == len(call.expected) > 1
        return Sighting(flaw.problem, output=apart[1][0] if is_one_of_several else None)
    problem, (_, twin, before) = flaw.problem, after[flaw.operand]
    if problem.aspect is Aspect.LOST_WRITE:  # so that its script passes once the write lands
        problem = dataclasses.replace(problem, allowed=nearest_rounding(subject, twin))
    return Sighting(problem, flaw.operand, not inference.identical(before, twin))


def _holds(ours: Any, due: Any, read: Read) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(due, Tensor)):
        return not (isinstance(ours, Tensor) or isinstance(due, Tensor)) and ours == due
    is_described = (ours.shape, ours.dtype) == (due.shape, due.dtype)
    is_plain = type(ours) is Tensor and ours.layout is torch.strided
    return is_described and not mismatch(ours if is_plain else read(ours), due.to_dense())


def flaw_in_gradients(trace: Trace, trained: list[bool], read: Read) -> Sighting | None:
    """For a handler above autograd, whose backward pass is its own work."""
    gradients = []
    for arguments in (twins_for(trace.before, read), replica(trace.before)):
        tensors = dispatch.tensors_in(arguments)
        leaves = {n: x.requires_grad_() for n, x in enumerate(tensors) if trained[n]}
        with torch.enable_grad(), may_refuse():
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
            return Sighting(Mismatch(Aspect.NO_GRADIENT, "it gets none"), n, is_gradient=True)
        if problem := difference(subject_for(trace, got), got, due, Computation([due])):
            return Sighting(problem, n, is_gradient=True)
    return None


def flaw_in_the_view(trace: Trace, writer: Any, read: Read) -> Sighting | None:
    """Make the view again, on copies, and see whether a write to it gets to its base."""
    args, kwargs = replica(trace.before)
    before = read(args[0])
    views = dispatch.tensors_in(trace.func(*args, **kwargs))
    views[0].mul_(2).add_(1)
    if not (views[0].numel() and inference.identical(read(args[0]), before)):
        return None
    text = f"its view is a copy, so the write of {dispatch.name_of_operator(writer)} is lost"
    allowed = nearest_rounding(subject_for(trace, args[0]), 4 * before.abs() + 2)  # two writes
    return Sighting(
        Mismatch(Aspect.LOST_WRITE, text, allowed=allowed), 0, True, is_through_a_view=True
    )


def flaw_in_the_memory(
    trace: Trace, twins: list[Tensor], expected: Any, read: Read
) -> Sighting | None:
    """Whether a write to an operand gets to a result, which for plain tensors is a copy."""
    results, operands = dispatch.tensors_in(trace.result), dispatch.tensors_in(trace.after)
    for (n, x), result in itertools.product(enumerate(operands), results):
        if not (isinstance(x, trace.cls) and result.numel()) or is_a_copy(result, x):
            continue
        if snapshot.shared_memory(dispatch.tensors_in(expected), twins):
            return None
        with may_refuse():
            operand, copy = replica((x, result))
            operand.mul_(2).add_(1)
            if not inference.identical(read(copy), read(result)):
                text = "it shares an operand's memory, so a later write to one changes the other"
                return Sighting(Mismatch(Aspect.ELEMENTS, text), n, is_shared=True)
    return None
