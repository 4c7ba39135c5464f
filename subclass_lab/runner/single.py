"""Run cells one at a time, in whatever order a test runner asks for them."""

import dataclasses

from subclass_lab.results import FINDINGS, LabError, Result, matches
from subclass_lab.runner.blame import Controls, judge
from subclass_lab.runner.cells import Cell, Profile, Settings
from subclass_lab.runner.entries import Entry, open_here, open_in_worker, rerun_command
from subclass_lab.runner.executors import LocalExecutor, WorkerExecutor


class OneAtATime:
    def __init__(self, isolate: bool, settings: Settings) -> None:
        self._isolate, self._settings = isolate, settings
        executor = WorkerExecutor if isolate else LocalExecutor
        self._controls = Controls(lambda family: executor(family, self._settings))
        self._opened: dict[int, tuple[Entry, Profile | LabError]] = {}

    def run(self, entry: Entry, cell: Cell) -> tuple[Result, str | None]:
        """The verdict, and the expected failure that it shows to be stale, if any."""
        for other, _ in self._opened.values():
            if other is not entry and other.executor:
                other.executor.close()  # one worker at a time; it starts again when needed
        profile = self._open(entry)
        if isinstance(profile, LabError):
            return Result(entry.name, cell.id, cell.area, "error", message=str(profile)), None
        assert entry.executor
        result = judge(cell, entry.executor, profile, self._controls)
        if result.status in FINDINGS:
            rerun = rerun_command(entry, ["check", "--only", cell.id], self._settings)
            result = dataclasses.replace(result, rerun=rerun)
        # A wider glob may cover cells that still fail, which one cell cannot know.
        exact = (glob for glob, count in profile.cells_expected_to_fail.items() if count == 1)
        stale = next((glob for glob in exact if matches(glob, cell.id)), None)
        return result, stale if result.status == "pass" else None

    def _open(self, entry: Entry) -> Profile | LabError:
        if id(entry) not in self._opened:
            try:
                isolated = self._isolate and entry.address and open_in_worker(entry, self._settings)
                self._opened[id(entry)] = entry, isolated or open_here(entry, self._settings)
            except LabError as error:
                self._opened[id(entry)] = entry, error
        return self._opened[id(entry)][1]

    def close(self) -> None:
        for entry, _ in self._opened.values():
            if entry.executor:
                entry.executor.close()
        self._controls.close()
