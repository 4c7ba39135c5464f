"""The public name of a function, class or module, and the import that provides it."""

import builtins
import functools
import importlib
import sys
import weakref
from types import ModuleType
from typing import Any, NamedTuple

import torch

from subclass_lab.repro.sources import home_of
from subclass_lab.vocabulary.address import import_statement

_IMPORTS = {
    "torch.nn.functional": ("F", "import torch.nn.functional as F"),
    "numpy": ("np", "import numpy as np"),
    "torch.nn": ("nn", "from torch import nn"),
    "subclass_lab.reducers": ("reducers", "from subclass_lab import reducers"),
}
_STANDARD = ("pickle", "copy", "io", "gc", "operator", "tempfile", "threading", "weakref")
# These come with `import torch`.
_IN_TORCH = (
    *("nn.init", "optim", "linalg", "fft", "special", "func", "autograd", "autograd.graph"),
    *("serialization", "utils", "__future__", "export", "_C"),
)


class Name(NamedTuple):
    code: str
    binds: str | None = None
    statement: str = ""


def _module_name(name: str) -> Name:
    if name in _IMPORTS:
        return Name(_IMPORTS[name][0], *_IMPORTS[name])
    if name.removeprefix("torch.") in _IN_TORCH:
        return Name(name, "torch", "import torch")
    package, _, last = name.rpartition(".")
    return Name(last, last, f"from {package} import {last}" if package else f"import {name}")


@functools.cache
def _index() -> dict[int, tuple[Any, Name]]:
    modules = ("torch", *_IMPORTS, *_STANDARD, *(f"torch.{name}" for name in _IN_TORCH))
    spaces: list[tuple[Any, Name]] = [(builtins, Name(""))]
    spaces += [(importlib.import_module(name), _module_name(name)) for name in modules]
    tensor = Name("torch.Tensor", "torch", "import torch")
    spaces += [(base, tensor) for base in torch.Tensor.__mro__[:-1]]
    index: dict[int, tuple[Any, Name]] = {}
    for is_own_name in (True, False):  # torch.linalg.norm calls itself linalg_norm
        for space, home in spaces:
            for name, obj in list(vars(space).items()):
                if not callable(obj) and obj is not torch.default_generator:
                    continue
                if not is_own_name or getattr(obj, "__name__", None) == name:
                    code = f"{home.code}.{name}".lstrip(".")
                    index.setdefault(id(obj), (obj, home._replace(code=code)))
    return index


def name_of(obj: Any) -> Name | None:
    if isinstance(obj, ModuleType):
        return _module_name(obj.__name__)
    if obj is weakref.ref:
        return _module_name("weakref")._replace(code="weakref.ref")
    if id(obj) in _index():
        return _index()[id(obj)][1]
    path = getattr(obj, "__qualname__", None)
    if not isinstance(path, str):
        return None
    parts = home_of(obj).split(".")
    for length in range(1, len(parts) + 1):  # the shortest path is the public one
        module = ".".join(parts[:length])
        found: Any = sys.modules.get(module)
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is obj and module == "torch":
            return Name(f"torch.{path}", "torch", "import torch")
        if found is obj:
            first = path.partition(".")[0]
            return Name(path, first, import_statement(module, first))
    return None
