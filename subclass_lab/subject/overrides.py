"""A class's own code: where it is, which methods of Tensor it overrides, and what of it runs."""

import contextlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from subclass_lab import bases
from subclass_lab._torch import files
from subclass_lab.reducers._mixin import ReducibleMixin
from subclass_lab.vocabulary.causes import PROTOCOLS
from subclass_lab.vocabulary.outcomes import Frame, Stack

_ARITHMETIC = ("add", "sub", "mul", "div", "matmul", "pow")
# Without these there is no class left to test.
_ESSENTIAL = ["__new__", "__init__", "__torch_dispatch__", "__torch_function__", "new_empty"]
_ESSENTIAL += ["__init_subclass__", "__setattr__", "__getattribute__", "__repr__", "data_ptr"]


def own_bases(cls: type) -> list[type]:
    return [b for b in cls.__mro__ if b not in (*torch.nn.Parameter.__mro__, ReducibleMixin)]


def class_files(cls: type) -> tuple[str, ...]:
    """Prefixes of paths. Handlers often live beside the class, so a whole package counts."""
    found: set[str] = set()
    for base in own_bases(cls):
        package = base.__module__.partition(".")[0]
        folders = () if package in ("torch", "subclass_lab") else _folders_of(package)
        folders = (
            bases.__path__
            if base is bases.WrapperTensor or base is bases.AnnotatedTensor
            else folders
        )
        found.update(os.path.join(folder, "") for folder in folders)
        with contextlib.suppress(TypeError, OSError):
            found.add(inspect.getfile(base))
        own = (code for code in _codes(base) if code.co_qualname.startswith(base.__qualname__))
        found.update(code.co_filename for code in own)  # a notebook's class has no file
    return tuple(sorted(found))


def other_packages(cls: type) -> tuple[tuple[str, str], ...]:
    """Those that it has a base from, each after the prefix of its files.

    A lone module beside the class's own is part of the same project.
    """
    own, found = cls.__module__.partition(".")[0], dict[str, str]()
    for package in {base.__module__.partition(".")[0] for base in own_bases(cls)} - {own}:
        found |= {os.path.join(folder, ""): package for folder in _folders_of(package)}
        file = getattr(sys.modules.get(package), "__file__", None)
        if file and not _folders_of(package) and os.path.dirname(file) != _root_of(own):
            found[file] = package
    return tuple(sorted(found.items()))


def _root_of(package: str) -> str:
    file = getattr(sys.modules.get(package), "__file__", None) or os.path.abspath("_")
    return os.path.dirname(next(iter(_folders_of(package)), file))


def _folders_of(package: str) -> Iterable[str]:
    return getattr(sys.modules.get(package), "__path__", ())


def _code_of(member: Any) -> CodeType | None:
    """Of a property that can be set, the setter's."""
    function = getattr(member, "fset", None) or getattr(member, "fget", member)
    return getattr(inspect.unwrap(function), "__code__", None)


def _codes(base: type) -> list[CodeType]:
    members = vars(base).values()
    kinds = property, classmethod, staticmethod
    codes = [_code_of(m) for m in members if inspect.isfunction(m) or isinstance(m, kinds)]
    return [code for code in codes if code]


def definitions(cls: type, names: Iterable[str]) -> dict[CodeType, str]:
    """The class's own definitions of these methods, the most derived first."""
    members = [(vars(b)[n], n) for b in own_bases(cls) for n in names if n in vars(b)]
    own = [(member, name) for member, name in members if member is not vars(Tensor).get(name)]
    return {code: name for member, name in own if (code := _code_of(member))}


def is_a_property(cls: type, frame: Frame) -> bool:
    names = [n for b in own_bases(cls) for n, one in vars(b).items() if isinstance(one, property)]
    return frame.function in map(label, definitions(cls, names))


def replaced(cls: type, names: Iterable[str]) -> frozenset[str]:
    """Those whose override hands over neither to that method nor to torch's way of rebuilding."""
    return frozenset(
        name
        for code, name in definitions(cls, names).items()
        if name not in code.co_names and not any(map(files.is_a_rebuilder, code.co_names))
    )


def methods(cls: type) -> list[str]:
    """The methods of Tensor that it defines again as functions."""
    own = {n: member for base in reversed(own_bases(cls)) for n, member in vars(base).items()}
    return [n for n in own if inspect.isfunction(own[n]) and callable(getattr(Tensor, n, None))]


def family_of(method: str) -> str:
    """``add`` for ``add_``, ``__add__``, ``__radd__`` and ``__iadd__``."""
    bare = method.strip("_")
    is_reflected = method.startswith(("__r", "__i")) and hasattr(Tensor, f"__{bare[1:]}__")
    return (bare[1:] if is_reflected else bare).replace("truediv", "div")


def arithmetic(cls: type) -> list[str]:
    return [name for name in methods(cls) if family_of(name) in _ARITHMETIC]


def ordinary(cls: type) -> list[str]:
    """The other methods of Tensor that it overrides."""
    names = dict.fromkeys(name for base in own_bases(cls) for name in vars(base))
    return [n for n in names if hasattr(Tensor, n) and n not in (*_ESSENTIAL, *PROTOCOLS)]


@contextlib.contextmanager
def without(cls: type, name: str) -> Iterator[None]:
    """Give the class torch's own method for a while."""
    own = vars(cls).get(name)
    stock = torch.nn.Parameter if issubclass(cls, torch.nn.Parameter) else Tensor
    setattr(cls, name, inspect.getattr_static(stock, name))
    try:
        yield
    finally:
        if own is None:
            delattr(cls, name)
        else:
            setattr(cls, name, own)


def passes_through(cls: type, stack: Stack) -> bool:
    """Whether a method of the class is on the stack."""
    codes = [code for base in own_bases(cls) for code in _codes(base)]
    lines = {(code.co_filename, line) for code in codes for _, _, line in code.co_lines()}
    return any((frame.file, frame.line) in lines for frame in stack)


@contextlib.contextmanager
def tracing(paths: tuple[str, ...], trail: list[Frame]) -> Iterator[None]:
    """Append each line that runs in these files, with its function as ``name:first line``."""

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            trail.append(Frame(frame.f_code.co_filename, frame.f_lineno, label(frame.f_code)))
        return on_line

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(paths) else None)
    try:
        yield
    finally:
        sys.settrace(previous)


def label(code: CodeType) -> str:
    return f"{code.co_qualname}:{code.co_firstlineno}"
