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
_found: dict[Any, "RowLayout | None"] = {}


class RowLayout(NamedTuple):
    """Each band of ``height`` rows has so many leading entries in each part; 0 if all share it."""

    height: int
    entries: dict[str, int]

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
            not n or part.shape[:1] == (rows // self.height * n,)
            for part, n in ((parts[name], n) for name, n in self.entries.items())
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
        if layout := _found[key]:
            return layout if layout.fits(parts, shape[0]) else None
    return None


def _tried(
    format: Format, height: int, rest: Sequence[int], dtype: Any, device: torch.device
) -> RowLayout | None:
    # A format may refuse such a shape in any way, and may draw random numbers.
    with contextlib.suppress(Exception), dispatch.without_modes(), randomness.restoring():
        sample = _sample((3 * height, *rest), "cpu" if device.type == "meta" else device).to(dtype)
        two, three = format.encode(sample[: 2 * height]), format.encode(sample)
        entries = {name: _entries_per_band(two[name], three[name]) for name in three}
        layout = RowLayout(height, entries)
        pruned = format.encode(sample * (sample > 0))
        is_steady = all(pruned[name].shape == part.shape for name, part in three.items())
        if not is_steady or min(entries.values()) < 0 or not any(entries.values()):
            return None
        whole = format.decode(three, sample.shape, dtype)
        for start in range(0, len(sample), height):
            band = layout.cut(three, range(start, start + height))
            if not format.decode(band, (height, *rest), dtype).equal(whole[start : start + height]):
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
