"""How a cell or a fuzzed program ended, before anyone is blamed. Plain data, with no torch."""

from typing import Literal, NamedTuple

from subclass_lab._causes import BASIC_FACTS, Aspect, Cause, Fault
from subclass_lab._process import Died, Stack, TimedOut


class Symptom(NamedTuple):
    """What a problem is, with all that is particular to the class left out.

    Attributes:
        place: for a wrong result, the lines of the check and the program under way; for an
            exception, the function of torch or Python that raised it.
        exception, gist: its type, and its text without names and numbers.
    """

    place: tuple[object, ...] = ()
    aspect: Aspect | None = None
    exception: str = ""
    gist: str = ""


class Outcome(NamedTuple):
    """One problem, with the cell's later ones in ``others``; or else how the cell ended.

    Attributes:
        manner: of an exception. "declined" says that the operation is not implemented, "stated" is
            any other that the class raises itself, "accident" one that its code ran into,
            "forbidden" one that the check rules out, and "unclaimed" one that the check ran into.
        number: its position among the cell's problems.
        refused: the operators that the class refused on the way.
        methods: the class's own copy, pickle and other protocol methods that had run by then.
        control_flags: how the control must follow the class in this cell.
        step: in a fuzzed program, the number of steps up to the failure.
    """

    ending: Literal["pass", "skip", "wrong", "raised", "refused", "crash", "timeout", "error"]
    message: str = ""
    cause: Cause | None = None
    path: str | None = None
    stack: Stack = ()
    operator: str | None = None
    manner: Literal["declined", "stated", "accident", "forbidden", "unclaimed"] | None = None
    symptom: Symptom = Symptom()
    number: int = 0
    others: tuple["Outcome", ...] = ()
    refused: tuple[str, ...] = ()
    methods: Stack = ()
    control_flags: tuple[tuple[str, bool], ...] = ()
    step: int | None = None

    @property
    def failed(self) -> bool:
        return self.ending in ("wrong", "raised", "crash", "timeout")

    @property
    def problems(self) -> tuple["Outcome", ...]:
        return (self, *self.others) if self.failed else ()

    def is_like(self, other: "Outcome") -> bool:
        """Whether two problems, of two classes, are of one kind and in one aspect."""
        ours, theirs = self.symptom, other.symptom
        if (self.ending, self.step) != (other.ending, other.step):
            return False
        if not ours.exception:
            return ours == theirs
        is_same_place = bool(ours.place) and ours.place == theirs.place
        return ours.exception == theirs.exception and (is_same_place or ours.gist == theirs.gist)


def stopped(stop: Died | TimedOut, process: str | None = None) -> Outcome:
    process = process or stop.process
    if isinstance(stop, Died):
        return Outcome("crash", f"{process} {stop.how}", Cause(Fault.CRASHES), stack=stop.stack)
    message = f"{process} did not finish within {stop.seconds:g} s"
    return Outcome("timeout", message, Cause(Fault.HANGS), stack=stop.stack)


def not_run(reason: str) -> Outcome:
    """For a cell that applies to its subject, and so leaves its workflows untried."""
    return Outcome("skip", reason, Cause(Fault.NOT_RUN))


def repeating(fault: Fault) -> Outcome:
    """For a cell that would only show a broken basic fact again."""
    return Outcome("skip", f"{fault.value}; see {BASIC_FACTS[fault]}", Cause(fault))
