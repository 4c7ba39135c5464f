"""Where a subject's cells run: in a process of its own, or on several ranks."""

import abc
import contextlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from subclass_lab.cell.location import at_user_line, user_frame
from subclass_lab.fuzz.program import Program
from subclass_lab.processes import starting
from subclass_lab.processes.group import Group
from subclass_lab.processes.stops import Died, RemoteError, TimedOut, stopped
from subclass_lab.processes.worker import Worker
from subclass_lab.results import LabError
from subclass_lab.runner import worker as in_child
from subclass_lab.runner.idle import Idle
from subclass_lab.vocabulary.address import Address
from subclass_lab.vocabulary.areas import CONDUCTS
from subclass_lab.vocabulary.cells import Cell, Settings
from subclass_lab.vocabulary.outcomes import Outcome, Stack, not_run
from subclass_lab.vocabulary.profiles import Profile
from subclass_lab.vocabulary.workflows import READINESS

IMPORT_SECONDS = 600.0
_HANGS_PER_AREA = 3
_LEAST_SECONDS_LOST = 180.0  # to crashes, hangs and restarts in one area, before it is given up

_BESIDE_A_SUBJECT = 3  # processes that may wait for its later cells, such as a group of ranks
starting.PRELOAD.append(f"{in_child.__name__}.preload")


class Cancelled(Exception):
    pass


class CannotImport(LabError):
    pass


def preload_for(only: Sequence[str], skip: Sequence[str]) -> None:
    """Have the fork server do the slow imports of an area once, rather than every worker.

    A wrong guess only costs time, and so does a server that is running already.
    """
    for area, conduct in CONDUCTS.items():
        is_named = not only or any(s.startswith((area, "*", READINESS)) for s in only)
        is_chosen = is_named and area not in skip
        if is_chosen and conduct.is_preloaded and area not in starting.USUAL_PARTS:
            starting.USUAL_PARTS.append(area)


def misses_a_gpu(error: LabError) -> bool:
    """Whether it is worth a second try with the GPUs in sight. Each library words that anew."""
    return bool(re.search(r"(?i)cuda|gpu", str(error)))


def setup_call(
    worker: Worker | Group, doing: str, method: str, *args: Any, timeout: float | None
) -> Any:
    """A call that prepares a run, and so has no cell to fail."""
    with _as_setup(doing):
        return worker.call(method, *args, timeout=timeout)


@contextlib.contextmanager
def _as_setup(doing: str) -> Iterator[None]:
    try:
        yield
    except (Died, TimedOut) as stop:
        raise LabError(f"{stopped(stop).message} while {doing}{at_user_line(stop.stack)}") from None
    except RemoteError as error:
        raise LabError(f"the lab broke while {doing}; please report this:\n{error}") from None


class Executor(abc.ABC):
    """Hosts one subject. How many processes that takes is its own business.

    Attributes:
        idle: what may end its processes between two calls. Those of a subject's own stay.
    """

    name = ""
    is_isolated = False
    _ranks: int | None = None
    _is_beside = False  # another one, which the subject's other cells run in

    def __init__(self, settings: Settings, idle: Idle | None = None) -> None:
        self.settings, self.idle = settings, idle
        self.profile: Profile | None = None
        self._groups: dict[tuple[int | None, str], Executor] = {}  # by their ranks and origin
        self._idle_groups = idle or Idle(_BESIDE_A_SUBJECT)
        self._why_no_group: dict[int | None, str] = {}

    @abc.abstractmethod
    def open(self) -> Profile:
        """Import and build the subject. Raises LabError."""

    def run(self, cell: Cell, with_mixin: bool = False) -> Outcome:
        if cell.ranks and (profile := self.profile or self.open()):
            is_its_own = cell.source is not None and cell.ranks == profile.ranks
            if cell.ranks > profile.most_ranks[0] and not is_its_own:
                return not_run(profile.most_ranks[1])
        if (self.profile or self.open()).ranks or not self._is_for_a_group(cell):
            return self.for_cell(cell)._run(cell, with_mixin)
        # A subject that works alone may have a setup that cannot run twice at once.
        if cell.ranks not in self._why_no_group:
            try:
                return self.for_cell(cell)._run(cell, with_mixin)
            except LabError as error:
                where = "on several ranks" if cell.ranks else "in a second worker"
                self._why_no_group[cell.ranks] = f"it cannot be started {where}: {error}"
        return not_run(self._why_no_group[cell.ranks])

    def _is_for_a_group(self, cell: Cell) -> bool:
        is_apart = cell.conduct.may_simulate and not cell.is_local
        simulates = is_apart and self.settings.device == "cpu"
        needs_a_worker = cell.conduct.makes_up_calls and self._can_start_a_worker()
        return bool(cell.ranks or simulates or needs_a_worker) and not (
            self._ranks or self._is_beside
        )

    def _can_start_a_worker(self) -> bool:
        """Whether it is itself none, and could have one."""
        return False

    @abc.abstractmethod
    def _run(self, cell: Cell, with_mixin: bool) -> Outcome: ...

    def for_cell(self, cell: Cell) -> "Executor":
        """This one, or the one that the cell needs. That serves later cells too."""
        if not self._is_for_a_group(cell):
            return self
        key = cell.ranks, " ".join(cell.conduct.libraries)
        if key not in self._groups:
            group = self._groups[key] = self._on(*key)
            group._is_beside, group.idle = True, self._idle_groups
        return self._groups[key]

    @abc.abstractmethod
    def _on(self, ranks: int | None, origin: str) -> "Executor": ...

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

    def cancel(self) -> None:
        """From another thread: make the call under way raise Cancelled."""
        for group in list(self._groups.values()):
            group.cancel()

    def close(self) -> None:
        """End its processes. A later call starts new ones."""
        for group in self._groups.values():
            group.close()


@dataclass
class _Stalls:
    """What the executors of one subject learn together about its crashes and hangs."""

    sites: set[Any] = field(default_factory=set)
    hangs: Counter[str] = field(default_factory=Counter)  # by area, at sites that were new
    seconds_lost: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class WorkerExecutor(Executor):
    """A crash or a hang costs one cell; the next cell gets a new worker."""

    is_isolated = True

    def __init__(
        self,
        source: Any,
        settings: Settings,
        ranks: int | None = None,
        address: Address | None = None,
        origin: str = starting.USUAL,
        idle: Idle | None = None,
    ) -> None:
        """``source`` is an address or a family, unless the workers are forks of this process."""
        super().__init__(settings, idle)
        self._source, self._address, self._origin = source, address, origin
        self.name = source.attribute if isinstance(source, Address) else getattr(source, "name", "")
        self._ranks = ranks
        self._worker: Worker | Group | None = None
        self._class_files: tuple[str, ...] = ()
        self._startup_seconds = 0.0
        self._stalls = _Stalls()
        self._cancelled = self._has_run = False
        self._sees_gpus = settings.is_real

    def spare(self) -> Executor:
        return self._on(self._ranks, self._origin)

    def _on(self, ranks: int | None, origin: str) -> Executor:
        origin = starting.FORK if self._origin == starting.FORK else origin
        other = WorkerExecutor(self._source, self.settings, ranks, self._address, origin)
        other._stalls, other._cancelled = self._stalls, self._cancelled
        other._sees_gpus = self._sees_gpus
        return other

    def start(self) -> Worker | Group:
        """Processes that have imported the subject, and have not built it."""
        host = "subject_host:SubjectHost", self._source, self.settings, self._address
        workers: list[Worker] = []
        group = Group(workers, lambda: self._class_files)
        self._worker = group  # so that those that have started are closed
        for _ in range(self._ranks or 1):
            workers.append(
                Worker(in_child.start, *host, origin=self._origin, sees_gpus=self._sees_gpus)
            )
        worker = self._worker = group if self._ranks else workers[0]
        if self._cancelled:
            raise Cancelled
        if self._origin == starting.FORK:
            setup_call(worker, "starting", "require_a_useful_fork", timeout=IMPORT_SECONDS)
        try:
            self.name = setup_call(worker, f"importing {self.name}", "load", timeout=IMPORT_SECONDS)
        except LabError as error:
            raise CannotImport(*error.args) from None
        doing = f"running the setup of {self.name}"
        if self._ranks:
            store = str(workers[0].folder / "store")
            places = [(rank, self._ranks, store) for rank in range(self._ranks)]
            with _as_setup(doing):
                group.call_each("set_up_as_rank", places, timeout=None)
        elif ranks := setup_call(worker, doing, "ranks", timeout=None):
            self._end()
            self._ranks = ranks
            return self.start()
        else:
            setup_call(worker, doing, "set_up", self._is_beside, timeout=None)
        return worker

    def open(self) -> Profile:
        self._note_use()
        start = time.monotonic()
        # The first use of an operator may import or compile, so building gets extra time.
        limit = self.settings.timeout + 10
        try:
            profile = setup_call(self.start(), f"building {self.name}", "build", timeout=limit)
        except LabError as error:
            self._end()
            if self._cancelled:
                raise Cancelled from None
            if self._sees_gpus or self._origin == starting.FORK or not misses_a_gpu(error):
                raise
            self._sees_gpus = True
            return self.open()
        self._startup_seconds = time.monotonic() - start
        profile = profile._replace(sees_gpus=self._sees_gpus and not self.settings.is_real)
        self.profile, self._class_files = profile, profile.class_files
        return profile

    def _run(self, cell: Cell, with_mixin: bool) -> Outcome:
        if cell.is_local and self._origin != starting.FORK:
            return not_run("its check has no import address, and this process cannot be forked")
        stalls, limit = self._stalls, cell.time_limit(self.settings, self.profile)
        if stalls.hangs[cell.area] >= _HANGS_PER_AREA:
            return not_run(f"not run: {_HANGS_PER_AREA} cells of this area timed out")
        allowed = max(_LEAST_SECONDS_LOST, _HANGS_PER_AREA * limit)
        if stalls.seconds_lost[cell.area] > allowed:
            return not_run(f"not run: crashes and hangs took {allowed:g} s in this area")
        start, known_sites = time.monotonic(), set(stalls.sites)
        is_in_a_used_group = isinstance(self._worker, Group) and self._has_run
        self._has_run = True
        try:
            # In a long cell, stack samples can match a known hang by chance, so it gets its time.
            return self.call("run", cell, with_mixin, timeout=limit, is_long=bool(cell.patience))
        except (Died, TimedOut) as stop:
            if is_in_a_used_group:  # an earlier cell may have left a collective half done
                return self._run(cell, with_mixin)
            is_known = stop.stack and self._site(stop.stack) in known_sites
            stalls.hangs[cell.area] += isinstance(stop, TimedOut) and not is_known
            stalls.seconds_lost[cell.area] += time.monotonic() - start + self._startup_seconds
            return stopped(stop)
        except RemoteError as error:
            return Outcome("error", str(error))

    def call(
        self, method: str, *args: Any, timeout: float, is_long: bool = False, **options: Any
    ) -> Any:
        self._note_use()
        if self._worker is None:
            self.open()
        assert self._worker
        options["is_stuck"] = self._is_known_hang if self._stalls.sites and not is_long else None
        options["helper_allowance"] = 3 * self._startup_seconds + 5
        try:
            if isinstance(self._worker, Group):
                reply = self._on_each_rank(self._worker, method, args, timeout=timeout, **options)
            else:
                reply = self._worker.call(method, *args, timeout=timeout, **options)
            self._require_a_sound_device(timeout)
            return reply
        except RemoteError:
            self._require_a_sound_device(timeout)  # putting the generators back fails, too
            raise
        except (Died, TimedOut) as stop:
            self._end()
            if self._cancelled:
                raise Cancelled from None
            if isinstance(stop, TimedOut) and stop.stack:
                self._stalls.sites.add(self._site(stop.stack))
            raise

    def _note_use(self) -> None:
        if self.idle:
            self.idle.note_use(self._end, self._ranks or 1)

    def _require_a_sound_device(self, timeout: float) -> None:
        worker = self.settings.device != "cpu" and self._worker
        if worker and worker.call("is_poisoned", timeout=timeout):
            self._end()
            raise Died("hit a device-side assert", ())

    def _on_each_rank(self, group: Group, method: str, args: Any, **options: Any) -> Any:
        """The group goes on only if all of its ranks got equally far."""
        is_in_step = False
        try:
            reply = group.call(method, *args, gives_up=_gives_up, **options)
            ends = {_end_of(one) for one in group.replies.values()}
            is_in_step = len(group.replies) == len(group.workers) and len(ends) == 1
        finally:
            if not is_in_step:
                self._end()
        # A refusal on one rank does not excuse what went wrong on another.
        failed = [(r, one) for r, one in group.replies.items() if _gives_up(one) and one.failed]
        if method != "run" or not failed:
            return reply
        rank, outcome = min(failed, key=lambda pair: not _is_its_own(pair[1]))
        where = f"on rank {rank} of {len(group.workers)}"
        first, *others = (p._replace(message=f"{where}: {p.message}") for p in outcome.problems)
        return first._replace(others=tuple(others))

    def _site(self, stack: Stack) -> Any:
        innermost = stack[0].file, stack[0].function
        frame = user_frame(stack, self._class_files)
        is_telling = frame is None or frame != stack[0] or frame.function.startswith("__torch_")
        return innermost, frame if is_telling else None

    def _is_known_hang(self, stack: Stack) -> bool:
        """A cell that sits where an earlier one hung need not use up the time limit too."""
        # Any rank may sit in a collective for a while.
        is_telling = bool(stack) and (
            not self._ranks or stack[0].file.startswith(self._class_files)
        )
        return is_telling and self._site(stack) in self._stalls.sites

    def cancel(self) -> None:
        self._cancelled = True
        super().cancel()
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        super().close()
        self._end()

    def _end(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


def _gives_up(reply: Any) -> bool:
    return isinstance(reply, Outcome) and reply.ending != "pass"


def _end_of(reply: Any) -> object:
    return (reply.ending, reply.symptom, reply.stack) if _gives_up(reply) else None


def _is_its_own(outcome: Outcome) -> bool:
    return outcome.ending == "wrong" or outcome.manner in ("accident", "forbidden")
