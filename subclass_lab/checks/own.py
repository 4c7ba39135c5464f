"""Checks of the user's own: the ``@check`` that defines them, and finding them."""

import dataclasses
import inspect
import os
import re
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from types import ModuleType
from typing import Any, TypeVar

from subclass_lab.cell.location import short_path
from subclass_lab.checks import CHECKS
from subclass_lab.results import LabError
from subclass_lab.subject import targets
from subclass_lab.vocabulary.address import Address
from subclass_lab.vocabulary.areas import problem_with_ranks
from subclass_lab.vocabulary.checks import Check, Level, Param, check_of

_MARK = "__lab_check__"
_DEFINED = "__lab_checks__"  # in a module; it also holds a check that a later one shadows
_RESERVED_AREAS = ("setup", "fuzz", "watch")
_ENTRY_POINTS = "subclass_lab.checks"

CheckFunction = TypeVar("CheckFunction", bound=Callable[..., None])


def check(
    *,
    area: str,
    level: Level = "required",
    params: Mapping[str, Iterable[Any]] | None = None,
    control: bool = False,
    ranks: int | None = None,
) -> Callable[[CheckFunction], CheckFunction]:
    """Make ``function(subject, **params)`` the check ``area.function-name``.

    Its docstring states the rule, and may go on with "Why:" and "Fix:".

    Args:
        level: "required", "optional" (the class may refuse) or "advisory" (it only warns).
        params: by argument, its values as a list or by label. Each combination is a cell.
        control: run a failing cell on a minimal subclass too, and blame torch if that fails.
        ranks: run it in this many processes at once, which have joined the default process group.
    """

    def define(function: CheckFunction) -> CheckFunction:
        made = check_of(function, area, map(_param, (params or {}).items()), level)
        made = dataclasses.replace(made, has_control=control, ranks=ranks)
        if problem := _problem_of(made):
            raise LabError(f"the check {function.__name__} {problem}\n  at {_place(made)}")
        setattr(function, _MARK, made)
        inspect.unwrap(function).__globals__.setdefault(_DEFINED, {})[made.id, _place(made)] = made
        return function

    return define


def _param(item: tuple[str, Iterable[Any]]) -> Param:
    name, values = item
    if isinstance(values, Mapping):
        return Param(name, {str(label): value for label, value in values.items()})
    return Param.of(name, *([values] if isinstance(values, str) else values))


def _problem_of(made: Check) -> str | None:
    if not made.rule:
        return "has no docstring; its first paragraph states the rule"
    if not re.fullmatch(r"[a-z][a-z0-9_]*", str(made.area)) or made.area in _RESERVED_AREAS:
        return f"has the area {made.area!r}; use a lower-case word other than {_RESERVED_AREAS}"
    if made.level not in typing.get_args(Level):
        return f"has the level {made.level!r}; use one of {typing.get_args(Level)}"
    if problem := problem_with_ranks(made.ranks):
        return f"has ranks={made.ranks!r}, but {problem}"
    for param in made.params:
        if not param.values:
            return f"has no value for {param.name}"
        if not all(re.fullmatch(r"[\w.+-]+", label) for label in param.values):
            return f"needs a one-word label for each value of {param.name}; give them as a dict"
    try:
        inspect.signature(made.function).bind(None, **dict.fromkeys(p.name for p in made.params))
    except TypeError as error:
        return f"must take a subject and its params: {error}"
    return None


def _place(made: Check) -> str:
    code = inspect.unwrap(made.function).__code__
    return f"{short_path(code.co_filename)}:{code.co_firstlineno}"


def checks_at(address: Address) -> list[Check]:
    """Those that a module defines or imports, or the one that the address names."""
    if address.attribute:
        found = [getattr(targets.fetch(address), _MARK, None)]
    else:
        members = vars(targets.import_home(address))
        found = list(members.get(_DEFINED, {}).values())
        found += [vars(m).get(_MARK) for m in members.values() if inspect.isfunction(m)]
    if not any(found):
        raise LabError(f"{address} defines no check; mark one with subclass_lab.authoring.check")
    return list(filter(None, found))


def load_checks(sources: Iterable[Any]) -> list[tuple[Check, Address | None]]:
    """Those of the entry points and of ``sources``, each with where a worker finds it."""
    installed = [point.value for point in metadata.entry_points(group=_ENTRY_POINTS)]
    found: dict[str, tuple[Check, Address | None]] = {}
    for source in (*sorted(installed), *sources):
        for made, address in _checks_in(source):
            other = CHECKS.get(made.id) or found.setdefault(made.id, (made, address))[0]
            if other is not made:
                owner = "a built-in check" if made.id in CHECKS else f"the check at {_place(other)}"
                raise LabError(f"{_place(made)}: the id {made.id} is taken by {owner}")
    return list(found.values())


def _checks_in(source: Any) -> list[tuple[Check, Address | None]]:
    if made := getattr(source, _MARK, None):
        is_global = getattr(sys.modules.get(source.__module__), source.__name__, None) is source
        home = _address_of(source.__module__) if is_global else None
        return [(made, home and home._replace(attribute=source.__name__))]
    if isinstance(source, ModuleType):
        home = _address_of(source.__name__)
        return [(made, home) for made in checks_at(home or Address(source.__name__, None, ""))]
    if not isinstance(source, str | os.PathLike):
        raise LabError(f"checks must be files, modules or functions with @check, got {source!r}")
    address = targets.parse(str(source))
    return [(made, address) for made in checks_at(address)]


def _address_of(module: str) -> Address | None:
    has_file = module != "__main__" and hasattr(sys.modules[module], "__file__")
    return targets.address_of(module) if has_file else None
