"""One run: every chosen cell on every subject."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from subclass_lab._process import Worker
from subclass_lab.results import LabError, Report, Result, matches
from subclass_lab.runner.blame import Controls, judge
from subclass_lab.runner.cells import Address, Cell, Profile, Settings
from subclass_lab.runner.executors import (
    IMPORT_SECONDS,
    Cancelled,
    CannotImport,
    Executor,
    LocalExecutor,
    WorkerExecutor,
    host,
    preload_for,
    setup_call,
)

BUILD_ID = "setup.build"
IN_PROCESS = "it has no import address, so it ran in this process, with no time limit or isolation"


@dataclass
class Entry:
    """A subject to run. ``obj`` is set when the caller passed the object itself."""

    address: Address | None
    obj: Any = None
    name: str = ""
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    executor: Executor | None = None


def survey(
    targets: Sequence[str], only: Sequence[str], skip: Sequence[str], settings: Settings
) -> tuple[dict[str, str], list[Cell], list[Entry]]:
    """The environment, the cells and the subjects. The user's code is imported in a child."""
    preload_for(only, skip)
    with contextlib.closing(Worker(host, "Surveyor")) as worker:

        def ask(doing: str, method: str, *args: Any) -> Any:
            return setup_call(worker, doing, method, *args, timeout=IMPORT_SECONDS)

        cells = ask("loading the checks", "cells", only, skip)
        environment = ask(f"trying the device {settings.device}", "environment", settings.device)
        addresses = ask(f"importing {', '.join(targets)}", "resolve", targets)
    return environment, cells, [Entry(address) for address in addresses]


def open_in_worker(entry: Entry, settings: Settings) -> Profile | None:
    """None, with the address dropped, if a worker does not find the caller's object there."""
    executor = entry.executor = WorkerExecutor(entry.address, settings)
    try:
        profile = executor.open()
    except LabError as error:
        if entry.obj is None or (
            executor.name == entry.name and not isinstance(error, CannotImport)
        ):
            raise
    else:
        if entry.obj is None or executor.name == entry.name:
            return profile
    executor.close()
    entry.address = None
    return None


def open_here(entry: Entry, settings: Settings) -> Profile:
    entry.executor = LocalExecutor(entry.obj, settings, entry.address)
    return entry.executor.open()


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


class Session:
    def __init__(
        self,
        entries: Sequence[Entry],
        cells: Sequence[Cell],
        settings: Settings,
        on_progress: Callable[[int], object] = lambda cells_done: None,
    ) -> None:
        self._entries, self._cells, self._settings = entries, cells, settings
        self._on_progress = on_progress
        self._controls = Controls(lambda family: WorkerExecutor(family, settings))
        self._cancelled = False

    def run(self, environment: Mapping[str, str], jobs: int | None, strict: bool) -> Report:
        """After Ctrl-C, the report holds the cells that had finished."""
        pool = ThreadPoolExecutor(jobs or default_jobs())
        try:
            futures = [pool.submit(self._run_subject, e, True) for e in self._entries if e.address]
            for future in futures:
                future.result()
            # Afterwards, and in this thread: they change process-wide state, such as the seeds.
            for entry in self._entries:
                if entry.address is None:
                    self._run_subject(entry, False)
        except KeyboardInterrupt:
            self._cancel()
        except BaseException:
            self._cancel()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            for entry in self._entries:
                if entry.executor:
                    entry.executor.close()
            self._controls.close()
        return self._report(environment, strict)

    def _cancel(self) -> None:
        self._cancelled = True
        self._controls.cancel()
        for entry in self._entries:
            if entry.executor:
                entry.executor.cancel()

    def _run_subject(self, entry: Entry, in_worker: bool) -> None:
        try:
            profile = (open_in_worker if in_worker else open_here)(entry, self._settings)
            if profile:
                entry.name = profile.name
                entry.notes += profile.notes if in_worker else [*profile.notes, IN_PROCESS]
                self._run_cells(entry, profile)
        except LabError as error:
            if not self._cancelled:
                self._give_up(entry, error)
        except Cancelled:
            pass
        finally:
            if entry.executor:
                entry.executor.close()

    def _run_cells(self, entry: Entry, profile: Profile) -> None:
        assert entry.executor
        for cell in self._cells:
            result = judge(cell, entry.executor, profile, self._controls)
            if self._cancelled:
                return
            entry.results.append(result)
            self._on_progress(1)
        for glob in profile.expected_failures:
            statuses = [result.status for result in entry.results if matches(glob, result.id)]
            ran_all = len(statuses) == profile.cells_expected_to_fail[glob]
            if ran_all and "pass" in statuses and {*statuses} <= {"pass", "skip", "unsupported"}:
                entry.stale.append(glob)

    def _give_up(self, entry: Entry, error: LabError) -> None:
        entry.name = entry.executor.name if entry.executor else entry.name
        if entry.address and entry.address.optional:
            entry.notes.append("left out: it cannot be built alone; name it as a target to see why")
        else:
            entry.results.append(Result(entry.name, BUILD_ID, "setup", "error", message=str(error)))
        self._on_progress(len(self._cells))

    def _report(self, environment: Mapping[str, str], strict: bool) -> Report:
        results: list[Result] = []
        notes: dict[str, list[str]] = {}
        stale = {}
        for entry in self._entries:
            if not (entry.results or entry.notes):
                continue
            name, count = entry.name, 1
            while name in notes:  # two subjects of one name must not be taken for one
                count += 1
                name = f"{entry.name} ({count})"
            results += [dataclasses.replace(result, subject=name) for result in entry.results]
            notes[name] = entry.notes
            if entry.stale:
                stale[name] = entry.stale
        return Report(environment, tuple(results), notes, stale, strict, not self._cancelled)
