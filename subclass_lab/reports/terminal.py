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

from subclass_lab.reports import own_code, readiness, summary, untested
from subclass_lab.reports.console import labelled, open_console, show, text
from subclass_lab.reports.listing import STYLES, show_findings, show_upstream
from subclass_lab.results import (
    Report,
    Result,
    misses_its_coverage,
    offer_of_a_base,
    torch_failures,
)
from subclass_lab.vocabulary.words import coverage_text, plural, searched

_UNREACHED_SHOWN, _CAVEATS_SHOWN = 3, 6
_LABEL_WIDTH = 20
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
    if ran and not report.searches and (verbose or len({result.subject for result in ran}) > 1):
        console.print()
        _show_grid(console, ran)
    _show_readiness(console, report, verbose)
    sections, is_whole = summary.sections(report), verbose or bool(report.searches)
    show_findings(console, report, sections, is_whole)
    _show_own_code(console, report, verbose)
    has_no_verdict = all(result.status in ("skip", "unsupported") for result in ran)
    if verbose or has_no_verdict:  # then the reasons are all that there is to say
        untested.show_untested(console, ran, verbose)
    if is_whole:
        show_upstream(console, summary.TITLES["upstream"], sections.upstream)
    if offer := offer_of_a_base(report.results):
        console.print(text(f"\n{offer}"))
    for line in summary.other_failures(report):
        console.print(text(f"\n{line}", "red"))
    if ran and report.searches:
        console.print()
        show(console, labelled(((k, searched(v)) for k, v in report.searches.items()), indent=0))
    elif ran:
        others = (
            f"; {plural(len(sections.upstream), 'other fault')} of torch"
            if sections.upstream
            else ""
        )
        rest = "" if verbose else f"{others}. --verbose says what was not tested, and why."
        console.print(text(f"\n{summary.totals(ran)}{rest}"), soft_wrap=True)
    if conclusion := summary.conclusion(report):
        console.print(text(conclusion, "bold green" if report.ok else "bold red"), soft_wrap=True)
    for error in summary.errors(report):
        open_console(stderr=True).print(text("Error: ", "bold red") + text(error), soft_wrap=True)


def show_update(report: Report) -> None:
    if report.exit_code == 2:
        open_console(stderr=True).print(text(f"{report.baseline} is left as it was."))
    else:
        show_written(str(report.baseline))


def show_written(baseline: str) -> None:
    open_console().print(text(f"Wrote {baseline}. Review it, and commit it."), soft_wrap=True)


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
    cells = {key: text(score, STYLES[status]) for key, (score, status) in scores.items()}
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


def _show_readiness(console: Console, report: Report, verbose: bool) -> None:
    for subject, states in report.readiness.items() if readiness.workflows(report) else ():
        whose = f" of {subject}" if len(report.readiness) > 1 else ""
        roles = f" (as {', '.join(report.roles[subject])})" if subject in report.roles else ""
        console.print(text(f"\nReadiness{whose}", "bold") + text(roles, "dim"))
        rows = readiness.rows(states, None if verbose else console.width - _LABEL_WIDTH)
        caveats = [row for row in rows if row[0] == readiness.CAVEAT and not row[1].endswith("`")]
        if hidden := [] if verbose else caveats[_CAVEATS_SHOWN:]:
            rows[rows.index(hidden[0])] = readiness.CAVEAT, f"and {len(hidden)} more"
        show(console, labelled(row for row in rows if row not in hidden))


def _show_own_code(console: Console, report: Report, verbose: bool) -> None:
    """What never ran is listed for a subject that is checked alone, or that misses the gate."""
    rows = []
    for subject, coverage in report.code_coverage.items():
        is_alone = len(report.code_coverage) == 1 and not report.baseline
        rows.append((subject, coverage_text(coverage)))
        if verbose or is_alone or misses_its_coverage(report, subject):
            lines = own_code.unreached(coverage, None if verbose else _UNREACHED_SHOWN)
            if not verbose:
                lines = [
                    textwrap.shorten(line, 2 * (console.width - _LABEL_WIDTH), placeholder=" ...")
                    for line in lines
                ]
            rows += [("never ran" if n == 0 else "", line) for n, line in enumerate(lines)]
    if rows:
        console.print(text(f"\n{own_code.TITLE}", "bold"))
        show(console, labelled(rows))
