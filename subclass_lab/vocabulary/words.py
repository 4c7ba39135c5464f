"""Phrases that reports and messages share."""

from collections.abc import Mapping, Sequence
from typing import Any


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def first_of(names: Sequence[str], most: int | None) -> str:
    shown, rest = ", ".join(names[:most]), len(names) - len(names[:most])
    return f"{shown} and {rest} more" if rest else shown


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that none can drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def readiness_text(state: Mapping[str, Any]) -> str:
    if state.get("inconclusive"):
        return "untried (inconclusive)"
    if caveats := state.get("caveats"):
        return f"works ({plural(len(caveats), 'caveat')})"
    needs = state["needs"] if state["status"] == "blocked" else []
    return state["status"] + f" (needs {', '.join(needs)})" * bool(needs)


def caveat_text(caveat: Mapping[str, Any]) -> str:
    return f"{caveat['variant']} is {caveat['status']}: {caveat['reason']}"


def coverage_text(coverage: Mapping[str, Any]) -> str:
    percent = 100 * coverage["ran"] // coverage["lines"]
    return f"{coverage['ran']} of its {plural(coverage['lines'], 'line')} ran ({percent}%)"


def searched(counts: Mapping[str, int]) -> str:
    ran = f"{plural(counts['programs'], 'program')}, {plural(counts['steps'], 'step')}"
    return f"ran {ran}; the class refused {counts['refused']} more"


def stale_message(glob: str) -> str:
    return printable(f"expected failure {glob!r} now passes; remove it from expected_failures")
