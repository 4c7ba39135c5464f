"""Operators that work on the parts as they are: encoding again could move a lossy value."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import operators, randomness
from subclass_lab.bases._encoded import windows
from subclass_lab.bases._encoded.bands import Band, residue_of
from subclass_lab.bases._encoded.format import Parts
from subclass_lab.bases._equality import are_equal

aten = torch.ops.aten
_AS_IT_IS = (None, torch.preserve_format)


def _own_rows(x: Any) -> range | None:
    """The rows that the window is, if they can be cut out of the parts."""
    layout = x._layout() if type(x.storage_offset()) is int else None
    if layout is None:
        return None
    rows = windows.rows_under([x], x.whole_shape, layout.height)
    return rows if windows.fills_its_rows(x, rows) else None


def _keeps_its_order(x: Any, order: Any) -> bool:
    return order in _AS_IT_IS or x.is_contiguous(memory_format=order)


def _convert(
    x: Any, *, dtype: Any = None, device: Any = None, layout: Any = None, **options: Any
) -> Any:
    dtype, order = dtype or x.dtype, options.get("memory_format")
    if not x.can_hold(dtype) or layout not in (None, torch.strided):
        return NotImplemented
    if dtype is not x.dtype and not (x.dtype.is_floating_point and dtype.is_floating_point):
        return NotImplemented  # which of its parts hold the values is not known
    old, new = x.encodes_in(x.dtype), x.encodes_in(dtype)

    def converted(part: Tensor) -> Tensor:
        return part.to(device, new if part.dtype is old else None, copy=True)

    if windows.covers_the_whole(x) and _keeps_its_order(x, order):
        parts, whole, kept, stride = x.parts, x.whole_shape, residue_of(x, None), x.stride()
    elif order in (*_AS_IT_IS, torch.contiguous_format) and (piece := _piece(x)):
        (parts, whole, kept), stride = piece, None
    else:
        return NotImplemented
    parts = {name: converted(part).contiguous() for name, part in parts.items()}
    result = x._new(parts, whole, dtype, x.shape, stride)
    if kept is not None:
        result.residue = kept.to(device, copy=True).contiguous()
    return result


def _piece(x: Any) -> tuple[Parts, Sequence[int], Tensor | None] | None:
    """The parts, shape and residue of an array that is just this window."""
    if (rows := _own_rows(x)) is not None:
        shape = len(rows), *x.whole_shape[1:]
        return x._layout().cut(x.parts, rows), shape, residue_of(x, rows)
    block = x._layout() and operators.has_values(x) and windows.block_of(x)
    if not block:
        return None
    parts = {name: _in_proportion(part, block, x.whole_shape) for name, part in x.parts.items()}
    with contextlib.suppress(Exception):  # it is only a guess, which decode may refuse
        if x._format().decode(parts, x.shape, x.dtype).equal(Band([x], False).window(x)):
            kept = residue_of(x, None)
            return parts, x.shape, None if kept is None else kept[tuple(block)]
    return None


def _in_proportion(part: Tensor, block: list[slice], whole: Sequence[int]) -> Tensor:
    for dim, (where, size, length) in enumerate(zip(block, whole, part.shape, strict=False)):
        if where.start * length % size == where.stop * length % size == 0:
            part = part.narrow(
                dim, where.start * length // size, (where.stop - where.start) * length // size
            )
    return part.contiguous()


def _copy_(x: Any, source: Any, non_blocking: bool = False) -> Any:
    is_alike = type(source) is type(x) and (source.shape, source.dtype) == (x.shape, x.dtype)
    if not (is_alike and are_equal(x._settings(), source._settings())):
        return NotImplemented
    if x.is_meta or source.is_meta:
        return NotImplemented
    rows = source_rows = None
    target, given = x.parts, source.parts
    are_whole = tuple(x.whole_shape) == tuple(source.whole_shape) and x.stride() == source.stride()
    if not (are_whole and windows.covers_the_whole(x) and windows.covers_the_whole(source)):
        rows, source_rows, layout = _own_rows(x), _own_rows(source), x._layout()
        if not (rows and source_rows and x.whole_shape[1:] == source.whole_shape[1:]):
            return NotImplemented
        target, given = layout.cut(target, rows), layout.cut(given, source_rows)
        if layout.shares_a_part and not _spares_other_rows(x, rows, given):
            return NotImplemented
    if target.keys() != given.keys():
        return NotImplemented
    for name, part in target.items():
        new = given[name] if rows is None else given[name].clone()  # the rows may overlap
        if part.shape == new.shape:
            part.copy_(new)
        else:
            part.set_(new.to(part.device, copy=True))
    theirs = residue_of(source, source_rows)
    if (ours := residue_of(x, rows, create=theirs is not None)) is not None:
        ours.zero_() if theirs is None else ours.copy_(theirs.clone())
    return x


def _spares_other_rows(x: Any, rows: range, given: Parts) -> bool:
    """Whether they read the same with the shared parts of the source, as zeros do."""
    layout, parts, format = x._layout(), x.parts, x._format()
    if not operators.has_values(x):
        return False
    shared = {name: given[name].to(x.device) for name, n in layout.entries.items() if not n}
    before, after = (format.decode(p, x.whole_shape, x.dtype) for p in (parts, parts | shared))
    return all(before[at].equal(after[at]) for at in (slice(rows.start), slice(rows.stop, None)))


def _blank(x: Any, shape: Sequence[int], options: dict[str, Any]) -> Any:
    """FSDP2, DTensor and checkpoints copy a weight into such a tensor, so it has its format."""
    is_alike = options.get("dtype") in (None, x.dtype) and options.get("layout") in (
        None,
        torch.strided,
    )
    if not (is_alike and x.holds_any_value and options.get("memory_format") in _IN_ROW_ORDER):
        return NotImplemented
    device = options.get("device") or x.device
    with contextlib.suppress(Exception), randomness.restoring():  # it may refuse this shape
        format, zeros = x._format(), torch.zeros(shape, dtype=x.dtype, device=device)
        encoded = format.encode(zeros)
        # A scale of zero may have given NaN.
        for parts in (encoded, {name: torch.zeros_like(part) for name, part in encoded.items()}):
            value = format.decode(parts, shape, x.dtype)
            if not operators.has_values(value) or not value.any():
                return x._new(parts, shape, x.dtype)
    return NotImplemented


_IN_ROW_ORDER = (*_AS_IT_IS, torch.contiguous_format)


def _new_zeros(x: Any, shape: Sequence[int], **options: Any) -> Any:
    has_its_rows = len(shape) > 1 and tuple(shape[1:]) == x.shape[1:] and math.prod(shape[1:])
    is_its_shape = tuple(shape) == x.shape == tuple(x.whole_shape)
    return _blank(x, shape, options) if has_its_rows or is_its_shape else NotImplemented


def _new_empty(x: Any, shape: Sequence[int], **options: Any) -> Any:
    return _empty_like(x, **options) if tuple(shape) == x.shape else NotImplemented


def _empty_like(x: Any, **options: Any) -> Any:
    is_array = x.is_contiguous() and x.shape[1:] == tuple(x.whole_shape[1:]) and x.dim()
    return _blank(x, x.shape, options) if is_array else NotImplemented


def _rows_at(x: Any, positions: Tensor) -> Any:
    layout = x._layout() if windows.is_whole(x) else None
    if not layout or layout.height != 1 or type(positions) is not Tensor or x._has_axes:
        return NotImplemented
    flat, count = positions.reshape(-1), len(x)
    parts = {
        name: part.unflatten(0, (count, n)).index_select(0, flat).flatten(0, 1) if n else part
        for name, part in x.parts.items()
        for n in [layout.entries[name]]
    }
    rows = x._format().decode(parts, (len(flat), *x.shape[1:]), x.dtype)
    return x.wrap_result(rows.view(*positions.shape, *x.shape[1:]))


def _index_select(x: Any, dim: int, positions: Tensor) -> Any:
    return _rows_at(x, positions) if dim == 0 and positions.dim() == 1 else NotImplemented


def _embedding(x: Any, positions: Tensor, *for_backward: Any) -> Any:
    return _rows_at(x, positions) if x.dim() == 2 else NotImplemented


def _pin_memory(x: Any, *device: Any) -> Any:
    parts = {name: part.pin_memory() for name, part in x.parts.items()}
    result = x._new(parts, x.whole_shape, x.dtype, x.shape, x.stride(), x.storage_offset())
    if (kept := residue_of(x, None)) is not None:
        result.residue = kept.pin_memory()
    return result


# Each is called only if its first argument is an instance, and may return NotImplemented.
ON_THE_PARTS: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _convert,
    aten._to_copy.default: _convert,
    aten.copy_.default: _copy_,
    aten.new_zeros.default: _new_zeros,
    aten.new_empty.default: _new_empty,
    aten.empty_like.default: _empty_like,
    aten.index_select.default: _index_select,
    aten.embedding.default: _embedding,
    aten._pin_memory.default: _pin_memory,
    aten.is_pinned.default: lambda x, *_: all(p.is_pinned() for p in x.parts.values() if p.numel()),
}
