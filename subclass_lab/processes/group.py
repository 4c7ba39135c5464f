"""Workers that answer each call together, as the ranks of a process group."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

from subclass_lab.processes.child import Position
from subclass_lab.processes.stops import Died, TimedOut
from subclass_lab.processes.worker import Worker

_WAITING_IN = ("distributed_c10d.py", "_ops.py")  # where a rank sits in a collective
_SAMPLE_SECONDS = 0.02
# After these, a rank is taken to be waiting for one that has given up: in a collective that
# the other never began, or in any one call, such as a wait on the store.
_SAMPLES_AHEAD, _SAMPLES_STILL = 10, 150
_STACK_SECONDS = 1.0  # for the ranks of a call that is out of time to say where they are


class Group:
    """Called like a ``Worker``. Once a rank has given up, the others are not waited for.

    Ranks that are still computing may finish, so that the same rank is reported in every run.

    Attributes:
        replies: by rank, what the latest call returned. A rank that was ended has none.
    """

    def __init__(
        self, workers: Sequence[Worker], class_files: Callable[[], tuple[str, ...]]
    ) -> None:
        self.workers, self._class_files = workers, class_files
        self.replies: dict[int, Any] = {}

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        """The reply of the lowest rank that gave up, or else of rank 0."""
        return self.call_each(method, [args] * len(self.workers), **options)

    def call_each(
        self,
        method: str,
        args: Sequence[tuple[Any, ...]],
        gives_up: Callable[[Any], bool] = lambda reply: False,
        **options: Any,
    ) -> Any:
        with ThreadPoolExecutor(len(self.workers)) as pool:
            pairs = zip(self.workers, args, strict=True)
            calls = [pool.submit(worker.call, method, *own, **options) for worker, own in pairs]
            done: dict[int, Future[Any]] = {}
            try:
                done = self._settled(calls, gives_up)
            finally:
                if len(done) < len(calls):
                    self.kill()
        errors = {rank: error for rank, call in done.items() if (error := call.exception())}
        self.replies = {rank: call.result() for rank, call in done.items() if rank not in errors}
        if errors:
            raise self._telling(errors)
        return next(filter(gives_up, self.replies.values()), self.replies.get(0))

    def _settled(
        self, calls: list[Future[Any]], gives_up: Callable[[Any], bool]
    ) -> dict[int, Future[Any]]:
        """A waiting rank may sleep or spin, as NCCL's do, so its use of the CPU says nothing."""
        pending, workers = set(calls), dict(zip(calls, self.workers, strict=True))
        quitter: Worker | None = None
        places, still, ahead = list[Position | None](), 0, 0
        while pending and still < _SAMPLES_STILL and ahead < _SAMPLES_AHEAD:
            done, pending = wait(pending, _SAMPLE_SECONDS if quitter else None, FIRST_COMPLETED)
            if any(isinstance(call.exception(), TimedOut) for call in done):
                pending = wait(pending, _STACK_SECONDS).not_done
                break
            quitters = (workers[c] for c in done if c.exception() or gives_up(c.result()))
            if pending and (quitter := quitter or next(quitters, None)):
                before, places = places, [workers[c].position() for c in calls if c in pending]
                still = still + 1 if places == before else 0
                ahead = ahead + 1 if _are_ahead(places, quitter.position()) else 0
        return {rank: call for rank, call in enumerate(calls) if call not in pending}

    def _telling(self, errors: dict[int, BaseException]) -> BaseException:
        """A rank that dies or hangs makes the others fail too, so it comes first."""

        def is_elsewhere(rank: int) -> tuple[bool, ...]:
            error = errors[rank]
            files = [frame.file for frame in getattr(error, "stack", ())]
            in_class = any(file.startswith(self._class_files()) for file in files)
            is_waiting = bool(files) and os.path.basename(files[0]) in _WAITING_IN
            return (
                not isinstance(error, Died),
                not isinstance(error, TimedOut),
                not in_class,
                is_waiting,
            )

        rank = min(errors, key=is_elsewhere)
        if isinstance(error := errors[rank], Died | TimedOut):
            error.process = f"rank {rank} of {len(self.workers)}"
        return error

    def kill(self) -> None:
        for worker in self.workers:
            worker.kill()

    def close(self) -> None:
        self.kill()
        for worker in self.workers:
            worker.close()


def _are_ahead(places: list[Position | None], quitter: Position | None) -> bool:
    return bool(quitter and all(one and one.collectives > quitter.collectives for one in places))
