"""Decide whose fault an outcome is, by running the same cell on a control."""

import dataclasses
import re
import threading
from collections.abc import Callable

from subclass_lab._location import user_line
from subclass_lab.results import Kind, LabError, Result, Status, is_deliberate, matches
from subclass_lab.runner.cells import Cell, Family, Outcome, Profile
from subclass_lab.runner.executors import Executor

_FAILED = ("wrong", "raised", "crash", "timeout")
_MIXIN = (
    "Inherit `subclass_lab.reducers.ReducibleMixin`, first among the bases: "
    "this cell was run again with it, and passed."
)
_LAYER = "Use `subclass_lab.reducers` in place of the stock function: this cell passes with it."


class Controls:
    """Each control runs a cell at most once, and only when some subject fails that cell."""

    def __init__(self, make_executor: Callable[[Family], Executor]) -> None:
        self._make_executor = make_executor
        self._executors: dict[Family, Executor] = {}
        self._outcomes: dict[tuple[Family, str], Outcome] = {}
        self._lock = threading.Lock()

    def run(self, family: Family, cell: Cell) -> Outcome:
        with self._lock:
            if family not in self._executors:
                self._executors[family] = self._make_executor(family)
                self._executors[family].open()
            if (family, cell.id) not in self._outcomes:
                self._outcomes[family, cell.id] = self._executors[family].run(cell)
            return self._outcomes[family, cell.id]

    def baseline(self, family: Family, cell: Cell) -> Outcome:
        """What torch makes of a cell when no author is involved."""
        # Under the layer, a class's own override may still call back into stock code.
        cell = _with_reducer(cell, "torch")
        outcome = self.run(family, cell)
        if outcome.ending in _FAILED or cell.reducer is None:
            return outcome
        # It may also hand the reducer a plain tensor, where the control does not.
        plain = self.run(Family("plain", (), ()), cell)
        return plain if plain.ending in _FAILED else outcome

    def cancel(self) -> None:
        for executor in list(self._executors.values()):
            executor.cancel()

    def close(self) -> None:
        for executor in self._executors.values():
            executor.close()


def _with_reducer(cell: Cell, reducer: str) -> Cell:
    labels = tuple((name, reducer if name == "reducer" else label) for name, label in cell.labels)
    return dataclasses.replace(cell, labels=labels)


def judge(cell: Cell, executor: Executor, profile: Profile, controls: Controls) -> Result:
    """Run one cell, and give its verdict."""
    try:
        outcome = executor.run(cell)
        if outcome.ending not in (*_FAILED, "refused"):
            status: Status = outcome.ending  # type: ignore[assignment]
            return Result(profile.name, cell.id, cell.area, status, message=outcome.message)
        return _verdict(cell, outcome, executor, profile, controls)
    except LabError as error:
        return Result(profile.name, cell.id, cell.area, "error", message=str(error))


def _verdict(
    cell: Cell, outcome: Outcome, executor: Executor, profile: Profile, controls: Controls
) -> Result:
    status = _status(cell, outcome, profile.family, controls)
    kind: Kind = "raised" if outcome.ending == "refused" else outcome.ending  # type: ignore[assignment]
    location = user_line(outcome.stack, profile.class_files)
    cause = _cause(cell, outcome, location)
    if status == "upstream":  # as the control meets it, which is the same for every subject
        cause = _cause(cell, controls.baseline(profile.family, cell), None)
    result = Result(
        profile.name,
        cell.id,
        cell.area,
        status,
        kind,
        outcome.message,
        outcome.path,
        location,
        cell.rule,
        operator=outcome.operator,
        cause=cause,
    )
    if status == "unsupported":
        return result
    if status == "error":
        message = f"the lab's reducer fails its own control; please report this: {outcome.message}"
        return dataclasses.replace(result, message=message)
    known = next(
        (why for glob, why in profile.expected_failures.items() if matches(glob, cell.id)), None
    )
    return dataclasses.replace(result, fix=_remedy(cell, outcome, status, executor), known=known)


def _status(cell: Cell, outcome: Outcome, family: Family, controls: Controls) -> Status:
    may_refuse = outcome.ending == "raised" and cell.level != "required"
    if outcome.ending == "refused" or (may_refuse and is_deliberate(outcome.message)):
        return "unsupported"
    is_refusal = may_refuse and cell.level == "optional"
    if not cell.of_torch:
        control = controls.baseline(family, cell)
        if control.ending in (("raised",) if is_refusal else _FAILED):
            return "upstream"
        if cell.reducer == "lab" and controls.run(family, cell).ending in _FAILED:
            return "error"
    if is_refusal:
        return "unsupported"
    return "warn" if cell.level == "advisory" and outcome.ending in ("wrong", "raised") else "fail"


def _cause(cell: Cell, outcome: Outcome, location: str | None) -> str:
    if outcome.ending == "wrong":
        return outcome.cause or cell.check
    if outcome.message.startswith("RecursionError"):
        return "recursion"  # the line at which the stack runs out is chance
    # The layer adds the attribute's path to an error that stock torch raises bare.
    text = re.sub(r"^\w+: (.* cannot be (pickled|copied): )?", "", outcome.message)
    text = text.partition(" (in ")[0]  # the program that happened to meet it
    if outcome.ending in ("crash", "timeout"):
        return f"{outcome.ending} at {location or cell.check}"
    return f"{re.sub(r'[0-9]+|[A-Za-z]+Control', 'N', text)[:120]} at {location}"


def _remedy(cell: Cell, outcome: Outcome, status: Status, executor: Executor) -> str:
    advice = (cell.workaround or cell.fix) if status == "upstream" else cell.fix
    advice = advice[:1].upper() + advice[1:]
    # A second crash or hang is only worth its time when the fault is not the class's.
    if cell.reducer != "torch" or (outcome.ending in ("crash", "timeout") and status != "upstream"):
        return advice
    if executor.run(cell, with_mixin=True).ending == "pass":
        return _MIXIN if status == "upstream" else f"{advice} Or {_MIXIN[0].lower()}{_MIXIN[1:]}"
    if status == "upstream" and executor.run(_with_reducer(cell, "lab")).ending == "pass":
        return _LAYER
    return advice
