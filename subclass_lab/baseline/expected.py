"""The ``expected_failures`` of a subject's info, against its results."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from subclass_lab.baseline.diffing import is_worse, now_passes
from subclass_lab.baseline.globs import Catalogue
from subclass_lab.results import FINDINGS, LabError, Result
from subclass_lab.runner.selection import unknown_selector
from subclass_lab.vocabulary.areas import SWEEP, VARYING
from subclass_lab.vocabulary.cells import matches


def require_cells(subject: str, expected: Mapping[str, Any], catalogue: Catalogue) -> None:
    """Refuse a glob that matches no cell, unless it is for cells that this run has not listed."""
    areas = {check.partition(".")[0] for check in catalogue.by_check}
    for glob in (glob for glob in expected if not catalogue.matching(glob)):
        area, dot, _ = glob.partition(".")
        is_for_sweep = "op=" in glob and SWEEP in catalogue.ids
        is_by_name = any(f"{parameter}=" in glob for parameter in VARYING.values())
        is_for_own_check = (
            dot and area.isidentifier() and not difflib.get_close_matches(area, areas, cutoff=0.8)
        )
        if not (is_for_sweep or is_by_name or is_for_own_check):
            problem = unknown_selector(glob, catalogue.ids)
            raise LabError(f"in the expected_failures of {subject}, {problem}")


def marked(result: Result, expected: Mapping[str, Any]) -> Result:
    """A bare reason accepts a wrong result or an exception. With a kind, nothing worse."""
    entries = [entry for glob, entry in expected.items() if matches(glob, result.id)]
    if not entries or result.status not in FINDINGS:
        return result
    for entry in entries:
        kind, reason = entry if isinstance(entry, tuple) else ("wrong", entry)
        if not is_worse(None, kind, result):
            return dataclasses.replace(result, known=reason)
    note = f"this is worse than its expected failure; to accept it, write ({result.kind!r}, reason)"
    return dataclasses.replace(result, message=f"{result.message}; {note}")


def stale(results: Iterable[Result], expected: Iterable[str], catalogue: Catalogue) -> list[str]:
    status_of = {result.id: result.status for result in results}
    return [glob for glob in expected if now_passes(map(status_of.get, catalogue.matching(glob)))]
