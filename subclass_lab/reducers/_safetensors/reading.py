"""From nodes to objects. The file is not trusted: it can only choose among the allowed classes."""

import dataclasses
import enum
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from subclass_lab._torch import shell
from subclass_lab.reducers import _state, rebuild_v1
from subclass_lab.reducers._safetensors import nodes
from subclass_lab.reducers._safetensors.nodes import BadFile, Node, class_name, inconsistent

_HEAVIEST_KEY = 10_000  # nodes, counting each every time that hashing would meet it
_NAMES_SHOWN = 20


class NodeReader:
    def __init__(self, file: Any, allow: Iterable[type], device: torch.device) -> None:
        self._file, self._device = file, device
        self._classes = {class_name(cls): cls for cls in (Tensor, Parameter, *allow)}
        self._names = set(file.keys())
        self._loaded: dict[str, Tensor] = {}

    def entries(self) -> dict[str, Tensor]:
        return {name: self._entry(name) for name in sorted(self._names)}

    def _entry(self, name: str) -> Tensor:
        if name not in self._names:
            raise ValueError(f"there is no entry {name!r}")
        if name not in self._loaded:
            # A copy, since the library maps the file, and that may be saved over.
            self._loaded[name] = self._file.get_tensor(name).to(self._device, copy=True)
        return self._loaded[name]

    def read(self, found: list[Node]) -> Any:
        self._require_allowed(found)
        _require_shallow(found)
        built: list[Any] = []
        for index, node in enumerate(found):
            items = [built[i[0]] if type(i) is list else i for i in node.get("items", ())]
            try:
                built.append(self._build(node, items))
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                problem = f"it lacks {error}" if type(error) is KeyError else str(error)
                raise inconsistent(f"in node {index}, {problem:.300}") from error
        if unused := self._names - self._loaded.keys():
            raise inconsistent(f"nothing refers to the entry {min(unused)!r}")
        if not isinstance(built[-1], dict):
            raise inconsistent("its last node is not a dict")
        return built[-1]

    def _require_allowed(self, found: list[Node]) -> None:
        named = {str(node["class"]) for node in found if "class" in node}
        if missing := sorted(named - self._classes.keys()):
            shown = ", ".join(f"{name!r:.200}" for name in missing[:_NAMES_SHOWN])
            raise BadFile(
                f"names classes that are not allowed: {shown}. Pass those you trust in allow"
            )

    def _build(self, node: Node, items: list[Any]) -> Any:
        kind = node["kind"]
        if kind in nodes.SEQUENCES:
            return nodes.SEQUENCES[kind](items)
        if kind in nodes.RECORDS:
            return nodes.RECORDS[kind][0](*items)
        if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](node["text"])
        if kind in _FROM_ITEMS:
            return _FROM_ITEMS[kind](items)
        if kind in _OF_A_CLASS:
            return _OF_A_CLASS[kind](self._classes[node["class"]], items)
        tensors = {"tensor": self._tensor, "meta": _meta, "sparse": _sparse, "array": _array}
        tensors |= {"subclass": self._subclass, "wrapper": self._wrapper}
        _require(kind in tensors, f"{kind!r} is not a kind of node")
        return tensors[kind](node, items)

    def _tensor(self, node: Node, items: list[Any]) -> Tensor:
        entry, dtype, size = (
            self._entry(node["entry"]),
            _constant(node["dtype"]),
            tuple(node["size"]),
        )
        if "stride" in node:
            described = _described(node, entry.device)
            needed = described.offset + nodes.extent(size, described.stride)
            fits = needed * dtype.itemsize <= entry.nbytes
            _require(fits, f"the entry {node['entry']!r} is too small for {dtype} {size}")
            return shell.make_plain(entry.untyped_storage(), described)
        said = f"the entry {node['entry']!r} is {entry.dtype} {tuple(entry.shape)}"
        _require((entry.dtype, entry.shape) == (dtype, size), f"{said}, not {dtype} {size}")
        if stride := node.get("restride"):
            _require(nodes.extent(size, stride) == math.prod(size), "its strides leave gaps")
            entry = self._loaded[node["entry"]] = entry.new_empty_strided(size, stride).copy_(entry)
        return entry.detach()

    def _subclass(self, node: Node, items: list[Any]) -> Tensor:
        options = node["requires_grad"], node["flags"]
        return _with_state(
            rebuild_v1.subclass(self._classes[node["class"]], items[0], *options), items[1:]
        )

    def _wrapper(self, node: Node, items: list[Any]) -> Tensor:
        device = (
            torch.device("meta") if node["is_meta"] else torch.empty(0, device=self._device).device
        )
        size, stride, offset, dtype, _, _, _, bits, _ = _described(node, device)
        geometry = dtype, size, stride, offset, _constant(node["layout"]), device
        options = node["requires_grad"], bits, node["flags"]
        return _with_state(
            rebuild_v1.wrapper(self._classes[node["class"]], *geometry, *options), items
        )


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _require_shallow(found: list[Node]) -> None:
    """Shared nodes can describe a huge tree in a few bytes, which hashing would walk."""
    levels: list[int] = []
    weights: list[int] = []
    for index, node in enumerate(found):
        items = node.get("items", [])
        if type(items) is not list or not all(_is_item(item, index) for item in items):
            raise inconsistent(f"an item of node {index} is neither an atom nor an earlier node")
        below, kind = nodes.references(node), node.get("kind")
        levels.append(1 + max((levels[i] for i in below), default=0))
        weights.append(1 + len(items) + sum(weights[i] for i in below))
        if levels[-1] > nodes.MOST_LEVELS:
            raise BadFile(nodes.TOO_DEEP)
        is_keyed = kind in ("dict", "ordered_dict")
        hashed = (
            items[len(items) % 2 :: 2]
            if is_keyed
            else items * (kind in ("set", "frozenset", "enum"))
        )
        if any(type(item) is list and weights[item[0]] > _HEAVIEST_KEY for item in hashed):
            raise BadFile(f"has a key of more than {_HEAVIEST_KEY} parts")


def _is_item(item: Any, index: int) -> bool:
    if type(item) is list:
        return len(item) == 1 and type(item[0]) is int and 0 <= item[0] < index
    return type(item) is not dict


def _constant(name: str) -> Any:
    found = vars(torch).get(name)  # getattr would import a lazy submodule of that name
    _require(type(found) in nodes.CONSTANTS, f"this torch has no dtype or layout {name!r}")
    return found


def _described(node: Node, device: torch.device) -> shell.Shell:
    size, stride, dtype = tuple(node["size"]), tuple(node["stride"]), _constant(node["dtype"])
    rebuild_v1.check_geometry(dtype, size, stride, node["offset"], False, node["bits"])
    return shell.Shell(
        size, stride, node["offset"], dtype, device, torch.strided, False, node["bits"], {}
    )


def _meta(node: Node, items: list[Any]) -> Tensor:
    size, stride, offset, dtype, _, _, _, bits, _ = _described(node, torch.device("meta"))
    return rebuild_v1.meta_tensor(dtype, size, stride, offset, False, bits)


def _sparse(node: Node, items: list[Any]) -> Tensor:
    _require(all(type(item) is Tensor for item in items), "its parts are not plain tensors")
    layout, options = _constant(node["layout"]), {"check_invariants": True, "size": node["size"]}
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(*items, is_coalesced=node["is_coalesced"], **options)
    return torch.sparse_compressed_tensor(*items, layout=layout, **options)


def _array(node: Node, items: list[Any]) -> Any:
    import numpy

    dtype, [data] = numpy.dtype(str(node["dtype"])), items
    _require(type(data) is Tensor and not dtype.hasobject, "it is not an array of numbers or text")
    flat = data.cpu().numpy().view(dtype).copy() if len(data) else numpy.empty(0, dtype)
    return flat.reshape(())[()] if node["size"] is None else flat.reshape(node["size"])


def _dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _ordered_dict(items: list[Any]) -> OrderedDict[Any, Any]:
    built = OrderedDict(_dict(items[1:]))
    return _with_attributes(built, [items[0], {}])


def _with_attributes(obj: Any, items: list[Any]) -> Any:
    """Past ``__setattr__`` and properties, so that none of the class's code runs."""
    attributes, slots = items
    _require(type(attributes) is type(slots) is dict, "its attributes are not a dict")
    _require(
        slots.keys() <= set(shell.slot_names(type(obj))), "it names a slot that its class lacks"
    )
    if attributes:
        vars(obj).update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)
    return obj


def _with_state(tensor: Tensor, items: list[Any]) -> Tensor:
    """The class may have gained or lost its ``__setstate__`` since the file was written."""
    if _state.overrides(type(tensor), "__setstate__"):
        tensor.__setstate__(items[0] if not any(items[1:]) else tuple(items))
        return tensor
    return _with_attributes(tensor, items if items[1:] else list(_state.split_state(items[0])))


def _enum(cls: Any, items: list[Any]) -> Any:
    [name] = items
    _require(issubclass(cls, enum.Enum), f"{cls.__name__} is not an enum")
    if issubclass(cls, enum.Flag) and type(name) is int:
        return cls(name)
    _require(type(name) is str and name in cls.__members__, f"{cls.__name__} has no such member")
    return cls[name]


def _namedtuple(cls: Any, items: list[Any]) -> Any:
    fits = issubclass(cls, tuple) and len(getattr(cls, "_fields", ())) == len(items)
    _require(fits, f"{cls.__name__} is not a named tuple of {len(items)} fields")
    return tuple.__new__(cls, items)


def _dataclass(cls: Any, items: list[Any]) -> Any:
    _require(dataclasses.is_dataclass(cls), f"{cls.__name__} is not a dataclass")
    return _with_attributes(object.__new__(cls), items)


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "constant": _constant,
    "float": float,
    "bytes": bytes.fromhex,
    "device": torch.device,
}
_FROM_ITEMS = {"dict": _dict, "ordered_dict": _ordered_dict}
_OF_A_CLASS = {"enum": _enum, "namedtuple": _namedtuple, "dataclass": _dataclass}
