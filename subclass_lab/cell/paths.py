"""Which way a cell takes through the class's own code."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from subclass_lab._script_forms import InScripts
from subclass_lab.vocabulary.profiles import Arcs

# A function, and two of its lines that ran one after the other. As coverage.py has it, the way in
# and out is the negative of its first line.
Arc = tuple[CodeType, int, int]
_wanted: list[tuple[tuple[str, ...], set[Arc]]] = []


def as_data(arcs: set[Arc]) -> Arcs:
    return frozenset((code.co_filename, code.co_firstlineno, *lines) for code, *lines in arcs)  # type: ignore[misc]


@contextlib.contextmanager
def measuring(files: tuple[str, ...], arcs: set[Arc], is_whole: bool) -> Iterator[None]:
    """Around a cell. Tracing slows all Python code, so a long check marks the parts that count."""
    _wanted.append((files, arcs))
    try:
        with noting_arcs(files, arcs) if is_whole else contextlib.nullcontext():
            yield
    finally:
        _wanted.pop()


@InScripts.LEFT_OUT
def for_coverage(counts: bool = True) -> contextlib.AbstractContextManager[None]:
    return noting_arcs(*_wanted[-1]) if counts and _wanted else contextlib.nullcontext()


def add_to_coverage(arcs: Iterable[Arc]) -> None:
    """For a check that has traced a call by itself."""
    for _, wanted in _wanted[-1:]:
        wanted.update(arcs)


@contextlib.contextmanager
def noting_arcs(files: tuple[str, ...], arcs: set[Arc]) -> Iterator[None]:
    """``files`` are prefixes of paths. A tracer that is at work, such as pytest-cov's, goes on."""
    outer = sys.gettrace()

    def following(frame: FrameType, theirs: Any) -> Any:
        code = frame.f_code
        latest = -code.co_firstlineno if frame.f_lineno <= code.co_firstlineno else frame.f_lineno

        def on_event(frame: FrameType, event: str, value: Any) -> Any:
            nonlocal latest, theirs
            if event == "line":
                arcs.add((code, latest, latest := frame.f_lineno))
            elif event == "return":
                arcs.add((code, latest, -code.co_firstlineno))
            if theirs:
                theirs = theirs(frame, event, value) or theirs
            return on_event

        return on_event

    def alone(frame: FrameType, event: str, value: Any) -> Any:
        return following(frame, None) if frame.f_code.co_filename.startswith(files) else None

    def beside_another(frame: FrameType, event: Any, value: Any) -> Any:
        assert outer
        current = sys.gettrace()
        theirs = outer(frame, event, value)
        sys.settrace(current)  # coverage.py's tracer installs itself again when it is called
        return following(frame, theirs) if frame.f_code.co_filename.startswith(files) else theirs

    sys.settrace(beside_another if outer else alone)
    try:
        yield
    finally:
        sys.settrace(outer)
