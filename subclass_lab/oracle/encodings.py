"""Whether a difference is the rounding of a lossy format: small, and without bias."""

import dataclasses
import math

import torch
from torch import Tensor

from subclass_lab.cell.signals import Inconclusive, Skip, may_refuse
from subclass_lab.oracle.tolerance import Computation, Tolerance, magnitude, tolerance
from subclass_lab.oracle.values import Mismatch, is_finite, mismatch
from subclass_lab.subject.inference import LARGE
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.vocabulary.causes import Aspect

# In units of the measured error of encoding, which is half a step, or a little less.
_NEAREST, _ONE_STEP = 1.1, 2.5
_BY_CHANCE = 1e-7  # how seldom unbiased errors may look biased
_FEWEST_VALUES = 4  # that can show a bias
_MOST_NOISE = 0.25  # of the result; where a program amplifies noise, it would excuse anything
_AS_NOISY, _LEANING = 1.5, 0.5  # over the length of the noise; over that of the errors


def plain_mismatch(
    subject: Subject, value: Tensor, due: Tensor, problem: Mismatch
) -> Mismatch | None:
    """No encoding excuses a plain result, but one that is nearly right is a lesser finding."""
    error = subject.rounding_error(subject.dtype)
    if problem.aspect is not Aspect.ELEMENTS:
        return problem
    is_small = magnitude(value - due) <= _ONE_STEP * error * magnitude(due)
    if is_small and not _is_biased(*_finite_parts(value, due)):
        return dataclasses.replace(problem, aspect=Aspect.PRECISION)
    return problem


def encoded_mismatch(
    subject: Subject, value: Tensor, due: Tensor, problem: Mismatch, computation: Computation
) -> Mismatch | None:
    """``problem`` is how ``value`` differs from ``due`` before the encoding is allowed for."""
    error, own = subject.rounding_error(due.dtype), _own_encoding(subject, due)
    if not is_finite(due) and (own is None or not _holds_non_finite(own, due)):
        return _beside_non_finite(subject, value, due, own, problem)
    if problem.aspect is Aspect.NON_FINITE:
        return problem
    peak = magnitude(due)
    largest = max(peak, computation.peak, *map(magnitude, computation.terms))
    step = _ONE_STEP * error * largest * max(1, computation.encodings)
    if own is not None and not _is_near(subject, own, due, error):
        own = None  # its factory is no yardstick for such an input
    if own is not None and not mismatch(value, own, tolerance(subject, computation)):
        if peak and not magnitude(own):
            raise Inconclusive("its format is too coarse for such small values")
        return None
    if too_far := mismatch(value, due, Tolerance(0.0, step)):
        return too_far
    is_nearest = not mismatch(value, due, Tolerance(0.0, _NEAREST * error * peak))
    one_step = _ONE_STEP * error * peak
    if computation.encodings <= 1 and _leans(value, due, own, error, is_nearest):
        text = f"{problem}, and the errors lean one way"
        return Mismatch(Aspect.ELEMENTS, text, allowed=Tolerance(0.0, error * peak))
    # Several steps may add up to half of the result, but one fine step is evidence enough.
    is_near = one_step <= peak / 4 and is_within_a_step(subject, value, due)
    is_near = is_near and not _leans(value, due, own, error, is_nearest)
    if not (is_nearest or is_near) and step > peak / 2:
        raise Inconclusive("its format is too coarse to tell a right result from a wrong one")
    return None


def lean_of(values: Tensor, due: Tensor) -> float:
    """The mean error over the typical one, upwards or outwards: 0.87 for a floor, 0 for rounding.

    Elements that became zero are left out, since a format may prune on purpose.
    """
    values, due = _finite_parts(values, due)
    errors, signs = (values - due)[values != 0], due.sign()[values != 0]
    typical = float(errors.square().mean().sqrt().nan_to_num(0))
    return max(abs(float(e.mean())) for e in (errors, errors * signs)) / (typical + 1e-300)


def is_within_a_step(subject: Subject, value: Tensor, due: Tensor) -> bool:
    step = _ONE_STEP * subject.rounding_error(due.dtype) * magnitude(due)
    return bool(step) and not mismatch(value, due, Tolerance(0.0, step))


def nearest_rounding(subject: Subject, due: Tensor) -> Tolerance:
    return Tolerance(0.0, _NEAREST * subject.rounding_error(due.dtype) * magnitude(due))


def is_like_noise(value: Tensor, due: Tensor, noisy: Tensor) -> bool:
    """Whether it is about as near to ``due`` as ``noisy``, and neither scaled nor shifted."""
    noise = torch.sub(*_finite_parts(noisy, due))
    value, due = _finite_parts(value, due)
    errors = value - due
    leanings = (abs(errors @ way) / way.norm() for way in (due, torch.ones_like(due)))
    is_near = errors.norm() <= min(_AS_NOISY * noise.norm(), _MOST_NOISE * due.norm())
    return bool(is_near and all(one <= _LEANING * errors.norm() for one in leanings))


def _own_encoding(subject: Subject, due: Tensor) -> Tensor | None:
    with may_refuse(), probing():
        if subject.is_live and due.shape != subject.shape:
            return None
        own = subject.read(subject.wrap(due.clone()))
        return own if (own.shape, own.dtype) == (due.shape, due.dtype) else None
    return None


def _is_near(subject: Subject, own: Tensor, due: Tensor, error: float) -> bool:
    """Within a step of ``due``, on the grid of the usual input, or where the format saturates."""
    usual, limit = magnitude(subject.recipe.dense()), magnitude(own)
    own, due = _finite_parts(own, due)
    if limit >= usual / 2:
        due = due.clamp(-limit, limit)
    return magnitude(own - due) <= _ONE_STEP * error * max(usual, magnitude(due))


def _holds_non_finite(own: Tensor, due: Tensor) -> bool:
    problem = mismatch(own, due)
    return problem is None or problem.aspect is not Aspect.NON_FINITE


def _beside_non_finite(
    subject: Subject, value: Tensor, due: Tensor, own: Tensor | None, problem: Mismatch
) -> Mismatch | None:
    """The format cannot hold the answer. It must fail as its factory does, or keep the rest."""
    kept = due.isfinite()
    allowed = Tolerance(0.0, _ONE_STEP * subject.rounding_error(due.dtype) * magnitude(due))
    is_like_own = own is not None and not mismatch(value, own, allowed)
    is_all_spoilt = own is None and not value.isfinite().all()
    if is_like_own or is_all_spoilt or not mismatch(value[kept], due[kept], allowed):
        raise Skip("its format cannot hold NaN or infinity")
    return problem


def _leans(value: Tensor, due: Tensor, own: Tensor | None, error: float, is_nearest: bool) -> bool:
    if not magnitude(value) and magnitude(due if own is None else own):
        return True
    if own is not None:
        got, wanted = _finite_parts(value, own)
        slope = float((got - wanted) @ wanted / (wanted @ wanted).clamp(min=1e-300))
        if abs(slope) > error and _points_along(got, wanted, wanted):
            return True
    # Rounding a grid onto another one can move every element the same way, but by under a half.
    return not is_nearest and _is_biased(*_finite_parts(value, due))


def _is_biased(value: Tensor, due: Tensor) -> bool:
    directions = due, due.sign(), torch.ones_like(due)
    return any(_points_along(value, due, direction) for direction in directions)


def _points_along(value: Tensor, due: Tensor, direction: Tensor) -> bool:
    """Whether the errors are closer to a direction than chance would bring them.

    Among n dimensions, a random vector is within an angle a of a line about sin(a) ** (n - 1) of
    the time. Elements with one right value are not independent, so they count once.
    """
    errors, count = value - due, due[due != 0].abs().unique().numel()
    lengths = float(errors.norm() * direction.norm())
    if count < _FEWEST_VALUES or not lengths:
        return False
    cosine = min(1.0, abs(float(errors @ direction)) / lengths)
    return math.sqrt(1 - cosine**2) ** (count - 1) < _BY_CHANCE


def _finite_parts(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Where both are finite, as vectors of doubles. Of large tensors, an even sample."""
    first, second = (_as_doubles(tensor) for tensor in (first, second))
    kept = first.isfinite() & second.isfinite()
    return first[kept], second[kept]


def _as_doubles(tensor: Tensor) -> Tensor:
    if tensor.numel() > LARGE:  # at random, since a stride could meet just one column
        generator = torch.Generator().manual_seed(0)
        positions = torch.randint(tensor.numel(), (LARGE // 8,), generator=generator, device="cpu")
        tensor = tensor.take(positions.to(tensor.device))
    tensor = tensor.cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()
