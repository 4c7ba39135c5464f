"""How a check ends when it does not pass."""

import contextlib
import dis
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NoReturn, Self

from subclass_lab._causes import Cause, Fault
from subclass_lab._location import at_user_line
from subclass_lab._process import Frame, Stack
from subclass_lab._script_forms import InScripts
from subclass_lab.snapshot import TooLarge


class Signal(Exception):
    """Raised by the lab, never by the subject."""


class Skip(Signal):
    """The property does not apply to this subject."""


class LabBug(Signal):
    """A check is itself broken."""


@dataclass(eq=False)
class Violation(Signal):
    """A silently wrong result.

    Attributes:
        path: the part of the instance's state that differs.
        evidence: the difference or ``Thrown`` behind it, which a script turns into an assertion.
    """

    message: str
    cause: Any = None  # a Cause or a Fault
    path: str | None = None
    evidence: object = None

    def __post_init__(self) -> None:
        self.cause = Cause(self.cause) if isinstance(self.cause, Fault) else self.cause
        self.path = self.path or None

    def __str__(self) -> str:
        return self.message


class Accepted(Violation):
    """The latest operation should have raised, and did not."""


@dataclass(frozen=True)
class Thrown:
    """An exception, as data that can cross processes.

    Attributes:
        gist: the type and text of its cause, without numbers or modules; equal when it recurs.
    """

    summary: str
    gist: str
    stack: Stack = field(default=(), compare=False)

    @classmethod
    @InScripts.LEFT_OUT
    def of(cls, error: BaseException) -> "Thrown":
        root = error.__cause__ or error  # the reducer layer adds a path to torch's bare error
        gist = re.sub(r"\d+", "N", re.sub(r"[\w.]+\.(?=[A-Z])", "", summarize(root)))
        return cls(summarize(error), gist[:120], stack_of(error))

    def __str__(self) -> str:
        return self.summary

    @property
    def is_deliberate(self) -> bool:
        """Whether it says that the operation is not implemented."""
        phrases = r"NotImplemented|no implementation found|not( yet)? (implement|support)"
        return bool(re.search(phrases, self.summary))


class Raised(Signal):
    """The subject or torch raised, while running ``program`` if that is given."""

    def __init__(self, thrown: Thrown, program: str | None = None) -> None:
        super().__init__(thrown, program)
        self.thrown, self.stack = thrown, thrown.stack
        self.message = f"{thrown} (in {program})" if program else str(thrown)

    @classmethod
    @InScripts.LEFT_OUT
    def of(cls, error: BaseException, program: str | None = None) -> Self:
        raised = cls(Thrown.of(error), program)
        raised.__cause__ = error  # where --pdb stops
        return raised


class Refused(Raised):
    """The subject raised in an operation that it need not support."""

    operator: str | None = None  # the ATen operator that it lacks, where that is known

    @classmethod
    def because(cls, reason: str) -> Self:
        return cls(Thrown(reason, reason))


def traceback_entries(error: BaseException) -> list[TracebackType]:
    entries = [error.__traceback__]
    while entries[-1]:
        entries.append(entries[-1].tb_next)
    return list(filter(None, entries))


def stack_of(error: BaseException) -> Stack:
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return tuple(Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)


def is_raised_by_a_statement(error: BaseException) -> bool:
    """Whether a ``raise`` or an ``assert`` in Python code raised it."""
    codes = [entry.tb_frame.f_code.co_code[entry.tb_lasti] for entry in traceback_entries(error)]
    return codes[-1:] == [dis.opmap["RAISE_VARARGS"]]


def described(error: BaseException) -> str:
    """For an error that ends the run: its summary, and the user's line."""
    return summarize(error) + at_user_line(stack_of(error))


@InScripts.LEFT_OUT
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


def expect(holds: object, message: str, cause: Cause | Fault | None = None) -> None:
    """Fail the cell as a wrong result, unless ``holds`` is true."""
    if not holds:
        raise Violation(message, cause)


def skip(reason: str) -> NoReturn:
    """End the cell as skipped: the property does not apply to this subject."""
    raise Skip(reason)


def expect_none(problem: object, what: str, cause: Cause | Fault | None = None) -> None:
    """Fail the cell if a comparison found a problem."""
    if problem:
        raise Violation(f"{what}: {problem}", cause, evidence=problem)


@contextlib.contextmanager
def refusable() -> Iterator[None]:
    """Marks the steps of a required check that only set the scene."""
    try:
        yield
    except (Signal, TooLarge):
        raise
    except Exception as error:
        raise Refused.of(error) from error
