"""Trace a wrong result back to the first ATen operator that goes wrong.

One lost ``add_`` spoils a hundred composite operators and gradients. This makes them one finding.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._causes import Aspect, Cause, Fault
from subclass_lab._torch import dispatch
from subclass_lab.oracle.twins import Operand, disagreements, twin_of
from subclass_lab.oracle.values import Mismatch
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import lost_write_cause, require_dense_twin


class Culprit(NamedTuple):
    operator: str
    symptom: str
    cause: Cause


class _Found(BaseException):
    """Stops the check, past any ``except Exception``."""


class _Auditor(dispatch.Recorder):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject = subject
        self.culprit: Culprit | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, reference = kwargs or {}, None
        tensors = dispatch.tensors_in((args, kwargs))
        if _is_comparable(func) and any(isinstance(t, self._subject.cls) for t in tensors):
            with contextlib.suppress(Exception):
                before = {id(tensor): twin_of(self._subject, tensor) for tensor in tensors}
                after = {key: twin.clone() for key, twin in before.items()}
                plain = dispatch.tree_map_only(Tensor, lambda t: after[id(t)], (args, kwargs))
                reference = before, after, func(*plain[0], **plain[1])
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if reference and not self.culprit:
            with contextlib.suppress(Exception):
                written = dispatch.written_arguments(func, args, kwargs)
                before, after, expected = reference
                operands = {
                    str(index): Operand(tensor, after[id(tensor)], before[id(tensor)])
                    for index, tensor in enumerate(written)
                }
                results = (None, None) if written else (result, expected)
                for name, problem, _ in disagreements(self._subject, operands, *results):
                    self.culprit = self._culprit(func, problem, operands.get(name or ""))
                    break
            if self.culprit:
                raise _Found
        return result

    def _culprit(self, func: Any, problem: Mismatch, written: Operand | None) -> Culprit:
        wrong = Cause(Fault.WRONG_OPERATOR, func.overloadpacket.__name__.rstrip("_"))
        if written is None and problem.aspect in (Aspect.SHAPE, Aspect.MISREPORTED):
            # A fault of the wrapping, which every operator shares.
            return Culprit(str(func), "returns a wrong shape or dtype", Cause(Fault.WRONG_SHAPES))
        if written is None:
            return Culprit(str(func), "returns a wrong result", wrong)
        if written.ours.shape != written.twin.shape:
            return Culprit(str(func), "keeps the old outer shape", Cause(Fault.IN_PLACE_VIEW))
        if problem.aspect is Aspect.LOST_WRITE:
            fault = lost_write_cause(self._subject)
            return Culprit(str(func), "loses its write", Cause(fault) if fault else wrong)
        is_ours = isinstance(written.ours, self._subject.cls)
        cause = wrong if is_ours else Cause(Fault.WRITES_INTO_PLAIN)
        return Culprit(str(func), "writes a wrong value", cause)


def _is_comparable(func: Any) -> bool:
    name = func.overloadpacket.__name__
    depends_on_memory = "empty" in name or "strided" in name
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return not (depends_on_memory or is_random or dispatch.is_query(func))


def first_faulty_operator(subject: Subject, run_check: Callable[[], object]) -> Culprit | None:
    """Run a failing check again, comparing each operator on instances with its dense twin."""
    auditor = _Auditor(subject)
    with contextlib.suppress(Exception, _Found), auditor:
        require_dense_twin(subject)
        run_check()
    return auditor.culprit
