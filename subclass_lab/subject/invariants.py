"""What must hold of every instance: the info's ``invariant``, or the class's ``validate``."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subclass_lab.cell.folder import in_an_empty_folder
from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.signals import Violation, gathered, may_refuse
from subclass_lab.cell.thrown import Thrown, described
from subclass_lab.results import LabError
from subclass_lab.subject.inference import LARGEST_INTEGER, is_inexact, takes_one_argument
from subclass_lab.subject.instances import Subject, is_ignored, probing
from subclass_lab.subject.replicas import replica
from subclass_lab.vocabulary.causes import Cause, Fault

VALIDATE = "validate"


def give_an_invariant(subject: Subject) -> None:
    """From then on, each instance that a cell reads is held to it."""
    info, method = subject.info, inspect.getattr_static(subject.cls, VALIDATE, None)
    is_usable = inspect.isfunction(method) and takes_one_argument(method)
    invariant = info.invariant or (method if is_usable and not is_ignored(info, VALIDATE) else None)
    if invariant is None:
        return
    for configured in subject.configurations:
        error = error_of(invariant, configured.make())
        if error and info.invariant:
            raise LabError(
                f"the invariant of {info.name} fails on a new instance: {described(error)}"
            )
        if error:
            subject.notes.append(f"its {VALIDATE} fails on a new instance, so it is not used")
            return
    subject.notes += [f"its {VALIDATE} is taken for an invariant"] * (not info.invariant)
    for configured in subject.configurations:
        configured.invariant = invariant
        configured.on_reading = functools.partial(_hold, configured)


def is_met(verdict: Any, instance: Any) -> bool:
    """Only a truth value can say no: an invariant may also return None, or the instance."""
    is_of_bools = str(getattr(verdict, "dtype", "")).endswith("bool") and verdict is not instance
    return bool(verdict.all()) if is_of_bools else verdict is not False


def error_of(invariant: Callable[[Any], object], instance: Tensor) -> Exception | None:
    """On a copy, since it may fill a cache."""
    with probing(), in_an_empty_folder():
        with may_refuse():
            instance = replica(instance)
        try:
            is_false = not is_met(invariant(instance), instance)
        except Exception as error:
            return error
    return AssertionError("its invariant is False") if is_false else None


def inconsistency_of(subject: Subject, instance: Any) -> Thrown | None:
    invariant = subject.invariant
    if not (invariant and isinstance(instance, subject.cls)) or instance.is_meta:
        return None
    error = error_of(invariant, instance)
    return Thrown.of(error) if error and _can_be_consistent(invariant, subject, instance) else None


def _hold(subject: Subject, instance: Tensor) -> None:
    ledger = current_ledger()
    if ledger and not ledger.asks_the_invariant and (thrown := inconsistency_of(subject, instance)):
        after = f", in a test of `{ledger.program}`" * bool(ledger.program)
        with gathered():
            cause = Cause(Fault.INCONSISTENT)
            raise Violation(f"an instance is inconsistent{after}: {thrown}", cause, None, thrown)


def _can_be_consistent(invariant: Any, subject: Subject, instance: Tensor) -> bool:
    """A negative index is no fault of the subtraction that gave it, as the factory shows."""
    with may_refuse(), probing():
        if subject.info.from_dense and not subject.is_live:
            value = subject.read(instance)
            if not (is_inexact(value) or value.dtype is torch.bool):
                # Integers may be indices, and a kernel writes wherever a wild one points.
                usual = subject.read(subject.make())
                if (value < min(int(usual.min()), 0)).any():
                    return False
                value = value.clamp(max=max(int(usual.max()), LARGEST_INTEGER))
            return error_of(invariant, subject.recipe.build(value)) is None
        return True
    return False
