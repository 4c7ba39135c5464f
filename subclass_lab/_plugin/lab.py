"""One pytest session's use of the lab: its settings, its workers and its baseline."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from subclass_lab.baseline import comparing, document, expected, updating
from subclass_lab.baseline.globs import Catalogue
from subclass_lab.results import LabError, Report, Result, findings
from subclass_lab.runner.cell_jobs import CellJob
from subclass_lab.runner.plan import Target, environment_of
from subclass_lab.runner.scheduler import Scheduler
from subclass_lab.runner.selection import Selection, select
from subclass_lab.runner.worker.catalogue import all_cells
from subclass_lab.user_files.config import load_defaults
from subclass_lab.vocabulary.areas import SWEEP
from subclass_lab.vocabulary.cells import Cell, Settings
from subclass_lab.vocabulary.harms import fail_on_named
from subclass_lab.vocabulary.words import plural


class Lab:
    """Raises LabError for a bad configuration or baseline. No ``config``: the plugin is off."""

    def __init__(self, config: pytest.Config | None) -> None:
        defaults = load_defaults(config.rootpath) if config else {}
        self.strict: bool = defaults.get("strict", False)
        given = config and config.getoption("lab_fail_on")
        try:
            self.fail_on = fail_on_named(given or defaults.get("fail_on"))
        except ValueError as error:
            raise LabError(str(error)) from None
        chosen = {key: value for key, value in defaults.items() if hasattr(Settings, key)}
        self.settings = Settings(**chosen, is_configured=bool(defaults))
        self.updates = bool(config and config.getoption("lab_update_baseline"))
        self._baseline = None
        if config and (path := config.getoption("lab_baseline") or defaults.get("baseline")):
            absolute = Path(config.invocation_params.dir, path)  # a test may change directory
            self._baseline = document.load(absolute, self.updates, "--lab-update-baseline")
        elif self.updates:
            raise LabError("there is no baseline to update; name its file with --lab-baseline")
        self._scheduler = Scheduler(self.settings, bool(config and config.getoption("lab_isolate")))
        self._checks = defaults.get("checks", []) + (config.option.lab_checks if config else [])
        self._own_ids: tuple[str, ...] = ()
        self._comparisons: dict[Catalogue, comparing.Comparison] = {}
        self.unreported: list[dict[str, Any]] = []
        if self._checks:
            self.cells(Selection(skip=[SWEEP]))  # a bad file is one error, before any test

    def cells(self, selection: Selection) -> list[Cell]:
        every = all_cells(selection._replace(checks=[*self._checks, *selection.checks]))
        self._own_ids = tuple(dict.fromkeys([*self._own_ids, *(c.id for c in every if c.source)]))
        return select(every, selection.only, selection.skip)

    def run(self, target: Target, job: CellJob, name: str) -> list[tuple[Result, str | None]]:
        """Each verdict against the baseline, and the expected failure it shows to be stale."""
        cell, reasons = job.cell, {}
        job = job._replace(earlier=lambda _: self._passed_by_name(name))
        try:
            results = self._scheduler.run_one(target, job)
            if cell.stands_for_several:
                self._own_ids = tuple(dict.fromkeys([*self._own_ids, *(r.id for r in results)]))
            reasons = target.profile.expected_failures if target.profile else {}
            expected.require_cells(name, reasons, self._catalogue_for(cell))
        except LabError as error:
            results = [Result(name, cell.id, cell.area, "error", message=str(error))]
        catalogue = self._catalogue_for(cell)
        results = [expected.marked(dataclasses.replace(r, subject=name), reasons) for r in results]
        stale = next(iter(expected.stale(results, reasons, catalogue)), None)
        return [(self._judged(result, catalogue), stale) for result in results]

    def _catalogue_for(self, cell: Cell) -> Catalogue:
        return _catalogue(cell.check == SWEEP, self._own_ids)

    def _passed_by_name(self, name: str) -> list[str]:
        baseline = self._baseline
        return comparing.passed_by_name(baseline, self._environment, name) if baseline else []

    def _judged(self, result: Result, catalogue: Catalogue) -> Result:
        if self._baseline is None:
            return result
        self.unreported.append(vars(result))
        if catalogue not in self._comparisons:
            # Under xdist, the process that writes the baseline has collected nothing.
            self.unreported.append({_OWN_IDS: list(self._own_ids)})
            run = Report(self._environment, (), strict=self.strict)
            self._comparisons[catalogue] = comparing.Comparison(self._baseline, catalogue, run)
        return self._comparisons[catalogue].judge(result)

    @functools.cached_property
    def _environment(self) -> dict[str, str]:
        return environment_of(self.settings.device)

    def finish(self, records: Sequence[dict[str, Any]], is_complete: bool) -> tuple[str, bool]:
        """What only the whole session can tell: a line to print, and whether all is well."""
        assert self._baseline
        path = self._baseline.path
        results = [Result(**record) for record in records if _OWN_IDS not in record]
        own_ids = tuple(i for record in records for i in record.get(_OWN_IDS, ()))
        catalogue = _catalogue(any(r.id.startswith(f"{SWEEP}[") for r in results), own_ids)
        place = {cell_id: index for index, cell_id in enumerate(catalogue.ids)}
        results.sort(key=lambda result: (result.subject, place[result.id]))  # as the command would
        report = Report(self._environment, tuple(results), strict=self.strict, complete=is_complete)
        if not self.updates:
            judged = comparing.compared(report, self._baseline, catalogue).results
            fixed = [group[0].id for group in findings(r for r in judged if r.change == "fixed")]
            said = f"{path} lists cells that now pass, such as {', '.join(fixed)}. {REFRESH}"
            return said if fixed else "", not fixed
        if not is_complete or any(result.status == "error" for result in results):
            return f"{path} is left as it was, since the run could not be done", False
        updating.update(path, report, catalogue)
        return f"{path} is up to date with {plural(len(results), 'cell')}", True

    def close(self) -> None:
        self._scheduler.close()


REFRESH = "To accept this, run pytest again with --lab-update-baseline."
_OWN_IDS = "own ids"


@functools.cache
def _catalogue(with_sweep: bool, own_ids: tuple[str, ...]) -> Catalogue:
    built_in = all_cells(Selection(skip=[] if with_sweep else [SWEEP]))
    return Catalogue([*(cell.id for cell in built_in), *own_ids])
