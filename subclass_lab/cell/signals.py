"""How a check ends when it does not pass."""

import contextlib
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn, Self

from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch.simulated.holes import hole_behind
from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.thrown import Thrown, summarize
from subclass_lab.snapshot import TooLarge
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.outcomes import Outcome, Stack, repeating


class Signal(BaseException):
    """Raised by the lab, never by the subject. No ``except Exception`` on its way swallows it."""


class Skip(Signal):
    """The property does not apply to this subject."""


class Inconclusive(Skip):
    """The property applies, but a right result cannot be told from a wrong one here."""

    fault = Fault.INCONCLUSIVE


class NotRun(Inconclusive):
    """What the cell needs is not there: a library, a device, a newer torch."""

    fault = Fault.NOT_RUN


class TorchFails(Inconclusive):
    """Plain tensors fail a whole workflow, which says something of the machine alone."""

    fault = Fault.TORCH_FAILS


class Repeated(Inconclusive):
    """The cell would only show a broken basic fact again."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(repeating(fault).message)
        self.fault = fault


class LabBug(Signal):
    """A check is itself broken."""


@dataclass(eq=False)
class Violation(Signal):
    """A silently wrong result.

    Attributes:
        path: the part of the instance's state that differs.
        evidence: the difference or ``Thrown`` behind it, which a script turns into an assertion.
        stack: the class's own line, where the check knows it.
    """

    message: str
    cause: Any = None  # a Cause or a Fault
    path: str | None = None
    evidence: object = None
    stack: Stack = ()

    def __post_init__(self) -> None:
        self.cause = Cause(self.cause) if isinstance(self.cause, Fault) else self.cause
        self.path = self.path or None
        frames = traceback.walk_stack(sys._getframe())
        self.lines = tuple(n for f, n in frames if _is_a_checks(f))

    def __str__(self) -> str:
        return self.message


def _is_a_checks(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").split(".")[1:2] == ["checks"]


class Accepted(Violation):
    """The latest operation should have raised, and did not."""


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
    def because(cls, reason: str, error: Exception | None = None) -> Self:
        """``error`` is what the reason explains. A script must raise one of its type."""
        return cls(Thrown(reason, f"{type(error).__name__}: {reason}" if error else reason))


@dataclass
class _Gathering:
    line: str | None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> bool:
        ledger = current_ledger()
        if ledger and self.line and (error is None or isinstance(error, Inconclusive)):
            record(self.line, error)
            return True
        if ledger is None or not isinstance(error, Violation):
            return False
        return ledger.keeps(ledger.outcome_of(error))


@InScripts.LEFT_OUT
def gathered(line: str | None = None) -> _Gathering:
    """A wrong result inside it is kept, and the check goes on after the block.

    With ``line``, the block is recorded under that name, and may be inconclusive too.
    """
    return _Gathering(line)


Attempt = tuple[str, Signal | None]  # a line, and what ended it unless it was compared


@InScripts.LEFT_OUT
def record(line: str, ending: Signal | None) -> None:
    if ledger := current_ledger():
        ledger.record(line, Outcome("pass") if ending is None else ledger.outcome_of(ending))


@InScripts.LEFT_OUT
def settle(attempts: Iterable[Attempt], or_else: str = "it has nothing to try") -> None:
    """Record each. If none was compared, the check ends as the most telling of them did."""
    endings = []
    for line, ending in attempts:
        record(line, ending)
        endings.append(ending)
    if None not in endings:
        raise max(filter(None, endings), key=_how_telling, default=Skip(or_else))


@InScripts.LEFT_OUT
def undoubted(doubts: Mapping[str, Skip | None]) -> list[str]:
    """The lines with no doubt. The others are recorded, and end the check if none is left."""
    for line, doubt in doubts.items():
        if doubt:
            record(line, doubt)
    if all(doubts.values()):
        settle(doubts.items())
    return [line for line, doubt in doubts.items() if not doubt]


def _how_telling(ending: Signal) -> tuple[bool, bool]:
    return isinstance(ending, Raised), isinstance(ending, Inconclusive)


@InScripts.LEFT_OUT
def pass_over(
    thrown: Thrown, program: str | None = None, error: BaseException | None = None
) -> None:
    """Go on after an exception, but record it: as a refusal, or an accident as a problem."""
    if (ledger := current_ledger()) is None:
        return
    raised = Raised(thrown, program)
    outcome = ledger.outcome_of(raised)
    if program:
        ledger.record(program, outcome)
    if outcome.ending == "skip":
        return
    if outcome.ending == "error":
        raise raised from error
    if outcome.manner != "accident":
        ledger.refused.update(filter(None, [thrown.operator or program]))
    elif not ledger.keeps(outcome):
        raise raised from error


@InScripts.LEFT_OUT
def refusal(error: BaseException, program: str | None = None) -> Refused:
    """Record an exception. The result is for raising, if nothing else can be tried."""
    refused = error if isinstance(error, Refused) else Refused.of(error, program)
    pass_over(refused.thrown, program, error)
    return refused


@InScripts.LEFT_OUT
def no_dense_result(error: Exception) -> Skip:
    """For an error that plain tensors gave, which leaves nothing to hold a class to."""
    if hole := hole_behind(error):
        return NotRun(hole)
    return Skip(f"a plain tensor refuses this too ({summarize(error)[:80]})")


@InScripts.LEFT_OUT
def no_dense_workflow(error: Exception) -> Inconclusive:
    """The same for a whole workflow, which plain tensors get through wherever torch works."""
    if hole := hole_behind(error):
        return NotRun(hole)
    return TorchFails(f"{Fault.TORCH_FAILS.value} ({summarize(error)[:200]})")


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
    except TooLarge:
        raise
    except Exception as error:
        raise refusal(error) from error


@script_form_of(refusable)
@contextlib.contextmanager
def _refusable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise refusal(error) from error


@InScripts.LEFT_OUT
def may_refuse() -> contextlib.AbstractContextManager[Any]:
    """Around a question that is asked on the side: the class may raise anything, or take no such
    input, and the answer is then the default. A wrong result and a broken check get through.
    """
    return contextlib.suppress(Exception, Raised, Skip)


@script_form_of(may_refuse)
def _suppressing() -> Any:
    return contextlib.suppress(Exception)  # a script has no signals
