"""Hands jobs to executors: many at once, or one at a time as a test runner asks for them."""

import contextlib
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol

from subclass_lab.processes.stops import NO_ANSWER
from subclass_lab.results import LabError, Result
from subclass_lab.runner import executors
from subclass_lab.runner.cell_jobs import CellJob
from subclass_lab.runner.controls import Controls
from subclass_lab.runner.executors import Cancelled, Executor, WorkerExecutor
from subclass_lab.runner.idle import Idle
from subclass_lab.runner.local_executor import LocalExecutor
from subclass_lab.runner.plan import Target
from subclass_lab.vocabulary.cells import Settings
from subclass_lab.vocabulary.profiles import Family

_BATCH = 16  # jobs that an executor takes at a time
_IDLE_CONTROLS = 6  # processes: a control and a reference, each with a group of ranks


class Job(Protocol):
    """A cell, a fuzz search, or the writing of a script."""

    @property
    def is_local(self) -> bool:
        """Whether it can run only in the caller's process."""

    def run(self, target: Target, executor: Executor, controls: Controls) -> Iterator[Result]: ...


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


def _batches(jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    """The cells of a library stay together, so that one worker imports it."""
    for is_one, group in itertools.groupby(jobs, _imports_a_library):
        members = list(group)
        size = len(members) if is_one else _BATCH
        yield from (members[start : start + size] for start in range(0, len(members), size))


def _imports_a_library(job: Job) -> bool:
    return isinstance(job, CellJob) and bool(job.cell.conduct.libraries)


class _Queue:
    """The jobs of one target. A core with no target of its own helps, from the far end."""

    def __init__(self, target: Target, jobs: Sequence[Job]) -> None:
        self.target, self.helpers, self.opened = target, 0, threading.Event()
        self.batches = deque(_batches(jobs))

    def jobs(self, from_far_end: bool = False) -> Iterator[Job]:
        with contextlib.suppress(IndexError):
            while True:
                yield from self.batches.pop() if from_far_end else self.batches.popleft()


class Scheduler:
    """Results go into their target. ``on_progress`` hears of each job that is done."""

    def __init__(
        self, settings: Settings, isolate: bool = True, on_progress: Callable[[int], object] = bool
    ) -> None:
        self._settings, self._isolate, self.on_progress = settings, isolate, on_progress
        self._controls, self._idle_controls = Controls(self._control), Idle(_IDLE_CONTROLS)
        self._executors: list[Executor] = []
        self._latest: Target | None = None
        self.is_cancelled = False

    def run(self, work: Mapping[Target, Sequence[Job]], workers: int | None) -> None:
        """After Ctrl-C, it returns with ``is_cancelled`` set."""
        workers = workers or default_workers()
        remote = [_Queue(t, [j for j in jobs if not j.is_local]) for t, jobs in work.items()]
        queues = [q for q in remote if q.batches and q.target.address and self._isolate]
        pool = ThreadPoolExecutor(workers)
        try:
            futures = [pool.submit(self._lead, queue, True) for queue in queues]
            futures += [pool.submit(self._help, queues) for _ in range(workers - 1)]
            for future in as_completed(futures):
                future.result()
            # Afterwards, and in this thread: they change process-wide state, such as the seeds.
            for queue in remote:
                local = [job for job in work[queue.target] if job.is_local]
                if left := [*queue.jobs(), *local]:
                    self._lead(_Queue(queue.target, left), False)
        except BaseException as error:
            self.is_cancelled = True
            for executor in list(self._executors):
                executor.cancel()
            if not isinstance(error, KeyboardInterrupt):
                raise
        finally:
            pool.shutdown(cancel_futures=True)
            self.close()

    def run_one(self, target: Target, job: Job) -> list[Result]:
        """Raises LabError if the target cannot be built."""
        if self._latest not in (None, target):
            for earlier in self._latest.executors.values():
                earlier.close()  # the workers of one subject at a time
        self._latest = target
        isolated = self._isolate and target.address and not job.is_local
        executor = (self._open(target, True) if isolated else None) or self._open(target, False)
        assert executor
        return list(job.run(target, executor, self._controls))

    def close(self) -> None:
        for executor in self._executors:
            executor.close()

    def _kept(self, executor: Executor) -> Executor:
        self._executors.append(executor)
        if self.is_cancelled:
            raise Cancelled
        return executor

    def _control(self, family: Family, is_local: bool) -> Executor:
        given, idle = (family, self._settings), self._idle_controls
        if self._isolate and not is_local:
            return self._kept(WorkerExecutor(*given, idle=idle))
        return self._kept(LocalExecutor(*given, idle=idle, may_leave=self._isolate))

    def _open(self, target: Target, isolated: bool) -> Executor | None:
        """None, with the address dropped, if a worker does not find the caller's object there."""
        if target.problem:
            raise LabError(target.problem)
        if isolated in target.executors:
            return target.executors[isolated]
        if isolated and target.address:
            executor = self._kept(WorkerExecutor(target.address, self._settings))
        else:
            source = target.address if target.obj is None else target.obj
            executor = self._kept(
                LocalExecutor(source, self._settings, target.address, may_leave=self._isolate)
            )
        profile, problem = None, None
        try:
            profile = executor.open()
        except LabError as error:
            problem = error
        is_other = executor.name != target.name or isinstance(problem, executors.CannotImport)
        if isolated and target.obj is not None and is_other and not self.is_cancelled:
            executor.close()
            target.address = None
            return None
        target.name = profile.name if profile else executor.name
        if problem:
            executor.close()
            target.problem = None if self.is_cancelled else str(problem)
            raise problem
        target.profile, target.executors[isolated] = profile, executor
        return executor

    def _lead(self, queue: _Queue, isolated: bool) -> None:
        try:
            if executor := self._open(queue.target, isolated):
                queue.opened.set()
                self._work(queue, executor, from_far_end=False)
        except NO_ANSWER as error:
            if not self.is_cancelled:
                is_bug = not isinstance(error, LabError)
                queue.target.problem = "the lab broke; please report this: " * is_bug + str(error)
                self.on_progress(len(list(queue.jobs())))
        except Cancelled:
            pass
        finally:
            queue.opened.set()

    def _help(self, queues: Sequence[_Queue]) -> None:
        for queue in reversed(queues):
            while not (queue.opened.wait(0.1) or self.is_cancelled):
                pass
            leader = queue.target.executors.get(True)
            is_worth_it = len(queue.batches) > 2 * (1 + queue.helpers)
            if leader and is_worth_it and (helper := leader.spare()):
                queue.helpers += 1
                # A subject whose setup cannot run twice at once simply gets no help.
                with contextlib.closing(helper), contextlib.suppress(LabError, Cancelled):
                    self._kept(helper).open()
                    self._work(queue, helper, from_far_end=True)

    def _work(self, queue: _Queue, executor: Executor, from_far_end: bool) -> None:
        with contextlib.closing(executor):
            for job in queue.jobs(from_far_end):
                for result in job.run(queue.target, executor, self._controls):
                    if self.is_cancelled:
                        return
                    queue.target.results[result.id] = result
                self.on_progress(1)
