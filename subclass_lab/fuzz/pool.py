"""Runs each step twice: on the subject's instances, and on plain twins of the same value."""

import functools
import io
from typing import Any, Literal

import torch
from torch import Tensor

from subclass_lab import reducers
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip
from subclass_lab.fuzz import agreement
from subclass_lab.fuzz.program import Program, Step
from subclass_lab.oracle.programs import PROGRAM_GLOBALS
from subclass_lab.oracle.twins import twin_of
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import is_keyed

_LARGEST = 200.0  # beyond it, rounding would hide a wrong result or pass for one
_MOST_ELEMENTS = 8  # times those of an instance
# Whether these copy or alias depends on strides, which a class may choose for itself.
_BY_STRIDES = (".reshape(", ".contiguous(")


_compiled = functools.lru_cache(maxsize=8192)(compile)


def reloaded(obj: Any) -> Any:
    stream = io.BytesIO()
    torch.save(obj, stream)
    stream.seek(0)
    return torch.load(stream, weights_only=False)


def names_for(subject: Subject) -> dict[str, Any]:
    """What a step may refer to, beside its variables."""
    ours = {"reducers": reducers, "reloaded": reloaded}
    return {**PROGRAM_GLOBALS, **ours, "use": subject.info.use}


class Pool:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._names = subject, names_for(subject)
        self.program: Program = ()
        self._start_over()

    def _start_over(self) -> None:
        """A step that broke off may have left a trace, so the steps before it run again."""
        subject = self._subject
        self.ours = {"x": subject.make(), "y": subject.make(variant=1), "p": subject.plain()}
        self.twins = {name: twin_of(subject, tensor) for name, tensor in self.ours.items()}
        for step in self.program:
            self._execute(step, self.twins)
            self._execute(step, self.ours)
            if subject.rounding_error(subject.dtype):
                agreement.follow_rounding(subject, self.ours, self.twins)
        agreement.follow_rounding(subject, self.ours, self.twins)

    def _execute(self, step: Step, variables: dict[str, Any]) -> None:
        exec(_compiled(step.code, __file__, "exec"), self._names, variables)

    def take(self, step: Step) -> Literal["ran", "refused", "invalid"]:
        """An invalid step is one that means nothing definite for plain tensors. Raises Diverged."""
        if not self._is_defined(step):
            return "invalid"
        subject, before = self._subject, agreement.note(self._subject, step, self.ours, self.twins)
        try:
            self._execute(step, self.twins)
            is_valid = self._is_comparable(step)
        except Exception:
            is_valid = False
        if not is_valid:
            self.twins.pop(step.new, None)
            if not step.target:
                self._start_over()
            return "invalid"
        try:
            self._execute(step, self.ours)
            agreement.compare(subject, step, self.ours, self.twins, before)
        except agreement.Diverged:
            self.program += (step,)
            raise
        except (Exception, Skip):
            self._start_over()
            return "refused"
        self.program += (step,)
        return "ran"

    def _is_defined(self, step: Step) -> bool:
        subject, twins = self._subject, [self.twins[name] for name in step.operands]
        if is_keyed(subject) and "[" in step.template:
            return False
        if any(part in step.template for part in _BY_STRIDES):
            return agreement.same_strides(self.ours[step.a], twins[0])
        if step.family == "requires_grad":
            is_plain = type(self.ours[step.a]) is Tensor
            return subject.trains or (is_plain and subject.autograd == "frozen")
        if step.target or step.family == "backward":
            return True
        if not subject.info.views and (step.family == "indexing" or "detach" in step.template):
            return False
        # A write whose source overlaps its target depends on the order of the elements.
        return len(twins) == 1 or not dispatch.share_storage(*twins)

    def _is_comparable(self, step: Step) -> bool:
        subject, twins = self._subject, self.twins
        if step.target:
            result, others = twins[step.new], [twins[name] for name in self.ours]
            if type(result) is not Tensor or any(result is other for other in others):
                return False  # a class need not return the very same object
            if step.mode and step.family == "view" and result.requires_grad:
                return False  # a plain view made without grad mode says so wrongly
            if not 0 < result.numel() <= _MOST_ELEMENTS * twins["x"].numel():
                return False
            if not subject.info.views and dispatch.share_storage(result, twins[step.a]):
                return False
        instances = (name for name, tensor in self.ours.items() if type(tensor) is not Tensor)
        if not subject.trains and any(twins[name].requires_grad for name in instances):
            return False
        # Asking raises if a write has spoilt a view that was made without autograd.
        leaves = [twin for twin in twins.values() if twin.is_leaf]
        changed = [twins[step.target or step.a]]
        if step.family == "backward":
            changed += [leaf.grad for leaf in leaves if leaf.grad is not None]
        return all(agreement.size_of(tensor) <= _LARGEST for tensor in changed)  # NaN is not
