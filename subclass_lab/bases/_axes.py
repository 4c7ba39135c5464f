"""Fields with an entry for each position along an axis.

They stay through operations that leave each element in place. An operation that moves elements is
run again on the positions' numbers, which shows where each entry goes. Any other drops them.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, operators
from subclass_lab.bases._equality import are_equal

_IN_PLACE = frozenset(
    [
        "alias",
        "detach",
        "data",
        "clone",
        "copy",
        "contiguous",
        "to",
        "to_copy",
        "type",
        "type_as",
        "cpu",
        "cuda",
        "pin_memory",
        "float",
        "double",
        "half",
        "bfloat16",
        "int",
        "long",
        "bool",
        "truediv",
        "floordiv",
        "mod",
        "invert",
        "where",
        "masked_fill",
        "softmax",
        "log_softmax",
        "cumsum",
        "dropout",
        "empty_like",
        "zeros_like",
        "ones_like",
        "full_like",
    ]
)
_RESHAPING = frozenset(
    ["view", "unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"]
)
_MOVING = _RESHAPING | frozenset(
    [
        "getitem",
        "slice",
        "select",
        "narrow",
        "index",
        "index_select",
        "split",
        "split_with_sizes",
        "tensor_split",
        "chunk",
        "unbind",
        "cat",
        "concat",
        "concatenate",
        "stack",
        "vstack",
        "hstack",
        "flip",
        "flipud",
        "fliplr",
        "roll",
        "repeat",
        "expand",
        "t",
        "T",
        "mT",
        "transpose",
        "permute",
        "movedim",
        "squeeze",
        "unsqueeze",
    ]
)
_UNKNOWN = -1


def require_fit(label: str, entries: Any, tensor: Tensor, axis: int) -> None:
    has_axis = -tensor.dim() <= axis < tensor.dim()
    if not (has_axis and hasattr(entries, "__len__") and len(entries) == tensor.shape[axis]):
        raise ValueError(
            f"{label} needs an entry for each position on axis {axis} of the shape "
            f"{tuple(tensor.shape)}, got {entries!r:.80}"
        )


@functools.cache
def _leaves_in_place(operation: str) -> bool:
    name = operation.strip("_")
    names = (name, name[1:]) if operation.startswith(("__r", "__i")) else (name,)
    return any(one in _IN_PLACE or operators.is_pointwise(one) for one in names)


def aligned(operation: str, operands: Sequence[Any], name: str, axis: int) -> list[Any]:
    """The operands whose entries line up with those of the result; the rest are broadcast."""
    owners = [x for x in operands if getattr(x, name) is not None]
    if not owners or not _leaves_in_place(operation):
        return []
    extents = [(x.dim() if axis >= 0 else 0, x.shape[axis]) for x in owners]
    return [x for x, extent in zip(owners, extents, strict=True) if extent == max(extents)]


def follow(
    cls: Any, operation: str, call: tuple[Any, Any, Any], operands: Sequence[Any], results: Any
) -> None:
    """Correct the fields that ``results`` were given. ``call`` is a function and its arguments."""
    for name, one in cls._fields.items():
        if one.axis is None:
            continue
        if operation.strip("_") in _MOVING:
            found = _moved(cls, operation, call, name, one.axis)
        else:
            sources = aligned(operation, operands, name, one.axis)
            found = [_if_it_fits(result, name, one.axis, sources) for result in results]
        for at, result in enumerate(results):
            setattr(result, name, found[at] if len(found) == len(results) else None)


def _if_it_fits(result: Tensor, name: str, axis: int, sources: Sequence[Tensor]) -> Any:
    fits = bool(sources) and (axis < 0 or result.dim() == sources[0].dim())
    fits = (
        fits and result.dim() >= sources[0].dim() and result.shape[axis] == sources[0].shape[axis]
    )
    return getattr(result, name) if fits else None


def _moved(cls: Any, operation: str, call: tuple[Any, Any, Any], name: str, axis: int) -> list[Any]:
    func, args, kwargs = call
    sources = dispatch.tensors_in(args[:1])
    held = [getattr(x, name, None) if hasattr(x, "_fields") else None for x in sources]
    if all(entries is None for entries in held):
        return []
    for source, entries in zip(sources, held, strict=True):
        if entries is not None:
            require_fit(f"{cls.__name__}.{name}", entries, source, axis)
    picks = []
    # It fails where sizes or indexes are symbolic, and the entries are then dropped.
    with contextlib.suppress(RuntimeError, TypeError, AssertionError), dispatch.without_modes():
        numbers = _numbered(sources, held, axis, operation.strip("_") in _RESHAPING)
        first = numbers[0] if isinstance(args[0], Tensor) else numbers
        moved = dispatch.tensors_in(func(first, *args[1:], **kwargs))
        least = sources[0].dim() if axis >= 0 else -axis
        picks = [_positions(one, axis) if one.dim() >= least else None for one in moved]
    known = [entries for entries in held if entries is not None]
    return [None if one is None or _UNKNOWN in one else _picked(known, one) for one in picks]


def _numbered(sources: list[Tensor], held: list[Any], axis: int, is_dense: bool) -> list[Tensor]:
    """Sources with equal entries get equal numbers, so that they can be joined on another axis."""
    found, count = [], 0
    is_one = all(are_equal(held[0], entries) for entries in held)
    for source, entries in zip(sources, held, strict=True):
        device = source.device if operators.has_values(source) else "cpu"
        shape = [int(n) for n in source.shape]
        numbers = torch.full((), _UNKNOWN, device=device)
        if entries is not None:
            along = [-1 if dim == axis % len(shape) else 1 for dim in range(len(shape))]
            numbers = torch.arange(count, count + len(entries), device=device).view(along)
            count += 0 if is_one else len(entries)
        found.append(numbers.expand(shape).contiguous() if is_dense else numbers.expand(shape))
    return found


def _positions(numbers: Tensor, axis: int) -> list[int] | None:
    """None unless each position on the axis comes from a single one."""
    if not numbers.numel():
        return None if numbers.shape[axis] else []
    across = [dim for dim in range(numbers.dim()) if dim != axis % numbers.dim()]
    lowest, highest = (numbers.amin(across), numbers.amax(across)) if across else (numbers,) * 2
    return lowest.tolist() if torch.equal(lowest, highest) else None


def _picked(held: list[Any], positions: list[int]) -> Any:
    first = held[0]
    if isinstance(first, Tensor):
        return torch.cat(held)[torch.tensor(positions, dtype=torch.int64, device=first.device)]
    if hasattr(first, "shape") and len(held) == 1:  # an array
        return first[positions]
    joined = [entry for entries in held for entry in entries]
    return (tuple if isinstance(first, tuple) else list)(joined[at] for at in positions)


def drop(tensor: Any) -> None:
    for name, one in tensor._fields.items():
        if one.axis is not None:
            setattr(tensor, name, None)
