"""A whole run of ``fuzz``: a hunt for each subject."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from subclass_lab._process import Died, RemoteError, TimedOut
from subclass_lab.fuzz.program import Tally
from subclass_lab.results import FINDINGS, LabError, Report, Result
from subclass_lab.runner import repros
from subclass_lab.runner.cells import Settings
from subclass_lab.runner.entries import (
    Entry,
    Survey,
    give_up,
    open_entry,
    report_of,
    rerun_command,
)
from subclass_lab.runner.executors import Cancelled, WorkerExecutor
from subclass_lab.runner.hunt import SEARCH_ID, Hunt
from subclass_lab.runner.session import default_jobs


class Fuzzing:
    """``on_progress`` gets the total so far, over all subjects."""

    def __init__(
        self,
        survey: Survey,
        settings: Settings,
        seconds: float,
        on_progress: Callable[[Tally], object] = lambda tally: None,
    ) -> None:
        self._survey, self._settings, self._seconds = survey, settings, seconds
        self._on_progress = on_progress
        self._tallies = {id(entry): Tally() for entry in survey.entries}
        self._controls: list[WorkerExecutor] = []
        self._cancelled = False

    def run(self, jobs: int | None, strict: bool, repro_dir: Path | None) -> Report:
        """After Ctrl-C, the report holds what was found so far."""
        entries = self._survey.entries
        with ThreadPoolExecutor(jobs or default_jobs()) as pool:
            try:
                list(
                    pool.map(
                        lambda entry: self._fuzz(entry, True), [e for e in entries if e.address]
                    )
                )
                for entry in (entry for entry in entries if entry.address is None):
                    self._fuzz(entry, False)
            except BaseException as error:
                self._cancelled = True
                for executor in filter(None, [*self._controls, *(e.executor for e in entries)]):
                    executor.cancel()
                if not isinstance(error, KeyboardInterrupt):
                    raise
        report = report_of(self._survey, strict, not self._cancelled)
        searches = {
            e.name: self._tallies[id(e)]._asdict() for e in entries if e.name in report.notes
        }
        report = dataclasses.replace(report, searches=searches)
        return repros.saved(report, entries, repro_dir) if repro_dir else report

    def _fuzz(self, entry: Entry, in_worker: bool) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: entry.executor and entry.executor.close())
            try:
                profile = not self._cancelled and open_entry(entry, self._settings, in_worker)
                if not (profile and entry.executor):
                    return
                control = WorkerExecutor(profile.family, self._settings)
                self._controls.append(stack.enter_context(contextlib.closing(control)))
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="lab-"))
                hunt = Hunt(
                    entry.executor, control, profile, self._settings, Path(folder, "journal")
                )
                stack.callback(self._collect, entry, hunt)
                hunt.run(self._seconds, functools.partial(self._advance, entry))
            except LabError as error:
                if not self._cancelled:
                    give_up(entry, error)
            except (Died, TimedOut, RemoteError) as error:
                message = f"the search broke; please report this: {error}"
                entry.results.append(Result(entry.name, SEARCH_ID, "fuzz", "error", None, message))
            except Cancelled:
                pass

    def _advance(self, entry: Entry, tally: Tally) -> None:
        self._tallies[id(entry)] = tally
        self._on_progress(functools.reduce(Tally.plus, self._tallies.values()))

    def _collect(self, entry: Entry, hunt: Hunt) -> None:
        rerun = rerun_command(entry, ["fuzz", "--seconds", f"{self._seconds:g}"], self._settings)
        for result in hunt.found.values():
            is_own = result.status == "fail"
            entry.results.append(dataclasses.replace(result, rerun=rerun if is_own else None))
            if result.status in FINDINGS and result.program:
                entry.scripts[result.id] = result.program
