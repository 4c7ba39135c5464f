"""Which entries of each part belong to which rows, as the class declares it."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import operators
from subclass_lab.bases._encoded.format import Parts

# A band is a small share of its array. On the CPU it fits the cache; elsewhere launches cost more.
_BANDS, _LEAST_BAND = 64, 2**17
_MOST_ON_THE_CPU, _LEAST_ON_A_DEVICE = 2**20, 2**22


class RowLayout(NamedTuple):
    """Each ``height`` of the ``total`` rows have an equal share of a part's first axis."""

    total: int
    height: int
    shared: Collection[str]

    def cut(self, parts: Parts, rows: range) -> Parts:
        """Views of the parts, for rows that start and end at a multiple of ``height``."""

        def share(part: Tensor) -> Tensor:
            length = part.shape[0]
            return part[length * rows.start // self.total : length * rows.stop // self.total]

        return {name: part if name in self.shared else share(part) for name, part in parts.items()}

    def gather(self, parts: Parts, groups: Tensor) -> Parts:
        """Copies of the parts, for the groups of ``height`` rows at these positions."""

        def share(part: Tensor) -> Tensor:
            by_group = part.unflatten(0, (self.total // self.height, -1))
            return by_group.index_select(0, groups).flatten(0, 1)

        return {name: part if name in self.shared else share(part) for name, part in parts.items()}


def layout_of(x: Any) -> RowLayout | None:
    """None unless the class declares one, and this instance's shapes fit it."""
    if not (height := int(x.independent_rows)):
        return None
    whole, shared = x.whole_shape, x.shared_parts
    lengths = [(*part.shape, 0)[0] for name, part in x.parts.items() if name not in shared]
    numbers = *whole, x.storage_offset(), *x.shape, *x.stride(), *lengths
    if set(map(type, numbers)) != {int} or len(whole) < 2 or 0 in whole:
        return None
    groups, left_over = divmod(whole[0], height)
    if left_over or 0 in lengths or any(length % groups for length in lengths):
        return None
    return RowLayout(whole[0], height, shared)


def has_values(x: Any) -> bool:
    return operators.has_values(next(iter(x.parts.values())))


def rows_at_a_time(x: Any, layout: RowLayout, least_elements: int = 0) -> int:
    share = max(_LEAST_BAND, math.prod(x.whole_shape) // _BANDS)
    usual = min(share, _MOST_ON_THE_CPU) if x.is_cpu else max(share, _LEAST_ON_A_DEVICE)
    groups = max(usual, least_elements) // math.prod(x.whole_shape[1:]) // layout.height
    return max(1, groups) * layout.height


class Strip(NamedTuple):
    """A stretch of one axis of a window."""

    dim: int
    start: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        return torch.narrow(tensor, *self)


def strips_of(x: Any, least_elements: int = 0) -> list[Strip]:
    """A large window in pieces that each lie in a band of rows of their own. Otherwise none."""
    layout = layout_of(x)
    is_large = layout and math.prod(x.whole_shape) > _LEAST_BAND
    if not (layout and is_large and x.dim() and x.numel() and has_values(x)):
        return []
    row = math.prod(x.whole_shape[1:])
    dim = max(range(x.dim()), key=lambda d: (x.shape[d] > 1, x.stride(d)))
    (step, drift), (first, inset) = divmod(x.stride(dim), row), divmod(x.storage_offset(), row)
    reach = sum((n - 1) * x.stride(d) for d, n in enumerate(x.shape) if d != dim)
    if drift or not step or inset + reach >= row:
        return []
    tall, length = rows_at_a_time(x, layout, least_elements), x.shape[dim]
    edges = range((first // tall + 1) * tall, first + (length - 1) * step + 1, tall)
    starts = sorted({0, *(math.ceil((edge - first) / step) for edge in edges)})
    pairs = zip(starts, [*starts[1:], length], strict=True)
    return [Strip(dim, start, stop - start) for start, stop in pairs] if starts[1:] else []
