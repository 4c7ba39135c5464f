"""Decoding some rows of an instance, and storing what was written to them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import operators
from subclass_lab.bases._encoded import windows
from subclass_lab.bases._encoded.format import Parts

RESIDUE_DTYPE = torch.bfloat16
_NOTICEABLE = 0.1  # the share of a step that rounding may swallow without a residue
_SMALL = 0.5  # a larger change, relative to the value, replaces it and is no step


class Band:
    """The decoded rows under some aliases of one array. Without a row layout, all of it."""

    def __init__(self, aliases: Sequence[Any], is_written: bool) -> None:
        owner = self._owner = aliases[0]
        self._format, self._parts = owner._format(), owner.parts
        self._rows: range | None = None
        whole = shape = tuple(owner.whole_shape)
        is_all = any(map(windows.is_whole, aliases))
        layout = owner._layout() if is_written or not is_all else None
        # New rows may need another shared scale, and then all of them change.
        self._layout = None if layout and is_written and layout.shares_a_part else layout
        if self._layout and not is_all and all(type(x.storage_offset()) is int for x in aliases):
            self._rows = windows.rows_under(aliases, whole, self._layout.height)
            self._parts = self._layout.cut(self._parts, self._rows)
            shape = (len(self._rows), *whole[1:])
        self._start = self._rows.start * math.prod(whole[1:]) if self._rows else 0
        self._before = self._format.decode(self._parts, shape, owner.dtype)
        self.values = self._before.clone() if is_written else self._before

    def window(self, alias: Tensor) -> Tensor:
        return windows.window_in(self.values, self._start, alias)

    def store(self, accumulates: bool) -> None:
        """Rows that still hold their value keep their encoding."""
        after, is_real = self.values, operators.has_values(self.values)
        if not after.numel() or after.is_meta:
            return
        changed = after != self._before
        if after.is_floating_point():
            changed |= after.signbit() != self._before.signbit()
        if is_real and not changed.any():
            return
        new, lost = self._format.encode_or_refuse(after), None
        if accumulates and self._owner.residue is not None and after.is_floating_point():
            new, lost = self._with_the_residue(new, changed)

        height = self._layout.height if self._layout else None
        bands = changed.view(len(after) // height if height else 1, -1).any(1)
        if new.keys() != self._parts.keys():
            raise TypeError(f"{type(self._owner).__name__}.encode returned other parts than before")
        for name, part in self._parts.items():
            if part.shape == new[name].shape:
                _write_bands(part, new[name].to(part.dtype), bands)
            elif self._rows is None:
                part.set_(new[name])  # type: ignore[call-overload]  # in place, so that views see it
            else:
                raise ValueError(f"{type(self._owner).__name__}.encode gave {name!r} another shape")
        if (kept := self._residue(create=lost is not None)) is not None:
            _write_bands(kept, torch.zeros_like(kept) if lost is None else lost, bands)

    def _residue(self, create: bool = False) -> Tensor | None:
        return residue_of(self._owner, self._rows, create)

    def _with_the_residue(self, nearest: Parts, changed: Tensor) -> tuple[Parts, Tensor | None]:
        """For a step that rounding would spoil: the parts, and what they leave for the next one."""
        precise = torch.promote_types(self.values.dtype, torch.float32)
        before, after = self._before.to(precise), self.values.to(precise)
        stored = self._format.decode(nearest, after.shape, self.values.dtype).to(precise)
        step, error = (after - before).norm(), ((after - stored) * changed).norm()
        is_step = (step < _SMALL * before.norm()) | (stored == before).all()
        is_spoilt = is_step & (error > _NOTICEABLE * step)
        kept = self._residue()
        # Once there is a residue, each step carries it on: weight decay rounds well, for one.
        carries = is_spoilt if kept is None else is_step
        if operators.has_values(carries):
            if not carries:
                return nearest, None
        elif kept is None:  # a graph cannot add a tensor to its input
            operators.assert_when_run(~is_spoilt, _LOST_IN_A_GRAPH)
            return nearest, None
        if kept is not None:
            after = after + kept * carries
            nearest = self._format.encode(after)
            stored = self._format.decode(nearest, after.shape, self.values.dtype).to(precise)
        return nearest, ((after - stored) * carries).to(RESIDUE_DTYPE)


_LOST_IN_A_GRAPH = (
    "rounding would undo this step of an EncodedTensor; take the first step outside torch.compile, "
    "or set keeps_residue = False"
)


def residue_of(tensor: Any, rows: range | None, create: bool = False) -> Tensor | None:
    """That of these rows, or of all. It is empty until a step needs it."""
    held = tensor.residue
    if held is None or not (create or held.numel()):
        return None
    if not held.numel():
        with torch.inference_mode(held.is_inference()):
            held.set_(held.new_zeros(tensor.whole_shape))  # in place, so that views see it
    return held if rows is None else held[rows.start : rows.stop]


def _write_bands(part: Tensor, new: Tensor, bands: Tensor) -> None:
    if operators.has_values(bands) and bands.all():
        part.copy_(new)
    else:
        by_band = (len(bands), part.numel() // len(bands))
        part.copy_(
            new.reshape(by_band).where(bands[:, None], part.reshape(by_band)).view(part.shape)
        )
