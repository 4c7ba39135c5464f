"""The functions that a class's author wrote for it, whose lines count as its own."""

import contextlib
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

from subclass_lab import bases
from subclass_lab.subject import overrides
from subclass_lab.subject.handlers import function_in, handlers_of, names_in, scope_of
from subclass_lab.vocabulary.profiles import OwnFunction


def own_functions(cls: type) -> list[OwnFunction]:
    """Its methods, its handlers, and the helpers in their files that those name.

    A base in another file is someone else's, unless the class itself adds nothing.
    """
    defined = [list(_functions_of(base)) for base in overrides.own_bases(cls)]
    defined = [functions for functions in defined if functions and not _is_ours(functions[0])]
    own = _files_of(defined[0] if defined else [])
    inherited = _files_of([one for functions in defined[1:] for one in functions]) - own
    served: dict[str, Any] = {n: f for n, f, _ in handlers_of(cls).values() if f}
    pending = [one for functions in defined for one in functions]
    pending += served.values()
    files = own | (_files_of(pending) - inherited if defined else _files_of(pending))
    found: dict[CodeType, OwnFunction] = {}
    while pending:
        code = (function := pending.pop()).__code__
        if code not in found and code.co_filename in files and not _is_ours(function):
            serves = tuple(name for name in served if served[name] is function)
            lines = frozenset(_lines_of(code)) - {code.co_firstlineno}
            found[code] = OwnFunction(code.co_filename, code.co_qualname, lines, serves)
            scope = scope_of(function, cls)
            pending += [one for name in names_in(code) for one in _behind(scope.get(name))]
    return sorted(found.values(), key=lambda one: (one.file, min(one.lines, default=0)))


def files_of_its_classes(cls: type) -> tuple[str, ...]:
    """Those of its own code and of its bases, without the rest of their packages."""
    of_bases = _files_of([one for base in overrides.own_bases(cls) for one in _functions_of(base)])
    theirs = {file for file in of_bases if not file.startswith(bases.__path__[0])}
    return tuple(sorted(theirs | {function.file for function in own_functions(cls)}))


def _is_ours(function: FunctionType) -> bool:
    return (
        str(function.__module__).startswith(bases.__name__) or function.__code__.co_name[0] == "<"
    )


def _files_of(functions: list[FunctionType]) -> set[str]:
    return {function.__code__.co_filename for function in functions}


def _functions_of(cls: type) -> Iterator[FunctionType]:
    """Those of its class statement, and not what a decorator or a base has put there."""
    for member in vars(cls).values():
        parts = [member.fget, member.fset] if isinstance(member, property) else [member]
        parts += [member.func] if isinstance(member, functools.cached_property) else []
        for function in filter(None, map(function_in, parts)):
            if function.__code__.co_qualname.startswith(f"{cls.__qualname__}."):
                yield function


def _behind(obj: Any) -> Iterator[FunctionType]:
    """A helper, the methods of an autograd function, or the kernels of a custom operator."""
    if function := function_in(obj):
        yield function
    elif isinstance(obj, type):
        yield from () if issubclass(obj, Tensor) else _functions_of(obj)
    elif callable(obj):
        with contextlib.suppress(TypeError):  # it has no attributes
            yield from filter(None, map(function_in, vars(obj).values()))


def _lines_of(code: CodeType) -> Iterator[int]:
    yield from (line for *_, line in code.co_lines() if line)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _lines_of(inner)
