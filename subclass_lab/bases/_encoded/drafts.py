"""What a write would make of an array, worked out and checked before any part changes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import operators
from subclass_lab.bases._encoded import guessing, noise, reading, residue, rows, windows
from subclass_lab.bases._encoded.format import Parts, bits_of
from subclass_lab.bases._encoded.residue import Effect

_GLANCE = 64  # elements of a row; most writes have changed one of them


class NeedsAllRows(Exception):
    """The new parts of some rows do not go with those of the others."""


class Draft(NamedTuple):
    """New parts and a new residue for a band of rows, or for all. Storing it cannot fail."""

    owner: Any
    band: range | None
    parts: Parts
    residue: Tensor | None = None

    def store(self) -> None:
        held = parts_of(self.owner, self.band)
        for name, new in self.parts.items():
            if takes(held[name], new):
                held[name].copy_(new)
                continue
            with torch.inference_mode(held[name].is_inference()):
                own = new.to(held[name].device, copy=True)
                if own.dtype is held[name].dtype:  # either way in place, so that views see it
                    held[name].set_(own)  # type: ignore[call-overload]
                else:
                    held[name].data = own
        if self.residue is not None:
            kept = residue.held_by(self.owner, self.band, create=True)
            assert kept is not None
            kept.copy_(self.residue)


def parts_of(x: Any, band: range | None) -> Parts:
    layout = None if band is None else rows.layout_of(x)
    return layout.cut(x.parts, band) if layout and band is not None else x.parts


def takes(part: Tensor, new: Tensor) -> bool:
    """Whether the new values can be copied into it."""
    is_expanded = any(n > 1 and not step for n, step in zip(part.shape, part.stride(), strict=True))
    return (part.shape, part.dtype) == (new.shape, new.dtype) and not is_expanded


def fitting(owner: Any, band: range | None, new: Parts) -> Parts:
    """Those of the new parts that are to be stored. Raises if they cannot be."""
    old, name = parts_of(owner, band), type(owner).__name__
    if band is not None:
        shared = [n for n in old if n in owner.shared_parts]
        fits = new.keys() == old.keys() and all(takes(old[n], new[n]) for n in old)
        can_tell = not shared or rows.has_values(owner)
        if not (fits and can_tell and all(old[n].equal(new[n].to(old[n].device)) for n in shared)):
            raise NeedsAllRows
        return {n: part for n, part in new.items() if n not in shared}
    if new.keys() != old.keys():
        raise TypeError(f"{name}.encode gave the parts {[*new]}, where the instance has {[*old]}")
    if not rows.has_values(owner) and any(new[n].dtype != old[n].dtype for n in old):
        raise TypeError(f"a compiled write cannot change the dtype of a part of a {name}")
    return new


def _changed_rows(before: Tensor, after: Tensor) -> Tensor:
    before, after = (bits_of(x).view(len(x) if x.dim() > 1 else 1, -1) for x in (before, after))
    if operators.has_values(after) and before.shape[1] > _GLANCE:
        at_a_glance = (before[:, :_GLANCE] != after[:, :_GLANCE]).any(1)
        if at_a_glance.all():
            return at_a_glance
    return (before != after).any(1)


class Edit:
    """Decoded rows of one array, which an operator writes to through ``window``."""

    def __init__(self, owner: Any, band: range | None, dtype: torch.dtype) -> None:
        self._owner, self._band, self._format = owner, band, owner._format()
        self._before = reading.decoded(owner, band).to(dtype)
        self._after = self._before.clone()
        self._kept = self._scaled = residue.held_by(owner, band)
        self._untouched: Tensor | None = None
        self._is_even = False  # the residue stands to the value as it did
        self._by_rows = bool(owner.independent_rows) and not owner.shared_parts

    def window(self, alias: Tensor, of: Tensor | None = None) -> Tensor:
        return windows.window_in(self._after if of is None else of, self._band, alias)

    def follow(self, effect: Effect, targets: list[Any], rerun: Callable[[Tensor], Any]) -> None:
        """Do to the residue what the operator did to the value. ``rerun`` takes another target."""
        kept, before, after = self._kept, self._before, self._after
        if kept is None:
            return

        def again(values: Tensor) -> Tensor:
            values = values.to(after.dtype, copy=True)
            rerun(self.window(targets[0], values))
            return values

        if effect is Effect.ADDS:
            return
        if effect is Effect.SCALES_EVENLY:
            self._is_even = self._by_rows and targets[0].numel() == after.numel()
            # A factor that is not finite shows in every element.
            is_finite = operators.has_values(after) and after.view(-1)[:1].isfinite().all()
            self._scaled = again(kept) if is_finite else again(kept).nan_to_num_(0, 0, 0)
        elif effect is Effect.SCALES:
            self._scaled = again(before + kept) - after
        elif effect is Effect.REPLACES_SOME:
            self._untouched = residue.untouched(kept, before, after, again)
        else:
            self._untouched = torch.ones_like(after, dtype=torch.bool)
            for target in targets:
                self.window(target, self._untouched).fill_(False)

    def widened(self) -> "Edit":
        """The same edit, of all rows."""
        assert self._band is not None
        wide, at = (
            Edit(self._owner, None, self._after.dtype),
            slice(self._band.start, self._band.stop),
        )
        wide._after[at] = self._after
        if wide._kept is not None:
            wide._scaled = wide._kept.clone()
            wide._scaled[at] = self._scaled  # type: ignore[assignment]
        if self._untouched is not None:
            wide._untouched = torch.ones_like(wide._after, dtype=torch.bool)
            wide._untouched[at] = self._untouched
        return wide

    def draft(self, effect: Effect) -> Draft:
        owner, before, after, kept = self._owner, self._before, self._after, self._scaled
        if not after.numel() or after.is_meta:
            return Draft(owner, self._band, {})
        if kept is not None and self._kept is not None and not self._is_even:
            kept = residue.carried(self._kept, kept, before, after, self._by_rows)
        is_carried = kept is not None and effect.accumulates
        due = after + kept if kept is not None and is_carried else after
        if owner.dtype is torch.float16 and due.dtype is not owner.dtype:
            shown = due.to(owner.dtype)  # what overflows there is infinite for the format too
            due = due.where(shown.isfinite(), shown)
        parts, stored, is_real = Parts(), before, operators.has_values(after)
        changed = _changed_rows(before, after)
        if not is_real or changed.any():
            with noise.alike_on_every_rank(owner, self._band, before):
                new = self._format.encode(due, owner.dtype)
            fits = fitting(owner, self._band, new)
            stored = self._format.decode(new, due.shape, owner.dtype)
            if is_carried and is_real and changed.all():  # the usual step, in fewer passes
                left = due - stored
                if left.sum().isfinite():
                    return Draft(owner, self._band, fits, left)
            self._format.require_held(due.to(owner.dtype), stored)
            parts, stored = self._with_the_old_rows(fits, stored, changed)
        if kept is None:
            may_start = parts and effect.accumulates and owner.residue is not None
            starts = may_start and after.is_floating_point()
            if not (starts and residue.is_needed(before, after, stored)):
                return Draft(owner, self._band, parts)
        if self._untouched is None or kept is None:
            left = due - stored
        elif is_real and not self._untouched.any():
            left = torch.zeros((), device=after.device)
        else:
            left = (after.to(residue.DTYPE) - stored + kept).where(self._untouched, 0)
        return Draft(owner, self._band, parts, left.nan_to_num_(0, 0, 0))

    def _with_the_old_rows(
        self, new: Parts, stored: Tensor, changed: Tensor
    ) -> tuple[Parts, Tensor]:
        """Rows that still hold their value keep their encoding, where that can be had."""
        is_real = operators.has_values(changed)
        if is_real and changed.all():
            return new, stored
        old, layout = parts_of(self._owner, self._band), rows.layout_of(self._owner)
        if not all(takes(old[name], part) for name, part in new.items()):
            return new, stored
        is_declared = layout and not any(name in layout.shared for name in new)
        differing, groups = list(new), 1
        if layout and is_declared:
            groups = len(stored) // layout.height
        elif is_real and stored.dim() > 1:
            differing = [name for name in new if not bits_of(old[name]).equal(bits_of(new[name]))]
            groups = math.gcd(len(stored), *((*new[name].shape, 1)[0] for name in differing))
        is_new = changed.view(groups, -1).any(1, keepdim=True)
        if is_real and is_new.all():
            return new, stored

        def merged(ours: Tensor, earlier: Tensor) -> Tensor:
            shape = groups, ours.numel() // groups
            return ours.reshape(shape).where(is_new, earlier.reshape(shape)).view(ours.shape)

        parts = new | {name: merged(new[name], old[name]) for name in differing}
        value = merged(stored, self._before.to(stored.dtype))
        is_right = is_declared or groups == 1 or guessing.gives(self._format, parts, value)
        return (parts, value) if is_right else (new, stored)
