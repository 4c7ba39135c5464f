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
_COMPUTING_PROPERTIES = ("T", "mT", "H", "mH", "real", "imag")
_COLLECTIONS = (tuple, list, set, frozenset)
_DEPTH = 3  # of calls from a dispatcher, and of tables within tables
# Other areas check these, and they compute nothing.
_PROTOCOL = re.compile(
    r"__(new|init|init_subclass|reduce(_ex)?|(get|set)state|(deep)?copy|(get|set|del)attr(ibute)?"
    r"|repr|str|format|hash|dir|torch_\w+|array\w*|dlpack\w*)__"
)


class Handler(NamedTuple):
    """A function, or branches of a dispatcher by the file and lines of their first statement."""

    name: str
    function: Any = None
    branches: tuple[tuple[str, range], ...] = ()

    def has_run(self, arcs: Iterable[tuple[CodeType, int, int]]) -> bool:
        """Taken for true where its code is not known, as after ``if func not in SKIPPED``."""
        if self.function:
            return any(code is self.function.__code__ for code, _, _ in arcs)
        ran = {(code.co_filename, line) for code, _, line in arcs}
        lines = {(file, line) for file, span in self.branches for line in span}
        return not lines or not lines.isdisjoint(ran)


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
    for name in _COMPUTING_PROPERTIES:
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property) and (function := function_in(member.fget)):
            found[f"Tensor.{name}"] = function
    branches = {name: tuple(spans) for name, spans in finder.branches.items() if all(spans)}
    return {name: Handler(name, found[name], branches.get(name, ())) for name in sorted(found)}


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
        self.branches: dict[str, list[Any]] = {}

    def visit(self, obj: Any, depth: int) -> None:
        """Something that a dispatcher uses: a table, a helper, or an object that holds those."""
        if depth < 0 or id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        if isinstance(obj, Mapping):
            self._read_table(list(obj.items()), depth)
        elif isinstance(obj, list | tuple):
            for entry in (one for one in obj if isinstance(one, list | tuple) and len(one) == 2):
                keys = entry[0] if isinstance(entry[0], _COLLECTIONS) else entry[:1]
                self._read_table([(key, entry[1]) for key in keys], depth)
        elif function := function_in(obj):
            file = function.__code__.co_filename
            if file.startswith(self._files) and not file.startswith(_OF_THE_BASES):
                self._read_function(function, depth)
        elif self._is_own(type(obj)) and not isinstance(obj, Tensor):
            for part in getattr(obj, "__dict__", {}).values():
                if isinstance(part, Mapping | list):
                    self.visit(part, depth)

    def _is_own(self, cls: type) -> bool:
        return (getattr(inspect.getmodule(cls), "__file__", None) or "").startswith(self._files)

    def _read_table(self, table: list[tuple[Any, Any]], depth: int) -> None:
        for key, value in table:
            if isinstance(key, type) and issubclass(self._cls, key):
                self.visit(value, depth)
                continue
            function = self._function_behind(value)
            is_foreign = function and not function.__code__.co_filename.startswith(self._files)
            if is_foreign and str(function.__module__).startswith("torch."):
                continue  # torch's own decompositions
            for name in self._names(
                key, by_text=function is not None and not isinstance(value, str)
            ):
                if self.found.get(name) is None:
                    self.found[name] = function

    def _function_behind(self, entry: Any) -> FunctionType | None:
        """An entry may be the name of a method, or a record that holds the function."""
        if isinstance(entry, str):
            return function_in(inspect.getattr_static(self._cls, entry, None))
        is_a_record = self._is_own(type(entry)) and not isinstance(entry, type)
        parts = (
            entry
            if isinstance(entry, tuple)
            else vars(entry).values()
            if is_a_record and hasattr(entry, "__dict__")
            else ()
        )
        return next(filter(None, map(function_in, [entry, *parts])), None)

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
        bodies = _bodies_in(function)
        for node in ast.walk(tree_of(function)):
            if isinstance(node, ast.Attribute):
                self.visit(value_of(node, scope), depth - 1)
            elif isinstance(node, ast.Compare):
                sides = [node.left, *node.comparators]
                self._read_comparison(sides, scope, function, bodies.get(node))
            elif isinstance(node, ast.Match):
                for case in node.cases:
                    values = [
                        one.value
                        for one in ast.walk(case.pattern)
                        if isinstance(one, ast.MatchValue)
                    ]
                    self._read_comparison(
                        [node.subject, *values], scope, function, bodies.get(case)
                    )
            elif isinstance(node, ast.Dict):
                self._read_comparison([key for key in node.keys if key], scope, None, None)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr":
                self._read_getattr(node, scope)

    def _read_comparison(
        self, sides: list[ast.expr], scope: dict[str, Any], function: FunctionType | None, body: Any
    ) -> None:
        by_text = function is not None and any(_is_a_name(side, function) for side in sides)
        for key in (key for side in sides for key in _members(side, scope)):
            for name in self._names(key, by_text):
                self.found.setdefault(name, None)
                self.branches.setdefault(name, []).append(body)

    def _read_getattr(self, call: ast.Call, scope: dict[str, Any]) -> None:
        """As in ``getattr(cls, "on_" + name)``."""
        texts = (
            [n.value for n in ast.walk(call.args[1]) if isinstance(n, ast.Constant)]
            if call.args[1:]
            else []
        )
        owner = value_of(call.args[0], scope) if texts else None
        if owner is not None and isinstance(call.args[1], ast.BinOp | ast.JoinedStr):
            prefix = str(texts[0])
            names = [name for name in dir(owner) if name.startswith(prefix)]
            self._read_table(
                [(n.removeprefix(prefix), inspect.getattr_static(owner, n)) for n in names], 0
            )


def _bodies_in(function: FunctionType) -> dict[ast.AST, tuple[str, range]]:
    """By a comparison that must hold for a branch to run, the lines of its first statement."""
    code, found = function.__code__, dict[ast.AST, tuple[str, range]]()
    for node in ast.walk(tree_of(function)):
        if isinstance(node, ast.If | ast.match_case):
            first, shift = node.body[0], code.co_firstlineno - 2  # the tree starts with `if 1:`
            body = (
                code.co_filename,
                range(first.lineno + shift, (first.end_lineno or 0) + shift + 1),
            )
            tests = _required_by(node.test) if isinstance(node, ast.If) else [node]
            found |= dict.fromkeys(tests, body)
    return found


def _required_by(test: ast.expr) -> list[Any]:
    if isinstance(test, ast.BoolOp):
        return [one for value in test.values for one in _required_by(value)]
    is_positive = isinstance(test, ast.Compare) and isinstance(
        test.ops[0], ast.Is | ast.Eq | ast.In
    )
    return [test] if is_positive else []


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
    return value if isinstance(value, _COLLECTIONS) else [value]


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
