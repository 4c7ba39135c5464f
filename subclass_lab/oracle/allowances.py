"""Why a call of a watched program may differ from its twin's, and still be right."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._signals import Skip
from subclass_lab._torch import dispatch, modes
from subclass_lab.oracle.encodings import is_like_noise, is_within_a_step
from subclass_lab.oracle.tolerance import Computation, is_declared, magnitude, sensitivity
from subclass_lab.oracle.traces import Read, Trace, subject_for, twins_for
from subclass_lab.oracle.twins import Operand, disagreements
from subclass_lab.oracle.values import mismatch
from subclass_lab.subject import inference
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.replicas import replica

_ENOUGH = 64  # elements, so that stochastic rounding would have moved one
_NEARER = 0.8


def require_no_shared_scale(subject: Subject, before: Tensor, after: Tensor, due: Tensor) -> None:
    """A part of a lossy tensor is rounded by a scale that larger values outside it may set."""
    parts = snapshot.tensors_with_memory(before).values()
    is_a_part = max((part.numel() for part in parts), default=0) > before.numel()
    if is_a_part and subject.rounding_error(subject.dtype) and isinstance(before, subject.cls):
        with contextlib.suppress(RuntimeError, ValueError, TypeError):
            (again := replica(before)).copy_(due)
            if inference.identical(subject.read(again), subject.read(after)):
                raise Skip("it wrote to a part of a lossy tensor, whose scale is not known")


def is_within_noise(trace: Trace, operand: int | None, got: Any, read: Read) -> bool:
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


def is_as_if_it_rounded_its_inputs(trace: Trace, due: Any, read: Read) -> bool:
    """Dynamic quantization does so by design, and outliers in real activations make that coarse."""
    if not (type(trace.result) is Tensor and trace.result.is_floating_point()):
        return False
    subject = subject_for(trace, None)
    error = 0.0 if is_declared(subject) else subject.rounding_error(subject.dtype)

    def rounded(x: Tensor) -> Tensor:
        if isinstance(x, trace.cls) or not x.is_floating_point() or x.dim() < 2:
            return read(x)
        return read(x) + (2 * torch.rand_like(x) - 1) * error * magnitude(x)

    args, kwargs = dispatch.map_tensors(rounded, trace.before)
    return is_like_noise(trace.result, due, trace.func(*args, **kwargs))


def is_carried_over(trace: Trace, n: int, subject: Subject, written: Operand) -> bool:
    """Whether a lossy write is off by what earlier ones left over, which a format may keep.

    It is then within a step, and right on an instance that was given the same value afresh.
    """
    assert written.before is not None
    if not is_within_a_step(subject, subject.read(written.ours), written.twin):
        return False
    with contextlib.suppress(Exception):
        args, kwargs = replica(trace.before)
        fresh = dispatch.tensors_in((args, kwargs))[n]
        fresh.copy_(torch.zeros_like(written.before)).copy_(written.before)
        trace.func(*args, **kwargs)
        again = written._replace(ours=fresh)
        found = disagreements(subject, {"x": again}, computation=Computation([written.before]))
        return not (any(found) or stands_still(subject, again))
    return False


def stands_still(subject: Subject, written: Operand) -> bool:
    """Whether a write of less than a step did nothing, though the format could have got nearer."""
    before, due = written.before, written.twin
    assert before is not None
    if due.numel() < _ENOUGH or not inference.identical(subject.read(written.ours), before):
        return False
    with contextlib.suppress(Exception):
        own = subject.read(replica(written.ours).copy_(due))
        return bool((own - due).float().norm() < _NEARER * (before - due).float().norm())
    return False
