"""How much of a class's own code ran, and what would reach the rest."""

import ast
import itertools
import linecache
import os
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from subclass_lab.cell.location import short_path
from subclass_lab.results import Result
from subclass_lab.vocabulary.areas import OF_EACH_HANDLER
from subclass_lab.vocabulary.profiles import OwnFunction
from subclass_lab.vocabulary.words import first_of

_NAMES_SHOWN, _LONGEST_CONDITION = 3, 90
_UNCALLED = "nothing called it; a `use` that does would"


def has_source(functions: Sequence[OwnFunction]) -> bool:
    return all(one.file.endswith(".py") and os.path.isfile(one.file) for one in functions)


def code_coverage(
    functions: Sequence[OwnFunction], ran: Set[tuple[str, int]], results: Mapping[str, Result]
) -> dict[str, Any]:
    """docs/handlers.md describes the keys."""
    files, unreached = [], list[dict[str, Any]]()
    for file, group in itertools.groupby(functions, lambda function: function.file):
        members = list(group)
        statements, missing = _analysis(file, {line for its, line in ran if its == file})
        source = _Source(file)
        own = {line for function in members for line in function.lines} & statements
        own -= source.definitions
        for function in members:
            lines = sorted(function.lines & own)
            if not any(function.lines < other.lines for other in members):
                unreached += _stretches(function, lines, missing, source, results)
        files.append(
            {"path": short_path(file), "lines": sorted(own), "missed": sorted(own & missing)}
        )
    count = sum(len(file["lines"]) for file in files)
    return {
        "lines": count,
        "ran": count - sum(len(file["missed"]) for file in files),
        "unreached": sorted(unreached, key=lambda one: (not one["is_whole"], -one["lines"])),
        "files": files,
    }


def _analysis(file: str, ran: set[int]) -> tuple[set[int], set[int]]:
    """Its statements, and those that did not run. ``# pragma: no cover`` leaves one out."""
    import coverage  # slow, and not every command gets here

    measured, path = coverage.Coverage(data_file=None, config_file=False), os.path.realpath(file)
    measured.get_data().add_lines({path: {line for line in ran if line > 0}})
    _, statements, _, missing, _ = measured.analysis2(path)
    return set(statements), set(missing)


class _Source:
    """Attributes:
    definitions: the lines of the functions' decorators and signatures, which run on import.
    """

    def __init__(self, file: str) -> None:
        self.definitions: set[int] = set()
        self._guards: dict[int, str] = {}
        self._read(ast.parse("".join(linecache.getlines(file))), is_inside=False)

    def _read(self, node: ast.AST, is_inside: bool) -> None:
        is_a_function = isinstance(node, ast.FunctionDef)
        if isinstance(node, ast.FunctionDef) and not is_inside:
            first = min([node.lineno, *(one.lineno for one in node.decorator_list)])
            self.definitions.update(range(first, node.body[0].lineno))
        for block, condition in _blocks_of(node):
            if block:
                self._guards.setdefault(block[0].lineno, condition)
        for child in ast.iter_child_nodes(node):
            self._read(child, is_inside or is_a_function)
        for before, after in itertools.pairwise(
            getattr(node, "body", None) or () if isinstance(node, ast.stmt) else ()
        ):
            if isinstance(before, ast.If | ast.Assert):
                wish = "to hold" if isinstance(before, ast.Assert) else "to be false"
                self._guards.setdefault(after.lineno, f"it needs `{_short(before.test)}` {wish}")

    def guard_of(self, line: int) -> str:
        return self._guards.get(line, "the line before it always raised or returned")


def _blocks_of(node: ast.AST) -> Iterator[tuple[Sequence[Any], str]]:
    if isinstance(node, ast.If | ast.While):
        yield node.body, f"it needs `{_short(node.test)}`"
        yield node.orelse, f"it needs `{_short(node.test)}` to be false"
    elif isinstance(node, ast.For):
        yield node.body, f"it needs something in `{_short(node.iter)}`"
    elif isinstance(node, ast.Try):
        for handler in node.handlers:
            yield (
                [handler],
                f"it needs {_short(handler.type) if handler.type else 'an error'} to be raised",
            )
    elif isinstance(node, ast.match_case):
        yield node.body, f"it needs the case `{_short(node.pattern)}`"
    elif isinstance(node, ast.FunctionDef):
        yield node.body, f"it needs a call of `{node.name}`"


def _short(node: ast.AST) -> str:
    text = ast.unparse(node)
    return text if len(text) <= _LONGEST_CONDITION else f"{text[: _LONGEST_CONDITION - 3]}..."


def _stretches(
    function: OwnFunction,
    lines: list[int],
    missing: set[int],
    source: _Source,
    results: Mapping[str, Result],
) -> Iterator[dict[str, Any]]:
    name = function.name
    if function.serves:
        name = f"the handler of {first_of(function.serves, _NAMES_SHOWN)}"
    for is_missed, group in itertools.groupby(lines, missing.__contains__):
        if is_missed:
            is_whole = (stretch := list(group)) == lines
            yield {
                "function": name,
                "location": f"{short_path(function.file)}:{stretch[0]}",
                "lines": len(stretch),
                "is_whole": is_whole,
                "hint": _why_uncalled(function, results)
                if is_whole
                else source.guard_of(stretch[0]),
            }


def _why_uncalled(function: OwnFunction, results: Mapping[str, Result]) -> str:
    cells = (results.get(f"{OF_EACH_HANDLER}[handler={name}]") for name in function.serves)
    method = results.get(f"methods.behaves-alike[method={function.name.rpartition('.')[2]}]")
    if method and method.message:
        return method.message
    said = next((cell.message for cell in cells if cell and cell.message), None)
    return said or ("this run left out its cell" if function.serves else _UNCALLED)
