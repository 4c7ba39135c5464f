"""Defaults from ``[tool.subclass-lab]`` in the nearest ``pyproject.toml``."""

import os
import re
from pathlib import Path
from typing import Any

from subclass_lab.results import LabError
from subclass_lab.user_files import access, toml

_MOST_MEGABYTES = 5
_LISTS = ("targets", "checks", "only", "skip", "require", "fail-on")
_PATHS = ("baseline", "json", "junit", "html", "markdown", "repro-dir")
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(_PATHS, ((str,), "a path")),
    **dict.fromkeys(("strict", "thorough"), ((bool,), "true or false")),
    "timeout": ((int, float), "a positive number"),
    "min-coverage": ((int, float), "a percentage"),
    "jobs": ((int,), "a positive whole number"),
    "seed": ((int,), "a whole number"),
    "device": ((str,), "a string"),
}
KEYS = (*_LISTS, *_TYPES)


def load_defaults(start: Path) -> dict[str, Any]:
    """By option name. Paths in the file are relative to it."""
    candidates = (folder / "pyproject.toml" for folder in (start, *start.parents))
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    if file is None:
        return {}
    text = toml.tidied(access.read(file, "configuration", _MOST_MEGABYTES))
    if not re.search(r"(?i)subclass[-_]lab", text):
        return {}  # do not report errors in a file that never mentions the lab
    table = _member(_member(toml.parse(text, file), "tool"), "subclass-lab")
    where = f"{file}, [tool.subclass-lab]"
    if not isinstance(table, dict):
        raise LabError(f"{where}: this must be a table")
    return {
        key.replace("-", "_"): _checked(key, value, file.parent, where)
        for key, value in toml.with_known_keys(table, KEYS, where).items()
    }


def _member(table: Any, name: str) -> Any:
    items = table.items() if isinstance(table, dict) else ()
    return next((value for key, value in items if toml.plain_key(key) == name), {})


def _checked(key: str, value: Any, folder: Path, where: str) -> Any:
    if key in ("targets", "checks"):
        return [_anchored(target, folder) for target in toml.strings(value, key, where)]
    if key in _LISTS:
        return toml.strings(value, key, where)
    types, expected = _TYPES[key]
    if type(value) not in types or value == "" or ("positive" in expected and not value > 0):
        raise LabError(f"{where}: {key} must be {expected}, got {value!r}")
    if key in _PATHS:
        return Path(_from_here(folder / value))
    return value.lower() if key == "device" else value


def _anchored(target: str, folder: Path) -> str:
    return _from_here(folder / target) if re.search(r"\.py(:|$)", target) else target


def _from_here(path: Path) -> str:
    try:
        return os.path.relpath(path)
    except ValueError:  # on another drive
        return str(path)
