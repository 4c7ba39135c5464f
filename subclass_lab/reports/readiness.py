"""The readiness table in words, for every format."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

from subclass_lab.results import Report
from subclass_lab.vocabulary.words import caveat_text, first_of
from subclass_lab.vocabulary.workflows import WORKFLOWS

States = Mapping[str, Mapping[str, Any]]
_ORDER = ("works", "wrong", "blocked", "upstream", "untried", "not-applicable")
_SHORTEST = 70  # of a reason that is cut
CAVEAT = "  caveat"
_FOR_ITS_OWN_ROUTE = {"save": "`save` and `load`"}


def workflows(report: Report) -> list[str]:
    """Those that the run says anything about, and those that it must."""
    states = [pair for by_name in report.readiness.values() for pair in by_name.items()]
    tried = {name for name, state in states if _is_told(state)}
    if tried:
        tried |= {name for name, state in states if state["status"] == "not-applicable"}
    return [name for name in dict(states) if name in (*tried, *report.required)]


def _is_told(state: Mapping[str, Any]) -> bool:
    return state["status"] not in ("untried", "not-applicable") or "inconclusive" in state


def mark(state: Mapping[str, Any]) -> str:
    status = "n/a" if state["status"] == "not-applicable" else state["status"]
    return f"{status}*" if state.get("caveats") else status


def explanations(state: Mapping[str, Any]) -> list[str]:
    """Its reason, its caveats and its way out, a sentence each."""
    found = [_reason(state)] if "reason" in state else []
    found += map(caveat_text, state.get("caveats", ()))
    return [*found, state["workaround"]] if "workaround" in state else found


def _reason(state: Mapping[str, Any]) -> str:
    needs = state["needs"] if state["status"] == "blocked" else []
    return f"it needs {', '.join(needs)}: {state['reason']}" if needs else state["reason"]


def stock_routes(states: States) -> str | None:
    """Which workflows did not go the way of the class's library, and what would take them there."""
    by_field: dict[str, list[str]] = {}
    for name, state in states.items():
        if state.get("route") == "stock" and name in WORKFLOWS:
            by_field.setdefault(WORKFLOWS[name].own_route, []).append(name)
    parts = [
        f"{first_of(names, 3)}, as it has no {_FOR_ITS_OWN_ROUTE.get(field, f'`{field}`')}"
        for field, names in by_field.items()
    ]
    return f"tried for {'; '.join(parts)}" if parts else None


def rows(states: States, width: int | None) -> list[tuple[str, str]]:
    """By status. Workflows with one reason share a line, which is cut to about this width."""
    found = []
    for status in _ORDER:
        chosen = {name: state for name, state in states.items() if state["status"] == status}
        if status == "works":
            found += [(status, ", ".join(chosen))] if chosen else []
            continue
        by_reason: dict[str, list[str]] = {}
        for name, state in chosen.items():
            by_reason.setdefault(_grouped(state.get("reason") and _reason(state)), []).append(name)
        found += [(status, _cut(names, reason, width)) for reason, names in by_reason.items()]
        if status == "upstream":
            ways = {name: one["workaround"] for name, one in chosen.items() if "workaround" in one}
            found += [("  way out", _cut([name], way, width)) for name, way in ways.items()]
    found[1:1] = _of_those_that_work(states, width)
    return [*found, ("stock route", stock)] if (stock := stock_routes(states)) else found


def _grouped(reason: str | None) -> str:
    return (
        "left out of this run" if (reason or "").startswith("this run left out") else reason or ""
    )


def _of_those_that_work(states: States, width: int | None) -> list[tuple[str, str]]:
    by_text: dict[tuple[str, str], list[str]] = {}
    for name, state in states.items():
        if state["status"] == "works" and "reason" in state:
            by_text.setdefault(("  note", state["reason"]), []).append(name)
        for caveat in state.get("caveats", ()):
            by_text.setdefault((CAVEAT, caveat_text(caveat)), []).append(name)
    return [(label, _cut(names, said, width)) for (label, said), names in by_text.items()]


def _cut(names: list[str], said: str, width: int | None) -> str:
    is_to_paste = said.endswith("`")
    start = f"{', '.join(names)}: "
    if is_to_paste or not width:
        return start + said
    said = re.sub(r"on rank \d+ of \d+: ", "", said)
    return start + textwrap.shorten(said, max(width - len(start), _SHORTEST), placeholder=" ...")
