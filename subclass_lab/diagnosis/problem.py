"""One problem of a cell, and the reruns that a rule can ask for. Each happens at most once."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from subclass_lab.cell.location import function_of
from subclass_lab.diagnosis import advice
from subclass_lab.results import STATUSES
from subclass_lab.vocabulary.causes import BASIC_FACTS, PROTOCOLS, Aspect, Cause, Fault
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.outcomes import FaultyCall, Frame, Outcome, Stack, repeating
from subclass_lab.vocabulary.profiles import MIRRORS_BITS, Family, Profile
from subclass_lab.vocabulary.roles import ROLES
from subclass_lab.vocabulary.workflows import is_in_a_workflow

_REFERENCES = {
    "wrapper": "ForwardingTensor",
    "traceable wrapper": "ForwardingTensor",
    "__torch_function__": "AnnotatedTensor",
    "Parameter": "Parameter",
}
_CARRY_STATE = ("__getstate__", "__setstate__")
_OF_THE_SYSTEM = ("OSError", "PermissionError", "MemoryError")
# The check has seen the mistake itself, so tracing it would add nothing.
_SETTLED = {
    *(Fault.STALE, Fault.LEAK, Fault.IMPRECISE, Fault.MISREPORTS, Fault.NAMES_LOST),
    *(Fault.WRITES_ARE_LOST, Fault.HOOKS_BYPASSED, Fault.FLATTENING, Fault.SHARES_STATE),
    *(Fault.LEFT_BEHIND, Fault.MOVE_CHANGES, Fault.MISPLACES, Fault.SMALL_STEPS_LOST),
    *(Fault.MOVES_THE_ORIGINAL, Fault.NOT_PINNED, Fault.ROWS_DEPEND, Fault.CUSTOM_OPERATOR),
    *(Fault.INCONSISTENT, Fault.ZERO_SCALE, Fault.DEFAULT_DTYPE),
}


Rows = Sequence[tuple[Any, Any]]


class Rules(NamedTuple):
    sign: Rows
    status: Rows
    cause: Rows
    fix: Rows


class Witness(NamedTuple):
    """A control, and the problem that it shows in a cell."""

    family: Family
    cell: Cell
    outcome: Outcome


class Reruns(NamedTuple):
    """What the runner lends to a diagnosis.

    Attributes:
        subject: runs a cell, with ``ReducibleMixin`` if the second argument is true.
        control: runs a cell on the control or the reference of a family.
        trace: calls a method of ``tracing.Tracer`` on this cell. None if that stops the worker.
        roles: gives the subject's.
    """

    subject: Callable[[Cell, bool], Outcome]
    control: Callable[[Family, Cell], Outcome]
    trace: Callable[..., Any]
    roles: Callable[[], Sequence[str]] = lambda: ROLES


@dataclasses.dataclass
class Problem:
    """``seen`` is the problem as the worker saw it, and ``outcome`` that of its whole cell."""

    rules: Rules
    reruns: Reruns
    profile: Profile
    cell: Cell
    outcome: Outcome
    seen: Outcome

    def answer(self, rows: Rows) -> Any:
        answer = next(answer for applies, answer in rows if applies is True or applies(self))
        return answer(self) if callable(answer) else answer

    @cached_property
    def sign(self) -> Cause:
        return self.answer(self.rules.sign)

    @cached_property
    def ruling(self) -> str:
        return self.answer(self.rules.status)

    @property
    def status(self) -> str:
        return self.ruling if self.ruling in STATUSES else "error"

    @cached_property
    def explained(self) -> Outcome:
        """With its cause and its line. It ends as "skip" if this cell is not the one to show it."""
        if self.status == "error":
            message = f"{self.ruling}; please report this: {self.seen.message}"
            return self.seen._replace(message=message, cause=None)
        found = self.answer(self.rules.cause)
        return self.because(found) if isinstance(found, Cause) else found

    @property
    def cause(self) -> Cause:
        return self.explained.cause or self.sign

    def because(self, cause: Cause, **changes: Any) -> Outcome:
        return self.seen._replace(cause=cause, **changes)

    def repeats(self, fault: Fault) -> Outcome | None:
        """Only one check reports each basic fact, but a scenario keeps what it has seen."""
        is_elsewhere = BASIC_FACTS.get(fault, self.cell.check) != self.cell.check
        is_its_own = self.cell.source or self.cell.conduct.is_scenario
        return repeating(fault) if is_elsewhere and not is_its_own else None

    @property
    def is_the_classes(self) -> bool:
        return self.status in ("fail", "warn")

    @property
    def is_torchs(self) -> bool:
        return self.status == "upstream"

    @property
    def may_refuse(self) -> bool:
        return self.seen.ending == "raised" and self.cell.level != "required"

    @property
    def is_declined(self) -> bool:
        return self.may_refuse and self.seen.manner == "declined"

    @property
    def is_ruled_out(self) -> bool:
        return self.seen.manner == "forbidden"

    @property
    def own_frames(self) -> Stack:
        return tuple(f for f in self.seen.stack if f.file.startswith(self.profile.class_files))

    @property
    def is_raised_by_the_class(self) -> bool:
        return bool(self.own_frames) and self.own_frames[0] == self.seen.stack[0]

    @property
    def function(self) -> str:
        """The innermost of the class's own on the stack."""
        return function_of(self.own_frames[0]) if self.own_frames else ""

    @property
    def usual_fix(self) -> str | None:
        return advice.fix_for(self.cause, self.cell, self.profile.has_dispatch, self.seen.aspect)

    # Reruns of the class under a tracer

    def trace(self, question: str, *args: Any) -> Any:
        is_traceable = self.seen.failed and not self.seen.has_stopped
        return self.reruns.trace(question, *args) if is_traceable else None

    @cached_property
    def methods(self) -> Stack:
        """The class's own copy, pickle and other protocol methods that had run by then."""
        by_problem = self.trace("methods") or [()]
        return by_problem[min(self.seen.number, len(by_problem) - 1)]

    @property
    def method_names(self) -> list[str]:
        """The likeliest cause first. A crash or a hang leaves only its stack."""
        names = (frame.function for frame in self.methods or self.own_frames)
        return list(dict.fromkeys(n for n in names if n in (*self.cell.methods, *PROTOCOLS)))

    @property
    def drops_its_keywords(self) -> bool:
        is_traced = not (self.cell.conduct.compiles or self.cell.ranks)
        return is_traced and self.trace("drops_its_keywords", self.seen)

    @property
    def cuts_the_graph(self) -> bool:
        is_traced = self.cell.conduct.needs_the_graph and self.seen.ending == "wrong"
        return is_traced and self.trace("cuts_the_graph")

    @property
    def _is_open(self) -> bool:
        is_wrong = self.seen.ending == "wrong" and self.sign.fault not in _SETTLED
        return is_wrong and not self.cell.conduct.compiles

    @cached_property
    def faulty_call(self) -> FaultyCall | None:
        problem = self.seen
        if self.cell.ranks:  # it cannot be traced, but the lines that it relies on can
            is_bare = self.sign.fault is Fault.CHECK and problem.ending == "wrong"
            is_torchs = problem.ending == "raised" and not problem.manner
            is_torchs = is_torchs and not self.cell.conduct.is_scenario  # its module may be why
            return self.trace("faulty_call_relied_on") if is_bare or is_torchs else None
        is_about_values = not problem.path or problem.symptom.aspect is Aspect.ELEMENTS
        # An earlier operator may have put one of the tensors on the wrong device.
        is_misplaced = problem.mixes_devices and not self.cell.conduct.compiles
        is_traced = is_misplaced or (self._is_open and is_about_values)
        return self.trace("faulty_call", problem) if is_traced else None

    @cached_property
    def redefinition(self) -> tuple[str, bool] | None:
        is_own_call = self.seen.call and self.seen.call.is_its_own
        is_traced = self.profile.may_redefine and self.is_the_classes and not is_own_call
        return self.trace("redefinition_behind", self.seen) if is_traced else None

    @property
    def faulty_override(self) -> Frame | None:
        is_traced = not self.cell.ranks and (self._is_open or self.sign.fault is Fault.MOVE_CHANGES)
        refused = self.outcome.refused
        return self.trace("faulty_override", self.seen, refused) if is_traced else None

    # Reruns on other classes

    @property
    def control_flags(self) -> tuple[tuple[str, bool], ...]:
        """How the control must follow the class in this cell."""
        return (self.cell.conduct.compiles and self.trace("flags_for_compiling")) or ()

    def shown_by(self, family: Family, cell: Cell) -> Witness | None:
        alike = filter(self.seen.is_like, self.reruns.control(family, cell).problems)
        return next((Witness(family, cell, theirs) for theirs in alike), None)

    @cached_property
    def witness(self) -> Witness | None:
        """A control that shows the problem too. It always runs with stock torch's reducer."""
        cell, family = self.cell, self.profile.family
        if not cell.has_control:
            return None
        stock, trials = cell.with_label("reducer", "torch"), []
        if not self._does_the_work_itself():
            following = family._replace(flags=family.flags + self.control_flags)
            trials = [(following, stock), (family, stock)]
            if cell.conduct.easier and self.seen.ending == "raised":
                trials.append((family, stock.with_label(*cell.conduct.easier)))
        if cell.reducer:  # an override may do just what plain tensors do, or hand torch one
            plain = "plain Parameter" if family.name == "Parameter" else "plain"
            trials.append((Family(plain, (), ()), stock))
        found = next(filter(None, (self.shown_by(*trial) for trial in trials)), None)
        if found and cell.reducer == "lab":  # only where the layer made no difference
            is_alike = any(map(self.seen.is_like, self.reruns.subject(stock, False).problems))
            return found if is_alike else None
        return found

    @property
    def stops_plain_tensors(self) -> bool:
        """They get through these cells wherever torch works, so the machine is then the cause."""
        cell = self.cell
        needs_the_machine = cell.ranks or cell.conduct.compiles or is_in_a_workflow(cell.id)
        needs_the_machine = needs_the_machine or self.seen.symptom.exception in _OF_THE_SYSTEM
        may_be = needs_the_machine and self.seen.ending != "wrong" and not cell.source
        return bool(may_be and self.shown_by(Family("plain", (), ()), cell))

    @property
    def needs_float64(self) -> bool:
        """The device has none, and plain tensors meet the same error in this cell."""
        if self.profile.has_float64 or self.seen.symptom.exception != "TypeError":
            return False
        plain = self.reruns.control(Family("plain", (), ()), self.cell)
        return any(one.message == self.seen.message for one in (plain, *plain.others))

    @property
    def is_the_layers(self) -> bool:
        may_be = self.cell.has_control and self.cell.reducer == "lab" and not self.methods
        return may_be and self.shown_by(self.profile.family, self.cell) is not None

    def _does_the_work_itself(self) -> bool:
        """If so, torch's way of doing it cannot be why."""
        is_in_state = self.seen.path and self.seen.symptom.aspect is Aspect.VALUE
        return any(
            name in self.cell.methods
            or (is_in_state if name in _CARRY_STATE else name in self.profile.replaced)
            for name in self.method_names
        )

    @property
    def lacks_only_the_bits(self) -> bool:
        """Whether a wrapper's control passes once it mirrors the bits of its inner tensor."""
        if not (self.witness and self.cell.conduct.meets_lazy_bits):
            return False
        family, cell, _ = self.witness
        if not family.name.endswith("wrapper") or MIRRORS_BITS in family.flags:
            return False
        mirroring = family._replace(flags=(*family.flags, MIRRORS_BITS))
        return self.reruns.control(mirroring, cell).ending == "pass"

    def passes_with(self, reducer: str, has_mixin: bool = False) -> bool:
        """Whether a cell that fails with stock torch's reducer passes in this other way."""
        other = self.cell.with_label("reducer", reducer)
        is_stock = self.cell.reducer == "torch"
        return is_stock and self.reruns.subject(other, has_mixin).ending == "pass"

    @property
    def passes_with_the_mixin(self) -> bool:
        return self.passes_with("torch", has_mixin=True)

    def passes_on(self, base: str) -> bool:
        reference = Family(base, (), (), is_reference=True)
        return self.reruns.control(reference, self.cell).ending == "pass"

    @property
    def is_avoidable(self) -> bool:
        """For a fault of torch, whether the class's author can get around it."""
        if self.lacks_only_the_bits or self.passes_with_the_mixin:
            return True
        reference = _REFERENCES.get(self.profile.family.name)
        return reference is not None and self.passes_on(reference)

    @property
    def is_a_trap_to_mend(self) -> bool:
        """Silently wrong in a workflow, where the method to override is known and does help."""
        is_met = (
            self.seen.ending == "wrong" and self.cell.methods and is_in_a_workflow(self.cell.id)
        )
        reference = _REFERENCES.get(self.profile.family.name)
        return bool(is_met and reference and self.passes_on(reference))

    @property
    def base(self) -> str | None:
        """The one that fits the class, if a class on it passes the cell."""
        base, is_mendable = self.profile.base, self.is_the_classes or self.is_avoidable
        helps = base and is_mendable and self.cell.source is None and self.passes_on(base)
        return base if helps else None
