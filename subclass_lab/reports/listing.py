"""Findings on the terminal: the worst in full, and the others a line each."""

import itertools
import re
import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from subclass_lab.reports import summary
from subclass_lab.reports.console import labelled, show, text
from subclass_lab.results import Report, Result, details, inherited_from
from subclass_lab.vocabulary.areas import VARYING
from subclass_lab.vocabulary.words import plural

STYLES = {"pass": "green", "warn": "yellow", "upstream": "cyan", "known": "dim", "skip": "dim"}
STYLES |= {"fail": "bold red", "error": "bold red", "unsupported": "dim"}
_COPIED = ("repro", "report", "rerun")
_LINES_IN_FULL, _LINES_OF_A_LIST = 44, 10  # for each subject, so that a report fits two screens
_FEW = 3  # so few findings are all shown with every row
_IN_BRIEF = ("at", "options", "fix", "known", "was", *_COPIED)

Findings = Sequence[Sequence[Result]]


def show_findings(
    console: Console, report: Report, sections: summary.Sections, is_whole: bool
) -> None:
    # Against a baseline, what matters is what differs from it.
    known = sections.known if is_whole or not report.baseline else []
    lists = {"low": sections.low, "inherited": sections.inherited, "known": known}
    subjects = len({result.subject for result in report.results})
    if is_whole or len(sections.own) + sum(map(len, lists.values())) <= _FEW:
        for finding in itertools.chain(sections.own, *lists.values()):
            show_finding(console, finding)
    else:
        rest = _show_the_worst(console, sections.own, _LINES_IN_FULL * subjects)
        _show_list(console, "Also high" if not report.baseline else "Also", rest, subjects, None)
        for name, groups in lists.items():
            _show_list(console, summary.TITLES[name], groups, subjects, _LINES_OF_A_LIST * subjects)
    if is_whole:
        show_upstream(console, summary.TITLES["traps"], sections.traps)
    else:
        _show_list(console, summary.TITLES["traps"], sections.traps, subjects, _FEW + 2 * subjects)


def _show_the_worst(console: Console, groups: Findings, lines: int) -> Findings:
    """Returns those for which there is no room."""
    for position, finding in enumerate(groups):
        if lines <= 0:
            return groups[position:]
        with console.capture() as captured:
            show_finding(console, finding, is_brief=True)
        console.file.write(captured.get())
        lines -= captured.get().count("\n")
    return []


def _show_list(
    console: Console, title: str, groups: Findings, subjects: int, most: int | None
) -> None:
    if groups:
        console.print(text(f"\n{title} ({len(groups)})", "bold"))
    for finding in groups[:most]:
        first = finding[0]
        names = [_subjects_of(finding)] * (subjects > 1)
        names += [owner, str(first.harm)] if (owner := inherited_from(first)) else []
        whose = f"{', '.join(names)}: " if names else ""
        place = re.search(r"([^/]+?:\d+): ", first.location or "")
        line = text(f"  {whose}{summary.heading(first)}")
        console.print(line + text(f"  {place[1]}" if place else "", "dim"), soft_wrap=True)
    if rest := len(groups) - len(groups[:most]):
        console.print(text(f"  and {rest} more; see --verbose", "dim"))


def show_finding(console: Console, finding: Sequence[Result], is_brief: bool = False) -> None:
    first = finding[0]
    style = STYLES["fail" if first.change == "lost" else summary.shown_status(first)]
    heading = text(f"\n{summary.badge(first)}", style) + text(f" {summary.whose(first)}: ")
    console.print(heading + text(summary.heading(first), "bold"), soft_wrap=True)
    rows = summary.rows(finding)
    if is_brief and first.heading:  # which has said what was seen
        # A made-up call means little without its operands.
        more = ["seen"] if first.id.startswith(tuple(VARYING)) else []
        rows = [row for row in rows if row[0] in (*_IN_BRIEF, *more)]
        rows = [(label, said.partition("; underneath")[0]) for label, said in rows]
    _show_rows(console, rows, first.program, indent=2)


def _show_rows(
    console: Console, rows: Sequence[tuple[str, str]], program: str | None, indent: int
) -> None:
    """What is to be copied stays on one line, however long."""
    width = max((len(label) for label, _ in rows), default=0)
    show(console, labelled([(k.ljust(width), v) for k, v in rows if k not in _COPIED], indent))
    for label, content in (row for row in rows if row[0] in _COPIED):
        lead = text(" " * indent + label.ljust(width + 2), "dim")
        console.print(Text.assemble(lead, text(content)), soft_wrap=True)
    if program:
        console.print(text("\n" + textwrap.indent(program.rstrip(), "    ")), soft_wrap=True)


def show_upstream(console: Console, title: str, groups: Sequence[Sequence[Result]]) -> None:
    if groups:
        console.print(text(f"\n{title} ({len(groups)})", "bold cyan"))
    for finding in groups:
        first = finding[0]
        scope = f" ({plural(len(finding), 'cell')}, {_subjects_of(finding)})"
        console.print(text(f"  {first.id}", "cyan") + text(scope, "dim"), soft_wrap=True)
        rows = [r for r in details(first) if r[0] in ("seen", "fix", "workaround", *_COPIED)]
        _show_rows(console, rows, first.program and _steps_of(first.program), indent=4)


def _subjects_of(finding: Sequence[Result]) -> str:
    subjects = {result.subject for result in finding}
    return finding[0].subject if len(subjects) == 1 else plural(len(subjects), "subject")


def _steps_of(program: str) -> str:
    return program[program.index("def program(") :].partition("\n\n")[0]
