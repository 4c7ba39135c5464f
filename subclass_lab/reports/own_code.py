"""How much of each class's own code ran, in the words of every format."""

import linecache
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from subclass_lab.cell.location import within_its_package
from subclass_lab.vocabulary.words import plural

TITLE = "Your code"


class SourceLine(NamedTuple):
    """``state`` is "ran", "missed", or empty for what is no statement of the class's."""

    number: int
    text: str
    state: str


def unreached(coverage: Mapping[str, Any], most: int | None = None) -> list[str]:
    """A line for each stretch that never ran: whole functions first, then the longest."""
    every = coverage["unreached"]
    lines = [
        f"{'' if one['is_whole'] else plural(one['lines'], 'line') + ' of '}{one['function']}, "
        f"at {within_its_package(one['location'])}: {one['hint']}"
        for one in every[:most]
    ]
    rest = len(every) - len(lines)
    return lines + [f"and {rest} more; see --verbose or --html"] * bool(rest)


def sources(coverage: Mapping[str, Any]) -> Iterator[tuple[str, list[SourceLine]]]:
    """Each file, from a little before the class's first statement to a little after its last."""
    for file in (file for file in coverage["files"] if file["lines"]):
        states = dict.fromkeys(file["lines"], "ran") | dict.fromkeys(file["missed"], "missed")
        numbered = enumerate(linecache.getlines(file["path"]), 1)
        span = range(min(states) - 8, max(states) + 8)
        lines = [
            SourceLine(n, text.rstrip(), states.get(n, "")) for n, text in numbered if n in span
        ]
        yield within_its_package(file["path"]), lines
