"""From the exception that ended a check to an outcome."""

import pickle
from pathlib import Path

import torch

from subclass_lab import _signals, snapshot
from subclass_lab._causes import Cause, Fault
from subclass_lab._outcomes import Outcome, stopped
from subclass_lab._process import Died, RemoteError, TimedOut
from subclass_lab._signals import LabBug, Raised, Refused, Skip, Thrown, Violation, stack_of
from subclass_lab._torch import lookup
from subclass_lab.runner.worker.profiling import passes_through

_TORCH = Path(torch.__file__).parent


def outcome_of(error: BaseException, cls: type, is_own_check: bool) -> Outcome:
    if isinstance(error, Skip | snapshot.TooLarge):
        return Outcome("skip", str(error))
    if isinstance(error, Violation):
        stack = stack_of(error) if is_own_check else ()
        return Outcome("wrong", error.message, error.cause, error.path, stack)
    if isinstance(error, Died | TimedOut):
        return stopped(error, "the other process")
    if isinstance(error, LabBug | RemoteError):
        return Outcome("error", str(error))
    if is_own_check and not isinstance(error, Raised) and (own := _in_the_check(error, cls)):
        return own
    raised = error if isinstance(error, Raised) else Raised.of(error)
    thrown = raised.thrown
    if thrown.stack and lookup.is_gone(thrown.summary, thrown.stack[0].file):
        return Outcome("skip", f"this torch lacks a private API that it needs: {raised.message}")
    # Without the class's name, torch's error is one cause for every subject.
    cause = Cause(Fault.RAISES, thrown.gist.replace(cls.__name__, "the class"))
    if thrown.summary.startswith(RecursionError.__name__):
        cause = Cause(Fault.RECURSES)
    if isinstance(raised, Refused):
        return Outcome("refused", raised.message, cause, None, thrown.stack, raised.operator)
    return Outcome("raised", raised.message, cause, None, thrown.stack, None, thrown.is_deliberate)


def _in_the_check(error: BaseException, cls: type) -> Outcome | None:
    """A failed assertion or a bug in a user's check. None if the class or torch raised."""
    stack = stack_of(error)
    if passes_through(cls, stack):
        return None
    if isinstance(error, AssertionError):
        said = _signals.summarize(error).partition(": ")[2]
        return Outcome("wrong", said or "the assertion does not hold", stack=stack)
    in_torch = any(Path(frame.file).is_relative_to(_TORCH) for frame in stack)
    # Torch's C++ code and pickle leave no frame of their own.
    from_c = isinstance(error, RuntimeError | pickle.PickleError) or Thrown.of(error).is_deliberate
    if in_torch or (from_c and not _signals.is_raised_by_a_statement(error)):
        return None
    return Outcome("error", f"the check itself raised {_signals.summarize(error)}", stack=stack)
