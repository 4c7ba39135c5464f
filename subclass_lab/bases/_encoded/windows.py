"""The geometry of an instance inside the whole array that its parts encode."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def hollow(tensor: Any) -> Tensor:
    """A meta tensor works out geometry, and checks arguments, without any data."""
    whole = torch.empty(math.prod(tensor.whole_shape), dtype=tensor.dtype, device="meta")
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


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


def window_in(values: Tensor, band: range | None, tensor: Tensor) -> Tensor:
    """``values`` are those of a band of rows of the whole array, or of all."""
    start = band.start * math.prod(values.shape[1:]) if band else 0
    if not tensor.numel():
        return values.new_empty(tensor.shape)
    if tensor.is_contiguous() and tensor.numel() == values.numel():
        return values.view(tensor.shape)
    offset = values.storage_offset() + tensor.storage_offset() - start
    return values.as_strided(tensor.shape, tensor.stride(), offset)


def block_of(tensor: Any) -> tuple[slice, ...] | None:
    """Where the window lies on each axis, if it is a block of the whole array, in its order."""
    whole = tensor.whole_shape
    numbers = *whole, *tensor.shape, tensor.storage_offset()
    if not (whole and all(type(n) is int for n in numbers) and tensor.numel()):
        return None
    strides = [math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
    count, left_over = divmod(tensor.numel(), strides[0])
    if tensor.is_contiguous() and not (left_over or tensor.storage_offset() % strides[0]):
        shape = count, *whole[1:]
    elif list(tensor.stride()) == strides:
        shape = tuple(tensor.shape)
    else:
        return None
    starts = [tensor.storage_offset() // step % n for step, n in zip(strides, whole, strict=True)]
    block = tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))
    return block if all(one.stop <= n for one, n in zip(block, whole, strict=True)) else None
