"""Trace a wrong result back to the first operator that goes wrong.

One lost ``add_`` spoils a hundred composite operators and gradients. This makes them one finding.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import dispatch, randomness
from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.oracle.calls import flaw_in, of_an_operator, on_twins
from subclass_lab.oracle.operators import traits_of
from subclass_lab.oracle.twins import Flaw, Operand, twin_of
from subclass_lab.snapshot.sharing import is_a_copy
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import lost_write_cause
from subclass_lab.vocabulary.causes import Aspect, Fault
from subclass_lab.vocabulary.outcomes import Frame


class Culprit(NamedTuple):
    """``fault`` is None if only this operator's own code can be at fault.

    Attributes:
        ran: the lines of the class's code that handled the call.
    """

    func: Any
    symptom: str
    fault: Fault | None = None
    is_write: bool = False
    ran: Sequence[Frame] = ()


class Auditor:
    """Compares each call on an instance with its dense twin. ``trail`` grows as the class runs.

    ``culprit`` is the first that went wrong since the check's latest program or problem.
    """

    def __init__(self, subject: Subject, trail: list[Frame]) -> None:
        self._subject, self._trail = subject, trail
        self._found: dict[object, Culprit] = {}
        self._copies: list[tuple[Tensor, Culprit]] = []  # results that should have been views
        self._entangled: list[tuple[Tensor, Tensor, Any]] = []  # operand, result, operator
        self._unchecked: dict[object, Culprit] = {}

    @property
    def culprit(self) -> Culprit | None:
        return self._found.get(_stretch())

    @property
    def latest_write(self) -> Culprit | None:
        """For where no call is seen to go wrong: a random one, for one, has no twin."""
        return self._unchecked.get(_stretch())

    @property
    def has_seen_a_copied_view(self) -> bool:
        return bool(self._copies)

    def on_call(self, func: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        subject, tensors = self._subject, dispatch.tensors_in((args, kwargs))
        if self.culprit:
            return run(args, kwargs)
        reference, bystanders = None, []
        is_aten = hasattr(func, "is_view")
        written = dispatch.written_arguments(func, args, kwargs) if is_aten else []
        if any(isinstance(t, subject.cls) for t in tensors):
            with may_refuse():
                bystanders = self._entangled_with(written)
                reference = reference_for(subject, func, args, kwargs)
        start = len(self._trail)
        result = run(args, kwargs)
        ran = self._trail[start:]
        with may_refuse():
            culprit = self._write_into_a_copy(func, args, kwargs, result)
            if reference and (flaw := self._flaw_in(func, reference[0], result, reference[1])):
                culprit = self._culprit(func, flaw, reference[0])._replace(ran=ran)
                if culprit.is_write and is_aten and not written and not culprit.fault:
                    culprit = Culprit(func, "changes its operand", ran=ran)
            for tensor, value, origin in bystanders:
                if not identical(subject.read(tensor), value):
                    culprit = Culprit(origin, "shares its operand's memory", Fault.RESULTS_SHARE)
            if culprit:
                self._found[_stretch()] = culprit
            elif any(isinstance(t, subject.cls) for t in written):
                latest = Culprit(func, "made the latest write", None, True, ran)
                self._unchecked[_stretch()] = latest
            elif is_aten and not (written or traits_of(func).may_alias):
                self._note_sharing(tensors, result, func)
        return result

    def _note_sharing(self, operands: list[Tensor], results: Any, operator: Any) -> None:
        for operand, result in itertools.product(operands, dispatch.tensors_in(results)):
            if isinstance(operand, self._subject.cls) and snapshot.shared_memory(operand, result):
                self._entangled.append((operand, result, operator))

    def _entangled_with(self, written: list[Tensor]) -> list[tuple[Tensor, Tensor, Any]]:
        """Each tensor that this write must leave alone but may reach, with its value."""
        return [
            (other, self._subject.read(other), operator)
            for *pair, operator in self._entangled
            for one, other in (pair, pair[::-1])
            if any(one is t for t in written) and not any(other is t for t in written)
        ]

    def _flaw_in(self, func: Any, operands: dict[int, Operand], got: Any, due: Any) -> Flaw | None:
        with contextlib.suppress(Skip):
            flaw = flaw_in(self._subject, of_an_operator(func, operands, got, due))
            return None if flaw and flaw.is_mild else flaw
        return None

    def _culprit(self, func: Any, flaw: Flaw, operands: dict[int, Operand]) -> Culprit:
        aspect, written = flaw.problem.aspect, operands.get(flaw.operand)
        if written is None and aspect is Aspect.MISREPORTED:
            return Culprit(func, "returns a wrong shape or dtype", Fault.WRONG_SHAPES)
        if written is None and aspect is Aspect.UNREADABLE:
            return Culprit(func, "returns an instance that cannot be read")
        if written is None:
            return Culprit(func, "returns a wrong result")
        lost = lost_write_cause(self._subject) if aspect is Aspect.LOST_WRITE else None
        if written.ours.shape != written.twin.shape:
            return Culprit(func, "keeps the old outer shape", lost or Fault.IN_PLACE_VIEW, True)
        if aspect is Aspect.LOST_WRITE:
            return Culprit(func, "loses its write", lost, True)
        is_ours = isinstance(written.ours, self._subject.cls)
        return Culprit(
            func, "writes a wrong value", None if is_ours else Fault.WRITES_INTO_PLAIN, True
        )

    def _write_into_a_copy(self, func: Any, args: Any, kwargs: Any, result: Any) -> Culprit | None:
        """A view that is a copy does no harm until someone writes to it."""
        if not hasattr(func, "is_view"):
            return None
        sources = args[:1] if func.is_view else dispatch.written_arguments(func, args, kwargs)
        origin = next((why for t, why in self._copies if any(t is one for one in sources)), None)
        if not func.is_view:
            return origin
        for view in dispatch.tensors_in(result):
            is_copy = isinstance(args[0], self._subject.cls) and is_a_copy(view, args[0])
            if origin or is_copy:
                copied = Culprit(func, "returns a copy", Fault.VIEWS_ARE_COPIES)
                self._copies.append((view, origin or copied))
        return None


def _stretch() -> object:
    ledger = current_ledger()
    return ledger and (ledger.program, len(ledger.problems))


def reference_for(
    subject: Subject, func: Any, args: Any, kwargs: Any
) -> tuple[dict[int, Operand], Any] | None:
    """The operands after the call on plain twins, and its result."""
    if not traits_of(func).computes or traits_of(func).why_not:
        return None
    before = {id(t): (t, twin_of(subject, t)) for t in dispatch.tensors_in((args, kwargs))}
    operands = {key: Operand(t, twin.clone(), twin) for key, (t, twin) in before.items()}
    plain = dispatch.map_tensors(lambda t: operands[id(t)].twin, (args, kwargs))
    with randomness.restoring():  # another library's operator may draw without saying so
        return operands, on_twins(lambda _: func(*plain[0], **plain[1]), [])
