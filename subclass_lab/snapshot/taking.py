"""Record an object's state as plain data, which can cross to another process."""

import functools
import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.snapshot import walking

_KEPT_BYTES = 2**20  # larger data is recorded by its digest
_SCALARS = (type(None), bool, int, float, complex, str)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Elements:
    """A tensor's elements, in row-major order."""

    dtype: torch.dtype
    data: bytes
    is_digest: bool


@dataclass(eq=False)
class Snapshot:
    """One object. Snapshots form a graph with the cycles of the state itself."""

    type: str
    facts: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, "Snapshot"] = field(default_factory=dict)
    items: dict[str, "Snapshot"] = field(default_factory=dict)
    class_defaults: dict[str, "Snapshot"] = field(default_factory=dict)
    recomputed: frozenset[str] = frozenset()  # the attributes that a cached_property filled

    def has(self, path: str) -> bool:
        parts = self.attributes | self.items
        return not path or any(
            walking.is_under(path, [step]) and part.has(path[len(step) :])
            for step, part in parts.items()
        )


def take(root: Any, ignore: Iterable[str] = ()) -> Snapshot:
    """Snapshot ``root``, leaving out the paths in ``ignore``."""
    ignore = tuple(ignore)
    taken: dict[int, tuple[Any, Snapshot]] = {}

    def visit(obj: Any, path: str, depth: int) -> Snapshot:
        if id(obj) in taken:
            return taken[id(obj)][1]
        if len(taken) >= walking.MAX_OBJECTS or depth > walking.MAX_DEPTH:
            raise walking.TooLarge(path)
        node = Snapshot(type_name(type(obj)), _facts(obj))
        taken[id(obj)] = obj, node
        named = {f".{name}": value for name, value in walking.attributes(obj).items()}
        named.pop("._is_param", None)  # recorded as a fact
        node.recomputed = frozenset(step for step in named if _is_cached(type(obj), step[1:]))
        if named or "shape" in node.facts:
            node.class_defaults = _class_defaults(type(obj))
        for children, parts in ((node.attributes, named), (node.items, walking.items(obj))):
            for step, part in parts.items():
                if not walking.is_under(path + step, ignore):
                    children[step] = visit(part, path + step, depth + 1)
        return node

    return visit(root, "", 0)


def _is_cached(cls: type, name: str) -> bool:
    return isinstance(getattr(cls, name, None), functools.cached_property)


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")


def _class_defaults(cls: type) -> dict[str, Snapshot]:
    return {
        f".{name}": Snapshot(type_name(type(value)), _facts(value))
        for base in reversed(cls.__mro__)
        if base not in Tensor.__mro__
        for name, value in vars(base).items()
        if type(value) in _SCALARS and not name.startswith("__")
    }


def _facts(obj: Any) -> dict[str, Any]:
    cls = type(obj)
    if cls in _SCALARS:
        return {"value": repr(obj)}  # as text, NaN equals itself and -0.0 differs from 0.0
    if issubclass(cls, Tensor):
        return _tensor_facts(obj)
    if issubclass(cls, np.ndarray) and obj.dtype != object:
        digest = hashlib.blake2b(obj.tobytes(), digest_size=8).hexdigest()
        return {"value": f"{obj.dtype}{list(obj.shape)} {obj.ravel()[:4].tolist()} #{digest}"}
    if issubclass(cls, set | frozenset):
        return {"value": "{" + ", ".join(sorted(map(_text, obj))) + "}"}
    if issubclass(cls, walking.BY_NAME):
        return {"value": getattr(obj, "__qualname__", None) or _text(obj)}
    if issubclass(cls, (dict, *walking.SEQUENCES)) or walking.attributes(obj):
        return {}
    # An extension type: it has a value if it says how to compare one. A lock has none.
    has_value = cls.__eq__ is not object.__eq__ or cls.__module__ == "torch"
    return {"value": _text(obj)} if has_value else {}


def _text(obj: Any) -> str:
    try:
        text = repr(obj)
    except Exception:
        return f"<{type(obj).__name__}>"
    if isinstance(obj, torch.SymInt):
        return shell.without_serials(text)
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def _tensor_facts(tensor: Tensor) -> dict[str, Any]:
    kind = shell.kind_of(tensor)
    facts = {
        "Parameter status": issubclass(type(tensor), torch.nn.Parameter)
        or bool(walking.attributes(tensor).get("_is_param")),
        "requires_grad": shell.raw_property(tensor, "requires_grad"),
        "is_leaf": shell.raw_property(tensor, "is_leaf"),
    }
    if kind is ShellKind.COMPOUND:
        return facts | _compound_facts(shell.plain_alias(tensor))
    described = shell.shell_of(tensor)
    facts |= {
        "dtype": str(described.dtype),
        "shape": _numbers(described.size),
        "device": str(described.device),
        "layout": str(described.layout),
        "stride": _significant_strides(described),
        "offset": _numbers([described.offset]),
        "dispatch flags": dict(described.flags),
    }
    if kind is ShellKind.WRAPPER:
        facts["conj and neg bits"] = sorted(described.bits)
    elif kind is ShellKind.STORAGE and described.device.type != "meta":
        facts["elements"] = _elements(shell.storage_of(tensor), described)
    return facts


def _numbers(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(n if type(n) is int else _text(n) for n in values)


def _significant_strides(described: shell.Shell) -> tuple[Any, ...]:
    """A stride says nothing where there is no second element to step to."""
    size, stride = _numbers(described.size), _numbers(described.stride)
    pairs = zip(size, stride, strict=True)
    return tuple(None if n == 1 or 0 in size else step for n, step in pairs)


def _elements(storage: torch.UntypedStorage, described: shell.Shell) -> Elements | str:
    dtype = described.dtype
    if 0 in described.size:
        return Elements(dtype, b"", False)
    last = described.offset + sum(
        (n - 1) * step for n, step in zip(described.size, described.stride, strict=True)
    )
    if storage.nbytes() < (last + 1) * dtype.itemsize:
        return "freed"
    if not described.bits:  # as integers, since some dtypes have no copy kernel
        described = described._replace(dtype=_INTEGERS.get(dtype.itemsize, dtype))
    packed = torch.empty(described.size, dtype=described.dtype, device="cpu")
    packed.copy_(shell.make_plain(storage, described))
    memory = shell.storage_bytes(packed.untyped_storage())
    if len(memory) > _KEPT_BYTES:
        return Elements(dtype, hashlib.blake2b(memory).digest(), True)
    return Elements(dtype, bytes(memory), False)


def _compound_facts(plain: Tensor) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "dtype": str(plain.dtype),
        "shape": tuple(tuple(t.shape) for t in plain.unbind()) if plain.is_nested else plain.shape,
        "device": str(plain.device),
        "layout": str(plain.layout),
    }
    if plain.is_meta:
        return facts
    if plain.is_nested:
        dense = torch.cat([part.flatten() for part in plain.unbind()])
    else:
        dense = plain.dequantize() if plain.is_quantized else plain.to_dense().cpu().clone()
    return facts | {"elements": _elements(dense.untyped_storage(), shell.shell_of(dense))}
