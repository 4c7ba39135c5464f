"""How a cell or a fuzzed program ended, before anyone is blamed. Plain data, with no torch."""

from typing import Literal, NamedTuple

from subclass_lab._causes import Cause, Fault
from subclass_lab._process import Died, Stack, TimedOut


class Outcome(NamedTuple):
    ending: Literal["pass", "skip", "wrong", "raised", "refused", "crash", "timeout", "error"]
    message: str = ""
    cause: Cause | None = None
    path: str | None = None
    stack: Stack = ()
    operator: str | None = None
    is_deliberate: bool = False  # the exception says that the operation is not implemented
    step: int | None = None  # in a fuzzed program, the number of steps up to the failure

    @property
    def failed(self) -> bool:
        return self.ending in ("wrong", "raised", "crash", "timeout")


def stopped(stop: Died | TimedOut, process: str = "the process") -> Outcome:
    if isinstance(stop, Died):
        return Outcome("crash", f"{process} {stop.how}", Cause(Fault.CRASHES), stack=stop.stack)
    message = f"{process} did not finish within {stop.seconds:g} s"
    return Outcome("timeout", message, Cause(Fault.HANGS), stack=stop.stack)
