"""Pickling, saving and copying of tensors that loses nothing.

Each name has the signature of the one it mirrors in ``pickle``, ``torch``, ``copy`` or
``multiprocessing``. Nothing in torch is patched, and a class's own overrides are honoured.
"""

from subclass_lab.reducers._copying import copy, deepcopy
from subclass_lab.reducers._files import load, save
from subclass_lab.reducers._mixin import ReducibleMixin
from subclass_lab.reducers._pickling import ForkingPickler, Pickler, dumps, loads

__all__ = [
    "ForkingPickler",
    "Pickler",
    "ReducibleMixin",
    "copy",
    "deepcopy",
    "dumps",
    "load",
    "loads",
    "save",
]
