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

_SPARE_BYTES = 2**20  # that may be built beyond what the entries hold
_NAMES_SHOWN = 20


class NodeReader:
    def __init__(self, file: Any, allow: Iterable[type], device: torch.device) -> None:
        self._file, self._device = file, device
        self._classes = {class_name(cls): cls for cls in (Tensor, Parameter, *allow)}
        self._names = set(file.keys())
        self._loaded: dict[str, Tensor] = {}
        self._stored_bytes, self._copied_bytes = _SPARE_BYTES, 0
        self._attributes_left = 0

    def entries(self) -> dict[str, Tensor]:
        return {name: self._entry(name) for name in sorted(self._names)}

    def _entry(self, name: str) -> Tensor:
        if name not in self._names:
            raise ValueError(f"there is no entry {name!r}")
        if name not in self._loaded:
            # A copy, since the library maps the file, and that may be saved over.
            self._loaded[name] = self._file.get_tensor(name).to(self._device, copy=True)
            self._stored_bytes += self._loaded[name].nbytes
        return self._loaded[name]

    def read(self, found: list[Node]) -> Any:
        self._require_allowed(found)
        nodes.require_shallow(found)
        self._attributes_left = _SPARE_BYTES // 8 + sum(len(n.get("items", ())) for n in found)
        built: list[Any] = []
        for index, node in enumerate(found):
            items = [built[i[0]] if type(i) is list else i for i in node.get("items", ())]
            try:
                built.append(self._build(node, items))
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except _state.Misfit as error:
                raise BadFile(f"does not fit its classes: {error!s:.600}") from error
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
        if kind in ("ordered_dict", "dataclass", "subclass", "wrapper"):  # which copy such dicts
            states = items[:1] if kind == "ordered_dict" else items
            self._attributes_left -= sum(map(_attributes_in, states))
            _require(self._attributes_left >= 0, "it gives more attributes than the file holds")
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
        tensors = {"tensor": self._tensor, "meta": _meta, "sparse": self._sparse}
        tensors |= {"array": self._array}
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
            self._count_a_copy(entry.nbytes)
            entry = self._loaded[node["entry"]] = entry.new_empty_strided(size, stride).copy_(entry)
        return entry.detach()

    def _count_a_copy(self, size: int) -> None:
        self._copied_bytes += size
        _require(self._copied_bytes <= self._stored_bytes, "it builds more than the file holds")

    def _sparse(self, node: Node, items: list[Any]) -> Tensor:
        _require(all(type(item) is Tensor for item in items), "its parts are not plain tensors")
        largest = max(max(part.nbytes, *part.shape[-1:], 0) for part in items)
        _require(largest <= self._stored_bytes, "its parts are larger than the file")
        layout = _constant(node["layout"])
        return nodes.sparse_tensor(layout, items, node["size"], node.get("is_coalesced", False))

    def _array(self, node: Node, items: list[Any]) -> Any:
        import numpy

        dtype, [data], size = numpy.dtype(str(node["dtype"])), items, node["size"]
        _require(type(data) is Tensor and not dtype.hasobject, "it is not of numbers or text")
        self._count_a_copy(data.nbytes)
        if size is None and not dtype.itemsize:
            return numpy.zeros((), dtype)[()]  # an empty string
        flat = data.cpu().numpy().view(dtype).copy() if len(data) else numpy.empty(0, dtype)
        return flat.reshape(())[()] if size is None else flat.reshape(size)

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


def _attributes_in(state: Any) -> int:
    parts = state if type(state) is tuple and len(state) == 2 else [state]
    dicts = [part for part in parts if isinstance(part, dict)]
    dicts += [part["__dict__"] for part in dicts if isinstance(part.get("__dict__"), dict)]
    return sum(map(len, dicts))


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
    if _state.overrides(type(tensor), "__setstate__") or _state.checks_its_state(type(tensor)):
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
