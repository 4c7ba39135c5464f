"""How far a result may be from the plain one, before any encoding."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab.subject.inference import is_inexact
from subclass_lab.subject.instances import Subject

_ENOUGH_FOR_A_MEDIAN, _SHAKES = 4096, 4
NOISE_SEED = 2_750_159  # with a user's usual seed, the noise would be their own data


class Tolerance(NamedTuple):
    rtol: float = 0.0
    atol: float = 0.0

    def with_rounding(self, due: Tensor) -> "Tolerance":
        """Plus a few bits of each element, and of a usual one: that near zero may be a sum."""
        if not is_inexact(due) or due.is_meta:
            return self
        eps = torch.finfo(due.dtype).eps
        near_zero = eps**0.7 * _usual_size(due) + 2 * eps * magnitude(due)
        return Tolerance(self.rtol + eps**0.7, self.atol + near_zero)


def _usual_size(tensor: Tensor) -> float:
    """The median of those that are not zero, which no outlier moves."""
    values = tensor.detach().to_dense()
    if values.numel() > _ENOUGH_FOR_A_MEDIAN:
        step = values.numel() // _ENOUGH_FOR_A_MEDIAN | 1
        values = values.take(torch.arange(0, values.numel(), step, device=values.device))
    sizes = values.cpu().to(torch.complex128 if values.is_complex() else torch.float64).abs()
    return float(sizes[sizes.isfinite() & (sizes > 0)].median().nan_to_num(0))


class Computation(NamedTuple):
    """What is known about how a result came about.

    Attributes:
        terms: tensors whose elements were added up. Sums cancel, so their rounding goes with the
            size of the terms, not of the result.
        peak: the largest number that may share a scale with the result in a lossy format.
        cancels: whether to take that on trust. A call that can be repeated is asked instead, since
            a product of small terms is far smaller than they are.
        encodings: how many times the class may have encoded it on the way, unseen.
    """

    terms: Sequence[Tensor] = ()
    peak: float = 0.0
    encodings: int = 0
    cancels: bool = True


NO_TOLERANCE = Tolerance()
ONE_STEP = Computation()
# For two runs on instances, each of which encodes its own intermediate results.
SEVERAL_STEPS = Computation(encodings=3)


def is_declared(subject: Subject) -> bool:
    return subject.info.rtol is not None or subject.info.atol is not None


@InScripts.LEFT_OUT
def tolerance(subject: Subject, computation: Computation = ONE_STEP) -> Tolerance:
    """What any result gets beyond its dtype's rounding: what is declared, and cancellation."""
    cancelling = rounding_of_a_sum(computation.terms) if computation.cancels else 0.0
    times, info = max(1, computation.encodings), subject.info
    return Tolerance(times * (info.rtol or 0.0), times * (info.atol or 0.0) + cancelling)


def rounding_of_a_sum(terms: Sequence[Tensor]) -> float:
    inexact = [term for term in terms if is_inexact(term) and not term.is_meta]
    return max((4 * torch.finfo(term.dtype).eps * magnitude(term) for term in inexact), default=0.0)


def sensitivity(
    compute: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor], wanted: list[Tensor]
) -> list[float]:
    """How far each plain result moves when the last two bits of its inputs change."""
    generator = torch.Generator().manual_seed(NOISE_SEED)

    def shaken(tensor: Tensor) -> Tensor:
        if not is_inexact(tensor):
            return tensor.clone()
        noise = torch.randn(tensor.shape, generator=generator, device="cpu")
        return tensor * (1 + 4 * torch.finfo(tensor.dtype).eps * noise).to(tensor)

    spreads = [0.0] * len(wanted)
    for moved in [list(map(shaken, inputs)) for _ in range(_SHAKES)]:
        with contextlib.suppress(RuntimeError, ValueError, IndexError):  # it has left its domain
            triples = zip(spreads, compute(moved), wanted, strict=True)
            spreads = [max(s, magnitude(a - b)) if is_inexact(b) else 0.0 for s, a, b in triples]
    return spreads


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
