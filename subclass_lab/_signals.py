"""How a check ends when it does not pass."""

import contextlib
import dis
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from subclass_lab import _ledger
from subclass_lab._areas import SIMULATED
from subclass_lab._causes import Cause, Fault
from subclass_lab._location import at_user_line
from subclass_lab._process import Frame, Stack
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab._torch.simulated.holes import hole_behind
from subclass_lab.snapshot import TooLarge

# What code runs into, as opposed to what it raises on purpose. Torch's kernels raise RuntimeError.
_SLIPS = (
    *(AttributeError, NameError, LookupError, TypeError, ValueError),
    *(ArithmeticError, ImportError, RecursionError, StopIteration),
)
_CHECKS = f"{__package__}.checks"


class Signal(Exception):
    """Raised by the lab, never by the subject."""


class Skip(Signal):
    """The property does not apply to this subject."""


class NotRun(Skip):
    """The property applies, but cannot be tried here, so its workflows are untried."""


class Repeated(Skip):
    """The cell would only show a broken basic fact again."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault


class RaisedAlone(BaseException):
    """Only this rank raised. Were the check to go on, it would meet the others' collectives."""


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
        frames = traceback.walk_stack(sys._getframe())
        self.lines = tuple(n for f, n in frames if _CHECKS in f.f_globals.get("__name__", ""))

    def __str__(self) -> str:
        return self.message


class Accepted(Violation):
    """The latest operation should have raised, and did not."""


@dataclass(frozen=True)
class Thrown:
    """An exception, as data that can cross processes.

    Attributes:
        gist: the type and text of its cause, without numbers or modules; equal when it recurs.
        operator: the ATen operator or torch function that a handler was called for.
        is_slip: no ``raise``, ``assert`` or table of operators accounts for it.
        is_stated: a ``raise`` or an ``assert`` raised it, and no kernel.
        missing: the attribute that an instance turned out to lack.
        hole: what the simulated device lacks, if that is why.
    """

    summary: str
    gist: str
    stack: Stack = field(default=(), compare=False)
    operator: str | None = field(default=None, compare=False)
    is_slip: bool = field(default=False, compare=False)
    is_stated: bool = field(default=False, compare=False)
    missing: str | None = field(default=None, compare=False)
    hole: str | None = field(default=None, compare=False)

    @classmethod
    @InScripts.LEFT_OUT
    def of(cls, error: BaseException) -> "Thrown":
        ledger = _ledger.current()
        if ledger and ledger.others_raise_too and not ledger.others_raise_too():
            raise RaisedAlone from error
        root = error.__cause__ or error  # the reducer layer adds a path to torch's bare error
        gist = re.sub(r"\d+", "N", re.sub(r"[\w.]+\.(?=[A-Z])", "", summarize(root)))
        operator = dispatch.operator_that_raised(error)
        lacks = isinstance(error, AttributeError) and _is_of_a_subclass(error.obj)
        details = (
            stack_of(error),
            operator,
            _slips(error, operator),
            is_raised_by_a_statement(error),
        )
        missing, hole = getattr(error, "name", None) if lacks else None, hole_behind(error)
        return cls(summarize(error), gist[:120], *details, missing, hole)

    @property
    def exception(self) -> str:
        return self.gist.partition(":")[0]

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


def _is_of_a_subclass(obj: object) -> bool:
    return isinstance(obj, Tensor) and type(obj) not in (Tensor, Parameter)


def _slips(error: BaseException, operator: str | None) -> bool:
    # Python refuses to copy a lock or a handle with a TypeError.
    if not isinstance(error, _SLIPS) or str(error.args[:1]).startswith('("cannot pickle'):
        return False
    if is_raised_by_a_statement(error):
        return traceback_entries(error)[-1].tb_frame.f_code.co_name == "__getattr__"
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    names_the_operator = isinstance(key, str) and key.replace("::", ".") in (operator or "")
    names_a_device = isinstance(key, torch.device) or (isinstance(key, str) and key == SIMULATED)
    return not (callable(key) or names_the_operator or names_a_device)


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


class _Gathering:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        ledger = _ledger.current()
        if ledger is None or not isinstance(error, Violation):
            return False
        return ledger.keeps(ledger.outcome_of(error))


@InScripts.LEFT_OUT
def gathered() -> _Gathering:
    """A wrong result inside it is kept, and the check goes on after the block."""
    return _Gathering()


@InScripts.LEFT_OUT
def pass_over(thrown: Thrown, program: str | None = None, error: Exception | None = None) -> None:
    """Go on after an exception, but record it: as a refusal, or an accident as a problem."""
    if (ledger := _ledger.current()) is None:
        return
    raised = Raised(thrown, program)
    outcome = ledger.outcome_of(raised)
    if outcome.ending == "skip":
        return
    if outcome.manner != "accident":
        ledger.refused.update(filter(None, [thrown.operator or program]))
    elif not ledger.keeps(outcome):
        raise raised from error


@InScripts.LEFT_OUT
def refusal(error: Exception, program: str | None = None) -> Refused:
    """Record an exception. The result is for raising, if nothing else can be tried."""
    refused = error if isinstance(error, Refused) else Refused.of(error, program)
    pass_over(refused.thrown, program, error)
    return refused


def expect(holds: object, message: str, cause: Cause | Fault | None = None) -> None:
    """Fail the cell as a wrong result, unless ``holds`` is true."""
    if not holds:
        with gathered():
            raise Violation(message, cause)


def skip(reason: str) -> NoReturn:
    """End the cell as skipped: the property does not apply to this subject."""
    raise Skip(reason)


def expect_none(problem: object, what: str, cause: Cause | Fault | None = None) -> None:
    """Fail the cell if a comparison found a problem, or a program that must run raised."""
    if problem:
        with gathered():
            raise Violation(f"{what}: {problem}", cause, evidence=problem)


@contextlib.contextmanager
def refusable() -> Iterator[None]:
    """Marks the steps of a required check that only set the scene."""
    try:
        yield
    except (Signal, TooLarge):
        raise
    except Exception as error:
        raise refusal(error) from error
