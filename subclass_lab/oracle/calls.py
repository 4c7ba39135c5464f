"""One call of a user's program, against the same call on dense twins. It sees copies only."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._causes import Aspect
from subclass_lab._signals import Skip
from subclass_lab._torch import dispatch, modes, randomness
from subclass_lab.oracle.encodings import is_like_noise
from subclass_lab.oracle.tolerance import Computation, is_declared, magnitude, sensitivity
from subclass_lab.oracle.twins import Operand, difference, disagreements, strided_like
from subclass_lab.oracle.values import Mismatch, mismatch
from subclass_lab.subject import inference, traits
from subclass_lab.subject.building import build_subject
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.replicas import replica
from subclass_lab.subject.specimen import Specimen

Arguments = tuple[Any, dict[str, Any]]
Read = Callable[[Tensor], Tensor]


class Trace(NamedTuple):
    """A call's arguments before and after it, and its result."""

    cls: type[Tensor]
    func: Any
    before: Arguments
    after: Arguments
    result: Any


class Flaw(NamedTuple):
    """``operand`` is a position among the call's tensors, and None for its result."""

    problem: Mismatch
    operand: int | None = None
    is_written: bool = False
    is_gradient: bool = False
    is_through_a_view: bool = False

    @property
    def is_mild(self) -> bool:
        return self.problem.aspect is Aspect.PRECISION


def twins_for(arguments: Arguments, read: Read) -> Arguments:
    twin_of = functools.cache(lambda key: strided_like(read(tensors[key]), tensors[key]))
    tensors = {id(x): x for x in dispatch.tensors_in(arguments)}
    return dispatch.map_tensors(lambda x: twin_of(id(x)), arguments)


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
    result, expected = _comparable(trace.result, expected, dispatch.tensors_in(twins))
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
        subject = _subject_for(trace, before)
        operand = {"x": Operand(ours, twin, earlier[n])}
        for found in disagreements(subject, operand, computation=Computation(earlier)):
            _require_no_shared_scale(subject, before, ours, twin)
            flaws.append(Flaw(found.problem, n, n in written))
    for got, due in pairs if is_complete else [(result, expected)]:
        is_same = is_complete and _holds(got, due, read)
        if not is_same:
            problem = difference(_subject_for(trace, got), got, due, Computation(earlier))
            flaws += [Flaw(problem)] if problem else []
    flaw = min(flaws, key=lambda one: one.is_mild, default=None)
    if flaw and flaw.problem.aspect in (Aspect.ELEMENTS, Aspect.PRECISION, Aspect.NON_FINITE):
        got = result if flaw.operand is None else operands[flaw.operand][1]
        if _is_within_noise(trace, flaw.operand, dispatch.map_tensors(read, got), read):
            return None
    is_gross = flaw and flaw.operand is None and flaw.problem.aspect is Aspect.ELEMENTS
    if flaw and is_gross and _is_as_if_it_rounded_its_inputs(trace, expected, read):
        text = f"{flaw.problem}, as if it had rounded its plain operands too"
        return Flaw(dataclasses.replace(flaw.problem, aspect=Aspect.PRECISION, text=text))
    return flaw


def _comparable(result: Any, expected: Any, twins: list[Tensor]) -> tuple[Any, Any]:
    """Nothing, where the result is an operand or no number."""
    leaves = dispatch.leaves_of(expected)
    is_numeric = all(isinstance(one, Tensor | int | float | complex | None) for one in leaves)
    is_operand = any(expected is twin for twin in twins)
    return (result, expected) if is_numeric and not is_operand else (None, None)


def _holds(ours: Any, due: Any, read: Read) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(due, Tensor)):
        return not (isinstance(ours, Tensor) or isinstance(due, Tensor)) and ours == due
    is_described = (ours.shape, ours.dtype) == (due.shape, due.dtype)
    return is_described and not mismatch(read(ours), due.to_dense())


def _subject_for(trace: Trace, preferred: Any) -> Subject:
    """Its format is tried out on an instance like the one that is judged."""
    candidates = dispatch.tensors_in((preferred, trace.before))
    instances = [x for x in candidates if isinstance(x, trace.cls)]
    best = next((x for x in instances if x.numel() and x.is_floating_point()), instances[0])
    subject = build_subject(Specimen(trace.cls.__name__, (best,)), str(best.device), 0)
    if reason := traits.why_no_dense_twin(subject):
        raise Skip(reason)
    if traits.is_keyed(subject):
        raise Skip("it looks rows up by key")
    return subject


def _require_no_shared_scale(subject: Subject, before: Tensor, after: Tensor, due: Tensor) -> None:
    """A part of a lossy tensor is rounded by a scale that larger values outside it may set."""
    parts = snapshot.tensors_with_memory(before).values()
    is_a_part = max((part.numel() for part in parts), default=0) > before.numel()
    if is_a_part and subject.rounding_error(subject.dtype) and isinstance(before, subject.cls):
        with contextlib.suppress(RuntimeError, ValueError, TypeError):
            (again := replica(before)).copy_(due)
            if inference.identical(subject.read(again), subject.read(after)):
                raise Skip("it wrote to a part of a lossy tensor, whose scale is not known")


def _is_within_noise(trace: Trace, operand: int | None, got: Any, read: Read) -> bool:
    """Whether plain tensors differ as much, after a change in the last bits of their inputs."""

    def compute(inputs: list[Tensor]) -> Any:
        stream = iter(inputs)
        args, kwargs = dispatch.map_tensors(lambda _: next(stream), trace.before)
        result = trace.func(*args, **kwargs)
        return result if operand is None else inputs[operand]

    inputs = dispatch.tensors_in(twins_for(trace.before, read))
    usual = dispatch.tensors_in(compute([x.clone() for x in inputs]))
    with modes.filling_empty_tensors():
        filled = dispatch.tensors_in(compute([x.clone() for x in inputs]))
    if mismatch(filled, usual):
        raise Skip("torch leaves a part of its result unwritten")
    allowed = sensitivity(compute, inputs, usual)
    return bool(usual) and not mismatch(dispatch.tensors_in(got), usual, allowed)


def _is_as_if_it_rounded_its_inputs(trace: Trace, due: Any, read: Read) -> bool:
    """Dynamic quantization does so by design, and outliers in real activations make that coarse."""
    if not (type(trace.result) is Tensor and trace.result.is_floating_point()):
        return False
    subject = _subject_for(trace, None)
    error = 0.0 if is_declared(subject) else subject.rounding_error(subject.dtype)

    def rounded(x: Tensor) -> Tensor:
        if isinstance(x, trace.cls) or not x.is_floating_point() or x.dim() < 2:
            return read(x)
        return read(x) + (2 * torch.rand_like(x) - 1) * error * magnitude(x)

    args, kwargs = dispatch.map_tensors(rounded, trace.before)
    return is_like_noise(trace.result, due, trace.func(*args, **kwargs))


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
        if problem := difference(_subject_for(trace, got), got, due, Computation([due])):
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
    return Flaw(Mismatch(Aspect.LOST_WRITE, text), 0, True, is_through_a_view=True)
