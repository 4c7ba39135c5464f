"""The report of a run, for a person."""

import shlex
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import rich.progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from subclass_lab.reports import own_code, readiness, summary, untested
from subclass_lab.reports.console import labelled, open_console, show, text
from subclass_lab.results import (
    Report,
    Result,
    coverage_text,
    details,
    misses_its_coverage,
    plural,
    searched,
    torch_failures,
)

_STYLES = {"pass": "green", "warn": "yellow", "upstream": "cyan", "known": "dim", "skip": "dim"}
_STYLES |= {"fail": "bold red", "error": "bold red", "unsupported": "dim"}
_COPIED = ("repro", "rerun")
_REASON_WIDTH = 150
_TRAPS_SHOWN, _UNREACHED_SHOWN = 10, 6
_SECONDS_BETWEEN_LINES = 15


class Progress:
    """A bar on standard error, when that is a terminal."""

    def __init__(self, hidden: bool = False) -> None:
        console = open_console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn("{task.completed}/{task.total} cells", ""),
            rich.progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=hidden or not console.is_terminal,
        )
        self._task = self._bar.add_task("importing", total=None)
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.stop()

    def begin(self, cells: int) -> None:
        self._bar.update(self._task, description="checking", total=cells)

    def advance(self, cells: int) -> None:
        [task] = self._bar.tasks  # the notes on a subject are a job too, but not a cell
        self._bar.advance(self._task, min(cells, task.remaining or 0))

    def show_search(self, tally: tuple[int, ...]) -> None:
        said = f"searching: {plural(tally[0], 'program')}, {plural(tally[1], 'step')}"
        self._bar.update(self._task, description=said)
        if self._bar.disable and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(said, file=sys.stderr)  # for a log, which cannot redraw a bar


def show_report(report: Report, console: Console | None = None, verbose: bool = False) -> None:
    console = console or open_console()
    ran = [result for result in report.results if result.area != "setup"]
    for line in torch_failures(report):
        console.print(text(line, "bold red"))
    if ran or not report.results:
        console.print(text(summary.environment(report), "dim"))
        show(console, labelled(((k, "; ".join(v)) for k, v in report.notes.items() if v), indent=0))
    if ran and not report.searches:
        console.print()
        _show_grid(console, ran)
    sections = summary.sections(report)
    # Against a baseline, what matters is what differs from it.
    for finding in sections.own + (sections.known if verbose or not report.baseline else []):
        if verbose or not (finding[0].known and finding[0].status == "upstream"):
            show_finding(console, finding)
    if verbose or report.searches:
        _show_upstream(console, summary.TITLES["traps"], sections.traps)
    else:
        _show_traps(console, sections.traps, len({result.subject for result in ran}) > 1)
    _show_readiness(console, report, verbose)
    _show_own_code(console, report, verbose)
    if verbose or not report.baseline:
        untested.show_untested(console, ran, verbose)
    if verbose or report.searches:
        _show_upstream(console, summary.TITLES["upstream"], sections.upstream)
    elif sections.upstream:
        said = f"{summary.TITLES['upstream']}: {len(sections.upstream)}. --verbose lists them."
        console.print(text(f"\n{said}", "cyan"))
    for line in summary.other_failures(report):
        console.print(text(f"\n{line}", "red"))
    if ran and report.searches:
        console.print()
        show(console, labelled(((k, searched(v)) for k, v in report.searches.items()), indent=0))
    elif ran:
        console.print(text(f"\n{summary.totals(ran)}"))
    if conclusion := summary.conclusion(report):
        console.print(text(conclusion, "bold green" if report.ok else "bold red"), soft_wrap=True)
    for error in summary.errors(report):
        open_console(stderr=True).print(text("Error: ", "bold red") + text(error), soft_wrap=True)


def show_update(report: Report) -> None:
    if report.exit_code == 2:
        open_console(stderr=True).print(text(f"{report.baseline} is left as it was."))
    else:
        said = f"Wrote {report.baseline}. Review it, and commit it."
        open_console().print(text(said), soft_wrap=True)


def show_next_steps(test_file: Path, incomplete: Sequence[str]) -> None:
    command = f"pytest {shlex.quote(str(test_file))}"
    lines = [f"Wrote {test_file}."]
    if incomplete:
        lines.append(f"The lab could not build {', '.join(incomplete)}: complete the info there.")
    lines += ["Run it:", f"  {command}", "Accept today's findings, to fail only on a change:"]
    lines.append(f"  {command} --lab-baseline lab-baseline.toml --lab-update-baseline")
    open_console().print(text("\n".join(lines)), soft_wrap=True)


def _show_grid(console: Console, results: Sequence[Result]) -> None:
    counts = summary.counts_by_area(results)
    areas = list(dict.fromkeys(result.area for result in results))
    scores = {(s, a): summary.score(counts[s].get(a, Counter())) for s in counts for a in areas}
    cells = {key: text(score, _STYLES[status]) for key, (score, status) in scores.items()}
    # As many areas side by side as fit; the rest go into another block below.
    blocks: list[list[str]] = []
    left = 0
    for area in areas:
        width = 2 + max(len(area), *(len(cells[subject, area]) for subject in counts))
        if width > left:
            blocks.append([])
            left = console.width - max(map(len, counts))
        blocks[-1].append(area)
        left -= width
    for block in blocks:
        grid = Table("", *block, box=None, pad_edge=False)
        grid.columns[0].overflow = "fold"
        for subject in counts:
            grid.add_row(text(subject, "bold"), *(cells[subject, area] for area in block))
        show(console, grid)
    legend = "cells passed / cells run. Failures caused by torch are counted below"
    console.print(text(legend, "dim"))


def show_finding(console: Console, finding: Sequence[Result]) -> None:
    first = finding[0]
    style = _STYLES["fail" if first.change == "lost" else summary.shown_status(first)]
    heading = text(f"\n{summary.badge(first)}", style) + text(f" {summary.whose(first)}: ")
    console.print(heading + text(summary.heading(first), "bold"), soft_wrap=True)
    _show_rows(console, summary.rows(finding), first.program, indent=2)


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


def _show_traps(console: Console, groups: Sequence[Sequence[Result]], says_whose: bool) -> None:
    """A line or two each. Those that one remedy mends stand together, above it."""
    if not groups:
        return
    console.print(text(f"\n{summary.TITLES['traps']} ({len(groups)})", "bold cyan"))
    by_fix: dict[str | None, list[Sequence[Result]]] = {}
    for finding in groups[:_TRAPS_SHOWN]:
        by_fix.setdefault(finding[0].fix, []).append(finding)
    for fix, members in by_fix.items():
        for finding in members:
            line = text(f"  {finding[0].id.partition('[')[0]}", "cyan")
            line += text(f" ({_subjects_of(finding)})" * says_whose + f"  {finding[0].message}")
            console.print(line, no_wrap=True, overflow="ellipsis")
        show(console, labelled([("fix", fix or "")], indent=4))
    if len(groups) > _TRAPS_SHOWN:
        console.print(text(f"  and {len(groups) - _TRAPS_SHOWN} more; see --verbose", "dim"))


def _show_readiness(console: Console, report: Report, verbose: bool) -> None:
    for subject, states in report.readiness.items() if readiness.workflows(report) else ():
        whose = f" of {subject}" if len(report.readiness) > 1 else ""
        roles = f" (as {', '.join(report.roles[subject])})" if subject in report.roles else ""
        console.print(text(f"\nReadiness{whose}", "bold") + text(roles, "dim"))
        show(console, labelled(readiness.rows(states, None if verbose else _REASON_WIDTH)))


def _show_own_code(console: Console, report: Report, verbose: bool) -> None:
    """What never ran is listed for a subject that is checked alone, or that misses the gate."""
    rows = []
    for subject, coverage in report.code_coverage.items():
        is_alone = len(report.code_coverage) == 1 and not report.baseline
        rows.append((subject, coverage_text(coverage)))
        if verbose or is_alone or misses_its_coverage(report, subject):
            lines = own_code.unreached(coverage, None if verbose else _UNREACHED_SHOWN)
            rows += [("never ran" if n == 0 else "", line) for n, line in enumerate(lines)]
    if rows:
        console.print(text(f"\n{own_code.TITLE}", "bold"))
        show(console, labelled(rows))


def _show_upstream(console: Console, title: str, groups: Sequence[Sequence[Result]]) -> None:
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
