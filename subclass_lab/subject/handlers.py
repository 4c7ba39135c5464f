"""Find what a class implements: its tables, what its dispatchers name, what it overrides."""

import ast
import contextlib
import functools
import importlib
import inspect
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from subclass_lab import bases
from subclass_lab._torch import operators, schemas, shell
from subclass_lab.subject import overrides
from subclass_lab.subject.inference import READER_NAMES

DISPATCHERS = ("__torch_dispatch__", "__torch_function__")
_OF_THE_BASES = os.path.join(bases.__path__[0], "")
_DEPTH = 3  # of calls from a dispatcher, and of tables within tables
# Other areas check these, and they compute nothing.
_PROTOCOL = re.compile(
    r"__(new|init|init_subclass|reduce(_ex)?|(get|set)state|(deep)?copy|(get|set|del)attr(ibute)?"
    r"|repr|str|format|hash|dir|torch_\w+|array\w*|dlpack\w*)__"
)


class Handler(NamedTuple):
    """``function`` is None for a branch of a dispatcher."""

    name: str
    function: FunctionType | None = None


def handlers_of(cls: type) -> dict[str, Handler]:
    """By name, in order."""
    finder = _Finder(cls)
    for base in overrides.own_bases(cls):
        for name, member in vars(base).items():
            if name in DISPATCHERS:
                finder.is_for_operators = name == DISPATCHERS[0]
                finder.visit(member, _DEPTH)
            elif isinstance(member, Mapping) and inspect.getattr_static(cls, name) is member:
                finder.is_for_operators = shell.has_dispatch(cls)
                finder.visit(member, _DEPTH)
    found = _by_packet(finder.found)
    for name in overrides.methods(cls):
        function = function_in(inspect.getattr_static(cls, name))
        is_own = function and not function.__code__.co_filename.startswith(_OF_THE_BASES)
        if is_own and name not in READER_NAMES and not _PROTOCOL.fullmatch(name):
            found[f"Tensor.{name}"] = function
    return {name: Handler(name, found[name]) for name in sorted(found)}


def function_in(member: Any) -> FunctionType | None:
    """The user's function inside a decorator, a partial or a method."""
    for _ in range(_DEPTH * 3):
        if isinstance(member, functools.partial):
            member = member.func
        elif isinstance(member, classmethod | staticmethod) or inspect.ismethod(member):
            member = member.__func__
        elif callable(member) and "__wrapped__" in getattr(member, "__dict__", ()):
            wrapped = member.__wrapped__
            if schemas.name_of(wrapped):  # it only borrows the name of what it implements
                break
            member = wrapped
    return member if isinstance(member, FunctionType) else None


def _by_packet(found: dict[str, FunctionType | None]) -> dict[str, FunctionType | None]:
    """The overloads of an operator are one handler if one function serves them all."""
    merged = dict(found)
    for name, function in found.items():
        if packet := schemas.packet_of(schemas.named(name)):
            siblings = [schemas.name_of(one) or "" for one in operators.overloads_of(packet)]
            whole = schemas.name_of(packet) or ""
            if siblings[1:] and all(found.get(one, ...) is function for one in siblings):
                merged[whole] = merged.pop(name)
    return merged


class _Finder:
    def __init__(self, cls: type) -> None:
        self._cls, self._files = cls, overrides.class_files(cls)
        self.is_for_operators = True  # which decides what a name in a string stands for
        self._seen: dict[int, Any] = {}
        self.found: dict[str, FunctionType | None] = {}

    def visit(self, obj: Any, depth: int) -> None:
        """Something that a dispatcher uses: a table, a helper, or an object that holds those."""
        if depth < 0 or id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        if isinstance(obj, Mapping):
            self._read_table(obj, depth)
        elif function := function_in(obj):
            file = function.__code__.co_filename
            if file.startswith(self._files) and not file.startswith(_OF_THE_BASES):
                self._read_function(function, depth)
        elif self._is_own(type(obj)) and not isinstance(obj, Tensor):
            for part in getattr(obj, "__dict__", {}).values():
                if isinstance(part, Mapping):
                    self.visit(part, depth)

    def _is_own(self, cls: type) -> bool:
        return (getattr(inspect.getmodule(cls), "__file__", None) or "").startswith(self._files)

    def _read_table(self, table: Mapping[Any, Any], depth: int) -> None:
        for key, value in list(table.items()):
            if isinstance(key, type) and issubclass(self._cls, key):
                self.visit(value, depth)
                continue
            function = function_in(value)
            is_foreign = function and not function.__code__.co_filename.startswith(self._files)
            if is_foreign and str(function.__module__).startswith("torch."):
                continue  # torch's own decompositions
            for name in self._names(key, by_text=function is not None):
                if self.found.get(name) is None:
                    self.found[name] = function

    def _names(self, key: Any, by_text: bool) -> list[str]:
        if not isinstance(key, str):
            return list(filter(None, [schemas.name_of(key)]))
        text = key.replace("::", ".").removeprefix("torch.ops.").removeprefix("aten.")
        if not (by_text and re.fullmatch(r"\w+(\.\w+)?", text)):
            return []
        homes = ["aten"] if "." in text or self.is_for_operators else []
        spelled = (f"{home}.{text}" for home in homes or ("torch", "F", "Tensor"))
        return [name for name in spelled if schemas.name_of(schemas.named(name))]

    def _read_function(self, function: FunctionType, depth: int) -> None:
        scope = scope_of(function, self._cls)
        for name in names_in(function.__code__):  # which needs no source
            self.visit(scope.get(name, inspect.getattr_static(self._cls, name, None)), depth - 1)
        for node in ast.walk(tree_of(function)):
            if isinstance(node, ast.Attribute):
                self.visit(value_of(node, scope), depth - 1)
            elif isinstance(node, ast.Compare):
                self._read_comparison([node.left, *node.comparators], scope, function)
            elif isinstance(node, ast.Match):
                patterns = (one for case in node.cases for one in ast.walk(case.pattern))
                values = [one.value for one in patterns if isinstance(one, ast.MatchValue)]
                self._read_comparison([node.subject, *values], scope, function)
            elif isinstance(node, ast.Dict):
                self._read_comparison([key for key in node.keys if key], scope, None)

    def _read_comparison(
        self, sides: list[ast.expr], scope: dict[str, Any], function: FunctionType | None
    ) -> None:
        by_text = function is not None and any(_is_a_name(side, function) for side in sides)
        for side in sides:
            for key in _members(side, scope):
                for name in self._names(key, by_text):
                    self.found.setdefault(name, None)


def _is_a_name(side: ast.expr, function: FunctionType) -> bool:
    """Such as ``func.__name__`` or ``str(func)``, or a variable that was assigned one."""
    texts = [ast.unparse(side)]
    for node in ast.walk(tree_of(function)):
        if isinstance(node, ast.Assign) and texts[0] in map(ast.unparse, node.targets):
            texts.append(ast.unparse(node.value))
    return any(re.search(r"__name__|_opname|schema\.name|\.name\(\)|^str\(", one) for one in texts)


def _members(node: ast.expr, scope: dict[str, Any]) -> Iterable[Any]:
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return [member for one in node.elts for member in _members(one, scope)]
    if isinstance(node, ast.Starred):
        return _members(node.value, scope)
    value = node.value if isinstance(node, ast.Constant) else value_of(node, scope)
    return value if isinstance(value, tuple | list | set | frozenset) else [value]


def names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars, *code.co_varnames)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)


@functools.lru_cache(maxsize=1024)
def tree_of(function: FunctionType) -> ast.AST:
    """Empty if it has no source."""
    with contextlib.suppress(OSError, SyntaxError):
        source = inspect.getsource(function.__code__)
        return ast.parse(f"if 1:\n{textwrap.indent(source, ' ')}")
    return ast.Module([], [])


def scope_of(function: FunctionType, cls: type) -> dict[str, Any]:
    """What its names stand for, as far as that is known before it runs."""
    code, scope = function.__code__, dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            scope[name] = cell.cell_contents
    scope |= {name: cls if name in ("cls", "self") else None for name in code.co_varnames}
    for node in ast.walk(tree_of(function)):
        if isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError, TypeError):
                name = "." * node.level + (node.module or "")
                module = importlib.import_module(name, function.__globals__.get("__package__"))
                scope |= {a.asname or a.name: getattr(module, a.name, None) for a in node.names}
        elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            is_listed = isinstance(node.value, ast.Tuple | ast.List | ast.Set)
            value = list(_members(node.value, scope)) if is_listed else value_of(node.value, scope)
            scope[target.id] = scope.get(target.id) if value is None else value
    return scope


def value_of(node: ast.expr, scope: dict[str, Any]) -> Any:
    """Of a dotted name. It runs none of the user's code."""
    if isinstance(node, ast.Name):
        return scope.get(node.id)
    if not isinstance(node, ast.Attribute) or (owner := value_of(node.value, scope)) is None:
        return None
    home = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
    if home.partition(".")[0] == "torch" and not isinstance(owner, type | Tensor):
        return getattr(owner, node.attr, None)  # torch makes its operators when asked for them
    if node.attr == "__get__":
        return getattr(owner, node.attr, None)
    return inspect.getattr_static(owner, node.attr, None)
