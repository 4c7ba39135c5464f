"""What ``subclass-lab diff`` prints."""

from collections import Counter

from subclass_lab.baseline.diffing import ReportDiff
from subclass_lab.reports import summary
from subclass_lab.reports.console import labelled, open_console, show, text
from subclass_lab.reports.listing import show_finding
from subclass_lab.results import CHANGES, Report, findings, tally
from subclass_lab.vocabulary.words import plural


def show_difference(old: Report, new: Report, difference: ReportDiff) -> None:
    console = open_console()
    sides = {"old": old, "new": new}
    described = {
        side: summary.environment(report) + ("" if report.complete else " (interrupted)")
        for side, report in sides.items()
    }
    show(console, labelled(described.items(), indent=0))
    for finding in findings(difference.changed):
        show_finding(console, finding)
    console.print()
    for side, results in (("old", difference.only_old), ("new", difference.only_new)):
        if results:
            console.print(text(f"Only in the {side} report, so not compared: {tally(results)}"))
    counts = Counter(result.change for result in difference.changed)
    changes = ", ".join(f"{counts[change]} {change}" for change in CHANGES if counts[change])
    ending = f"Of {plural(difference.common, 'cell')}: {changes or 'no change'}."
    console.print(text(ending, "bold red" if difference.regressions else "bold green"))
