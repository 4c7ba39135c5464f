"""Where a worker finds a subject or a check. Plain data, with no torch."""

import contextlib
import keyword
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Address(NamedTuple):
    """``module.attribute[index]...``, or a whole module.

    Attributes:
        file: the file to load, if importing the module by name does not find it.
        optional: it was found in a whole module, where a class may be only a base of others.
        seen_in: the module's file, where a command would not find the module by name.
        root: the directory that the module is imported from, unless it is installed.
        saved: the file with a copy of a live object. One that a caller passed has no module.
    """

    module: str
    file: str | None
    attribute: str
    indexes: tuple[int, ...] = ()
    optional: bool = False
    seen_in: str | None = None
    root: str | None = None
    saved: str | None = None

    def __str__(self) -> str:
        """What to type to name it."""
        place = self.file or self.seen_in
        with contextlib.suppress(ValueError):  # on another drive
            place = place and min(os.path.relpath(place), place, key=len)
        indexes = "".join(f"[{index}]" for index in self.indexes)
        return f"{place or self.module}:{self.attribute}{indexes}".removesuffix(":")


class ImportCode(NamedTuple):
    """How a script gets what is at an address: ``statement`` binds a name in ``expression``."""

    binds: str
    statement: str
    expression: str


def import_statement(module: str, name: str) -> str:
    if all(part.isidentifier() and not keyword.iskeyword(part) for part in module.split(".")):
        return f"from {module} import {name}"
    return f"{name} = __import__('importlib').import_module({module!r}).{name}"  # my-file.py


def root_of(module: str) -> str | None:
    """The directory that a module is imported from, unless it is installed."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or module.partition(".")[0] == "subclass_lab":
        return None
    path = Path(file).resolve()
    root = path.parents[module.count(".") + (path.stem == "__init__")]
    return None if root.name in ("site-packages", "dist-packages") else str(root)


def roots_for(modules: Iterable[str]) -> list[str]:
    """What another process needs on its path to import these, and whatever they import."""
    entries = map(os.path.abspath, sys.path)
    own = [one for one in entries if not one.startswith((sys.prefix, sys.base_prefix))]
    return list(dict.fromkeys([*own, *filter(None, map(root_of, sorted(modules)))]))
