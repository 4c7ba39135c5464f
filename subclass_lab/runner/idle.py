"""Ends the workers that have waited longest, so that memory does not grow with a run."""

from collections.abc import Callable


class Idle:
    """For executors that are used one at a time. One that was ended starts again when called."""

    def __init__(self, most_processes: int) -> None:
        self._most = most_processes
        self._waiting: dict[Callable[[], None], int] = {}  # the longest first

    def note_use(self, end: Callable[[], None], processes: int) -> None:
        self._waiting.pop(end, None)
        while sum(self._waiting.values()) > self._most:
            longest = next(iter(self._waiting))
            del self._waiting[longest]
            longest()
        self._waiting[end] = processes
