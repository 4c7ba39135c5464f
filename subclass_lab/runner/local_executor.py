"""A subject's cells in this process."""

import contextlib
from typing import Any

from subclass_lab import _process
from subclass_lab._check import FOR_FORKS, Check
from subclass_lab._outcomes import Outcome, stopped
from subclass_lab._process import Died, TimedOut, Worker
from subclass_lab.results import LabError
from subclass_lab.runner.cells import Cell, Family, Profile, Settings
from subclass_lab.runner.executors import Executor, WorkerExecutor
from subclass_lab.subject.address import Address


class LocalExecutor(Executor):
    """No time limit and no protection, except from the crashes that torch is known for."""

    def __init__(self, source: Any, settings: Settings, address: Address | None = None) -> None:
        from subclass_lab.runner.worker.subject_host import SubjectHost

        super().__init__(settings)
        self.host = SubjectHost(source, settings, address)
        self._source, self._address = source, address
        self._whole: Executor | None = None  # for a subject that has ranks of its own

    def open(self) -> Profile:
        self.name = self.host.load()
        if ranks := self.host.ranks():
            self._whole = self._on(ranks)
            self.profile = self._whole.open()
        else:
            self.host.set_up()
            self.profile = self.host.build()
        return self.profile

    def _on(self, ranks: int) -> Executor:
        """Forks need no address, and no second import of torch."""
        from subclass_lab._torch import distributed

        # Threads and devices do not survive a fork.
        if _process.CAN_FORK and self.settings.device == "cpu" and not distributed.is_in_a_group():
            distributed.preload()
            return WorkerExecutor(self._source, self.settings, ranks, self._address, is_forked=True)
        source = self._source if isinstance(self._source, Family) else self._address
        if source is None:
            raise LabError("it has no import address, and this process cannot be forked for ranks")
        return WorkerExecutor(source, self.settings, ranks)

    def for_cell(self, cell: Cell) -> Executor:
        if isinstance(cell.source, Check) and id(cell.source) not in FOR_FORKS:
            FOR_FORKS[id(cell.source)] = cell.source
            self.close()  # earlier forks lack it
        return self._whole or super().for_cell(cell)

    def close(self) -> None:
        super().close()
        if self._whole:
            self._whole.close()

    def _run(self, cell: Cell, with_mixin: bool) -> Outcome:
        if not cell.can_crash_torch or self.settings.device != "cpu":
            return self.host.run(cell, with_mixin)
        if not _process.CAN_FORK:
            return Outcome("skip", "it can crash the process, and this platform cannot fork")
        with contextlib.closing(Worker(self._host_in_a_fork, forked=True)) as worker:
            try:
                return worker.call("run", cell, with_mixin, timeout=cell.time_limit(self.settings))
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
