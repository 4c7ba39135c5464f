"""Where a subject's cells run: in processes of its own, or in this one."""

import abc
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from subclass_lab import _process
from subclass_lab._location import at_user_line, user_frame
from subclass_lab._outcomes import Outcome, stopped
from subclass_lab._process import Died, RemoteError, Stack, TimedOut, Worker
from subclass_lab.fuzz.program import Program
from subclass_lab.results import LabError
from subclass_lab.runner import worker as in_child
from subclass_lab.runner.cells import Cell, Family, Profile, Settings
from subclass_lab.subject.address import Address

IMPORT_SECONDS = 600.0
_HANGS_PER_AREA = 3
_LEAST_SECONDS_LOST = 180.0  # to crashes, hangs and restarts in one area, before it is given up

_process.PRELOAD += [f"{in_child.__name__}.preload_{when}" for when in ("first", "last")]


class Cancelled(Exception):
    pass


class CannotImport(LabError):
    pass


def preload_for(only: Sequence[str], skip: Sequence[str]) -> None:
    """Have the fork server do the slow imports of an area once, rather than every worker.

    A wrong guess only costs time, and so does a server that is running already.
    """
    for area in ("compile", "ops"):
        if area not in skip and (not only or any(s.startswith((area, "*")) for s in only)):
            _process.PRELOAD.insert(1, f"{in_child.__name__}.preload_{area}")


def setup_call(worker: Worker, doing: str, method: str, *args: Any, timeout: float | None) -> Any:
    """A call that prepares a run, and so has no cell to fail."""
    try:
        return worker.call(method, *args, timeout=timeout)
    except (Died, TimedOut) as stop:
        raise LabError(f"{stopped(stop).message} while {doing}{at_user_line(stop.stack)}") from None
    except RemoteError as error:
        raise LabError(f"the lab broke while {doing}; please report this:\n{error}") from None


class Executor(abc.ABC):
    """Hosts one subject. How many processes that takes is its own business."""

    name = ""
    is_isolated = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abc.abstractmethod
    def open(self) -> Profile:
        """Import and build the subject. Raises LabError."""

    @abc.abstractmethod
    def run(self, cell: Cell, with_mixin: bool = False) -> Outcome: ...

    @abc.abstractmethod
    def call(self, method: str, *args: Any, timeout: float, **options: Any) -> Any:
        """Any method of the ``SubjectHost``. It may raise Died or TimedOut."""

    def replay(self, program: Program) -> Outcome:
        try:
            return self.call("fuzz", "replay", program, timeout=self.settings.timeout)
        except (Died, TimedOut) as stop:
            return stopped(stop)._replace(step=len(program))

    def spare(self) -> "Executor | None":
        """Another executor for the same subject, to work beside this one."""
        return None

    def cancel(self) -> None:  # noqa: B027
        """From another thread: make the call under way raise Cancelled."""

    def close(self) -> None:  # noqa: B027
        """End its processes. A later call starts new ones."""


@dataclass
class _Stalls:
    """What the executors of one subject learn together about its crashes and hangs."""

    sites: set[Any] = field(default_factory=set)
    hangs: Counter[str] = field(default_factory=Counter)  # by area, at sites that were new
    seconds_lost: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class WorkerExecutor(Executor):
    """A crash or a hang costs one cell; the next cell gets a new worker."""

    is_isolated = True

    def __init__(self, source: Address | Family, settings: Settings) -> None:
        super().__init__(settings)
        self._source = source
        self.name = source.attribute if isinstance(source, Address) else source.name
        self._worker: Worker | None = None
        self._class_files: tuple[str, ...] = ()
        self._startup_seconds = 0.0
        self._stalls = _Stalls()
        self._cancelled = False

    def spare(self) -> Executor:
        other = WorkerExecutor(self._source, self.settings)
        other._stalls = self._stalls
        return other

    def start(self) -> Worker:
        """A worker that has imported the subject, and has not built it."""
        host = "subject_host:SubjectHost"
        worker = self._worker = Worker(in_child.start, host, self._source, self.settings)
        if self._cancelled:
            raise Cancelled
        try:
            self.name = setup_call(worker, f"importing {self.name}", "load", timeout=IMPORT_SECONDS)
        except LabError as error:
            raise CannotImport(*error.args) from None
        setup_call(worker, f"running the setup of {self.name}", "set_up", timeout=None)
        return worker

    def open(self) -> Profile:
        start = time.monotonic()
        # The first use of an operator may import or compile, so building gets extra time.
        limit, worker = self.settings.timeout + 10, self.start()
        profile = setup_call(worker, f"building {self.name}", "build", timeout=limit)
        self._startup_seconds = time.monotonic() - start
        self._class_files = profile.class_files
        return profile

    def run(self, cell: Cell, with_mixin: bool = False) -> Outcome:
        stalls, limit = self._stalls, cell.time_limit(self.settings)
        if stalls.hangs[cell.area] >= _HANGS_PER_AREA:
            return Outcome("skip", f"not run: {_HANGS_PER_AREA} cells of this area timed out")
        allowed = max(_LEAST_SECONDS_LOST, _HANGS_PER_AREA * limit)
        if stalls.seconds_lost[cell.area] > allowed:
            return Outcome("skip", f"not run: crashes and hangs took {allowed:g} s in this area")
        start, known_sites = time.monotonic(), set(stalls.sites)
        try:
            # In a long cell, stack samples can match a known hang by chance, so it gets its time.
            return self.call("run", cell, with_mixin, timeout=limit, is_long=bool(cell.patience))
        except (Died, TimedOut) as stop:
            is_known = stop.stack and self._site(stop.stack) in known_sites
            stalls.hangs[cell.area] += isinstance(stop, TimedOut) and not is_known
            stalls.seconds_lost[cell.area] += time.monotonic() - start + self._startup_seconds
            return stopped(stop)
        except RemoteError as error:
            return Outcome("error", str(error))

    def call(
        self, method: str, *args: Any, timeout: float, is_long: bool = False, **options: Any
    ) -> Any:
        if self._worker is None:
            self.open()
        assert self._worker
        options["is_stuck"] = self._is_known_hang if self._stalls.sites and not is_long else None
        options["helper_allowance"] = 3 * self._startup_seconds + 5
        try:
            return self._worker.call(method, *args, timeout=timeout, **options)
        except (Died, TimedOut) as stop:
            self.close()
            if self._cancelled:
                raise Cancelled from None
            if isinstance(stop, TimedOut) and stop.stack:
                self._stalls.sites.add(self._site(stop.stack))
            raise

    def _site(self, stack: Stack) -> Any:
        innermost = stack[0].file, stack[0].function
        frame = user_frame(stack, self._class_files)
        is_telling = frame is None or frame != stack[0] or frame.function.startswith("__torch_")
        return innermost, frame if is_telling else None

    def _is_known_hang(self, stack: Stack) -> bool:
        """A cell that sits where an earlier one hung need not use up the time limit too."""
        return bool(stack) and self._site(stack) in self._stalls.sites

    def cancel(self) -> None:
        self._cancelled = True
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


class LocalExecutor(Executor):
    """No time limit and no protection, except from the crashes that torch is known for."""

    def __init__(self, source: Any, settings: Settings, address: Address | None = None) -> None:
        from subclass_lab.runner.worker.subject_host import SubjectHost

        super().__init__(settings)
        self.host = SubjectHost(source, settings, address)

    def open(self) -> Profile:
        self.name = self.host.load()
        self.host.set_up()
        return self.host.build()

    def run(self, cell: Cell, with_mixin: bool = False) -> Outcome:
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
        return getattr(self.host, method)(*args)
