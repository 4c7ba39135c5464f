"""Find the tensors that an object refers to, without running any of its code."""

import gc
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import shell

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.layout}
)
# Pickled by name and copied by reference, so what they refer to is not part of the object.
_BY_REFERENCE = (type, types.ModuleType, types.FunctionType, types.FrameType, weakref.ref)


def reachable_tensors(root: object, visited: dict[int, Any]) -> Iterator[Tensor]:
    """Every tensor reachable from ``root`` past nothing in ``visited``, which it extends."""
    pending = [root]
    while pending:
        obj = pending.pop()
        cls = type(obj)
        if cls in ATOMS or id(obj) in visited or issubclass(cls, _BY_REFERENCE):
            continue
        visited[id(obj)] = obj  # held, so that its id stays its own
        if issubclass(cls, Tensor):
            tensor: Any = obj
            yield tensor
            # The collector is not always shown a tensor's attributes.
            pending += tensor.__dict__.copy().values()
            pending += shell.slot_values(tensor).values()
        else:
            pending += gc.get_referents(obj)


def refers_to_itself(tensor: Tensor) -> bool:
    state = [*tensor.__dict__.copy().values(), *shell.slot_values(tensor).values()]
    return any(found is tensor for found in reachable_tensors(state, {}))
