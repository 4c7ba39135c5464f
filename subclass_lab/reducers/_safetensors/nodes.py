"""The structure of a file: a list of nodes, each of which refers only to earlier ones."""

from collections.abc import Sequence
from typing import Any

import torch

KEY = "subclass_lab"  # in the file's metadata
VERSION = 1
MOST_LEVELS = 100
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


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of memory lie from a tensor's first to its last."""
    return 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
