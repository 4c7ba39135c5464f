"""How a check ends when it does not pass."""

import contextlib
import re
import traceback
from collections.abc import Iterator

from subclass_lab._process import Frame, Stack
from subclass_lab.snapshot import TooLarge


class Signal(Exception):
    """Raised by the lab, never by the subject."""


class Skip(Signal):
    """The property does not apply to this subject."""


class LabBug(Signal):
    """A check is itself broken."""


class Violation(Signal):
    """A silently wrong result. Violations with one ``cause`` are one finding."""

    def __init__(self, message: str, cause: str | None = None, path: str | None = None) -> None:
        super().__init__(message, cause, path)
        self.message, self.cause, self.path = message, cause, path

    def __str__(self) -> str:
        return self.message


class Accepted(Violation):
    """The latest operation should have raised, and did not."""


class Raised(Signal):
    """An exception from the subject or from torch, as data that can cross processes."""

    def __init__(self, message: str, stack: Stack) -> None:
        super().__init__(message, stack)
        self.message, self.stack = message, stack

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        stack = tuple(Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)
        return cls(summarize(error), stack)


class Refused(Raised):
    """The subject raised in an operation that it need not support."""

    operator: str | None = None  # the ATen operator that it lacks, where that is known


def summarize(error: BaseException) -> str:
    """One line, the same in every run."""
    if isinstance(error, RecursionError):
        return "RecursionError: it recurses without end"  # the text varies with the stack's depth
    try:
        text = str(error)
    except Exception:
        text = "(its message cannot be printed)"
    text = re.sub(r"\x1b\[[0-9;]*m| at 0x[0-9a-fA-F]+", "", text)
    text = " ".join(text.rpartition("WeightsUnpickler error:")[2].split())
    text = text if len(text) <= 400 else f"{text[:397]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def expect(holds: object, message: str, cause: str | None = None) -> None:
    if not holds:
        raise Violation(message, cause)


@contextlib.contextmanager
def refusable() -> Iterator[None]:
    """Marks the steps of a required check that only set the scene."""
    try:
        yield
    except (Signal, TooLarge):
        raise
    except Exception as error:
        raise Refused.of(error) from error
