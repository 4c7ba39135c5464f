"""The ways in which a call to a worker gives no answer."""

from subclass_lab.results import LabError
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.outcomes import Outcome, Stack


class Died(Exception):
    process = "the process"

    def __init__(self, how: str, stack: Stack) -> None:
        super().__init__(how, stack)
        self.how, self.stack = how, stack


class Outgrew(Died):
    """It was stopped for the memory that it took."""


class TimedOut(Exception):
    process = "the process"

    def __init__(self, seconds: float, stack: Stack) -> None:
        super().__init__(seconds, stack)
        self.seconds, self.stack = seconds, stack


class RemoteError(Exception):
    """The hosted object raised; the message is its traceback."""


NO_ANSWER = Died, TimedOut, RemoteError, LabError  # the last if no new worker can be started


def stopped(stop: Died | TimedOut, process: str | None = None) -> Outcome:
    process = process or stop.process
    if isinstance(stop, Died):
        cause = Cause(Fault.OUTGROWS) if isinstance(stop, Outgrew) else None
        return Outcome("crash", f"{process} {stop.how}", cause, stack=stop.stack)
    message = f"{process} did not finish within {stop.seconds:g} s"
    return Outcome("timeout", message, stack=stop.stack)
