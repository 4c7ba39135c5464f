"""What rounding has left of an instance's small steps, and how that follows each write."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, operators

DTYPE = torch.float32
_NOTICEABLE = 0.1  # the share of a step that rounding may swallow without a residue
_SMALL = 0.5  # a larger change, relative to the value, is no step
_MOST_GROWTH = 2  # of a residue in one write, relative to the largest value of its row
_ADDING = {"add_", "sub_", "addcmul_", "addcdiv_", "index_add_", "scatter_add_"}
_ADDING |= {"sgd_", "adam_", "adamw_", "adagrad_"}
_MULTIPLYING = {"mul_", "div_", "neg_"}
_SCALING = {*_MULTIPLYING, "lerp_", "addmm_"}
_TAKING_MIXED_DTYPES = {"add_", "sub_", "addcmul_", "addcdiv_", "mul_", "div_"}
_LOST_IN_A_GRAPH = (
    "rounding would undo this step of an EncodedTensor; take the first step outside torch.compile, "
    "or set keeps_residue = False"
)


class Effect(enum.Enum):
    """What an operator does to the elements of its target."""

    ADDS = enum.auto()
    SCALES_EVENLY = enum.auto()
    SCALES = enum.auto()  # each by a factor of its own, and may add too
    REPLACES_SOME = enum.auto()
    REPLACES_ALL = enum.auto()  # or cannot be run twice, to find out which

    @property
    def accumulates(self) -> bool:
        return self in (Effect.ADDS, Effect.SCALES_EVENLY, Effect.SCALES)


def name_of(facts: operators.SchemaFacts) -> str:
    return facts.name.removeprefix("_foreach_").removeprefix("_fused_")


def is_fused_step(facts: operators.SchemaFacts) -> bool:
    """Such an optimizer wants one dtype for its weights, their gradients and its own state."""
    return facts.name.startswith("_fused_") and name_of(facts) in _ADDING


def effect_of(
    facts: operators.SchemaFacts, args: Any, kwargs: Any, written: list[Tensor]
) -> Effect:
    name, func = name_of(facts), facts.func
    if name in _ADDING:
        return Effect.ADDS
    is_pure = func.namespace == "aten" and torch.Tag.nondeterministic_seeded not in func.tags
    if not (is_pure and name.endswith("_") and len(written) == 1) or name == "copy_":
        return Effect.REPLACES_ALL
    if name not in _SCALING or kwargs.get("rounding_mode"):
        return Effect.REPLACES_SOME
    is_even = name in _MULTIPLYING and not any(x.dim() for x in dispatch.tensors_in(args[1:]))
    return Effect.SCALES_EVENLY if is_even else Effect.SCALES


def working_dtype(x: Any, facts: operators.SchemaFacts) -> torch.dtype:
    """Half precision would swallow a small step before the format sees it."""
    can_keep = x.residue is not None and (x.residue.numel() or operators.has_values(x.residue))
    can_widen = name_of(facts) in _TAKING_MIXED_DTYPES or is_fused_step(facts)
    is_widened = can_keep and x.dtype.is_floating_point and can_widen
    return torch.promote_types(x.dtype, DTYPE) if is_widened else x.dtype


def held_by(x: Any, band: range | None, create: bool = False) -> Tensor | None:
    """That of these rows, or of all. It is empty until a step needs it."""
    held = x.residue
    if held is None or not (create or held.numel()):
        return None
    if not held.numel():
        with torch.inference_mode(held.is_inference()):
            held.set_(held.new_zeros(x.whole_shape))  # in place, so that views see it
    return held if band is None else held[band.start : band.stop]


def carried(kept: Tensor, scaled: Tensor, before: Tensor, after: Tensor, by_rows: bool) -> Tensor:
    """The residue after a write that took it from ``kept`` to ``scaled``.

    It stays small beside the value, so a row that a write cancels does not become its residue.
    Unless the format works ``by_rows``, any row may have set the scale of the others.
    """
    if not after.numel():
        return scaled
    was, now = before.abs(), after.abs()
    peak = functools.partial(
        torch.amax, dim=tuple(range(after.dim() > 1, after.dim())), keepdim=True
    )
    growth = (peak(now) / peak(was)).nan_to_num(1, torch.finfo(DTYPE).max)
    if not by_rows:
        growth = growth.minimum((now.amax() / was.amax()).nan_to_num(1, torch.finfo(DTYPE).max))
    is_as_it_was = scaled is kept and operators.has_values(kept)
    if is_as_it_was and now.amin() > 0 and growth.amin() * _MOST_GROWTH >= 1:
        return kept  # as in nearly every step
    limit = peak(kept.abs()) * _MOST_GROWTH * growth
    is_cancelled = was.sign_().sub_(now.sign_()).clamp_(min=0)  # as floats, which is far quicker
    scaled = scaled.nan_to_num(0, 0, 0).minimum(limit).maximum(-limit)
    return scaled.addcmul_(scaled, is_cancelled, value=-1)


def untouched(kept: Tensor, before: Tensor, after: Tensor, again: Callable[..., Tensor]) -> Tensor:
    """The elements that a write has left alone, and not just given the value that they show."""
    precise = (before + kept).to(before.dtype)
    return (after == before) & (again(precise) == precise)


def is_needed(before: Tensor, after: Tensor, stored: Tensor) -> bool:
    """Whether a write is a small step that rounding has spoilt."""
    before, after, stored = (
        x.to(torch.promote_types(x.dtype, DTYPE)) for x in (before, after, stored)
    )
    step, error = (after - before).norm(), ((after - stored) * (after != before)).norm()
    is_step = (step < _SMALL * before.norm()) | (stored == before).all()
    is_spoilt = is_step & (error > _NOTICEABLE * step)
    if operators.has_values(is_spoilt):
        return bool(is_spoilt)
    operators.assert_when_run(~is_spoilt, _LOST_IN_A_GRAPH)  # which cannot add to its input
    return False
