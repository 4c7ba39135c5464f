"""TOML as people write it: any letter case, stray spaces, and the odd typo."""

import difflib
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from subclass_lab.results import LabError


def tidied(text: str) -> str:
    """With plain newlines, and without the no-break spaces that pasting from a page brings."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")


def parse(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise LabError(f"{path}: its arrays or tables are nested too deeply") from None
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = found[1] if found else text.rstrip().count("\n") + 1
        raise LabError(f"{path}, line {line}: this is not valid TOML: {problem}") from None


def plain_key(key: str) -> str:
    return key.strip().lower().replace("_", "-")


def suggestion(word: str, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(known)}"


def with_known_keys(table: Mapping[str, Any], known: Collection[str], where: str) -> dict[str, Any]:
    found = {}
    for written, value in table.items():
        if (key := plain_key(written)) not in known:
            raise LabError(f"{where}: unknown key {written!r}; {suggestion(key, known)}")
        if key in found:
            raise LabError(f"{where}: the key {key!r} is given twice")
        found[key] = value.strip() if isinstance(value, str) else value
    return found


def strings(value: Any, key: str, where: str) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise LabError(f"{where}: {key} must be a list of strings, got {value!r}")
    return [item.strip() for item in items]
