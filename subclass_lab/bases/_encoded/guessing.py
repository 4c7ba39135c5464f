"""Cutting and joining parts where nothing is declared. A guess counts once it decodes rightly."""

import itertools
import re
from collections.abc import Iterator, Sequence

from torch import Tensor

from subclass_lab._torch import operators
from subclass_lab.bases._encoded.format import Format, Parts, bits_of

_MOST_UNCUT = 2  # parts, such as a codebook, whose length only happens to be in proportion


def cuts(parts: Parts, block: Sequence[slice], whole: Sequence[int]) -> Iterator[Parts]:
    """Views of the parts that may encode a block of the whole array, the likeliest first."""
    cut = {name: _in_proportion(part, block, whole) for name, part in parts.items()}
    smaller = [name for name in parts if cut[name].shape != parts[name].shape]
    for count in range(_MOST_UNCUT + 1):
        for uncut in itertools.combinations(smaller, count):
            yield cut | {name: parts[name] for name in uncut}


def _in_proportion(part: Tensor, block: Sequence[slice], whole: Sequence[int]) -> Tensor:
    for dim, (where, size, length) in enumerate(zip(block, whole, part.shape, strict=False)):
        (start, early), (stop, late) = (divmod(n * length, size) for n in (where.start, where.stop))
        if not (early or late):
            part = part.narrow(dim, start, stop - start)
    return part


def gives(format: Format, parts: Parts, due: Tensor) -> bool:
    """Whether the parts decode to just this. On ``meta``, only the shape can be due."""
    if due.is_cuda and _reads_out_of_bounds(format, parts, due):
        return False
    try:
        got = format.decode(parts, due.shape, due.dtype)
    except Exception:  # parts that do not belong together may fail in any way
        return False
    return due.is_meta or (operators.has_values(due) and bits_of(got).equal(bits_of(due)))


def _reads_out_of_bounds(format: Format, parts: Parts, due: Tensor) -> bool:
    """The CPU raises then, where a GPU would assert, and be lost to the process."""
    try:
        format.decode({name: part.cpu() for name, part in parts.items()}, due.shape, due.dtype)
    except Exception as error:
        return bool(re.search("out of (bounds|range)", str(error)))
    return False
