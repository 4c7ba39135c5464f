"""Trace a wrong result back to the first operator that goes wrong.

One lost ``add_`` spoils a hundred composite operators and gradients. This makes them one finding.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab import _ledger, snapshot
from subclass_lab._causes import Aspect, Fault
from subclass_lab._process import Frame
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch, randomness
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import Disagreement, Operand, disagreements, twin_of
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import lost_write_cause

# Their results depend on memory, and not on values alone.
_UNCOMPARABLE = ("empty", "storage", "__get__", "__set__", ".backward", "grad")
_ONLY_IN_SHAPE = ("strided", "resize")
_OF_SHAPE = (Aspect.SHAPE, Aspect.MISREPORTED, Aspect.UNREADABLE, Aspect.LOST_WRITE)


class Culprit(NamedTuple):
    """``fault`` is None if only this operator's own code can be at fault.

    Attributes:
        ran: the lines of the class's code that handled the call.
    """

    operator: str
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
        self._entangled: list[tuple[Tensor, Tensor, str]] = []  # operand, result, operator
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
            with contextlib.suppress(Exception):
                bystanders = self._entangled_with(written)
                reference = _reference(subject, func, args, kwargs)
        start = len(self._trail)
        result = run(args, kwargs)
        ran, name = self._trail[start:], dispatch.name_of_operator(func)
        with contextlib.suppress(Exception):
            culprit = self._write_into_a_copy(func, args, kwargs, result)
            found = reference and self._compare(*reference, result)
            is_blind = any(word in name for word in _ONLY_IN_SHAPE)
            if reference and found and (not is_blind or found.problem.aspect in _OF_SHAPE):
                culprit = self._culprit(name, found, reference[0])._replace(ran=ran)
                if culprit.is_write and is_aten and not written and not culprit.fault:
                    culprit = Culprit(name, "changes its operand", ran=ran)
            for tensor, value, origin in bystanders:
                if not identical(subject.read(tensor), value):
                    culprit = Culprit(origin, "shares its operand's memory", Fault.RESULTS_SHARE)
            if culprit:
                self._found[_stretch()] = culprit
            elif any(isinstance(t, subject.cls) for t in written):
                self._unchecked[_stretch()] = Culprit(
                    name, "made the latest write", None, True, ran
                )
            elif is_aten and not (written or func.is_view or "view" in name):
                self._note_sharing(tensors, result, name)
        return result

    def _note_sharing(self, operands: list[Tensor], results: Any, operator: str) -> None:
        for operand, result in itertools.product(operands, dispatch.tensors_in(results)):
            if isinstance(operand, self._subject.cls) and snapshot.shared_memory(operand, result):
                self._entangled.append((operand, result, operator))

    def _entangled_with(self, written: list[Tensor]) -> list[tuple[Tensor, Tensor, str]]:
        """Each tensor that this write must leave alone but may reach, with its value."""
        return [
            (other, self._subject.read(other), operator)
            for *pair, operator in self._entangled
            for one, other in (pair, pair[::-1])
            if any(one is t for t in written) and not any(other is t for t in written)
        ]

    def _compare(
        self, operands: dict[str, Operand], expected: Any, got: Any
    ) -> Disagreement | None:
        terms: list[Any] = [operand.before for operand in operands.values()]
        is_operand = any(expected is operand.twin for operand in operands.values())
        if is_operand or not _holds_values(expected):
            got = expected = None
        terms += dispatch.tensors_in(expected)
        found = disagreements(self._subject, operands, got, expected, Computation(terms))
        return next((one for one in found if one.problem.aspect is not Aspect.PRECISION), None)

    def _culprit(self, name: str, found: Disagreement, operands: dict[str, Operand]) -> Culprit:
        aspect, written = found.problem.aspect, operands.get(found.operand or "")
        if written is None and aspect is Aspect.MISREPORTED:
            return Culprit(name, "returns a wrong shape or dtype", Fault.WRONG_SHAPES)
        if written is None:
            return Culprit(name, "returns a wrong result")
        lost = lost_write_cause(self._subject) if aspect is Aspect.LOST_WRITE else None
        if written.ours.shape != written.twin.shape:
            return Culprit(name, "keeps the old outer shape", lost or Fault.IN_PLACE_VIEW, True)
        if aspect is Aspect.LOST_WRITE:
            return Culprit(name, "loses its write", lost, True)
        is_ours = isinstance(written.ours, self._subject.cls)
        return Culprit(
            name, "writes a wrong value", None if is_ours else Fault.WRITES_INTO_PLAIN, True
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
                copied = Culprit(str(func), "returns a copy", Fault.VIEWS_ARE_COPIES)
                self._copies.append((view, origin or copied))
        return None


@InScripts.LEFT_OUT
def is_a_copy(view: Tensor, base: Tensor) -> bool:
    """Whether the largest tensor inside the view has memory of its own. Scales may be shared."""
    memory = snapshot.tensors_with_memory(view)
    largest = max(memory, key=lambda path: memory[path].numel(), default=None)
    return largest is not None and largest not in snapshot.shared_memory(base, view)


def _stretch() -> object:
    ledger = _ledger.current()
    return ledger and (ledger.program, len(ledger.problems))


def _holds_values(result: Any) -> bool:
    leaves = dispatch.tree_leaves(result)
    return bool(leaves) and all(isinstance(leaf, Tensor | float | bool) for leaf in leaves)


def _reference(
    subject: Subject, func: Any, args: Any, kwargs: Any
) -> tuple[dict[str, Operand], Any] | None:
    """The operands after the call on plain twins, and its result."""
    name = dispatch.name_of_operator(func)
    if any(word in name for word in _UNCOMPARABLE) or ".is_" in name:
        return None
    before = {id(t): (t, twin_of(subject, t)) for t in dispatch.tensors_in((args, kwargs))}
    operands = {str(key): Operand(t, twin.clone(), twin) for key, (t, twin) in before.items()}
    plain = dispatch.tree_map_only(Tensor, lambda t: operands[str(id(t))].twin, (args, kwargs))
    if any(isinstance(leaf, torch.Generator) for leaf in dispatch.tree_leaves(plain)):
        return None
    with randomness.restoring():
        state = randomness.state()
        expected = func(*plain[0], **plain[1])
        is_random = state != randomness.state()
    return None if is_random else (operands, expected)
