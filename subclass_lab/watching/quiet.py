"""The class's code runs on copies during a comparison. Its own thread is hushed, and no other."""

import contextlib
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np


class _Hushed:
    """A stream that drops what one thread writes."""

    def __init__(self, stream: Any) -> None:
        self.stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def speak_up() -> None:
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), _Hushed):
            setattr(sys, name, stream.stream)


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Python's and NumPy's streams are put back only if no other thread can have drawn."""
    is_alone = len(sys._current_frames()) == 1
    states = (random.getstate(), np.random.get_state()) if is_alone else None
    sys.stdout, sys.stderr = (stream and _Hushed(stream) for stream in (sys.stdout, sys.stderr))
    try:
        yield
    finally:
        speak_up()
        if states:
            random.setstate(states[0])
            np.random.set_state(states[1])


class _OfThisThread:
    """Stands for the pattern of a warning filter."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, text: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """``catch_warnings`` would make Python show the program's own warnings over again."""
    silence: Any = "ignore", _OfThisThread(), Warning, None, 0
    filters: Any = warnings.filters
    filters.insert(0, silence)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(silence)
