"""A whole run of ``check``: the cells, then scripts, then the baseline."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from subclass_lab.baseline import comparing, document
from subclass_lab.baseline.globs import Catalogue
from subclass_lab.results import LabError, Report
from subclass_lab.runner import repros
from subclass_lab.runner.cells import Settings
from subclass_lab.runner.entries import Survey
from subclass_lab.runner.session import Session


@dataclass
class Run:
    """Making one refuses a bad baseline or directory, before any time is spent."""

    settings: Settings
    jobs: int | None = None
    strict: bool = False
    baseline_path: Path | None = None
    updates_baseline: bool = False
    repro_dir: Path | None = None
    in_process: bool = False

    def __post_init__(self) -> None:
        if self.updates_baseline and not self.baseline_path:
            raise LabError("there is no baseline to update; name its file with --baseline")
        path = self.baseline_path
        self._baseline = document.load(path, self.updates_baseline) if path else None
        if self.repro_dir:
            repros.prepare(self.repro_dir)
            self.settings = dataclasses.replace(self.settings, writes_repros=True)

    def execute(
        self, survey: Survey, on_progress: Callable[[int], object] = lambda cells_done: None
    ) -> Report:
        session = Session(survey, self.settings, on_progress)
        report = session.run(self.jobs, self.strict, self.in_process)
        if self.repro_dir and report.complete:
            report = repros.saved(report, survey.entries, self.repro_dir)
        if self._baseline is None:
            return report
        catalogue = Catalogue(survey.every_id)
        compared = comparing.compared(report, self._baseline, catalogue)
        if not self.updates_baseline or compared.exit_code == 2:
            return compared
        from subclass_lab.baseline import updating

        # Read again: someone may have edited it while the cells ran.
        baseline = document.load(self._baseline.path, may_be_new=True)
        updating.update(baseline, report, catalogue)
        return comparing.compared(report, baseline, catalogue)
