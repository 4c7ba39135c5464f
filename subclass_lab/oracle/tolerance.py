"""The one rule for how far a result may be from the plain one."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab.subject.inference import is_inexact
from subclass_lab.subject.instances import Subject


class Tolerance(NamedTuple):
    rtol: float = 0.0
    atol: float = 0.0

    def with_rounding(self, dtype: torch.dtype) -> "Tolerance":
        """Plus a few bits, at the dtype's precision."""
        rounds = dtype.is_floating_point or dtype.is_complex
        rounding = torch.finfo(dtype).eps ** 0.7 if rounds else 0.0
        return Tolerance(self.rtol + rounding, self.atol + rounding)


class Computation(NamedTuple):
    """What is known about how a result came about.

    Attributes:
        terms: tensors whose elements were added up. Sums cancel, so their rounding goes with the
            size of the terms, not of the result.
        peak: the largest number that may share a scale with the result in a lossy format.
        encodings: how many times the class may have encoded it.
    """

    terms: Sequence[Tensor] = ()
    peak: float = 0.0
    encodings: int = 1


NO_TOLERANCE = Tolerance()
ONE_STEP = Computation()


@InScripts.LEFT_OUT
def tolerance(subject: Subject, expected: Any, computation: Computation = ONE_STEP) -> Tolerance:
    """What a result gets beyond its dtype's rounding."""
    terms = [t for t in computation.terms if t.is_floating_point() and not t.is_meta]
    cancelling = max((4 * torch.finfo(t.dtype).eps * magnitude(t) for t in terms), default=0.0)
    rtol, atol = encoding_tolerance(subject, expected, computation.peak)
    return Tolerance(computation.encodings * rtol, computation.encodings * atol + cancelling)


def encoding_tolerance(subject: Subject, expected: Any, peak: float = 0) -> Tolerance:
    """How far a result that the class encodes again may be from the dense one."""
    info = subject.info
    if info.rtol is not None or info.atol is not None:
        return Tolerance(info.rtol or 0.0, info.atol or 0.0)
    tensors = dispatch.tensors_in(expected)
    floats = [t for t in tensors if t.numel() and is_inexact(t)]
    error = max((subject.rounding_error(t.dtype) for t in floats), default=0.0)
    return Tolerance(0.0, error and 3 * error * max(1.0, peak, *map(magnitude, floats)))


def sensitivity(
    compute: Callable[[list[Tensor]], Any], inputs: list[Tensor], wanted: list[Tensor]
) -> Tolerance:
    """How far a plain result moves when its inputs are rounded differently."""

    def shaken(tensor: Tensor) -> Tensor:
        if not is_inexact(tensor):
            return tensor.clone()
        noise = 4 * torch.finfo(tensor.dtype).eps * torch.randn(tensor.shape, device=tensor.device)
        return tensor * (1 + noise).to(tensor.dtype)

    spreads = [0.0]
    for moved in [list(map(shaken, inputs)) for _ in range(3)]:
        with contextlib.suppress(Exception):
            pairs = zip(dispatch.tensors_in(compute(moved)), wanted, strict=True)
            spreads += [magnitude(a - b) for a, b in pairs if is_inexact(b)]
    return Tolerance(0.0, 4 * max(spreads))


@InScripts.LEFT_OUT
def magnitude(tensor: Tensor) -> float:
    """The largest finite element."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    values = tensor.detach().to_dense().cpu().to(wide)
    return values.abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0.0
