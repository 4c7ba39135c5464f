"""``--pdb``: look at a failing cell from the inside."""

import pdb
import sys

from subclass_lab.results import FINDINGS, Report, findings, printable
from subclass_lab.runner.entries import Survey
from subclass_lab.runner.executors import LocalExecutor


def post_mortem(report: Report, survey: Survey) -> None:
    """Run the cell of the most urgent finding again, and stop where it fails."""
    cells = {cell.id: cell for cell in survey.cells}
    executors = {entry.name: entry.executor for entry in survey.entries}
    for first, *_ in findings(r for r in report.results if r.status in FINDINGS):
        executor = executors[first.subject]
        if first.kind in ("wrong", "raised") and isinstance(executor, LocalExecutor):
            print(
                printable(f"\nIn {first.subject} {first.id}; `up` and `down` move between frames")
            )
            sys.stdout.flush()
            executor.debug(cells[first.id], pdb.post_mortem)
            return
