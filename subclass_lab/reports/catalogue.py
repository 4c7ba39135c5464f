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
        rows += [("Workaround:", check.workaround)] if check.workaround else []
        rows.append(("Level:", _LEVELS[check.level]))
        rows += [
            (f"{param.name}:", param.lazy or ", ".join(param.values)) for param in check.params
        ]
        show(console, labelled(rows))


def as_markdown(checks: Iterable["Check"]) -> str:
    """The page ``docs/checks.md``."""
    lines = [
        "# Checks",
        "",
        "Generated from the checks' docstrings; refresh it with",
        "`EXPECTTEST_ACCEPT=1 .venv/bin/pytest tests/test_docs.py`.",
        "`subclass-lab explain CHECK` adds the reason and the fix.",
        "[Results](results.md#levels) says what each level means.",
    ]
    for area, members in itertools.groupby(checks, lambda check: check.area):
        lines += ["", f"## {area}", "", "| check | what must hold | level | parameters |"]
        lines.append("| --- | --- | --- | --- |")
        for check in members:
            level = "of torch itself" if check.of_torch else check.level
            params = ", ".join(f"`{param.name}`" for param in check.params)
            lines.append(f"| `{check.id}` | {check.rule} | {level} | {params} |")
    return "\n".join(lines) + "\n"
