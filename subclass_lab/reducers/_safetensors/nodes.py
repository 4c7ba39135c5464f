"""The structure of a file: a list of nodes, each of which refers only to earlier ones."""

from collections.abc import Sequence
from typing import Any

import torch

KEY = "subclass_lab"  # in the file's metadata
VERSION = 1
MOST_LEVELS = 100
_HEAVIEST_KEY = 10_000  # nodes, counting each every time that hashing would meet it
TOO_DEEP = f"is nested more than {MOST_LEVELS} levels deep"

Node = dict[str, Any]

CONSTANTS = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
# These are built from their items as arguments.
RECORDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "complex": (complex, ("real", "imag")),
    "slice": (slice, ("start", "stop", "step")),
    "range": (range, ("start", "stop", "step")),
}
SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class BadFile(Exception):
    """Its message goes on from the file's name."""


def inconsistent(detail: str) -> BadFile:
    return BadFile(f"is inconsistent with its own metadata: {detail}")


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def constant_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def references(node: Node) -> list[int]:
    """An item is a JSON atom, or the position of a node in a list of its own."""
    return [item[0] for item in node.get("items", ()) if type(item) is list]


def require_shallow(found: list[Node]) -> None:
    """Shared nodes can describe a huge tree in a few bytes, which hashing would walk."""
    levels, weights = [1] * len(found), [1] * len(found)
    for index, node in enumerate(found):
        if "items" not in node:
            continue
        items, kind = node["items"], node.get("kind")
        if type(items) is not list or not all(_is_item(item, index) for item in items):
            raise inconsistent(f"an item of node {index} is neither an atom nor an earlier node")
        below = references(node)
        levels[index] += max((levels[i] for i in below), default=0)
        weights[index] += len(items) + sum(weights[i] for i in below)
        if levels[index] > MOST_LEVELS:
            raise BadFile(TOO_DEEP)
        hashed = items if kind in ("set", "frozenset", "enum") else []
        if kind in ("dict", "ordered_dict"):
            hashed = items[len(items) % 2 :: 2]
        if any(type(item) is list and weights[item[0]] > _HEAVIEST_KEY for item in hashed):
            raise BadFile(f"has a key of more than {_HEAVIEST_KEY} parts")


def _is_item(item: Any, index: int) -> bool:
    if type(item) is list:
        return len(item) == 1 and type(item[0]) is int and 0 <= item[0] < index
    return type(item) is not dict


def sparse_tensor(layout: Any, parts: list[Any], size: Any, is_coalesced: bool) -> torch.Tensor:
    """Raises RuntimeError for indices that a kernel could not trust."""
    options = {"check_invariants": True, "size": size}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of memory lie from a tensor's first to its last."""
    return 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
