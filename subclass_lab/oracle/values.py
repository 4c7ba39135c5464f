"""Compare decoded values."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import expect_none
from subclass_lab.cell.thrown import Thrown
from subclass_lab.oracle.tolerance import NO_TOLERANCE, Tolerance
from subclass_lab.subject.inference import LARGE, comparable, is_inexact, stretches
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import Aspect, Cause, Fault

_TILE = 128


@dataclass(frozen=True)
class Mismatch:
    """How two results differ. ``path`` is the part of an instance that it concerns, if any."""

    aspect: Aspect
    text: str
    path: str | None = None
    thrown: Thrown | None = None
    allowed: Tolerance = field(default=NO_TOLERANCE, compare=False)
    is_nan_for_zeros: bool = False

    def __str__(self) -> str:
        return self.text


def mismatch(actual: Any, expected: Any, allowed: Tolerance = NO_TOLERANCE) -> Mismatch | None:
    """How two results differ, beyond rounding and the tolerance. They hold plain tensors only."""
    got, wanted = dispatch.leaves_of(actual), dispatch.leaves_of(expected)
    if len(got) != len(wanted):
        return Mismatch(Aspect.COUNT, f"expected {len(wanted)} results, got {len(got)}")
    for one, other in zip(got, wanted, strict=True):
        if isinstance(one, float | complex) and type(one) is type(other):
            if one == other:
                continue
            one, other = torch.tensor(one), torch.tensor(other)  # at float32's precision
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            if problem := _tensor_mismatch(one, other, allowed):
                return problem
        elif isinstance(one, Tensor) or isinstance(other, Tensor):
            types = f"expected a {type(other).__name__}, got a {type(one).__name__}"
            return Mismatch(Aspect.TYPE, types)
        elif snapshot.diff(snapshot.take(other), snapshot.take(one)):
            return Mismatch(Aspect.VALUE, f"expected {other!r:.80}, got {one!r:.80}")
    return None


def _tensor_mismatch(actual: Tensor, expected: Tensor, allowed: Tolerance) -> Mismatch | None:
    if actual.shape != expected.shape:
        shapes = f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}"
        return Mismatch(Aspect.SHAPE, shapes)
    if actual.dtype != expected.dtype:
        return Mismatch(Aspect.DTYPE, f"expected {expected.dtype}, got {actual.dtype}")
    if actual.device.type != expected.device.type:
        devices = f"expected a tensor on {expected.device}, got one on {actual.device}"
        return Mismatch(Aspect.DEVICE, devices)
    if expected.is_meta or _are_equal(comparable(actual).cpu(), comparable(expected).cpu()):
        return None
    start, problem, limits = 0, None, allowed.with_rounding(expected)
    for got, wanted in stretches(actual, expected):
        aspect, apart = _apart(got, wanted, limits)
        if apart is not None and (problem is None or aspect is Aspect.NON_FINITE):
            first = int(apart.nonzero()[0])
            index = [int(n) for n in np.unravel_index(start + first, expected.shape)]
            among = len(got) if len(got) == expected.numel() else f"the {len(got)} around it"
            where = f" at {index}; {int(apart.sum())} of {among} differ" if index else ""
            due, seen = (_number(tensor[first].item()) for tensor in (wanted, got))
            problem = Mismatch(aspect, f"expected {due}, got {seen}{where}", allowed=allowed)
            if aspect is Aspect.NON_FINITE and not wanted[apart].ne(0).any():
                problem = replace(problem, is_nan_for_zeros=bool(got[apart].isnan().all()))
            is_all = len(got) == expected.numel() or aspect is Aspect.NON_FINITE
            if is_all or not is_inexact(expected) or all(map(is_finite, (actual, expected))):
                break  # nothing worse can follow
        start += len(got)
    return problem


def _are_equal(actual: Tensor, expected: Tensor) -> bool:
    if actual.numel() < LARGE or actual.dim() != 2 or actual.stride() == expected.stride():
        return torch.equal(actual, expected)
    # One is transposed, and comparing them whole would miss the cache at each element.
    tiles = (
        [t for rows in x.split(_TILE) for t in rows.split(_TILE, 1)] for x in (actual, expected)
    )
    return all(map(torch.equal, *tiles))


def _apart(actual: Tensor, expected: Tensor, limits: Tolerance) -> tuple[Aspect, Tensor | None]:
    """Where they differ; only the misplaced NaN and infinities, if there are any."""
    if not is_inexact(expected):
        apart = actual != expected
        return Aspect.ELEMENTS, apart if apart.any() else None
    wide = torch.complex128 if expected.is_complex() else torch.float64
    got, wanted = actual.to(wide), expected.to(wide)
    rtol, atol = limits
    if (got - wanted).abs().max() <= atol < math.inf:  # far quicker than isclose
        return Aspect.ELEMENTS, None
    apart = ~torch.isclose(got, wanted, rtol, atol, equal_nan=True)
    if (misplaced := apart & ~(got.isfinite() & wanted.isfinite())).any():
        return Aspect.NON_FINITE, misplaced
    return Aspect.ELEMENTS, apart if apart.any() else None


def is_finite(tensor: Tensor) -> bool:
    """A finite sum settles it, without a mask of the tensor's size."""
    is_summable = tensor.dtype in (torch.float32, torch.float64, torch.bfloat16)
    if is_summable and tensor.sum().isfinite():
        return True
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return all(part.to(wide).isfinite().all() for (part,) in stretches(tensor))


def _number(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float | complex) else str(value)


def expect_close(actual: Any, expected: Any, what: str, cause: Cause | Fault | None = None) -> None:
    expect_none(mismatch(actual, expected), what, cause)


def expect_follows(subject: Subject, base: Tensor, detached: Tensor, what: str) -> None:
    expect_close(subject.read(base), subject.read(detached), what, Fault.VIEWS_ARE_COPIES)
