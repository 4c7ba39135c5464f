"""The report of a run, for a person."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

import rich.progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from subclass_lab.reports.console import labelled, open_console, show, text
from subclass_lab.results import (
    COVERAGE_COUNTS,
    Report,
    Result,
    details,
    findings,
    operator_coverage,
    plural,
    stale_message,
    tally,
)

_STYLES = {
    "pass": "green",
    "fail": "bold red",
    "error": "bold red",
    "warn": "yellow",
    "upstream": "cyan",
    "unsupported": "dim",
    "skip": "dim",
    "known": "dim",
}
_KINDS = {"wrong": "silently wrong", "raised": "raises", "crash": "crashes", "timeout": "hangs"}
_REASONS_SHOWN = 8


class Progress:
    """A bar on standard error, when that is a terminal."""

    def __init__(self) -> None:
        console = open_console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}"),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn("{task.completed}/{task.total} cells", ""),
            rich.progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("importing", total=None)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.stop()

    def begin(self, cells: int) -> None:
        self._bar.update(self._task, description="checking", total=cells)

    def advance(self, cells: int) -> None:
        self._bar.advance(self._task, cells)


def show_report(report: Report, console: Console | None = None) -> None:
    console = console or open_console()
    ran = [result for result in report.results if result.area != "setup"]
    if ran or not report.results:
        console.print(text(", ".join(f"{k} {v}" for k, v in report.environment.items()), "dim"))
        show(console, labelled(((k, "; ".join(v)) for k, v in report.notes.items() if v), indent=0))
    if ran:
        console.print()
        _show_grid(console, ran)
    groups = findings(ran)
    for finding in (group for group in groups if group[0].status != "upstream"):
        _show_finding(console, finding)
    _show_upstream(console, [group for group in groups if group[0].status == "upstream"])
    for status, title in (("unsupported", "Refused by the class"), ("skip", "Skipped")):
        _show_reasons(
            console,
            title,
            [r for r in ran if r.status == status and not (status == "unsupported" and r.operator)],
        )
    _show_coverage(console, ran)
    for name, globs in report.stale.items():
        console.print(text("".join(f"\n{name}: {stale_message(glob)}" for glob in globs), "red"))
    if ran:
        console.print(text(f"\n{tally(ran)}"))
    _show_ending(console, report, ran)


def _shown_status(result: Result) -> str:
    return "known" if result.known else result.status


def _show_grid(console: Console, results: Sequence[Result]) -> None:
    counts: dict[str, dict[str, Counter[str]]] = {}
    for result in results:
        by_area = counts.setdefault(result.subject, {})
        by_area.setdefault(result.area, Counter())[_shown_status(result)] += 1
    areas = list(dict.fromkeys(result.area for result in results))
    cells = {(s, a): _grid_cell(counts[s].get(a, Counter())) for s in counts for a in areas}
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
    console.print(text("passed/judged; the difference is torch's doing unless it is named", "dim"))


def _grid_cell(counts: Counter[str]) -> Text:
    judged = counts.total() - counts["skip"] - counts["unsupported"]
    if not judged:
        return text("-", "dim")
    worst = next((s for s in ("error", "fail", "warn", "known") if counts[s]), None)
    label = f" {counts[worst]} {worst}" if worst else ""
    return text(f"{counts['pass']}/{judged}{label}", _STYLES[worst or "pass"])


def _cells(finding: Sequence[Result]) -> str:
    checks = Counter(result.id.partition("[")[0] for result in finding)
    shown = [f"{check} ({count})" for check, count in list(checks.items())[:4]]
    more = f" and {plural(len(checks) - 4, 'more check')}" if len(checks) > 4 else ""
    return f"{len(finding)}, in {', '.join(shown)}{more}"


def _show_finding(console: Console, finding: Sequence[Result]) -> None:
    first = finding[0]
    status = _shown_status(first)
    kind = f", {_KINDS[first.kind]}" if first.kind else ""
    heading = text(f"\n{status.upper()}", _STYLES[status]) + text(f" {first.subject}{kind}: ")
    console.print(heading + text(first.id, "bold"), soft_wrap=True)
    rows = details(first) + ([("cells", _cells(finding))] if len(finding) > 1 else [])
    show(console, labelled(rows))


def _show_upstream(console: Console, groups: Sequence[Sequence[Result]]) -> None:
    if groups:
        heading = "\nTorch's doing: a minimal subclass of the same family fails these too"
        console.print(text(heading, "bold cyan"))
    for finding in groups:
        first = finding[0]
        subjects = list(dict.fromkeys(result.subject for result in finding))
        whose = subjects[0] if len(subjects) == 1 else plural(len(subjects), "subject")
        scope = f" ({plural(len(finding), 'cell')}, {whose})"
        console.print(text(f"  {first.id}", "cyan") + text(scope, "dim"), soft_wrap=True)
        rows = [row for row in details(first) if row[0] in ("seen", "workaround", "known")]
        show(console, labelled(rows, indent=4))


def _show_reasons(console: Console, title: str, results: Sequence[Result]) -> None:
    if not results:
        return
    console.print(text(f"\n{title}: {plural(len(results), 'cell')}", "bold"))
    reasons = Counter(result.message.partition(" (")[0][:160] for result in results).most_common()
    rows = [(str(count), reason) for reason, count in reasons[:_REASONS_SHOWN]]
    if rest := reasons[_REASONS_SHOWN:]:
        rows.append(
            (str(sum(n for _, n in rest)), f"for {plural(len(rest), 'other reason')}; see --json")
        )
    show(console, labelled(rows))


def _show_coverage(console: Console, results: Sequence[Result]) -> None:
    rows = []
    for subject, coverage in operator_coverage(results).items():
        counts = ", ".join(f"{coverage[key]} {key.replace('_', ' ')}" for key in COVERAGE_COUNTS)
        wanted = ", ".join(
            f"{name} ({count})" for name, count in coverage["implement_next"].items()
        )
        rows.append((subject, counts + (f"\nimplement next: {wanted}" if wanted else "")))
    if rows:
        console.print(text("\nOperators in torch's OpInfo database", "bold"))
        show(console, labelled(rows))


def _show_ending(console: Console, report: Report, ran: Sequence[Result]) -> None:
    errors = [result.message for result in report.results if result.area == "setup"]
    if not report.complete:
        errors.append("interrupted; the report holds the cells that had finished")
    elif not errors and {result.status for result in ran} <= {"skip", "unsupported"}:
        errors.append("nothing ran: every chosen cell was skipped or refused")
    failing = findings(result for result in report.failures if result.area != "setup")
    if failing:
        console.print(text(f"{plural(len(failing), 'finding')}.", "bold red"))
    elif report.ok:
        console.print(text("Nothing failed.", "bold green"))
    for error in errors:
        open_console(stderr=True).print(text("Error: ", "bold red") + text(error), soft_wrap=True)
