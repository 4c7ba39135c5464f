"""The ``expected_failures`` of a subject's info, against its results."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping

from subclass_lab._areas import SWEEP
from subclass_lab.baseline.diffing import now_passes
from subclass_lab.baseline.globs import Catalogue
from subclass_lab.results import FINDINGS, LabError, Result, matches
from subclass_lab.runner.selection import unknown_selector


def require_cells(subject: str, expected: Mapping[str, str], catalogue: Catalogue) -> None:
    """Refuse a glob that matches no cell, unless it is for cells that this run has not listed."""
    areas = {check.partition(".")[0] for check in catalogue.by_check}
    for glob in (glob for glob in expected if not catalogue.matching(glob)):
        area, dot, _ = glob.partition(".")
        is_for_sweep = "op=" in glob and SWEEP in catalogue.ids
        is_for_own_check = (
            dot and area.isidentifier() and not difflib.get_close_matches(area, areas, cutoff=0.8)
        )
        if not (is_for_sweep or is_for_own_check):
            problem = unknown_selector(glob, catalogue.ids)
            raise LabError(f"in the expected_failures of {subject}, {problem}")


def marked(result: Result, expected: Mapping[str, str]) -> Result:
    reason = next((why for glob, why in expected.items() if matches(glob, result.id)), None)
    is_known = reason and result.status in FINDINGS
    return dataclasses.replace(result, known=reason) if is_known else result


def stale(results: Iterable[Result], expected: Iterable[str], catalogue: Catalogue) -> list[str]:
    status_of = {result.id: result.status for result in results}
    return [glob for glob in expected if now_passes(map(status_of.get, catalogue.matching(glob)))]
