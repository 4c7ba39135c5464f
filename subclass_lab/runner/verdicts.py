"""From all the problems that a cell gathered to one result."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

from subclass_lab._causes import BASIC_FACTS, GATHER_HOOKS, OF_THE_HOOKS, PROTOCOLS, Cause, Fault
from subclass_lab._control_flags import BREAKS_GRAPHS
from subclass_lab._location import function_of, is_labs, user_frame, user_line, within_its_package
from subclass_lab._outcomes import Outcome, repeating
from subclass_lab._process import Died, RemoteError, TimedOut
from subclass_lab.results import LabError, Result, Status
from subclass_lab.runner import advice
from subclass_lab.runner.blame import Controls, Witness, own_methods, with_label
from subclass_lab.runner.cells import Cell, Profile
from subclass_lab.runner.executors import Executor

_STOPS = ("crash", "timeout")
_WHY_SKIPPED = BASIC_FACTS | {Fault.NOT_RUN: Fault.NOT_RUN.value}
_MOST_EXPLAINED = 3  # of a cell's problems, in search of one that repeats no basic fact
# What a protocol method of the class's own accounts for, if one ran.
_OF_ROUND_TRIPS = {
    *(Fault.CHECK, Fault.RAISES, Fault.RECURSES, Fault.ROUND_TRIP_LOSES, Fault.OPERATION_DROPS),
    *(Fault.RESETS, Fault.CHANGES_INPUT, Fault.SHARES_STATE, Fault.COPY_IS_ORIGINAL),
    *(Fault.IDENTITY_LOST, Fault.CYCLE_BROKEN, Fault.VIEWS_SEPARATE, Fault.DATA_SETTER),
}


class Verdict(NamedTuple):
    """A result, and the problem behind it: the class's own by its number, or the control's."""

    result: Result
    number: int = 0
    witness: Witness | None = None


class _Judged(NamedTuple):
    status: Status
    problem: Outcome
    witness: Witness | None = None


def result_of(profile: Profile, cell_id: str, status: Any, outcome: Outcome, **more: Any) -> Result:
    kind: Any = outcome.ending if outcome.failed else {"refused": "raised"}.get(outcome.ending)
    area, location = cell_id.partition(".")[0], user_line(outcome.stack, profile.class_files)
    seen = kind, outcome.message, outcome.path, location
    return Result(profile.name, cell_id, area, status, *seen, operator=outcome.operator, **more)


@dataclasses.dataclass
class Judge:
    cell: Cell
    executor: Executor
    profile: Profile
    controls: Controls

    def verdict(self) -> Verdict:
        """Run the cell. It is ``upstream`` only if every one of its problems is."""
        outcome = self.executor.run(self.cell)
        shared: Any = {"control_flags": outcome.control_flags, "refused": outcome.refused}
        problems = [problem._replace(**shared) for problem in outcome.problems]
        if problems:
            status, problem, witness = self._worst([self._judged(one) for one in problems])
        else:
            status, problem, witness = _status_of(outcome), outcome, None
        result = self._result(status, problem, witness)
        return Verdict(
            dataclasses.replace(result, refused=outcome.refused), problem.number, witness
        )

    def _judged(self, problem: Outcome) -> _Judged:
        cell, manner = self.cell, problem.manner
        may_refuse = problem.ending == "raised" and cell.level != "required"
        is_declined = may_refuse and manner == "declined"
        if is_declined and cell.area != "compile":  # where torch declines, too
            return _Judged("unsupported", problem)
        witness = self.controls.witness(self.profile, cell, problem) if cell.has_control else None
        if witness and (cell.reducer != "lab" or self._is_as_with_stock_torch(problem)):
            if manner == witness.outcome.manner == "unclaimed":
                return _lab_error("the check itself raised", problem)
            return _Judged("upstream", problem, witness)
        is_layers = cell.has_control and cell.reducer == "lab" and not problem.methods
        if is_layers and self.controls.showing(self.profile.family, cell, problem):
            return _lab_error("the lab's reducer fails its own control", problem)
        fault = problem.cause and problem.cause.fault
        # A cycle that the lab ties makes sound code recurse, too.
        is_accident = manner == "accident" and not (fault is Fault.RECURSES and cell.reducer)
        if is_accident or problem.ending in _STOPS:
            return _Judged("fail", problem)
        # Torch may raise only because an earlier operator has handed it the wrong shape.
        if cell.ranks and may_refuse and not manner and self._explained(problem) != problem:
            return _Judged("fail", problem)
        if is_declined or (may_refuse and cell.level == "optional" and manner != "forbidden"):
            return _Judged("unsupported", problem)
        is_mild = cell.level == "advisory" or fault is Fault.IMPRECISE
        return _Judged("warn" if is_mild else "fail", problem)

    def _is_as_with_stock_torch(self, problem: Outcome) -> bool:
        """Whether the layer made no difference, as when the class leads back into stock code."""
        return any(problem.is_like(other) for other in self._with_stock_torch.problems)

    @functools.cached_property
    def _with_stock_torch(self) -> Outcome:
        return self.executor.run(with_label(self.cell, "reducer", "torch"))

    def _worst(self, judged: list[_Judged]) -> _Judged:
        order = ("error", "fail", "warn", "upstream", "unsupported")
        judged.sort(key=lambda one: (order.index(one.status), one.problem.ending != "wrong"))
        explained, repeated = 0, None
        spoilt: set[object] = set()  # programs whose later problems follow from a repeated one
        for one in judged:
            if one.status not in ("fail", "warn"):
                return repeated if repeated and one.status == "unsupported" else one
            problem = one.problem
            if problem.ending == "wrong" and problem.symptom.place[-1:] in spoilt:
                continue
            if not self._repeats_a_basic_fact(problem):
                if (explained := explained + 1) > _MOST_EXPLAINED:
                    continue
                problem = self._explained(problem)
            if self._repeats_a_basic_fact(problem):
                assert problem.cause
                problem = repeating(problem.cause.fault)
            if problem.failed:
                return one._replace(problem=problem)
            repeated = repeated or _Judged("skip", problem)
            spoilt.add(one.problem.symptom.place[-1:])
        assert repeated
        return repeated

    def _repeats_a_basic_fact(self, problem: Outcome) -> bool:
        home = problem.cause and BASIC_FACTS.get(problem.cause.fault)
        return home not in (None, self.cell.check) and self.cell.source is None

    def _explained(self, problem: Outcome) -> Outcome:
        if problem.ending not in _STOPS:
            # It is traced, several times.
            limit = 10 * self.cell.time_limit(self.executor.settings, self.profile)
            with contextlib.suppress(Died, TimedOut, RemoteError, LabError):
                alone = self.executor if self.cell.ranks else self.executor.for_cell(self.cell)
                return alone.call("explained", self.cell, problem, timeout=limit)
        return problem

    def _result(self, status: Status, problem: Outcome, witness: Witness | None) -> Result:
        cell, profile = self.cell, self.profile
        if status in ("pass", "skip", "error"):
            why = problem.cause and _WHY_SKIPPED.get(problem.cause.fault)
            return result_of(profile, cell.id, status, problem, cause=why)
        if witness:  # as the control meets it, which is the same for every subject
            cause = _cause(cell, witness.outcome)
            fix: str | None
            if self.controls.lacks_only_the_bits(witness):
                cause, fix, is_avoidable = Cause(Fault.LAZY_BITS), advice.BITS, True
            else:
                fix, is_avoidable = self._way_around()
            if is_avoidable and BREAKS_GRAPHS in problem.control_flags:
                cause, fix = Cause(Fault.GRAPH_BREAK), advice.GRAPH_BREAK
            if is_avoidable and fix != advice.sentence(advice.MIXIN):
                fix = self._with_the_base(fix)
            texts: dict[str, Any] = {"cause": str(cause), "fix": fix, "avoidable": is_avoidable}
            return result_of(profile, cell.id, status, problem, rule=cell.rule, **texts)
        cause, problem = self._own_cause(problem)
        texts = {"cause": str(cause)}
        if status in ("fail", "warn"):
            methods = own_methods(profile, cell, problem)
            heading, fix = advice.for_cause(cause, cell, profile.has_dispatch, methods)
            texts |= {"heading": heading, "fix": self._with_an_offer(fix, problem)}
        return result_of(profile, cell.id, status, problem, rule=cell.rule, **texts)

    def _own_cause(self, problem: Outcome) -> tuple[Cause, Outcome]:
        """Cells that fail through one method share a cause, and point at that method."""
        cell, files = self.cell, self.profile.class_files
        cause = _cause(cell, problem, files)
        methods, frame = own_methods(self.profile, cell, problem), user_frame(problem.stack, files)
        is_elsewhere = frame and frame.file.startswith(files) and frame.function not in methods
        is_inside = cause.fault in _OF_ROUND_TRIPS or cause.fault is Fault.ACCIDENT
        stack = problem.stack
        is_elsewhere = is_elsewhere and not (cell.ranks and problem.manner == "forbidden")
        if methods and stack and cause.fault is Fault.OPERATION_DROPS:
            frame = is_elsewhere = None
        if stack and not stack[0].file.startswith(files) and cause.fault is not Fault.ACCIDENT:
            # Torch refuses what the method asks of it, whichever handler passed that on.
            calls = [f for f in stack if f.file.startswith(files) and f.function in methods]
            is_elsewhere, is_inside = is_elsewhere and not calls, is_inside or bool(calls)
        if cause.fault in OF_THE_HOOKS:
            return cause, problem._replace(stack=problem.methods[:1])
        if not methods or is_elsewhere or not is_inside or cell.source:
            return cause, problem
        fault = (PROTOCOLS | GATHER_HOOKS).get(methods[0])
        cause = Cause(fault) if fault else Cause(Fault.OWN_METHOD, methods[0])
        return cause, problem if frame else problem._replace(stack=problem.methods[:1])

    def _passes_with_the_mixin(self) -> bool:
        return self.cell.reducer == "torch" and self.executor.run(self.cell, True).ending == "pass"

    def _with_an_offer(self, fix: str | None, problem: Outcome) -> str | None:
        # Trying it after a crash or a hang would be slow. An override of its own comes before it.
        is_worth_trying = problem.ending not in _STOPS and not problem.methods
        if is_worth_trying and self._passes_with_the_mixin():
            return f"{fix} Or {advice.MIXIN}"
        return self._with_the_base(fix)

    def _with_the_base(self, fix: str | None) -> str | None:
        base = self.profile.base
        if not (base and self.cell.source is None and self.controls.passes(base, self.cell)):
            return fix
        offer = advice.BASE.format(base)
        return f"{fix} Or {offer}" if fix else advice.sentence(offer)

    def _way_around(self) -> tuple[str | None, bool]:
        """What to do about a fault of torch, and whether the class's author can do it."""
        cell, profile = self.cell, self.profile
        if self._passes_with_the_mixin():
            return advice.sentence(advice.MIXIN), True
        is_avoidable = self.controls.is_avoidable(profile.family, cell)
        if (
            cell.reducer == "torch"
            and self.executor.run(with_label(cell, "reducer", "lab")).ending == "pass"
        ):
            return advice.LAYER, is_avoidable
        if cell.workaround:
            return advice.sentence(cell.workaround), is_avoidable
        # The check's fix is for a mistake; it helps here only if some class can pass at all.
        return advice.of_check(cell, profile.has_dispatch) if is_avoidable else None, is_avoidable


def _status_of(outcome: Outcome) -> Any:
    return "unsupported" if outcome.ending == "refused" else outcome.ending


def _lab_error(what: str, problem: Outcome) -> _Judged:
    return _Judged(
        "error", problem._replace(message=f"{what}; please report this: {problem.message}")
    )


def _cause(cell: Cell, problem: Outcome, class_files: tuple[str, ...] = ()) -> Cause:
    """What raises, crashes or hangs in one function has one cause."""
    cause, stack = problem.cause or Cause(Fault.CHECK, cell.check), problem.stack
    own = [frame for frame in stack if frame.file.startswith(class_files)]
    if cause.fault in (Fault.ACCIDENT, Fault.MIXES_DEVICES) and own:
        return cause._replace(where=function_of(own[0]))
    if cause.fault is Fault.ACCIDENT:
        return Cause(Fault.RAISES, problem.symptom.gist)
    if cause.fault is Fault.RAISES and own and own[0] == stack[0]:
        return Cause(cause.fault, where=function_of(own[0]))
    if cause.fault in (Fault.CRASHES, Fault.HANGS):
        elsewhere = stack and not is_labs(stack[0].file) and within_its_package(stack[0].file)
        return cause._replace(where=function_of(own[0]) if own else elsewhere or cell.check)
    return cause
