"""The one rule for whose fault a problem is: whether a control shows the same one."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from subclass_lab._causes import PROTOCOLS, Aspect
from subclass_lab._control_flags import MIRRORS_BITS
from subclass_lab._outcomes import Outcome
from subclass_lab.fuzz.program import Program
from subclass_lab.runner.cells import Cell, Family, Profile
from subclass_lab.runner.executors import Executor

Trial = Cell | Program
_REFERENCES = {
    "wrapper": "ForwardingTensor",
    "traceable wrapper": "ForwardingTensor",
    "__torch_function__": "AnnotatedTensor",
    "Parameter": "Parameter",
}
_CARRY_STATE = ("__getstate__", "__setstate__")


class Witness(NamedTuple):
    """A control, and the problem that it shows in a trial."""

    family: Family
    trial: Any
    outcome: Outcome


class Controls:
    """Each control runs a trial at most once, and only when some subject fails it."""

    def __init__(self, make_executor: Callable[[Family, bool], Executor]) -> None:
        self._make_executor = make_executor
        self._executors: dict[tuple[Family, bool], Executor] = {}
        self._outcomes: dict[tuple[Family, Trial], Outcome] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def executor(self, family: Family, trial: Trial) -> Iterator[Executor]:
        key = family, isinstance(trial, Cell) and trial.is_local
        with self._lock:
            if key not in self._executors:
                self._executors[key] = self._make_executor(*key)
                self._executors[key].open()
            yield self._executors[key]

    def run(self, family: Family, trial: Trial) -> Outcome:
        with self.executor(family, trial) as executor:
            if (family, trial) not in self._outcomes:
                ran = executor.run(trial) if isinstance(trial, Cell) else executor.replay(trial)
                self._outcomes[family, trial] = ran
        return self._outcomes[family, trial]

    def showing(self, family: Family, trial: Trial, problem: Outcome) -> Witness | None:
        alike = [theirs for theirs in self.run(family, trial).problems if problem.is_like(theirs)]
        return Witness(family, trial, alike[0]) if alike else None

    def share(self, family: Family, program: Program, problem: Outcome) -> bool:
        return self.showing(family, program, problem) is not None

    def witness(self, profile: Profile, cell: Cell, problem: Outcome) -> Witness | None:
        """A control that shows the problem too, where no override of the class's own can be why.

        A cell with the reducer layer is compared with stock torch's.
        """
        family, stock = profile.family, with_label(cell, "reducer", "torch")
        families = dict.fromkeys(
            [family._replace(flags=family.flags + problem.control_flags), family]
        )
        trials = [] if _answers_for(profile, cell, problem) else [(f, stock) for f in families]
        if cell.reducer:
            # An override may do just what plain tensors do, or hand torch a plain tensor.
            plain = "plain Parameter" if family.name == "Parameter" else "plain"
            # An unusual input may stop the control before it gets to an error that any input has.
            if trials and problem.ending == "raised" and cell.check.endswith(".unusual-input"):
                trials.append((family, with_label(stock, "form", "resized")))
            trials.append((Family(plain, (), ()), stock))
        return next(filter(None, (self.showing(*trial, problem) for trial in trials)), None)

    def lacks_only_the_bits(self, witness: Witness) -> bool:
        """Whether a wrapper's control passes once it mirrors the bits of its inner tensor."""
        family, cell = witness.family, witness.trial
        is_wrapper = family.name.endswith("wrapper") and MIRRORS_BITS not in family.flags
        if not is_wrapper or cell.area not in ("metadata", "ops"):
            return False
        mirroring = family._replace(flags=(*family.flags, MIRRORS_BITS))
        return self.run(mirroring, cell).ending == "pass"

    def is_avoidable(self, family: Family, cell: Cell) -> bool:
        """Whether a well-written class of the family passes the cell."""
        return family.name != "plain" and self.passes(_REFERENCES[family.name], cell)

    def passes(self, reference: str, cell: Cell) -> bool:
        return self.run(Family(reference, (), (), is_reference=True), cell).ending == "pass"


def with_label(cell: Cell, parameter: str, label: str) -> Cell:
    if cell.source:
        return cell
    labels = tuple((name, label if name == parameter else old) for name, old in cell.labels)
    return dataclasses.replace(cell, labels=labels)


def own_methods(profile: Profile, cell: Cell, problem: Outcome) -> list[str]:
    """The class's protocol methods that led to the problem, the likeliest cause first."""
    # A crash or a hang leaves only its stack.
    inside = [frame for frame in problem.stack if frame.file.startswith(profile.class_files)]
    names = (frame.function for frame in problem.methods or inside)
    return list(dict.fromkeys(name for name in names if name in (*cell.methods, *PROTOCOLS)))


def _answers_for(profile: Profile, cell: Cell, problem: Outcome) -> bool:
    """Whether the class does the work itself, so that torch's way of doing it cannot be why."""
    is_in_state = problem.path and problem.symptom.aspect is Aspect.VALUE
    return any(
        name in cell.methods or (is_in_state if name in _CARRY_STATE else name in profile.replaced)
        for name in own_methods(profile, cell, problem)
    )
