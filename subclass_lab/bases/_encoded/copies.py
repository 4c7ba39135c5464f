"""Operators that work on the parts as they are: encoding again could move a lossy value."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import operators, own_stream
from subclass_lab.bases._encoded import drafts, guessing, reading, residue, rows, windows
from subclass_lab.bases._encoded.drafts import Draft
from subclass_lab.bases._encoded.format import Parts, parameters_of
from subclass_lab.bases._equality import are_equal

aten = torch.ops.aten
_AS_IT_IS = (None, torch.preserve_format)
_IN_ROW_ORDER = (*_AS_IT_IS, torch.contiguous_format)
_CAST_ROUNDINGS = 4  # by which parts in another dtype may be off from the value in that dtype


class _Piece(NamedTuple):
    """An array that is just one window of another."""

    parts: Parts
    shape: tuple[int, ...]
    residue: Tensor | None


def _declared_rows(x: Any) -> range | None:
    """The rows that the window is, if the class says that they can be cut out of the parts."""
    layout = rows.layout_of(x)
    band = layout and windows.rows_under([x], x.whole_shape, layout.height)
    return band if band and windows.fills_its_rows(x, band) else None


def _piece(x: Any) -> _Piece | None:
    if windows.covers_the_whole(x) and x.is_contiguous():
        return _Piece(x.parts, x.whole_shape, residue.held_by(x, None))
    if band := _declared_rows(x):
        shape = len(band), *x.whole_shape[1:]
        return _Piece(drafts.parts_of(x, band), shape, residue.held_by(x, band))
    if not ((rows.has_values(x) or x.is_meta) and (block := windows.block_of(x))):
        return None
    shape, kept = tuple(one.stop - one.start for one in block), residue.held_by(x, None)
    due = reading.value_of(x).reshape(shape)
    for cut in guessing.cuts(x.parts, block, x.whole_shape):
        parts = {name: part.contiguous() for name, part in cut.items()}
        if guessing.gives(x._format(), parts, due):
            return _Piece(parts, shape, None if kept is None else kept[block])
    return None


def _convert(
    x: Any, *, dtype: Any = None, device: Any = None, layout: Any = None, **options: Any
) -> Any:
    dtype, order = dtype or x.dtype, options.get("memory_format")
    if not x.can_hold(dtype) or layout not in (None, torch.strided):
        return NotImplemented
    if dtype is not x.dtype and not (x.dtype.is_floating_point and dtype.is_floating_point):
        return NotImplemented  # which of its parts hold the values is not known
    keeps_its_order = order in _AS_IT_IS or x.is_contiguous(memory_format=order)
    piece: _Piece | None
    if windows.covers_the_whole(x) and keeps_its_order:
        piece, stride = _Piece(x.parts, x.whole_shape, residue.held_by(x, None)), x.stride()
    elif order in _IN_ROW_ORDER and (piece := _piece(x)):
        stride = None
    else:
        return NotImplemented

    def copied(part: Tensor) -> Tensor:
        return part.to(device, copy=True).contiguous()

    parts = piece.parts if dtype is x.dtype else _cast(x, piece, dtype)
    result = x._new({n: copied(p) for n, p in parts.items()}, piece.shape, dtype, x.shape, stride)
    if piece.residue is not None:
        result.residue = copied(piece.residue)
    return result


def _cast(x: Any, piece: _Piece, dtype: torch.dtype) -> Parts:
    """Parts in the dtype that ``encode`` was given follow the cast, if the value then does too."""
    old, new, format = x.encodes_in(x.dtype), x.encodes_in(dtype), x._format()
    cast = {name: p.to(new) if p.dtype is old else p for name, p in piece.parts.items()}
    is_the_same = all(cast[name] is part for name, part in piece.parts.items())
    asks_for_it = "dtype" in parameters_of(x.__class__.decode)
    if (is_the_same and not asks_for_it) or not rows.has_values(x) or 0 in piece.shape:
        return cast
    due = format.decode(piece.parts, piece.shape, x.dtype).to(dtype)
    eps = max(torch.finfo(one).eps for one in (x.dtype, dtype))
    allowed = _CAST_ROUNDINGS * eps * float(due.nan_to_num(0, 0, 0).abs().max())
    for parts in (cast, piece.parts):
        with contextlib.suppress(Exception):  # decode may refuse them in any way
            if format.decode(parts, piece.shape, dtype).allclose(due, 0, allowed, equal_nan=True):
                return parts
    return format.encode_or_refuse(due)


def _copy_(x: Any, source: Any, non_blocking: bool = False) -> Any:
    is_alike = type(source) is type(x) and (source.shape, source.dtype) == (x.shape, x.dtype)
    if not (is_alike and are_equal(x._settings(), source._settings())):
        return NotImplemented
    if x.is_meta or source.is_meta or x.parts.keys() != source.parts.keys() or not x.numel():
        return NotImplemented
    are_whole = x.whole_shape == source.whole_shape and x.stride() == source.stride()
    # The compiler's source is the whole array of its input, as the graph has left it.
    is_written_back = operators.is_being_written_back(next(iter(x.parts.values())))
    if are_whole and (is_written_back or all(map(windows.covers_the_whole, (x, source)))):
        kept = _residue_for(x, residue.held_by(source, None))
        draft: Draft | None = Draft(x, None, drafts.fitting(x, None, source.parts), kept)
    else:
        draft = _joined(x, source)
    if draft is None:
        return NotImplemented
    draft.store()
    return x


def _residue_for(x: Any, theirs: Tensor | None) -> Tensor | None:
    if x.residue is None or (theirs is None and not x.residue.numel()):
        return None
    return x.residue.new_zeros(()) if theirs is None else theirs


def _joined(x: Any, source: Any) -> Draft | None:
    """Its array, with the parts of the source in the place of the window."""
    block = windows.block_of(x)
    piece = _piece(source) if block else None
    if not (block and piece and piece.shape == tuple(one.stop - one.start for one in block)):
        return None
    given = {name: part.to(x.device, copy=True) for name, part in piece.parts.items()}
    kept = _residue_for(x, None if piece.residue is None else piece.residue.clone())
    if piece.shape == x.whole_shape:
        return Draft(x, None, drafts.fitting(x, None, given), kept)
    if band := _declared_rows(x):
        with contextlib.suppress(drafts.NeedsAllRows):
            return Draft(x, band, drafts.fitting(x, band, given), kept)
    if not rows.has_values(x):
        return None
    due = reading.decoded(x, None).clone()
    due[block] = reading.value_of(source).reshape(piece.shape)
    parts = {name: part.clone() for name, part in x.parts.items()}
    for cut in guessing.cuts(parts, block, x.whole_shape):
        if not all(drafts.takes(cut[name], given[name]) for name in cut):
            continue
        for name, part in cut.items():
            part.copy_(given[name])
        if not guessing.gives(x._format(), parts, due):
            return None
        if kept is not None:
            held = residue.held_by(x, None)
            whole = x.residue.new_zeros(x.whole_shape) if held is None else held.clone()
            whole[block], kept = kept, whole
        return Draft(x, None, parts, kept)
    return None


def _blank(x: Any, shape: Sequence[int], options: dict[str, Any]) -> Any:
    """FSDP2, DTensor and checkpoints copy a weight into such a tensor, so it has its format."""
    is_strided = options.get("layout") in (None, torch.strided)
    is_alike = is_strided and options.get("dtype") in (None, x.dtype)
    if not (is_alike and x.holds_any_value and options.get("memory_format") in _IN_ROW_ORDER):
        return NotImplemented
    layout, times, some = rows.layout_of(x), 1, tuple(shape)
    if layout and some[1:] == x.whole_shape[1:] and some[0] and not some[0] % layout.height:
        times, some = some[0] // layout.height, (layout.height, *some[1:])
    format = x._format()
    zeros = torch.zeros(some, dtype=x.dtype, device=options.get("device") or x.device)
    is_real = operators.has_values(zeros)
    apart = own_stream.OwnStream() if is_real else contextlib.nullcontext()
    with contextlib.suppress(Exception), apart:  # it may refuse this shape
        encoded = format.encode(zeros)
        # A scale of zero may have given NaN.
        for parts in (encoded, {name: torch.zeros_like(part) for name, part in encoded.items()}):
            value = format.decode(parts, some, x.dtype)
            if not is_real or not value.any():
                own = [name for name in parts if times > 1 and name not in x.shared_parts]
                tiled = {n: parts[n].repeat(times, *[1] * (parts[n].dim() - 1)) for n in own}
                return x._new(parts | tiled, shape, x.dtype)
    return NotImplemented


def _new_zeros(x: Any, shape: Sequence[int], **options: Any) -> Any:
    has_its_rows = len(shape) > 1 and tuple(shape[1:]) == x.shape[1:] and math.prod(shape[1:])
    is_its_shape = tuple(shape) == x.shape == tuple(x.whole_shape)
    return _blank(x, shape, options) if has_its_rows or is_its_shape else NotImplemented


def _new_empty(x: Any, shape: Sequence[int], **options: Any) -> Any:
    return _empty_like(x, **options) if tuple(shape) == x.shape else NotImplemented


def _empty_like(x: Any, **options: Any) -> Any:
    is_array = x.is_contiguous() and x.shape[1:] == tuple(x.whole_shape[1:]) and x.dim()
    return _blank(x, x.shape, options) if is_array else NotImplemented


def _pin_memory(x: Any, *device: Any) -> Any:
    parts = {name: part.pin_memory() for name, part in x.parts.items()}
    result = x._new(parts, x.whole_shape, x.dtype, x.shape, x.stride(), x.storage_offset())
    if (kept := residue.held_by(x, None)) is not None:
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
    aten._pin_memory.default: _pin_memory,
    aten.is_pinned.default: lambda x, *_: all(p.is_pinned() for p in x.parts.values() if p.numel()),
}
