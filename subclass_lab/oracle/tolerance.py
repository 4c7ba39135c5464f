"""How far a result may be from the plain one, before any encoding."""

import contextlib
import math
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
        encodings: how many times the class may have encoded it on the way, unseen.
    """

    terms: Sequence[Tensor] = ()
    peak: float = 0.0
    encodings: int = 0


NO_TOLERANCE = Tolerance()
ONE_STEP = Computation()
# For two runs on instances, each of which encodes its own intermediate results.
SEVERAL_STEPS = Computation(encodings=3)


def is_declared(subject: Subject) -> bool:
    return subject.info.rtol is not None or subject.info.atol is not None


@InScripts.LEFT_OUT
def tolerance(subject: Subject, computation: Computation = ONE_STEP) -> Tolerance:
    """What any result gets beyond its dtype's rounding: what is declared, and cancellation."""
    terms = [t for t in computation.terms if t.is_floating_point() and not t.is_meta]
    cancelling = max((4 * torch.finfo(t.dtype).eps * magnitude(t) for t in terms), default=0.0)
    times, info = max(1, computation.encodings), subject.info
    return Tolerance(times * (info.rtol or 0.0), times * (info.atol or 0.0) + cancelling)


def sensitivity(
    compute: Callable[[list[Tensor]], Any], inputs: list[Tensor], wanted: list[Tensor]
) -> Tolerance:
    """How far a plain result moves when its inputs are rounded differently."""
    generator = torch.Generator().manual_seed(0)

    def shaken(tensor: Tensor) -> Tensor:
        if not is_inexact(tensor):
            return tensor.clone()
        noise = torch.randn(tensor.shape, generator=generator, device="cpu")
        return tensor * (1 + 4 * torch.finfo(tensor.dtype).eps * noise).to(tensor)

    spreads = [0.0]
    for moved in [list(map(shaken, inputs)) for _ in range(3)]:
        with contextlib.suppress(RuntimeError, ValueError):  # it has left the operator's domain
            pairs = zip(dispatch.tensors_in(compute(moved)), wanted, strict=True)
            spreads += [magnitude(a - b) for a, b in pairs if is_inexact(b)]
    return Tolerance(0.0, 4 * max(spreads))


@InScripts.LEFT_OUT
def magnitude(tensor: Tensor) -> float:
    """The largest finite element."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    values = tensor.detach().to_dense()
    if not values.numel():
        return 0.0
    if values.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        ends = float(values.amax()), float(values.amin())  # which take no copy
        if all(map(math.isfinite, ends)):
            return max(map(abs, ends))
    return values.cpu().to(wide).abs().nan_to_num(0, 0, 0).max().item()
