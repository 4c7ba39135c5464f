"""A subject's cells in this process."""

import contextlib
import sys
from typing import Any

from subclass_lab.processes import starting
from subclass_lab.processes.stops import NO_ANSWER, Died, TimedOut, stopped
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
        may_leave: bool = False,
    ) -> None:
        """``may_leave`` says that nobody needs the cells to run here, as a debugger does."""
        from subclass_lab.runner.worker.subject_host import SubjectHost

        super().__init__(settings, idle)
        self.host = SubjectHost(source, settings, address)
        self._source, self._address, self._may_leave = source, address, may_leave
        self._whole: Executor | None = None  # for a subject that does not run here at all

    def open(self) -> Profile:
        self.name = self.host.load()
        ranks = self.host.ranks()
        if ranks or self._needs_the_simulated_device() or self._would_spoil_later_forks():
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

    def _would_spoil_later_forks(self) -> bool:
        """Beside an accelerator, the first backward pass here would end all forking."""
        # On macOS a fork is itself unsafe, so no more cells get one than need it.
        is_wanted = self._may_leave and sys.platform != "darwin" and _is_beside_an_accelerator()
        if not (is_wanted and self._can_fork()):
            return False
        try:
            self._in_a_fork("require_a_useful_fork", timeout=self.settings.timeout)
        except NO_ANSWER:
            return False
        return True

    def _can_fork(self) -> bool:
        """Threads and devices do not survive it."""
        from subclass_lab._torch import distributed

        return starting.CAN_FORK and not (self.settings.is_real or distributed.is_in_a_group())

    @property
    def _import_address(self) -> Address | Family | None:
        return self._source if isinstance(self._source, Family) else self._address

    def _prefers_a_fork(self) -> bool:
        """It needs no address, and no second import of torch."""
        needs_one = self._may_leave or not self._import_address  # for its check, or for itself
        return starting.CAN_FORK and (needs_one or not _is_beside_an_accelerator())

    def _is_for_a_group(self, cell: Cell) -> bool:
        may_crash = cell.can_crash_torch and not self.settings.is_real
        return (may_crash and not self._prefers_a_fork()) or super()._is_for_a_group(cell)

    def _can_start_a_worker(self) -> bool:
        return not isinstance(self._source, Family)  # a control has no code of the user's

    def _on(self, ranks: int | None, origin: str = starting.USUAL) -> Executor:
        from subclass_lab._torch import distributed

        if self._can_fork() and self._prefers_a_fork():
            if ranks:
                distributed.preload()
            return WorkerExecutor(self._source, self.settings, ranks, self._address, starting.FORK)
        if self._import_address is None:
            raise LabError("it has no import address, and this process cannot be forked")
        return WorkerExecutor(self._import_address, self.settings, ranks, origin=origin)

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
        try:
            limit = cell.time_limit(self.settings, self.profile)
            return self._in_a_fork("run", cell, with_mixin, timeout=limit)
        except (Died, TimedOut) as stop:
            return stopped(stop)
        except LabError as error:
            return not_run(f"it can crash the process; {error}")

    def _in_a_fork(self, method: str, *args: Any, timeout: float) -> Any:
        with contextlib.closing(Worker(self._host_in_a_fork, origin=starting.FORK)) as worker:
            return worker.call(method, *args, timeout=timeout)

    def _host_in_a_fork(self) -> Any:
        import torch

        torch.set_num_threads(1)
        self.host.require_a_useful_fork()
        return self.host

    def call(self, method: str, *args: Any, timeout: float, **options: Any) -> Any:
        if self._whole:
            return self._whole.call(method, *args, timeout=timeout, **options)
        return getattr(self.host, method)(*args)


def _is_beside_an_accelerator() -> bool:
    from subclass_lab._torch import accelerators

    return bool(accelerators.in_use()) or accelerators.may_be_present()
