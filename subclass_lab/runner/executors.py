"""Where cells run: in a worker, or in this process."""

import contextlib
import importlib
import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from subclass_lab import _process
from subclass_lab._location import user_frame, user_line
from subclass_lab._process import Died, RemoteError, Stack, TimedOut, Worker
from subclass_lab.results import Kind, LabError
from subclass_lab.runner.cells import Address, Cell, Outcome, Profile, Settings, Starter

T = TypeVar("T")

IMPORT_SECONDS = 600.0
_HANGS_PER_AREA = 3
_LEAST_SECONDS_LOST = 180.0  # to crashes, hangs and restarts in one area, before it is given up


class Cancelled(Exception):
    pass


class CannotImport(LabError):
    pass


def unwrapped(answer: T | LabError) -> T:
    if isinstance(answer, LabError):
        raise answer
    return answer


def preload_for(only: Sequence[str], skip: Sequence[str]) -> None:
    """Have the fork server do the slow imports of an area once, rather than every worker.

    A wrong guess only costs time, and so does a server that is running already.
    """
    for area in ("compile", "ops"):
        if area not in skip and (not only or any(s.startswith((area, "*")) for s in only)):
            _process.PRELOAD.insert(1, f"subclass_lab.runner._preload_{area}")


def host(name: str, *args: Any) -> Any:
    """Runs in a worker. Naming the class keeps torch out of the process that starts one."""
    import torch

    module = importlib.import_module(f"subclass_lab.runner.{name.lower()}")
    torch.set_num_threads(1)  # a fork after multi-threaded OpenMP work hangs
    return getattr(module, name)(*args)


def _with_one_thread(bench: Any) -> Any:
    import torch

    torch.set_num_threads(1)
    return bench


def _ask(worker: Worker, cell: Cell, with_mixin: bool, timeout: float, **options: Any) -> Outcome:
    try:
        return worker.call("run", cell.check, cell.labels, with_mixin, timeout=timeout, **options)
    except Died as death:
        return Outcome("crash", f"the process {death.how}", stack=death.stack)
    except TimedOut as hang:
        return Outcome("timeout", f"it did not finish within {timeout:g} s", stack=hang.stack)
    except RemoteError as error:
        return Outcome("error", str(error))


def setup_call(worker: Worker, doing: str, method: str, *args: Any, timeout: float | None) -> Any:
    """A call that prepares a run, and so has no cell to fail."""
    try:
        return unwrapped(worker.call(method, *args, timeout=timeout))
    except (Died, TimedOut) as error:
        problem = f"the process {error.how}" if isinstance(error, Died) else f"{timeout:g} s passed"
        line = user_line(error.stack)
        raise LabError(f"{problem} while {doing}" + (f"\n  at {line}" if line else "")) from None
    except RemoteError as error:
        raise LabError(f"the lab broke while {doing}; please report this:\n{error}") from None


class WorkerExecutor:
    """A crash or a hang costs one cell; the next cell gets a new worker."""

    def __init__(self, source: Any, settings: Settings) -> None:
        self._source, self._settings = source, settings
        self.name = source.attribute if isinstance(source, Address) else source.name
        self._worker: Worker | None = None
        self._class_files: frozenset[str] = frozenset()
        self._startup_seconds = 0.0
        self._hangs: set[Any] = set()
        self._new_hangs: Counter[str] = Counter()
        self._seconds_lost: defaultdict[str, float] = defaultdict(float)
        self._cancelled = False

    def sibling(self) -> "WorkerExecutor":
        """Another worker for the same subject. They learn of its hangs together."""
        other = WorkerExecutor(self._source, self._settings)
        other._hangs, other._new_hangs = self._hangs, self._new_hangs
        other._seconds_lost = self._seconds_lost
        return other

    def _start(self) -> Worker:
        worker = self._worker = Worker(host, "Bench", self._source, self._settings)
        if self._cancelled:
            raise Cancelled
        try:
            self.name = setup_call(worker, f"importing {self.name}", "load", timeout=IMPORT_SECONDS)
        except LabError as error:
            raise CannotImport(*error.args) from None
        setup_call(worker, f"running the setup of {self.name}", "set_up", timeout=None)
        return worker

    def starter(self) -> Starter:
        return setup_call(self._start(), f"building {self.name}", "starter", timeout=IMPORT_SECONDS)

    def open(self) -> Profile:
        start = time.monotonic()
        worker = self._start()
        # The first use of an operator may import or compile, so building gets extra time.
        limit = self._settings.timeout + 10
        profile = setup_call(worker, f"building {self.name}", "build", timeout=limit)
        self._startup_seconds = time.monotonic() - start
        self._class_files = profile.class_files
        return profile

    def run(self, cell: Cell, with_mixin: bool = False) -> Outcome:
        if self._new_hangs[cell.area] >= _HANGS_PER_AREA:
            return Outcome("skip", f"not run: {_HANGS_PER_AREA} cells of this area timed out")
        allowed = max(_LEAST_SECONDS_LOST, _HANGS_PER_AREA * cell.time_limit(self._settings))
        if self._seconds_lost[cell.area] > allowed:
            return Outcome("skip", f"not run: crashes and hangs took {allowed:g} s in this area")
        if self._worker is None:
            self.open()
        start = time.monotonic()
        assert self._worker
        outcome = _ask(
            self._worker,
            cell,
            with_mixin,
            cell.time_limit(self._settings),
            # A long cell passes through any line so often that samples could agree by chance.
            is_stuck=self._is_known_hang if self._hangs and not cell.patience else None,
            helper_allowance=3 * self._startup_seconds + 5,
        )
        if self._cancelled:
            raise Cancelled
        if outcome.ending == "timeout" and not self._is_known_hang(outcome.stack):
            self._new_hangs[cell.area] += 1
            if outcome.stack:
                self._hangs.add(self._site(outcome.stack))
        if outcome.ending in ("crash", "timeout"):
            self._seconds_lost[cell.area] += time.monotonic() - start + self._startup_seconds
            self.close()
        return outcome

    def call(
        self, method: str, *args: Any, timeout: float, pulse: Callable[[], object] | None = None
    ) -> Any:
        """Any method of the bench. After Died or TimedOut, the next call gets a new worker."""
        if self._worker is None:
            self.open()
        assert self._worker
        is_stuck = self._is_known_hang if self._hangs else None
        try:
            return self._worker.call(method, *args, timeout=timeout, is_stuck=is_stuck, pulse=pulse)
        except (Died, TimedOut) as stop:
            self.close()
            if self._cancelled:
                raise Cancelled from None
            if isinstance(stop, TimedOut) and stop.stack:
                self._hangs.add(self._site(stop.stack))
            raise

    def script(self, cell: Cell, kind: Kind | None) -> str | None:
        """A script that has been seen to fail as the cell does."""
        limit = cell.time_limit(self._settings)
        with contextlib.suppress(Died, TimedOut, RemoteError, LabError):
            if kind not in ("crash", "timeout"):
                return self.call("script", cell.check, cell.labels, timeout=5 * limit)
            with tempfile.TemporaryDirectory(prefix="lab-") as folder:
                kept = Path(folder, "drafts")
                kept.touch()
                with contextlib.suppress(Died, TimedOut):
                    self.call("draft", cell.check, cell.labels, str(kept), timeout=limit)
                return self.confirm(json.loads(kept.read_text() or "[]"), limit, kind)
        return None

    def confirm(self, drafts: Sequence[str], limit: float, kind: Kind | None) -> str | None:
        """The first of the scripts that stops a worker in this way."""
        for draft in dict.fromkeys(drafts):
            try:
                self.call("execute", draft, timeout=limit)
            except Died:
                if kind == "crash":
                    return draft
            except TimedOut:
                if kind == "timeout":
                    return _with_deadline(draft, limit)
        return None

    def _site(self, stack: Stack) -> Any:
        innermost = stack[0].file, stack[0].function
        frame = user_frame(stack, self._class_files)
        is_telling = frame is None or frame != stack[0] or frame.function.startswith("__torch_")
        return innermost, frame if is_telling else None

    def _is_known_hang(self, stack: Stack) -> bool:
        """A cell that sits where an earlier one hung need not use up the time limit too."""
        return bool(stack) and self._site(stack) in self._hangs

    def cancel(self) -> None:
        self._cancelled = True
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


def _with_deadline(script: str, seconds: float) -> str:
    watchdog = f"faulthandler.dump_traceback_later({seconds:g}, exit=True)  # it hangs"
    definitions, _, steps = script.rpartition("\n\n\n")
    return f"import faulthandler\n{definitions}\n\n\n{watchdog}\n{steps}"


class LocalExecutor:
    """No time limit and no protection, except from the crashes that torch is known for."""

    def __init__(self, source: Any, settings: Settings, address: Address | None = None) -> None:
        from subclass_lab.runner.bench import Bench

        self._bench, self._settings = Bench(source, settings, address), settings
        self.name = ""

    def open(self) -> Profile:
        self.name = unwrapped(self._bench.load())
        unwrapped(self._bench.set_up())
        return unwrapped(self._bench.build())

    def run(self, cell: Cell, with_mixin: bool = False) -> Outcome:
        if not cell.can_crash_torch or self._settings.device != "cpu":
            return self._bench.run(cell.check, cell.labels, with_mixin)
        if not _process.CAN_FORK:
            return Outcome("skip", "it can crash the process, and this platform cannot fork")
        with contextlib.closing(Worker(_with_one_thread, self._bench, forked=True)) as worker:
            return _ask(worker, cell, with_mixin, cell.time_limit(self._settings))

    def call(self, method: str, *args: Any, **limits: Any) -> Any:
        return getattr(self._bench, method)(*args)

    def script(self, cell: Cell, kind: Kind | None) -> str | None:
        is_safe = kind in ("wrong", "raised") and not cell.can_crash_torch
        return self._bench.script(cell.check, cell.labels) if is_safe else None

    def confirm(self, drafts: Sequence[str], limit: float, kind: Kind | None) -> None:
        """It would stop this very process."""

    def debug(self, cell: Cell, debugger: Callable[[Any], object]) -> None:
        self._bench.debug(cell.check, cell.labels, debugger)

    def cancel(self) -> None:
        """Only the calling thread runs these, and an interrupt has stopped it already."""

    def close(self) -> None:
        """It holds no process between cells."""


Executor = WorkerExecutor | LocalExecutor
