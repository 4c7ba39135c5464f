"""One run: every chosen cell on every subject."""

import contextlib
import dataclasses
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field

from subclass_lab.results import LabError, Report, Result, matches
from subclass_lab.runner import repros
from subclass_lab.runner.blame import Controls, judge
from subclass_lab.runner.cells import Cell, Profile, Settings
from subclass_lab.runner.entries import (
    Entry,
    Survey,
    give_up,
    open_entry,
    report_of,
    rerun_command,
)
from subclass_lab.runner.executors import Cancelled, Executor, WorkerExecutor

_BATCH = 16  # cells that a worker takes at a time


def default_jobs() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


@dataclass
class _Work:
    """The cells of one subject. A core with no subject of its own helps, from the far end."""

    entry: Entry
    batches: deque[Sequence[Cell]]
    profile: Profile | None = None
    opened: threading.Event = field(default_factory=threading.Event)
    results: dict[str, Result] = field(default_factory=dict)
    helpers: list[WorkerExecutor] = field(default_factory=list)

    def cells(self, from_far_end: bool) -> Iterator[Cell]:
        with contextlib.suppress(IndexError):
            while True:
                yield from self.batches.pop() if from_far_end else self.batches.popleft()


class Session:
    def __init__(
        self,
        survey: Survey,
        settings: Settings,
        on_progress: Callable[[int], object] = lambda cells_done: None,
    ) -> None:
        self._survey, self._settings, self._on_progress = survey, settings, on_progress
        cells = survey.cells
        batches = [cells[start : start + _BATCH] for start in range(0, len(cells), _BATCH)]
        self._work = [_Work(entry, deque(batches)) for entry in survey.entries]
        self._controls = Controls(lambda family: WorkerExecutor(family, settings))
        self._lock = threading.Lock()
        self._cancelled = False

    def run(self, jobs: int | None, strict: bool, in_process: bool = False) -> Report:
        """After Ctrl-C, the report holds the cells that had finished."""
        jobs = jobs or default_jobs()
        isolated = [work for work in self._work if work.entry.address and not in_process]
        pool = ThreadPoolExecutor(jobs)
        try:
            futures = [pool.submit(self._lead, work, True) for work in isolated]
            futures += [pool.submit(self._help, isolated) for _ in range(jobs - 1)]
            for future in as_completed(futures):
                future.result()
            # Afterwards, and in this thread: they change process-wide state, such as the seeds.
            for work in self._work:
                if in_process or work.entry.address is None:
                    self._lead(work, False)
        except KeyboardInterrupt:
            self._cancel()
        except BaseException:
            self._cancel()
            raise
        finally:
            pool.shutdown(cancel_futures=True)
            for executor in self._executors():
                executor.close()
            self._controls.close()
        return self._report(strict)

    def _executors(self) -> list[Executor]:
        every = itertools.chain.from_iterable([w.entry.executor, *w.helpers] for w in self._work)
        return [executor for executor in every if executor]

    def _cancel(self) -> None:
        self._cancelled = True
        self._controls.cancel()
        for work in self._work:
            work.opened.set()
        for executor in self._executors():
            executor.cancel()

    def _lead(self, work: _Work, in_worker: bool) -> None:
        entry = work.entry
        try:
            work.profile = open_entry(entry, self._settings, in_worker)
            if work.profile and entry.executor:
                work.opened.set()
                self._run_cells(work, entry.executor, from_far_end=False)
        except LabError as error:
            if not self._cancelled:
                give_up(entry, error)
                self._on_progress(len(self._survey.cells))
        except Cancelled:
            pass
        finally:
            work.opened.set()
            if entry.executor:
                entry.executor.close()

    def _help(self, candidates: Sequence[_Work]) -> None:
        for work in reversed(candidates):
            work.opened.wait()
            leader = work.entry.executor
            is_worth_it = work.profile and len(work.batches) > 2 * (1 + len(work.helpers))
            if is_worth_it and isinstance(leader, WorkerExecutor) and not self._cancelled:
                work.helpers.append(helper := leader.sibling())
                # A subject whose setup cannot run twice at once simply gets no help.
                with contextlib.closing(helper), contextlib.suppress(LabError, Cancelled):
                    helper.open()
                    self._run_cells(work, helper, from_far_end=True)

    def _run_cells(self, work: _Work, executor: Executor, from_far_end: bool) -> None:
        assert work.profile
        for cell in work.cells(from_far_end):
            result = judge(cell, executor, work.profile, self._controls)
            if self._cancelled:
                return
            with self._lock:
                work.results[cell.id] = result
                is_last = len(work.results) == len(self._survey.cells)
            self._on_progress(1)
            if is_last and self._settings.writes_repros and work.entry.address:
                work.entry.scripts = repros.scripts(executor, self._survey.cells, work.results)

    def _report(self, strict: bool) -> Report:
        for work in self._work:
            ordered = (work.results.get(cell.id) for cell in self._survey.cells)
            work.entry.results += [self._with_rerun(work.entry, r) for r in ordered if r]
            work.entry.stale = _stale(work.profile, work.entry.results) if work.profile else []
        return report_of(self._survey, strict, not self._cancelled)

    def _with_rerun(self, entry: Entry, result: Result) -> Result:
        if result.status in ("pass", "skip", "unsupported"):
            return result
        rerun = rerun_command(entry, ["check", "--only", result.id], self._settings)
        return dataclasses.replace(result, rerun=rerun)


def _stale(profile: Profile, results: Sequence[Result]) -> list[str]:
    stale = []
    for glob in profile.expected_failures:
        statuses = [result.status for result in results if matches(glob, result.id)]
        ran_all = len(statuses) == profile.cells_expected_to_fail[glob]
        if ran_all and "pass" in statuses and {*statuses} <= {"pass", "skip", "unsupported"}:
            stale.append(glob)
    return stale
