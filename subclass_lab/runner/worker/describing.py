"""From an exception in a check to an outcome: the evidence, with no word on whose fault it is."""

import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from subclass_lab import snapshot
from subclass_lab._torch import dispatch, lookup, shell
from subclass_lab._torch.accelerators import is_about_mixed_devices
from subclass_lab.cell.location import is_labs, is_users
from subclass_lab.cell.signals import Inconclusive, LabBug, Raised, Refused, Skip, Violation
from subclass_lab.cell.thrown import (
    RaisedAlone,
    Thrown,
    is_raised_by_a_statement,
    stack_of,
    summarize,
)
from subclass_lab.oracle import encodings, tolerance, values
from subclass_lab.oracle.values import Mismatch, mismatch
from subclass_lab.processes.stops import Died, RemoteError, TimedOut, stopped
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.overrides import passes_through
from subclass_lab.subject.traits import zeros_become_nan
from subclass_lab.vocabulary.causes import OF_GEOMETRY, Aspect, Cause, Fault
from subclass_lab.vocabulary.outcomes import Outcome, Symptom, inconclusive, not_run

_TORCH = str(Path(torch.__file__).parent)
_ARITHMETIC = (encodings.__file__, tolerance.__file__, values.__file__)
_OF_AN_ATTRIBUTE = (Aspect.MISSING, Aspect.ADDED, Aspect.VALUE)
_OF_A_VALUE = (*OF_GEOMETRY, Aspect.NON_FINITE, Aspect.UNREADABLE, Aspect.LOST_WRITE)


@dataclass(frozen=True)
class Describer:
    subject: Subject
    class_files: tuple[str, ...]
    is_own_check: bool

    def __call__(self, error: BaseException, program: str) -> Outcome:
        if isinstance(error, RaisedAlone) and error.__cause__:
            alone = self(error.__cause__, program)
            return alone._replace(message=f"{alone.message}; the other ranks went on")
        if isinstance(error, Inconclusive):
            return inconclusive(str(error), error.fault)
        if isinstance(error, snapshot.TooLarge):
            return inconclusive(str(error))
        if isinstance(error, Skip):
            return Outcome("skip", str(error))
        if isinstance(error, Violation):
            return self._of_violation(error, program)
        if isinstance(error, Died | TimedOut):
            return stopped(error, "the other process")
        if isinstance(error, LabBug | RemoteError):
            return Outcome("error", str(error))
        is_unmarked = self.is_own_check and not isinstance(error, Raised)
        if is_unmarked and (own := _in_the_check(error, self.subject.cls)):
            return own
        raised = error if isinstance(error, Raised) else Raised.of(error)
        outcome = self._of_thrown(raised.thrown, raised.message)
        if isinstance(raised, Refused) and outcome.failed and outcome.manner != "accident":
            return outcome._replace(ending="refused")
        return outcome

    def _of_violation(self, error: Violation, program: str) -> Outcome:
        evidence: Any = error.evidence
        thrown = evidence if isinstance(evidence, Thrown) else getattr(evidence, "thrown", None)
        is_of_a_device = thrown and (thrown.hole or is_about_mixed_devices(thrown.summary))
        if thrown and (is_of_a_device or (thrown is evidence and not error.cause)):
            outcome = self._of_thrown(thrown, error.message)
            is_accident = outcome.manner == "accident" or not outcome.failed
            return outcome if is_accident else outcome._replace(manner="forbidden")
        if thrown and thrown is evidence and error.cause.fault is Fault.OWN_CALL:
            raised = self._of_thrown(thrown, error.message)
            return (
                raised._replace(manner="forbidden", cause=error.cause) if raised.failed else raised
            )
        aspect = alike = getattr(evidence, "aspect", None)
        if error.path and aspect in _OF_AN_ATTRIBUTE:
            alike = Aspect.VALUE  # whether it is gone or reset depends on the constructor
        if isinstance(evidence, Mismatch) and aspect in _OF_A_VALUE:
            alike = Aspect.ELEMENTS  # which of these shows depends on how the class is read
        stack = stack_of(error) if self.is_own_check else error.stack
        is_of_zeros = getattr(evidence, "is_nan_for_zeros", False) and zeros_become_nan(
            self.subject
        )
        cause = Cause(Fault.ZERO_SCALE) if is_of_zeros else error.cause
        seen = Outcome("wrong", error.message, cause, error.path, stack, aspect=aspect)
        return seen._replace(symptom=Symptom((*error.lines, program), alike))

    def _of_thrown(self, thrown: Thrown, message: str) -> Outcome:
        stack = thrown.stack
        if stack and lookup.is_gone(thrown.summary, stack[0].file):
            return not_run(f"this torch lacks a private API that it needs: {message}")
        if thrown.hole:
            return not_run(thrown.hole)
        if _is_the_comparisons(thrown, self.class_files):
            if thrown.is_declined:
                return inconclusive(f"torch cannot compare such results ({message})")
            return Outcome("error", f"the comparison raised; please report this: {message}")
        # Without the class's name, torch's error is one cause for every subject.
        gist = thrown.gist.replace(self.subject.cls.__name__, "the class")
        seen = Outcome("raised", message, stack=stack, operator=thrown.operator, gist=gist)
        in_class = any(frame.file.startswith(self.class_files) for frame in stack)
        in_lab = bool(stack) and is_labs(stack[0].file)
        is_stated = self._is_stated(thrown)
        if thrown.is_declined:
            seen = seen._replace(manner="declined")
        elif is_about_mixed_devices(thrown.summary) and not is_stated:
            seen = seen._replace(manner="accident", mixes_devices=True)
        elif thrown.is_slip and in_class:
            is_lacking = thrown.missing and self.subject.fresh.has(f".{thrown.missing}")
            seen = seen._replace(manner="accident", lacks=thrown.missing if is_lacking else None)
        elif thrown.is_slip and in_lab and thrown.exception != "TypeError":  # which C++ raises too
            seen = seen._replace(manner="unclaimed")
        elif is_stated:
            seen = seen._replace(manner="stated")
        elif thrown.twin_runs and self._is_inside_a_handler(thrown):
            seen = seen._replace(manner="accident")
        is_foreign = stack and not in_lab and not stack[0].file.startswith(self.class_files)
        place = (stack[0].file, stack[0].function) if is_foreign else ()
        # Of a half-built instance, each class misses another attribute first.
        symptom = Symptom(place, None, thrown.exception, re.sub("attribute '.*", "", gist))
        return seen._replace(symptom=symptom)

    def _is_stated(self, thrown: Thrown) -> bool:
        """By the class, or by an assertion of torch's that it calls, such as ``torch._check``."""
        files = (f.file for f in thrown.stack if not dispatch.is_an_assertion(f.file, f.function))
        return thrown.is_stated and next(files, "").startswith(self.class_files)

    def _is_inside_a_handler(self, thrown: Thrown) -> bool:
        """And raised by torch or Python: a helper of the user's may refuse for the class."""
        own = [frame for frame in thrown.stack if frame.file.startswith(self.class_files)]
        if not own or (thrown.is_stated and is_users(thrown.stack[0].file)):
            return False
        # A wrapper's __torch_function__ hands the call on, and torch may refuse any wrapper.
        only_hands_on = all("__torch_function__" in frame.function for frame in own)
        return not (only_hands_on and shell.has_dispatch(self.subject.cls))


def _is_the_comparisons(thrown: Thrown, class_files: tuple[str, ...]) -> bool:
    """Whether it arose in the lab's arithmetic on values that it had already read."""
    files = (f.file for f in thrown.stack if is_labs(f.file) or f.file.startswith(class_files))
    return next(files, None) in _ARITHMETIC


def of_ranks_apart(first: Any, others: list[Any], program: str) -> Outcome | None:
    """For a cell that held on rank 0's values. The other ranks may differ by rounding."""
    for rank, other in enumerate(others, 1):
        if problem := mismatch(other, first):
            message = f"rank {rank} reads another value than rank 0: {problem}"
            message += f" (in {program})" * bool(program)
            return Outcome("wrong", message, Cause(Fault.RANKS_APART))
    return None


def _in_the_check(error: BaseException, cls: type) -> Outcome | None:
    """A failed assertion or a bug in a user's check. None if the class or torch raised."""
    stack = stack_of(error)
    if passes_through(cls, stack):
        return None
    if isinstance(error, AssertionError):
        said = summarize(error).partition(": ")[2]
        return Outcome("wrong", said or "the assertion does not hold", stack=stack)
    in_torch = any(Path(frame.file).is_relative_to(_TORCH) for frame in stack)
    # Torch's C++ code and pickle leave no frame of their own.
    from_c = isinstance(error, RuntimeError | pickle.PickleError) or Thrown.of(error).is_declined
    if in_torch or (from_c and not is_raised_by_a_statement(error)):
        return None
    return Outcome("error", f"the check itself raised {summarize(error)}", stack=stack)
