"""Which entries of each part belong to which rows, found by trying the format out."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, randomness
from subclass_lab.bases._encoded.format import Format, Parts

_HEIGHTS = (1, 2, 4, 8, 16, 32, 64, 128)  # of a block of rows that share a scale
_MOST_KEPT = 1024
_TALL, _MOST_ELEMENTS = 264, 2**21  # of a sample, which must span the largest usual tile twice
_found: dict[Any, "RowLayout | None"] = {}


class RowLayout(NamedTuple):
    """Each band of ``height`` rows has so many leading entries in each part; 0 if all share it."""

    height: int
    entries: dict[str, int]
    shapes: dict[str, torch.Size]  # in the trial

    @property
    def shares_a_part(self) -> bool:
        return 0 in self.entries.values()

    def cut(self, parts: Parts, rows: range) -> Parts:
        """Views of the parts, for rows that start and end with a band."""
        first, last = rows.start // self.height, rows.stop // self.height
        return {
            name: part[first * n : last * n] if (n := self.entries[name]) else part
            for name, part in parts.items()
        }

    def fits(self, parts: Parts, rows: int) -> bool:
        return parts.keys() == self.entries.keys() and all(
            parts[name].shape[:1] == (rows // self.height * n,)
            if n
            else parts[name].shape == self.shapes[name]
            for name, n in self.entries.items()
        )


def layout_of(format: Format, parts: Parts, shape: Sequence[Any], dtype: Any) -> RowLayout | None:
    """None if some rows cannot be decoded without the others."""
    if not shape or any(type(n) is not int for n in shape) or 0 in shape[1:]:
        return None
    settings = repr([getattr(one, "shape", one) for one in format.settings.values()])
    device = next(iter(parts.values())).device
    for height in (height for height in _HEIGHTS if shape[0] % height == 0):
        key = format.cls, settings, tuple(shape[1:]), height
        if key not in _found:
            if len(_found) >= _MOST_KEPT:
                _found.clear()
            _found[key] = _tried(format, height, shape[1:], dtype, device)
        if (layout := _found[key]) and layout.fits(parts, shape[0]):
            return layout
    return None


def _tried(
    format: Format, height: int, rest: Sequence[int], dtype: Any, device: torch.device
) -> RowLayout | None:
    # A format may refuse such a shape in any way, and may draw random numbers.
    with contextlib.suppress(Exception), dispatch.without_modes(), randomness.restoring():
        bands = max(3, math.ceil(min(_TALL, _MOST_ELEMENTS / math.prod(rest)) / height))
        place = "cpu" if device.type == "meta" else device
        sample = _sample((bands * height, *rest), place).to(dtype)
        two, three = (format.encode(sample[: n * height]) for n in (2, 3))
        entries = {name: _entries_per_band(two[name], three[name]) for name in three}
        layout = RowLayout(height, entries, {name: part.shape for name, part in three.items()})
        if min(entries.values()) < 0 or not any(entries.values()):
            return None
        tall, pruned = format.encode(sample), format.encode(sample.clamp(min=0))
        if not all(layout.fits(parts, len(sample)) for parts in (tall, pruned)):
            return None
        whole = format.decode(tall, sample.shape, dtype).split(height)
        for band in {0, 1, 2, bands // 2, bands - 1}:
            cut = layout.cut(tall, range(band * height, (band + 1) * height))
            if not format.decode(cut, (height, *rest), dtype).equal(whole[band]):
                return None
        return layout
    return None


def _sample(shape: tuple[int, ...], device: Any) -> Tensor:
    """Values of both signs in no pattern, which grow from row to row."""
    steps = torch.arange(math.prod(shape), dtype=torch.float32, device="cpu")
    values = (steps.square() * 0.37 % 7 - 3.5) * (1 + 2 * steps / len(steps))
    return values.view(shape).to(device)


def _entries_per_band(of_two: Tensor, of_three: Tensor) -> int:
    """-1 if the part grows in another way."""
    if of_two.shape == of_three.shape:
        return 0
    entries = len(of_three) - len(of_two)
    is_even = of_two.shape == (2 * entries, *of_three.shape[1:])
    return entries if is_even else -1
