"""The ways to get a second instance from a first: pickles, files and copies."""

import copy
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from subclass_lab import reducers, snapshot
from subclass_lab.cell.signals import Skip
from subclass_lab.vocabulary.checks import Param


@dataclass(frozen=True)
class Reducer:
    """Stock torch, or the layer."""

    name: str
    dumps: Callable[..., bytes]
    loads: Callable[..., Any]
    save: Callable[..., None]
    load: Callable[..., Any]
    copy: Callable[[Any], Any]
    deepcopy: Callable[..., Any]
    forking_pickler: Any

    def saved(self, obj: Any, **options: Any) -> bytes:
        stream = io.BytesIO()
        self.save(obj, stream, **options)
        return stream.getvalue()


_STOCK_FILES = pickle.dumps, pickle.loads, torch.save, torch.load
STOCK = Reducer("torch", *_STOCK_FILES, copy.copy, copy.deepcopy, ForkingPickler)
_LAYER_FILES = reducers.dumps, reducers.loads, reducers.save, reducers.load
LAYER = Reducer("lab", *_LAYER_FILES, reducers.copy, reducers.deepcopy, reducers.ForkingPickler)


@dataclass(frozen=True)
class Transport:
    """A way to get a second object from a first. A copy has nothing to unpack."""

    name: str

    def pack(self, reducer: Reducer, obj: Any) -> Any:
        if self.name == "pickle":
            return reducer.dumps(obj)
        if self.name == "save":
            return reducer.saved(obj)
        if self.name == "forking":
            return bytes(reducer.forking_pickler.dumps(obj))
        return reducer.copy(obj) if self.name == "copy" else reducer.deepcopy(obj)

    def unpack(self, reducer: Reducer, packed: Any) -> Any:
        if self.name == "save":
            return reducer.load(io.BytesIO(packed), weights_only=False)
        return reducer.loads(packed) if self.name in ("pickle", "forking") else packed

    def by(self, reducer: Reducer) -> Callable[[Any], Any]:
        return lambda obj: self(reducer, obj)

    def __call__(self, reducer: Reducer, obj: Any) -> Any:
        if self.name == "forking" and any(
            tensor.is_cuda for tensor in snapshot.tensors_with_memory(obj).values()
        ):
            raise Skip("a CUDA handle cannot be opened by the process that made it")
        return self.unpack(reducer, self.pack(reducer, obj))


AS_PARAM = Param.of("as_param", False, True)
REDUCER = Param("reducer", {reducer.name: reducer for reducer in (STOCK, LAYER)})
_NAMES = ("pickle", "save", "forking", "copy", "deepcopy")
TRANSPORT = Param("transport", {name: Transport(name) for name in _NAMES})
WIRE = TRANSPORT.only("pickle", "save", "forking")
COPIES = TRANSPORT.only("copy", "deepcopy")


def flattened_and_rebuilt(x: Any) -> Any:
    names, context = x.__tensor_flatten__()
    parts = {name: getattr(x, name) for name in names}
    return type(x).__tensor_unflatten__(parts, context, x.shape, x.stride())
