"""From a state dict to nodes and entries. No operator runs on a subclass."""

import dataclasses
import enum
import math
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from subclass_lab._torch import shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.reducers import _state
from subclass_lab.reducers._safetensors import nodes
from subclass_lab.reducers._safetensors.entries import Layout, StoredBytes
from subclass_lab.reducers._safetensors.nodes import Node, class_name, constant_name

_KIND_OF = {cls: kind for kind, cls in nodes.SEQUENCES.items()}
_RECORD_OF = {cls: (kind, fields) for kind, (cls, fields) in nodes.RECORDS.items()}


class _Attribute(str):
    """A step of a path that is no key or index."""


Trail = tuple[Any, ...]


class NodeWriter:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._levels: list[int] = []
        self._items: dict[int, tuple[object, list[int] | None]] = {}  # None while under way
        self._classes: dict[str, type] = {}
        self._placed: dict[int, Node] = {}  # by tensor, what has its offset
        self._following: list[tuple[Node, Node]] = []
        self._pinned: set[int] = set()  # the ids of nodes whose offset must stay
        self._layout = Layout(())

    def write(self, state_dict: Mapping[Any, Any]) -> tuple[list[Node], dict[str, StoredBytes]]:
        self._layout = Layout(map(str, state_dict))
        is_known = type(state_dict) in (dict, OrderedDict)
        self._item(state_dict if is_known else dict(state_dict), ())
        try:
            nodes.require_shallow(self._nodes)
        except nodes.BadFile as problem:
            raise TypeError(f"state_dict cannot be saved: it {problem}") from None
        entries = self._layout.entries(self._pinned)
        for wrapper, inner in self._following:
            wrapper["offset"] = inner.get("offset", 0)
        return self._nodes, entries

    def _item(self, obj: Any, trail: Trail) -> Any:
        cls = type(obj)
        if obj is None or cls in (str, int, bool) or (cls is float and math.isfinite(obj)):
            return obj
        if id(obj) in self._items:
            return self._items[id(obj)][1] or _refuse(obj, trail, "it leads back to itself")
        if len(trail) > nodes.MOST_LEVELS:
            _refuse(obj, trail, f"it {nodes.TOO_DEEP}")
        self._items[id(obj)] = obj, None  # held, so that its id stays its own
        node = self._tensor(obj, trail) if issubclass(cls, Tensor) else self._value(obj, trail)
        item = self._appended(node, obj, trail)
        self._items[id(obj)] = obj, item
        return item

    def _appended(self, node: Node, obj: object, trail: Trail) -> list[int]:
        below = [self._levels[index] for index in nodes.references(node)] if "items" in node else ()
        if (level := 1 + max(below, default=0)) > nodes.MOST_LEVELS:
            _refuse(obj, trail, f"it {nodes.TOO_DEEP}")
        self._nodes.append(node)
        self._levels.append(level)
        return [len(self._nodes) - 1]

    def _sequence(self, values: Iterable[Any], trail: Trail) -> list[Any]:
        return [self._item(value, (*trail, index)) for index, value in enumerate(values)]

    def _pairs(self, mapping: Mapping[Any, Any], trail: Trail, step: Any = None) -> list[Any]:
        items: list[Any] = []
        for key, value in mapping.items():
            below = (*trail, step(key) if step else key)
            items += self._item(key, below), self._item(value, below)
        return items

    def _attributes(self, attributes: Mapping[str, Any], trail: Trail) -> list[int]:
        node = {"kind": "dict", "items": self._pairs(attributes, trail, _Attribute)}
        return self._appended(node, attributes, trail)

    def _class(self, obj: object, trail: Trail) -> str:
        name = class_name(type(obj))
        if self._classes.setdefault(name, type(obj)) is not type(obj):
            _refuse(obj, trail, f"another class in the state dict is also named {name}")
        return name

    def _value(self, obj: Any, trail: Trail) -> Node:
        cls = type(obj)
        if cls is dict:
            return {"kind": "dict", "items": self._pairs(obj, trail)}
        if cls is OrderedDict:  # a module's state dict keeps its versions in an attribute
            items = [self._attributes(vars(obj), trail), *self._pairs(obj, trail)]
            return {"kind": "ordered_dict", "items": items}
        if cls in _KIND_OF:
            return {"kind": _KIND_OF[cls], "items": self._sequence(obj, trail)}
        if cls in _RECORD_OF:
            kind, fields = _RECORD_OF[cls]
            return {"kind": kind, "items": self._sequence([getattr(obj, f) for f in fields], trail)}
        if cls in nodes.CONSTANTS:
            return {"kind": "constant", "text": constant_name(obj)}
        if cls in (float, bytes, torch.device):
            return {"kind": cls.__name__, "text": obj.hex() if cls is bytes else str(obj)}
        numpy = sys.modules.get("numpy")
        if numpy and (cls is numpy.ndarray or isinstance(obj, numpy.generic)):
            return self._array(obj, trail, is_scalar=cls is not numpy.ndarray)
        return self._of_a_class(obj, trail)

    def _of_a_class(self, obj: Any, trail: Trail) -> Node:
        cls = type(obj)
        if isinstance(obj, enum.Enum):
            # A combination of flags has no name of its own.
            kind, items = "enum", [obj.name if obj.name in cls.__members__ else obj.value]
        elif isinstance(obj, tuple) and hasattr(cls, "_fields"):
            kind, items = "namedtuple", self._sequence(obj, trail)
        elif dataclasses.is_dataclass(cls):
            parts = getattr(obj, "__dict__", {}), shell.slot_values(obj)
            kind, items = "dataclass", [self._attributes(part, trail) for part in parts]
        else:
            _refuse(obj, trail, "JSON cannot hold it")
        return {"kind": kind, "class": self._class(obj, trail), "items": items}

    def _array(self, array: Any, trail: Trail, is_scalar: bool) -> Node:
        if array.dtype.hasobject or array.dtype.names:
            _refuse(array, trail, "its elements are objects or records")
        raw = bytearray(array.tobytes())
        data = torch.frombuffer(raw, dtype=torch.uint8) if raw else torch.empty(0, device="cpu")
        items = [self._item(data, (*trail, _Attribute("bytes")))]
        shape = None if is_scalar else array.shape
        return {"kind": "array", "dtype": array.dtype.str, "size": shape, "items": items}

    def _tensor(self, tensor: Tensor, trail: Trail) -> Node:
        if ordinary := shell.ordinary_parts(tensor):
            return self._memory(tensor, *ordinary, trail)
        cls, kind = type(tensor), shell.kind_of(tensor)
        if kind is ShellKind.WRAPPER:
            return self._wrapper(tensor, trail)
        flags: shell.Flags = {}
        if kind is ShellKind.STORAGE:
            described = shell.shell_of(tensor)
            data = self._memory(tensor, shell.storage_of(tensor), described, trail)
            flags = described.flags
        elif (
            kind is ShellKind.COMPOUND
            and shell.raw_property(tensor, "layout") in nodes.SPARSE_PARTS
        ):
            data = self._sparse(shell.plain_alias(tensor), trail)
        else:
            _refuse(tensor, trail, "only torch can take such a tensor apart; store its parts")
        requires_grad = shell.raw_property(tensor, "requires_grad")
        if cls is Tensor and not requires_grad and not _state.default_state(tensor):
            return data
        items = [self._appended(data, tensor, trail), *self._state(tensor, kind, trail)]
        options = {"requires_grad": requires_grad, "flags": flags, "items": items}
        return {"kind": "subclass", "class": self._class(tensor, trail), **options}

    def _state(self, tensor: Tensor, kind: ShellKind, trail: Trail) -> list[Any]:
        """What its own ``__setstate__`` takes; or else its attributes, and its slots."""
        is_readable = _state.state_is_readable(type(tensor))
        state = _state.state_to_store(tensor, kind, own_getstate=is_readable)
        if not _state.overrides(type(tensor), "__setstate__"):
            return [self._attributes(part, trail) for part in _state.split_state(state)]
        if type(state) is dict and all(type(name) is str for name in state):
            return [self._attributes(state, trail)]
        return [self._item(state, (*trail, _Attribute("state")))]

    def _memory(
        self, tensor: Tensor, storage: torch.UntypedStorage, described: shell.Shell, trail: Trail
    ) -> Node:
        size, stride, offset, dtype, device, _, _, bits, _ = described
        node: Node = {"kind": "tensor", "dtype": constant_name(dtype), "size": size}
        self._placed[id(tensor)] = node
        if device.type == "meta":
            node.update(kind="meta", stride=stride, offset=offset, bits=bits)
            return node
        try:
            self._layout.add(storage, described, node, ".".join(map(str, trail)), len(trail) == 1)
        except ValueError as error:
            _refuse(tensor, trail, str(error))
        return node

    def _sparse(self, tensor: Tensor, trail: Trail) -> Node:
        is_coo, names = tensor.layout is torch.sparse_coo, nodes.SPARSE_PARTS[tensor.layout]
        # The public accessors refuse a tensor that is not coalesced.
        parts = {name: getattr(tensor, "_" * is_coo + name)() for name in names}
        parts = {name: p.contiguous() if 0 in p.stride() else p for name, p in parts.items()}
        try:
            if not tensor.is_meta:
                is_coalesced = is_coo and tensor.is_coalesced()
                nodes.sparse_tensor(tensor.layout, [*parts.values()], tensor.shape, is_coalesced)
        except RuntimeError as error:
            _refuse(tensor, trail, f"torch would refuse to load it ({error})")
        return {
            "kind": "sparse",
            "layout": constant_name(tensor.layout),
            "size": tuple(tensor.shape),
            "is_coalesced": is_coo and tensor.is_coalesced(),
            "items": [self._item(part, (*trail, _Attribute(n))) for n, part in parts.items()],
        }

    def _wrapper(self, tensor: Tensor, trail: Trail) -> Node:
        described = shell.shell_of(tensor)
        node = {"kind": "wrapper", "class": self._class(tensor, trail), **described._asdict()}
        node["dtype"], node["layout"] = map(constant_name, (described.dtype, described.layout))
        node["is_meta"] = node.pop("device").type == "meta"
        node["items"] = self._state(tensor, ShellKind.WRAPPER, trail)
        self._placed[id(tensor)] = node
        # A slice is stored without what precedes it. A wrapper follows if its class says that it
        # mirrors that slice. Otherwise its offset may count in any of its tensors, so theirs stay.
        held = vars(tensor) | shell.slot_values(tensor)
        mirrored = held.get(getattr(type(tensor), "_mirrored", ""))
        if id(mirrored) in self._placed:
            self._following.append((node, self._placed[id(mirrored)]))
        elif described.offset:
            self._pin(node)
        return node

    def _pin(self, node: Node) -> None:
        for below in (self._nodes[index] for index in nodes.references(node)):
            if id(below) not in self._pinned:
                self._pinned.add(id(below))
                self._pin(below)


def _refuse(obj: object, trail: Trail, reason: str) -> NoReturn:
    steps = [f".{step}" if isinstance(step, _Attribute) else f"[{step!r}]" for step in trail]
    path = "".join(steps if len(steps) <= 12 else [*steps[:12], "..."])
    raise TypeError(f"state_dict{path} (a {type(obj).__name__}) cannot be saved: {reason}")
