"""A subject's cells in this process."""

import contextlib
from typing import Any

from subclass_lab.processes import starting
from subclass_lab.processes.stops import Died, TimedOut, stopped
from subclass_lab.processes.worker import Worker
from subclass_lab.results import LabError
from subclass_lab.runner.executors import Executor, WorkerExecutor
from subclass_lab.runner.idle import Idle
from subclass_lab.vocabulary.address import Address
from subclass_lab.vocabulary.cells import Cell, Settings
from subclass_lab.vocabulary.checks import FOR_FORKS, Check
from subclass_lab.vocabulary.outcomes import Outcome, not_run
from subclass_lab.vocabulary.profiles import Family, Profile


class LocalExecutor(Executor):
    """No time limit and no protection, except from the crashes that torch is known for."""

    def __init__(
        self,
        source: Any,
        settings: Settings,
        address: Address | None = None,
        idle: Idle | None = None,
    ) -> None:
        from subclass_lab.runner.worker.subject_host import SubjectHost

        super().__init__(settings, idle)
        self.host = SubjectHost(source, settings, address)
        self._source, self._address = source, address
        self._whole: Executor | None = None  # for a subject that cannot run here at all

    def open(self) -> Profile:
        self.name = self.host.load()
        if (ranks := self.host.ranks()) or self._needs_the_simulated_device():
            self._whole = self._on(ranks)
            self._whole.idle = self.idle
            self.profile = self._whole.open()
        else:
            self.host.set_up()
            self.profile = self.host.build()
        return self.profile

    def _needs_the_simulated_device(self) -> bool:
        from subclass_lab._torch import simulated

        return self.settings.is_simulated and not simulated.is_registered()

    def _can_start_a_worker(self) -> bool:
        return not isinstance(self._source, Family)  # a control has no code of the user's

    def _on(self, ranks: int | None, origin: str = starting.USUAL) -> Executor:
        """Forks need no address, and no second import of torch."""
        from subclass_lab._torch import accelerators, distributed

        source = self._source if isinstance(self._source, Family) else self._address
        # Threads and devices do not survive a fork.
        can_fork = starting.CAN_FORK and not (self.settings.is_real or distributed.is_in_a_group())
        is_in_doubt = accelerators.in_use() or accelerators.may_be_present()
        if can_fork and not (is_in_doubt and source):
            if ranks:
                distributed.preload()
            return WorkerExecutor(self._source, self.settings, ranks, self._address, starting.FORK)
        if source is None:
            raise LabError("it has no import address, and this process cannot be forked")
        return WorkerExecutor(source, self.settings, ranks, origin=origin)

    def for_cell(self, cell: Cell) -> Executor:
        if isinstance(cell.source, Check) and id(cell.source) not in FOR_FORKS:
            FOR_FORKS[id(cell.source)] = cell.source
            self.close()  # earlier forks lack it
        return self._whole.for_cell(cell) if self._whole else super().for_cell(cell)

    def close(self) -> None:
        super().close()
        if self._whole:
            self._whole.close()

    def _run(self, cell: Cell, with_mixin: bool) -> Outcome:
        if not cell.can_crash_torch or self.settings.is_real:
            return self.host.run(cell, with_mixin)
        if not starting.CAN_FORK:
            return not_run("it can crash the process, and this platform cannot fork")
        with contextlib.closing(Worker(self._host_in_a_fork, origin=starting.FORK)) as worker:
            try:
                limit = cell.time_limit(self.settings, self.profile)
                return worker.call("run", cell, with_mixin, timeout=limit)
            except (Died, TimedOut) as stop:
                return stopped(stop)

    def _host_in_a_fork(self) -> Any:
        import torch

        torch.set_num_threads(1)
        return self.host

    def call(self, method: str, *args: Any, timeout: float, **options: Any) -> Any:
        if self._whole:
            return self._whole.call(method, *args, timeout=timeout, **options)
        return getattr(self.host, method)(*args)
