"""How near a factory keeps its input, against what the bits that it stores can do."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import shell
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.subject.forms import for_a_thousand_values
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.traits import trait

_SLACK = 1.4  # over the error of half of its bits; floats of a few bits spend the rest on range
_FEWEST_BITS = 2.5  # with fewer, an honest error is as large as the values
_FAR_LARGER = 100
_A_CHANGE_OF_UNITS = 8  # a factory that scales its input by more does so on purpose
_PRUNED = 0.2  # the share of the usual values that it must set to zero, to count as pruning
_BY_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Fidelity(NamedTuple):
    """What a format is held to.

    Attributes:
        bits: those that it uses for each element.
        allowed: its root mean square error, over that of the values.
        low, high: the ends of its range, if it has no sign or a fixed scale.
        prunes: it sets elements to zero on purpose, and answers only for the others.
    """

    bits: float
    allowed: float
    low: float
    high: float
    prunes: bool

    @property
    def has_a_fixed_scale(self) -> bool:
        return math.isfinite(self.high)


def usual_input(subject: Subject, dtype: torch.dtype) -> Tensor:
    return subject.plain(for_a_thousand_values(subject)[0], 0, dtype)


@InScripts.LEFT_OUT
def fidelity_of(subject: Subject, dtype: torch.dtype) -> Fidelity:
    """Raises Skip unless the factory packs floats into fewer bits."""
    subject.require_a_factory()
    if not (subject.has_values and subject.dtype.is_floating_point) or subject.info.ranks:
        raise Skip("it holds no floats of its own")
    with probing():
        dense = usual_input(subject, dtype)
        instance = subject.wrap(dense.clone())
        value, larger = subject.read(instance), _read_if_held(subject, dense * _FAR_LARGER)
    if value.shape != dense.shape or not value.is_floating_point():
        raise Skip("its factory does not take a tensor like its own value")
    if (bits := _bits_used(instance, dense)) is None:
        raise Skip("it stores its values at their full width")
    is_fixed = larger is not None and 0 < larger.abs().max() < _FAR_LARGER / 2 * value.abs().max()
    bits = bits if is_fixed else max(bits, _bits_within_reach(subject, dense))
    if bits < _FEWEST_BITS:
        raise Skip("with so few bits, any error may be rounding")
    value, dense = value.cpu().double(), dense.cpu().double()
    gain = float(value.norm() / dense.norm())
    if gain and math.isfinite(gain) and not 1 / _A_CHANGE_OF_UNITS < gain < _A_CHANGE_OF_UNITS:
        raise Skip("its factory scales its input")
    low, high = (0.0 if value.min() >= 0 and value.any() else -math.inf), math.inf
    if larger is not None and is_fixed:
        low, high = float(larger.min()), float(larger.max())
    pruned = float(((value == 0) & (dense.clamp(low, high) != 0)).double().mean())
    return Fidelity(bits, _SLACK * 2 ** (-bits / 2), low, high, _PRUNED < pruned < 1)


def _read_if_held(subject: Subject, dense: Tensor) -> Tensor | None:
    with may_refuse():
        value = subject.read(subject.wrap(dense)).cpu().double()
        return value if value.isfinite().all() else None
    return None


def _bits_used(instance: Tensor, dense: Tensor) -> float | None:
    """Of its largest part, and no more than the codes in it need: a byte may hold four bits."""
    codes = _codes_of(instance)
    if codes is None or codes.layout is not torch.strided:
        return None
    plain = shell.plain_alias(codes)
    width = 8 * plain.nbytes / dense.numel()
    if width >= 8 * dense.itemsize or plain.itemsize not in _BY_WIDTH or plain.is_complex():
        return None
    if plain.is_floating_point() and plain.itemsize >= dense.itemsize:
        return None  # it leaves elements out, and keeps the others whole
    if plain.numel() < dense.numel():
        return width
    return min(
        width, math.log2(plain.contiguous().view(_BY_WIDTH[plain.itemsize]).unique().numel())
    )


def _bits_within_reach(subject: Subject, dense: Tensor) -> float:
    """A scale that is far too large uses few codes on the usual values, but not on a lone one."""
    lone = torch.zeros_like(dense)
    lone.view(-1)[-1] = 1
    with may_refuse(), probing():
        codes = _codes_of(subject.wrap(lone + dense * 1e-6))
        if codes is not None and codes.dtype is torch.int8 and codes.numel() == dense.numel():
            return math.log2(int(codes.max()) - int(codes.min()) + 1)
    return 0.0


def _codes_of(instance: Tensor) -> Tensor | None:
    return max(snapshot.tensors_with_memory(instance).values(), key=_bytes_in, default=None)


def _bytes_in(tensor: Tensor) -> int:
    plain = shell.plain_alias(tensor)
    return plain.numel() * plain.itemsize  # a sparse one has no nbytes


@InScripts.COPIED
def error_of(value: Tensor, dense: Tensor, low: float, high: float, prunes: bool) -> float:
    """The root mean square error, over that of the values. Infinite for NaN."""
    value, due = value.cpu().double(), dense.cpu().double().clamp(low, high)
    errors = (value - due).where(value != 0, 0) if prunes and value.any() else value - due
    return float((errors.norm() / due.norm()).nan_to_num(math.inf, math.inf))


def error_on(subject: Subject, format: Fidelity, dense: Tensor) -> float:
    value = subject.read(subject.wrap(dense.clone()))
    return error_of(value, dense, format.low, format.high, format.prunes)


@InScripts.LEFT_OUT
def declared_error(subject: Subject, dense: Tensor) -> float:
    """The declared tolerance, in the same measure."""
    size = float(dense.cpu().double().square().mean().sqrt())
    return (subject.info.rtol or 0.0) + (subject.info.atol or 0.0) / size


@trait
def factory_is_off(subject: Subject) -> bool:
    """Whether it is so on the usual values, so that its error is no measure of its rounding."""
    with may_refuse():
        dense = usual_input(subject, subject.recipe.dtype)
        format = fidelity_of(subject, dense.dtype)
        return error_on(subject, format, dense) > format.allowed + declared_error(subject, dense)
    return False
