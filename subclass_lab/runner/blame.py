"""The one rule for whose fault an outcome is: run the same cell or program on a control."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from subclass_lab._causes import Cause, Fault
from subclass_lab._location import user_line
from subclass_lab._outcomes import Outcome
from subclass_lab.fuzz.program import Program
from subclass_lab.results import FINDINGS, Result, Status
from subclass_lab.runner.cells import Cell, Family, Profile
from subclass_lab.runner.executors import Executor

Trial = Cell | Program

_MIXIN = (
    "Inherit `subclass_lab.reducers.ReducibleMixin`, first among the bases: "
    "this cell was run again with it, and passed."
)
_LAYER = "Use `subclass_lab.reducers` in place of the stock function: this cell passes with it."


class Witness(NamedTuple):
    """A control, and what it made of a trial."""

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

    def run(self, family: Family, trial: Trial) -> Witness:
        with self.executor(family, trial) as executor:
            if (family, trial) not in self._outcomes:
                ran = executor.run(trial) if isinstance(trial, Cell) else executor.replay(trial)
                self._outcomes[family, trial] = ran
        return Witness(family, trial, self._outcomes[family, trial])

    def witness(self, family: Family, trial: Trial) -> Witness:
        """What torch makes of a trial when no author is involved."""
        if not isinstance(trial, Cell) or trial.reducer is None:
            return self.run(family, trial)
        # Under the layer, a class's own override may still call back into stock code.
        stock = self.run(family, _with_reducer(trial, "torch"))
        if stock.outcome.failed:
            return stock
        # It may also hand the reducer a plain tensor, where the control does not.
        plain = self.run(Family("plain", (), ()), stock.trial)
        return plain if plain.outcome.failed else stock

    def share(
        self, family: Family, trial: Trial, outcome: Outcome, is_refusal: bool = False
    ) -> bool:
        """Whether the control fails too, at the same step. Only an exception excuses a refusal."""
        theirs = self.witness(family, trial).outcome
        is_alike = theirs.ending == "raised" if is_refusal else theirs.failed
        return is_alike and theirs.step == outcome.step


def _with_reducer(cell: Cell, reducer: str) -> Cell:
    labels = tuple((name, reducer if name == "reducer" else label) for name, label in cell.labels)
    return dataclasses.replace(cell, labels=labels)


def result_of(profile: Profile, cell_id: str, status: Any, outcome: Outcome, **more: Any) -> Result:
    kind: Any = outcome.ending if outcome.failed else {"refused": "raised"}.get(outcome.ending)
    area, location = cell_id.partition(".")[0], user_line(outcome.stack, profile.class_files)
    seen = kind, outcome.message, outcome.path, location
    return Result(profile.name, cell_id, area, status, *seen, operator=outcome.operator, **more)


def judge(cell: Cell, executor: Executor, profile: Profile, controls: Controls) -> Result:
    """Run one cell, and give its verdict."""
    outcome = executor.run(cell)
    if outcome.ending in ("pass", "skip", "error"):
        return result_of(profile, cell.id, outcome.ending, outcome)
    status = _status(cell, outcome, profile.family, controls)
    cause = _cause(cell, outcome, user_line(outcome.stack, profile.class_files))
    if status == "upstream":  # as the control meets it, which is the same for every subject
        cause = _cause(cell, controls.witness(profile.family, cell).outcome, None)
    if status == "error":
        message = f"the lab's reducer fails its own control; please report this: {outcome.message}"
        outcome = outcome._replace(message=message)
    fix = _remedy(cell, outcome, status, executor) if status in FINDINGS else None
    return result_of(profile, cell.id, status, outcome, rule=cell.rule, cause=str(cause), fix=fix)


def _status(cell: Cell, outcome: Outcome, family: Family, controls: Controls) -> Status:
    may_refuse = outcome.ending == "raised" and cell.level != "required"
    if outcome.ending == "refused" or (may_refuse and outcome.is_deliberate):
        return "unsupported"
    is_refusal = may_refuse and cell.level == "optional"
    if cell.has_control:
        if controls.share(family, cell, outcome, is_refusal):
            return "upstream"
        if cell.reducer == "lab" and controls.run(family, cell).outcome.failed:
            return "error"
    if is_refusal:
        return "unsupported"
    return "warn" if cell.level == "advisory" and outcome.ending in ("wrong", "raised") else "fail"


def _cause(cell: Cell, outcome: Outcome, location: str | None) -> Cause:
    cause = outcome.cause or Cause(Fault.CHECK, cell.check)
    if cause.fault is Fault.RAISES:
        return cause._replace(where=location or "")
    if cause.fault in (Fault.CRASHES, Fault.HANGS):
        return cause._replace(where=location or cell.check)
    return cause


def _remedy(cell: Cell, outcome: Outcome, status: Status, executor: Executor) -> str | None:
    advice = (cell.workaround or cell.fix) if status == "upstream" else cell.fix
    advice = advice[:1].upper() + advice[1:]
    # Trying the mixin would crash or hang again, which is slow, unless torch is the cause.
    if cell.reducer != "torch" or (outcome.ending in ("crash", "timeout") and status != "upstream"):
        return advice or None
    if executor.run(cell, with_mixin=True).ending == "pass":
        return _MIXIN if status == "upstream" else f"{advice} Or {_MIXIN[0].lower()}{_MIXIN[1:]}"
    if status == "upstream" and executor.run(_with_reducer(cell, "lab")).ending == "pass":
        return _LAYER
    return advice
