"""One pytest session's use of the lab: its settings, its workers and its baseline."""

import dataclasses
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from subclass_lab import _config
from subclass_lab.baseline import comparing, document, updating
from subclass_lab.baseline.globs import Catalogue
from subclass_lab.results import LabError, Report, Result, findings, plural
from subclass_lab.runner.cells import Cell, Settings
from subclass_lab.runner.entries import Entry
from subclass_lab.runner.executors import unwrapped
from subclass_lab.runner.single import OneAtATime


class Lab:
    """Raises LabError for a bad configuration or baseline. No ``config``: the plugin is off."""

    def __init__(self, config: pytest.Config | None) -> None:
        defaults = _config.load(config.rootpath) if config else {}
        self.strict: bool = defaults.get("strict", False)
        chosen = {
            k: defaults[k] for k in ("device", "seed", "timeout", "thorough") if k in defaults
        }
        self.settings = Settings(**chosen, is_configured=bool(defaults))
        self.updates = bool(config and config.getoption("lab_update_baseline"))
        self._baseline = None
        if config and (path := config.getoption("lab_baseline") or defaults.get("baseline")):
            absolute = Path(config.invocation_params.dir, path)  # a test may change directory
            self._baseline = document.load(absolute, self.updates)
        elif self.updates:
            raise LabError("there is no baseline to update; name its file with --lab-baseline")
        self._runner = OneAtATime(bool(config and config.getoption("lab_isolate")), self.settings)
        self._comparisons: dict[bool, comparing.Comparison] = {}
        self.unreported: list[dict[str, Any]] = []

    def run(self, entry: Entry, cell: Cell, name: str) -> tuple[Result, str | None]:
        """The verdict against the baseline, and the expected failure it shows to be stale."""
        result, stale = self._runner.run(entry, cell)
        result = dataclasses.replace(result, subject=name)
        if self._baseline is None:
            return result, stale
        self.unreported.append(vars(result))
        is_sweep = result.id.startswith(_SWEEP)
        if is_sweep not in self._comparisons:
            self._comparisons[is_sweep] = comparing.Comparison(
                self._baseline, _catalogue(is_sweep), self._environment, self.strict
            )
        return self._comparisons[is_sweep].judge(result), stale

    @functools.cached_property
    def _environment(self) -> dict[str, str]:
        from subclass_lab.runner.surveyor import Surveyor

        return unwrapped(Surveyor().environment(self.settings.device))

    def finish(self, records: Iterable[dict[str, Any]], is_complete: bool) -> tuple[str, bool]:
        """What only the whole session can tell: a line to print, and whether all is well."""
        assert self._baseline
        path = self._baseline.path
        results = [Result(**record) for record in records]
        catalogue = _catalogue(any(result.id.startswith(_SWEEP) for result in results))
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
        updating.update(document.load(path, may_be_new=True), report, catalogue)
        return f"{path} is up to date with {plural(len(results), 'cell')}", True

    def close(self) -> None:
        self._runner.close()


REFRESH = "To accept this, run pytest again with --lab-update-baseline."
_SWEEP = "ops.opinfo["


@functools.cache
def _catalogue(with_sweep: bool) -> Catalogue:
    from subclass_lab.runner.plan import all_cells

    return Catalogue(cell.id for cell in all_cells(skip=[] if with_sweep else ["ops.opinfo"]))
