"""Checking the stored state of an instance against its class, which may have changed since."""

from collections.abc import Collection
from typing import Any

from subclass_lab.reducers._state import RECORD, Misfit

VERSION = 2  # the first had no record of which attributes were parts and fields


def record_of(parts: Collection[str], fields: Collection[str]) -> tuple[Any, ...]:
    return VERSION, tuple(parts), tuple(fields)


def take_record(cls: type, state: dict[str, Any]) -> tuple[list[str], list[str]] | None:
    """The parts and the fields that the instance had when it was stored."""
    match state.pop(RECORD, None):
        case None:
            return None
        case (int(version), *_) if version > VERSION:
            said = f"has the version {version}, and this release reads up to {VERSION}"
            raise Misfit(f"a stored {cls.__name__} {said}; upgrade subclass-lab")
        case (int(), tuple(parts), tuple(fields)) if all(type(n) is str for n in parts + fields):
            return list(parts), list(fields)
    raise Misfit(f"a stored {cls.__name__} has a damaged record of its parts and fields")


def require_fit(cls: type, lacking: Collection[str], unknown: Collection[str]) -> None:
    problems = []
    if lacking:
        problems.append(f"lacks {', '.join(map(repr, lacking))}")
    if unknown:
        problems.append(f"has {', '.join(map(repr, unknown))}, which the class does not know")
    if problems:
        said = f"a stored {cls.__name__} {' and '.join(problems)}"
        raise Misfit(f"{said}. If the class has changed, give it an upgrade_state")
