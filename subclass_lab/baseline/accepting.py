"""Updating a baseline from a stored report, with no run."""

import dataclasses
from pathlib import Path

from subclass_lab.baseline import document, updating
from subclass_lab.baseline.globs import Catalogue
from subclass_lab.results import LabError, Report
from subclass_lab.vocabulary.areas import AREAS
from subclass_lab.vocabulary.words import printable


def accept(report: Report, name: str, path: Path) -> None:
    """``name`` is that of the report's file. Raises LabError, and then leaves the baseline be."""
    if problem := _why_not(report) or _why_out_of_scope(report, document.load(path, True)):
        raise LabError(f"{name} cannot be accepted: {problem}. {path} is left as it was")
    results = [
        dataclasses.replace(r, change=None, was=None, known=None if report.baseline else r.known)
        for r in report.results
    ]
    as_it_ran = dataclasses.replace(report, results=tuple(results), baseline=None)
    ids = sorted({*report.left_out, *(result.id for result in results)}, key=_position)
    updating.update(path, as_it_ran, Catalogue(ids))


def _position(cell_id: str) -> tuple[int, str]:
    area = cell_id.partition(".")[0]
    return AREAS.index(area) if area in AREAS else len(AREAS), cell_id


def _why_not(report: Report) -> str | None:
    errors = [result for result in report.results if result.status == "error"]
    if not report.complete:
        return "its run was interrupted"
    if errors:
        return f"its run could not be done ({errors[0].subject}, {errors[0].id})"
    if report.searches or any(result.area == "watch" for result in report.results):
        return "it is a report of `fuzz` or `watch`, and a baseline holds those of `check`"
    if not all(isinstance(report.environment.get(key), str) for key in ("torch", "device")):
        return "it does not say on which torch and device it ran"
    return None if report.results else "it has no results"


def _why_out_of_scope(report: Report, baseline: document.Baseline) -> str | None:
    """Its own subjects' entries tell the scope, or else all of them."""
    subjects = {printable(result.subject).strip() for result in report.results}
    tables = [entry for entry in baseline.entries if entry.table == "passed"] or baseline.entries
    tables = [entry for entry in tables if entry.subject in subjects] or tables
    if not tables or any(entry.applies(report.environment) for entry in tables):
        return None
    scopes = (f"torch {one.torch or 'any'} on {one.device or 'any device'}" for one in tables)
    ran = f"torch {report.environment['torch']} on {report.environment['device']}"
    return f"it ran with {ran}, and the baseline is for {' and '.join(dict.fromkeys(scopes))}"
