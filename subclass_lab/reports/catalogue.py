"""The checks, described: ``list`` and ``explain``."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from subclass_lab.reports.console import labelled, open_console, show, text

if TYPE_CHECKING:
    from subclass_lab.checks import Check

_LEVELS = {
    "required": "required: an exception is a failure",
    "optional": "optional: an exception is unsupported; a wrong result is a failure",
    "advisory": "advisory: it only warns",
}


def show_list(subjects: Mapping[str, str], checks: Iterable["Check"]) -> None:
    console = open_console()
    console.print(text("subjects in the zoo", "bold"))
    show(console, labelled(subjects.items()))
    for area, members in itertools.groupby(checks, lambda check: check.area):
        console.print(text(f"\n{area}", "bold"))
        show(console, labelled((check.id, check.rule) for check in members))


def show_explanations(checks: Iterable["Check"]) -> None:
    console = open_console()
    for index, check in enumerate(checks):
        console.print(text("\n" * bool(index) + check.id, "bold"))
        rows = [("Rule:", check.rule), ("Why:", check.why), ("Fix:", check.fix)]
        rows += [("In a wrapper:", check.wrapper_fix)]
        rows += [("Workaround:", check.workaround or ""), ("Level:", _LEVELS[check.level])]
        rows += [(f"{p.name}:", p.lazy or ", ".join(p.values)) for p in check.params]
        show(console, labelled(row for row in rows if row[1]))
