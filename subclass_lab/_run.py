"""A whole run: the jobs, the known failures, the scripts, and then the baseline."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from subclass_lab.baseline import comparing, document, expected
from subclass_lab.baseline.globs import Catalogue
from subclass_lab.fuzz.program import Tally
from subclass_lab.processes.starting import NO_GPUS
from subclass_lab.reports import bug_reports
from subclass_lab.results import BUILD_ID, LabError, Report, Result
from subclass_lab.runner import scripts
from subclass_lab.runner.cell_jobs import CellJob
from subclass_lab.runner.code_coverage import code_coverage, has_source
from subclass_lab.runner.jobs import NotesJob, SearchJob
from subclass_lab.runner.plan import Plan, Target, distinct_names
from subclass_lab.runner.readiness import readiness_of
from subclass_lab.runner.scheduler import Job, Scheduler, default_workers
from subclass_lab.runner.scripts import ScriptJob
from subclass_lab.vocabulary.cells import Settings
from subclass_lab.vocabulary.harms import fail_on_named
from subclass_lab.vocabulary.roles import Standing
from subclass_lab.vocabulary.words import printable
from subclass_lab.vocabulary.workflows import workflows_named

_IN_PROCESS = "it has no import address, so it ran in this process, with no time limit or isolation"
_SEES_GPUS = "it cannot be built without a GPU, so the GPUs were not hidden from its workers"
_NO_SOURCE = "its class has no source file; move it into a .py file, or drop --min-coverage"


@dataclass
class Run:
    """Making one refuses a bad baseline or directory, before any time is spent."""

    settings: Settings
    workers: int | None = None
    strict: bool = False
    repro_dir: str | os.PathLike[str] | None = None
    baseline_path: str | os.PathLike[str] | None = None
    updates_baseline: bool = False
    in_process: bool = False
    require: str | Iterable[str] | None = None
    min_coverage: float | None = None
    fail_on: str | Iterable[str] | None = None

    def __post_init__(self) -> None:
        try:
            self._required = workflows_named(self.require)
            self._fail_on = fail_on_named(self.fail_on)
        except ValueError as error:
            raise LabError(str(error)) from None
        if self.min_coverage is not None and not 0 <= self.min_coverage <= 100:
            raise LabError(
                f"the least coverage is a percentage, from 0 to 100; got {self.min_coverage:g}"
            )
        if self.updates_baseline and not self.baseline_path:
            raise LabError("there is no baseline to update; name its file with --baseline")
        path = self.baseline_path
        self._baseline = document.load(Path(path), self.updates_baseline) if path else None
        if self.repro_dir:
            scripts.prepare(Path(self.repro_dir))

    def check(self, plan: Plan, on_progress: Callable[[int], object] = bool) -> Report:
        """After Ctrl-C, the report holds the cells that had finished."""
        if self.in_process and self.settings.is_simulated:  # the debugger needs it here
            from subclass_lab._torch.simulated import simulated_device

            simulated_device()
        scheduler = Scheduler(self.settings, not self.in_process, on_progress)
        earlier = functools.partial(comparing.passed_by_name, self._baseline, plan.environment)
        cells: list[Job] = [*(CellJob(cell, plan.selection, earlier) for cell in plan.cells)]
        scheduler.run({target: [*cells, NotesJob()] for target in plan.targets}, self.workers)
        ran = sorted({cell_id for target in plan.targets for cell_id in target.results})
        catalogue = Catalogue([*plan.every_id, *ran])
        stale = {t: _with_expected_failures(t, plan, catalogue) for t in plan.targets}
        if self.repro_dir and not scheduler.is_cancelled:
            scheduler.on_progress = bool
            for target in plan.targets:
                target.red_cells = self._red_cells(target, plan)
            jobs = {t: ScriptJob.for_findings(t) for t in plan.targets}
            scheduler.run(jobs, self.workers)
        report = self._report(plan, not scheduler.is_cancelled)
        chosen = set(ran)
        standings = {target.name: target.standing for target in plan.targets if target.standing}
        report = dataclasses.replace(
            report,
            roles={name: list(standing.roles) for name, standing in standings.items()},
            stale={target.name: globs for target, globs in stale.items() if globs},
            readiness=readiness_of(report.results, plan.every_id, standings, self._required),
            required=self._required,
            fail_on=self._fail_on,
            left_out=[cell_id for cell_id in plan.every_id if cell_id not in chosen],
            configurations={
                target.name: [label.whole for label in target.profile.configurations]
                for target in plan.targets
                if target.profile and target.profile.configurations
            },
        )
        report = self._with_coverage(report, plan)
        if self.repro_dir and report.complete:
            packages = {t.name: t.profile.package for t in plan.targets if t.profile}
            workers = self.workers or default_workers()
            sees_gpus = any(t.profile.sees_gpus for t in plan.targets if t.profile)
            environ = None if sees_gpus or self.settings.is_real else os.environ | NO_GPUS
            report = bug_reports.written(report, packages, self.settings.timeout, workers, environ)
        if self._baseline is None:
            return report
        compared = comparing.compared(report, self._baseline, catalogue)
        if not self.updates_baseline or compared.exit_code == 2:
            return compared
        from subclass_lab.baseline import updating

        baseline = updating.update(self._baseline.path, report, catalogue)
        return comparing.compared(report, baseline, catalogue)

    def fuzz(self, plan: Plan, seconds: float, on_progress: Callable[[Any], Any] = bool) -> Report:
        """``on_progress`` gets the total so far, over all subjects."""

        def advance() -> None:
            on_progress(functools.reduce(Tally.plus, (job.tally for job in jobs.values())))

        jobs = {target: SearchJob(seconds, advance) for target in plan.targets}
        scheduler = Scheduler(self.settings)
        scheduler.run({target: [job, NotesJob()] for target, job in jobs.items()}, self.workers)
        report = self._report(plan, not scheduler.is_cancelled)
        searches = {t.name: job.tally._asdict() for t, job in jobs.items() if t.profile}
        return dataclasses.replace(report, searches=searches)

    def _red_cells(self, target: Target, plan: Plan) -> set[str]:
        results, standing = [*target.results.values()], {target.name: target.standing or Standing()}
        tables = readiness_of(results, plan.every_id, standing, self._required).values()
        return {state["cell"] for table in tables for state in table.values() if "cell" in state}

    def _with_coverage(self, report: Report, plan: Plan) -> Report:
        measured, errors = {}, []
        for target in (target for target in plan.targets if target.functions):
            if has_source(target.functions):
                measured[target.name] = code_coverage(
                    target.functions, target.lines, target.results
                )
            elif self.min_coverage is not None:
                said = f"the coverage of {target.name} cannot be measured: {_NO_SOURCE}"
                errors.append(Result(target.name, BUILD_ID, "setup", "error", message=said))
        return dataclasses.replace(
            report,
            results=(*report.results, *errors),
            code_coverage={name: one for name, one in measured.items() if one["lines"]},
            min_coverage=self.min_coverage,
        )

    def _is_baselined(self, name: str) -> bool:
        entries = self._baseline.entries if self._baseline else []
        return any(entry.subject.lower() == printable(name).strip().lower() for entry in entries)

    def _report(self, plan: Plan, is_complete: bool) -> Report:
        results, notes = [], dict[str, list[str]]()
        started = [target for target in plan.targets if target.profile or target.problem]
        for target, name in zip(started, distinct_names(started), strict=True):
            target.name, notes[name] = name, []
            if target.profile:
                notes[name] += [*target.profile.notes, *target.notes]
                notes[name] += [_SEES_GPUS] if target.profile.sees_gpus else []
                notes[name] += [_IN_PROCESS] * (target.address is None)
            is_optional = (
                target.address and target.address.optional and not self._is_baselined(name)
            )
            if target.problem and is_optional:
                notes[name].append("left out: it cannot be built alone; name it to see why")
            elif target.problem:
                results.append(Result(name, BUILD_ID, "setup", "error", message=target.problem))
            results += [dataclasses.replace(r, subject=name) for r in target.results.values()]
        report = Report(plan.environment, tuple(results), notes, {}, self.strict, is_complete)
        return scripts.saved(report, plan, Path(self.repro_dir)) if self.repro_dir else report


def _with_expected_failures(target: Target, plan: Plan, catalogue: Catalogue) -> list[str]:
    """Put its results in order, and mark the expected failures. Returns those that now pass."""
    reasons = target.profile.expected_failures if target.profile else {}
    place = {cell.id: position for position, cell in enumerate(plan.cells)}
    ran = list(target.results.values())
    ran.sort(key=lambda result: place.get(result.id, place.get(result.id.partition("[")[0], 0)))
    try:
        expected.require_cells(target.name, reasons, catalogue)
    except LabError as error:
        target.problem, ran = str(error), []
    target.results = {result.id: expected.marked(result, reasons) for result in ran}
    return expected.stale(ran, reasons, catalogue)
