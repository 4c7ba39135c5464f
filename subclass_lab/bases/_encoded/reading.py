"""Decoding no more than an operator reads, and no more at once than a band of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab.bases._encoded import rows, windows
from subclass_lab.bases._encoded.rows import Strip

aten = torch.ops.aten
_MOST_PRODUCTS = 32  # each reads all of the other operand, so more would be slow


def rows_for(aliases: Sequence[Any]) -> range | None:
    """Those that must be decoded for these windows of one array. None stands for all."""
    owner = aliases[0]
    if any(map(windows.is_whole, aliases)) or not all(layouts := [*map(rows.layout_of, aliases)]):
        return None
    return windows.rows_under(aliases, owner.whole_shape, layouts[0].height)  # type: ignore[union-attr]


def decoded(x: Any, band: range | None) -> Tensor:
    """These rows of its whole array. It may be one of the parts, so it must not be written to."""
    format, whole, layout = x._format(), x.whole_shape, rows.layout_of(x)
    if layout is None:
        return format.decode(x.parts, whole, x.dtype)

    def decode(some: range) -> Tensor:
        return format.decode(layout.cut(x.parts, some), (len(some), *whole[1:]), x.dtype)

    band, tall = range(whole[0]) if band is None else band, rows.rows_at_a_time(x, layout)
    if len(band) <= tall or not rows.has_values(x):
        return decode(band)
    values = torch.empty(len(band), *whole[1:], dtype=x.dtype, device=x.device)
    for start in range(0, len(band), tall):
        values[start : start + tall] = decode(band[start : start + tall])
    return values


def value_of(x: Any) -> Tensor:
    """Its window, as a plain tensor that must not be written to."""
    band = rows_for([x])
    is_thin = band and 2 * x.numel() <= len(band) * math.prod(x.whole_shape[1:])
    if is_thin and rows.strips_of(x):
        return _copy_out(torch.empty_like(windows.hollow(x), device=x.device), x)
    return windows.window_in(decoded(x, band), band, x)


def part_of(x: Any, strip: Strip) -> Any:
    return x._window(strip.of(windows.hollow(x)))


def _is_plain(*operands: Any) -> bool:
    return all(not shell.has_dispatch(type(x)) and x.layout is torch.strided for x in operands)


def _copy_out(target: Tensor, x: Any, non_blocking: bool = False) -> Any:
    strips = rows.strips_of(x) if _is_plain(target) and target.shape == x.shape else []
    for strip in strips:
        strip.of(target).copy_(value_of(part_of(x, strip)))
    return target if strips else NotImplemented


def _addmm(bias: Tensor | None, left: Tensor, right: Any, **factors: Any) -> Any:
    is_usual = not factors and _is_plain(left, *([] if bias is None else [bias]))
    fits = is_usual and left.dim() == right.dim() == 2 and left.shape[1] == right.shape[0]
    if not (fits and (strips := rows.strips_of(right, right.numel() // _MOST_PRODUCTS))):
        return NotImplemented
    shape = len(left), right.shape[1]
    bias = None if bias is None else bias.expand(shape)
    if strips[0].dim == 1:  # as in linear: each band gives some columns of the result
        result = left.new_empty(shape)
        for strip in strips:
            pair = left, value_of(part_of(right, strip))
            strip.of(result).copy_(aten.mm(*pair) if bias is None else strip.of(bias).addmm(*pair))
        return result
    total = left.new_zeros(shape, dtype=torch.promote_types(left.dtype, torch.float32))
    if not left.is_floating_point() or (bias is not None and bias.dtype != left.dtype):
        return NotImplemented
    for strip in strips:  # as in its backward pass: each band gives a term of the sum
        total += strip._replace(dim=1).of(left).mm(value_of(part_of(right, strip)))
    return (total if bias is None else total.add_(bias)).to(left.dtype)


def _bmm(left: Tensor, right: Any) -> Any:
    """``linear`` comes here for a batch that it cannot flatten, with its weight expanded."""
    if not (left.dim() == right.dim() == 3 and len(left) == len(right) and right.numel()):
        return NotImplemented
    if not _is_plain(left) or (right.stride(0) and len(right) > 1):
        return NotImplemented
    flat = _addmm(None, left.flatten(0, 1), right._window(windows.hollow(right)[0]))
    return flat if flat is NotImplemented else flat.unflatten(0, left.shape[:2])


def _rows_at(x: Any, positions: Tensor) -> Any:
    """``positions`` are not negative. The result has their shape, and then that of a row."""
    layout = rows.layout_of(x)
    is_of_rows = x.dim() and x.is_contiguous() and x.shape[1:] == x.whole_shape[1:]
    if not (layout and is_of_rows and _is_plain(positions) and x.numel()):
        return NotImplemented
    first, inset = divmod(x.storage_offset(), math.prod(x.shape[1:]))
    if inset or type(positions.numel()) is not int or positions.numel() > len(x):
        return NotImplemented
    # Through torch's own kernel, which refuses a position that is out of range.
    own = torch.arange(first, first + len(x), device=x.device)
    flat, format = own.index_select(0, positions.reshape(-1).to(x.device)), x._format()
    result = torch.empty(len(flat), *x.shape[1:], dtype=x.dtype, device=x.device)
    height, many = layout.height, rows.rows_at_a_time(x, layout) // layout.height
    for start in range(0, len(flat), many):
        some = flat[start : start + many]
        shape = len(some) * height, *x.shape[1:]
        groups = format.decode(layout.gather(x.parts, some // height), shape, x.dtype)
        offsets = torch.arange(len(some), device=x.device) * height + some % height
        result[start : start + many] = groups if height == 1 else groups[offsets]
    return result.view(*positions.shape, *x.shape[1:])


def _row_by_row(x: Any, compute: Callable[[Tensor], Tensor]) -> Any:
    strips = rows.strips_of(x)
    if not strips or strips[0].dim:
        return NotImplemented
    # Small results that were kept between the bands would stop their memory from being reused.
    first = compute(value_of(part_of(x, strips[0])))
    result = first.new_empty(len(x), *first.shape[1:])
    strips[0].of(result).copy_(first)
    for strip in strips[1:]:
        strip.of(result).copy_(compute(value_of(part_of(x, strip))))
    return result


def _index_select(x: Any, dim: int, positions: Tensor) -> Any:
    if positions.dim() != 1 or not -x.dim() <= dim < x.dim():
        return NotImplemented
    if dim % x.dim():
        return _row_by_row(x, lambda some: some.index_select(dim, positions))
    return _rows_at(x, positions)


def _index(x: Any, indices: Sequence[Tensor | None]) -> Any:
    given = [dim for dim, index in enumerate(indices) if index is not None]
    if not (given and x.dim() and rows.layout_of(x) and rows.has_values(x)):
        return NotImplemented
    first, *others = indices
    if first is None:  # indices that stand apart would put their axis in front of the rows
        are_together = given[-1] - given[0] == len(given) - 1
        return _row_by_row(x, lambda v: aten.index(v, indices)) if are_together else NotImplemented
    if first.dtype in (torch.bool, torch.uint8) and first.dim() != 1:
        return NotImplemented
    positions = aten.index(torch.arange(len(x), device=x.device), [first])
    found = _rows_at(x, positions)
    if found is NotImplemented or given == [0]:
        return found
    in_order = torch.arange(positions.numel(), device=x.device).view(positions.shape)
    return aten.index(found.view(-1, *x.shape[1:]), [in_order, *others])


def _embedding(x: Any, positions: Tensor, *for_backward: Any) -> Any:
    return _rows_at(x, positions) if x.dim() == 2 else NotImplemented


# The position of the argument that must be an instance, and what may return NotImplemented.
IN_BANDS: dict[Any, tuple[int, Callable[..., Any]]] = {
    aten.copy_.default: (1, _copy_out),
    aten.mm.default: (1, lambda left, right: _addmm(None, left, right)),
    aten.addmm.default: (2, _addmm),
    aten.bmm.default: (1, _bmm),
    aten.index_select.default: (0, _index_select),
    aten.index.Tensor: (0, _index),
    aten.embedding.default: (0, _embedding),
}
