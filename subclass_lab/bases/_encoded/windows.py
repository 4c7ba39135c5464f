"""The geometry of an instance inside the whole array that its parts encode."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor


def is_whole(tensor: Any) -> bool:
    is_alike = tensor.shape == tuple(tensor.whole_shape) and tensor.is_contiguous()
    return is_alike and tensor.storage_offset() == 0


def covers_the_whole(tensor: Any) -> bool:
    """Each element once, in any order."""
    if tensor.numel() != math.prod(tensor.whole_shape) or tensor.storage_offset() != 0:
        return False
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def rows_under(tensors: Iterable[Any], whole: Sequence[int], height: int) -> range:
    """The fewest bands of rows that hold all of these windows."""
    band = height * math.prod(whole[1:])
    spans = [
        (
            x.storage_offset(),
            sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)),
        )
        for x in tensors
        if x.numel()
    ]
    first = min((start for start, _ in spans), default=0) // band
    last = max((start + length for start, length in spans), default=-1) // band
    return range(first * height, (last + 1) * height)


def fills_its_rows(tensor: Any, rows: range) -> bool:
    return tensor.is_contiguous() and tensor.numel() == len(rows) * math.prod(
        tensor.whole_shape[1:]
    )


def window_in(values: Tensor, start: int, tensor: Tensor) -> Tensor:
    """``values`` are those of the whole array from the element ``start`` on."""
    if not tensor.numel():
        return values.new_empty(tensor.shape)
    if tensor.is_contiguous() and tensor.numel() == values.numel():
        return values.view(tensor.shape)
    offset = values.storage_offset() + tensor.storage_offset() - start
    return values.as_strided(tensor.shape, tensor.stride(), offset)


def block_of(tensor: Any) -> list[slice] | None:
    """Where the window lies on each axis, if it is a block of the whole array."""
    whole = tensor.whole_shape
    strides = [math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
    if list(tensor.stride()) != strides or not tensor.numel():
        return None
    starts = [tensor.storage_offset() // step % n for step, n in zip(strides, whole, strict=True)]
    block = [slice(start, start + n) for start, n in zip(starts, tensor.shape, strict=True)]
    return block if all(one.stop <= n for one, n in zip(block, whole, strict=True)) else None
