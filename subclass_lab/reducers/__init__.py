"""Pickling, saving and copying of tensors that loses nothing.

A name from ``pickle``, ``torch``, ``copy`` or ``multiprocessing`` has the signature that it has
there. Nothing in torch is patched, and a class's own overrides are honoured.
"""

from subclass_lab.reducers._copying import copy, deepcopy
from subclass_lab.reducers._files import load, save
from subclass_lab.reducers._mixin import ReducibleMixin
from subclass_lab.reducers._pickling import ForkingPickler, Pickler, dumps, loads
from subclass_lab.reducers._safetensors import load_safetensors, save_safetensors

__all__ = [
    "ForkingPickler",
    "Pickler",
    "ReducibleMixin",
    "copy",
    "deepcopy",
    "dumps",
    "load",
    "load_safetensors",
    "loads",
    "save",
    "save_safetensors",
]
