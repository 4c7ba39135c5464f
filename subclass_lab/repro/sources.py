"""The syntax and the scope of the lab's own functions."""

import ast
import builtins
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from subclass_lab._torch.dispatch import TorchDispatchMode
from subclass_lab.cell.signals import Signal

_SEEN_BY_TORCH = (torch.Tensor, torch.nn.Module, torch.autograd.Function, TorchDispatchMode)


class Value(NamedTuple):
    """``code`` gives it in the script. Without code, it is a constant or the lab's own."""

    held: Any
    code: str | None = None


@dataclass(eq=False)
class Scope:
    module: Mapping[str, Any]
    variables: dict[str, Value] = field(default_factory=dict)
    parent: "Scope | None" = None

    def inner(self, variables: Mapping[str, Value] | None = None) -> "Scope":
        return Scope(self.module, dict(variables or {}), self)

    def find(self, name: str) -> Value:
        if name in self.variables:
            return self.variables[name]
        if self.parent:
            return self.parent.find(name)
        return Value(self.module[name] if name in self.module else getattr(builtins, name))


@dataclass(eq=False)
class Function:
    """A function as the interpreter holds it. Other code can call it through ``run``."""

    node: Any
    scope: Scope
    defaults: dict[str, Value]
    run: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        assert self.run
        return self.run(self, args, kwargs)

    @property
    def signature(self) -> inspect.Signature:
        spec, kinds = self.node.args, inspect.Parameter
        parameters: list[Any] = [(arg, kinds.POSITIONAL_OR_KEYWORD) for arg in spec.args]
        parameters.append((spec.vararg, kinds.VAR_POSITIONAL))
        parameters += [(arg, kinds.KEYWORD_ONLY) for arg in spec.kwonlyargs]
        parameters.append((spec.kwarg, kinds.VAR_KEYWORD))
        found = [
            (a.arg, kind, self.defaults.get(a.arg, kinds.empty)) for a, kind in parameters if a
        ]
        return inspect.Signature([kinds(name, kind, default=given) for name, kind, given in found])


def home_of(obj: Any) -> str:
    module = getattr(obj, "__module__", None)
    return module if isinstance(module, str) else ""


def is_ours(obj: Any) -> bool:
    """The reducer layer and the zoo's specimens are things under test, which a script imports."""
    package, part, module = [*home_of(obj).split("."), "", ""][:3]
    is_under_test = part == "reducers" or (part == "zoo" and module != "controls")
    return package == "subclass_lab" and not is_under_test


def is_copied_class(obj: Any) -> bool:
    """A class of ours that takes part in the torch program, and so must be in the script."""
    if not isinstance(obj, type) or not is_ours(obj):
        return False
    return issubclass(obj, (*_SEEN_BY_TORCH, BaseException)) and not issubclass(obj, Signal)


@functools.cache
def _definitions(file: str) -> list[Any]:
    tree = ast.parse(Path(file).read_text(encoding="utf-8"))
    return [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.Lambda | ast.ClassDef)]


def class_source(cls: type) -> tuple[Any, Scope]:
    nodes = _definitions(inspect.getfile(cls))
    node = next(n for n in nodes if isinstance(n, ast.ClassDef) and n.name == cls.__name__)
    return node, Scope(vars(sys.modules[cls.__module__]))


def function_source(function: FunctionType) -> Function:
    code = function.__code__
    spans = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    matching = []
    for node in _definitions(code.co_filename):
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            body = node.body  # several can start on one line
            start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            if node.lineno == code.co_firstlineno and start <= max(spans, default=start) <= end:
                matching += [node] * (len(node.args.args) == code.co_argcount)
        elif getattr(node, "name", None) == code.co_name:
            first = min(part.lineno for part in (node, *node.decorator_list))
            matching += [node] * (first == code.co_firstlineno)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    scope = Scope(function.__globals__, {name: Value(cell.cell_contents) for name, cell in cells})
    given = inspect.signature(function, follow_wrapped=False).parameters.values()
    defaults = {p.name: Value(p.default) for p in given if p.default is not p.empty}
    return Function(matching[0], scope, defaults)


_module_numbers = itertools.count()


def new_namespace() -> dict[str, Any]:
    """The globals of a script. The compiler imports their module by name, and remembers it."""
    number = next(_module_numbers)
    sys.modules.pop(f"_lab_script_{number - 1}", None)
    module = ModuleType(f"_lab_script_{number}")
    sys.modules[module.__name__] = module
    return vars(module)


def without_annotations(helper: Any) -> str:
    """The source of a function or class that needs nothing of the lab."""
    tree = ast.parse(inspect.getsource(helper))
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return ast.unparse(tree)
