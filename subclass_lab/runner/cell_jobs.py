"""A cell as a job: for each of a subject's handlers, and in the configurations that it needs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from subclass_lab.diagnosis.problem import Reruns
from subclass_lab.diagnosis.verdicts import WORST_FIRST, Verdict, verdict_on
from subclass_lab.processes.stops import NO_ANSWER
from subclass_lab.results import FINDINGS, LabError, Result
from subclass_lab.runner.controls import Controls
from subclass_lab.runner.executors import Executor
from subclass_lab.runner.plan import Target
from subclass_lab.runner.selection import Selection, is_chosen, names_in_ids
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.outcomes import RUNS_THE_TWINS, Outcome, inconclusive
from subclass_lab.vocabulary.profiles import Divergence, Profile

_TRACING_IS_SLOWER = 10  # times; a trace runs the cell several times, line by line


class CellJob(NamedTuple):
    """Attributes:
    selection: chooses among the cells that it stands for.
    earlier: by a subject's name, the cells that it should have. It may have lost a handler.
    """

    cell: Cell
    selection: Selection = Selection()
    earlier: Callable[[str], Iterable[str]] = lambda subject: ()

    @property
    def is_local(self) -> bool:
        return self.cell.is_local

    def run(self, target: Target, executor: Executor, controls: Controls) -> Iterator[Result]:
        runner = CellRunner(target, executor, controls)
        if not self.cell.stands_for_several:
            return iter([runner.result_of(self.cell)])
        only, skip, _ = self.selection
        named = names_in_ids(self.cell.check, [*self.earlier(target.name), *only])
        names = {*runner.names_for(self.cell), *named}
        cells = [*map(self.cell.named, sorted(names))] or [self.cell]
        return runner.of_each([cell for cell in cells if is_chosen(cell, only, skip)])


@dataclasses.dataclass
class CellRunner:
    target: Target
    executor: Executor
    controls: Controls

    @property
    def _profile(self) -> Profile:
        assert self.target.profile
        return self.target.profile

    def names_for(self, cell: Cell) -> list[str]:
        return self.executor.call("names_for", cell, timeout=self.executor.settings.timeout)

    def of_each(self, cells: Sequence[Cell]) -> Iterator[Result]:
        """Every handler helps to fill the pool, so one that crashes there would fail them all."""
        for position, cell in enumerate(cells):
            if not (outcome := self._run(cell)).has_stopped:
                yield self.result_of(cell, outcome)
                continue
            apart = [one.given(feeds_back=False) for one in cells[position:]]
            pairs = [(one, self._run(one)) for one in apart]
            if not any(again.has_stopped for _, again in pairs):
                pairs[0] = cell, outcome
            yield from (self.result_of(*pair) for pair in pairs)
            return

    def result_of(self, cell: Cell, outcome: Outcome | None = None) -> Result:
        target = self.target
        try:
            verdict = self._in_every_configuration(cell, outcome or self._run(cell))
            result, target.verdicts[cell.id] = verdict.result, verdict
        except LabError as error:
            result = Result(target.name, cell.id, cell.area, "error", message=str(error))
        if result.status in ("error", *FINDINGS) and not cell.is_local:
            own = ["--checks", str(cell.source)] if cell.source else []
            rerun = target.rerun_command(["check", "--only", cell.id, *own], self.executor.settings)
            result = dataclasses.replace(result, rerun=rerun)
        return result

    def _run(self, cell: Cell) -> Outcome:
        outcome = self.executor.run(cell)
        is_on_twins = any(frame.function == RUNS_THE_TWINS for frame in outcome.stack)
        if outcome.has_stopped and is_on_twins and cell.conduct.makes_up_calls:
            return inconclusive(f"with plain tensors alone, a call {outcome.message}")
        if outcome.cause == Cause(Fault.OUTGROWS) and "method" in dict(cell.labels):
            return inconclusive(f"with the arguments that the lab made up, {outcome.message}")
        self.target.lines.update((file, line) for file, _, _, line in outcome.arcs)
        return outcome

    def _verdict_on(self, cell: Cell, outcome: Outcome) -> Verdict:
        if calls := tuple(problem.call for problem in outcome.problems if problem.call):
            cell = cell.given(calls=calls)  # whoever runs it again need not search
        reruns = Reruns(functools.cache(self.executor.run), self.controls.run, self._tracer(cell))
        reruns = reruns._replace(roles=lambda: self.target.standing_by(self.executor).roles)
        return verdict_on(cell, outcome, self._profile, reruns)

    def _tracer(self, cell: Cell) -> Any:
        @functools.cache
        def trace(question: str, *args: Any) -> Any:
            limit = _TRACING_IS_SLOWER * cell.time_limit(self.executor.settings, self._profile)
            alone = self.executor if cell.ranks else self.executor.for_cell(cell)
            with contextlib.suppress(*NO_ANSWER):
                return alone.call("trace", cell, question, *args, timeout=limit)
            return None

        return trace

    def _in_every_configuration(self, cell: Cell, usual: Outcome) -> Verdict:
        """The worst verdict. Another configuration can only make it a finding, or a worse one."""
        worst, outcomes = self._verdict_on(cell, usual), {0: usual}
        for number in self._worth_running(cell, usual):
            configured = dataclasses.replace(cell, configuration=number)
            outcome = self._run(configured)
            known = [problem for earlier in outcomes.values() for problem in earlier.problems]
            outcomes[number] = outcome
            if not all(any(map(problem.is_like, known)) for problem in outcome.problems):
                verdict = self._verdict_on(configured, outcome)
                worst = min(worst, verdict, key=_how_good)
        if not (labels := self._profile.configurations):
            return worst
        assert worst.cell
        number, call = worst.cell.configuration, worst.problem and worst.problem.call
        shows_in = [
            n
            for n, outcome in outcomes.items()
            if worst.problem and any(map(worst.problem.is_like, outcome.problems))
        ]
        number, shows_in = (call.configuration, [*call.shows_in]) if call else (number, shows_in)
        shows_in.sort(key=lambda n: n != number)
        every = tuple(labels[n].short for n in shows_in if worst.result.status in FINDINGS)
        result = dataclasses.replace(
            worst.result, configuration=labels[number].whole, configurations=every
        )
        return worst._replace(result=result)

    def _worth_running(self, cell: Cell, usual: Outcome) -> list[int]:
        has_run = usual.ending in ("pass", "wrong") or usual.manner == "accident"
        if not (has_run and self._profile.configurations[1:]) or cell.conduct.makes_up_calls:
            return []
        if self.target.divergence is None:
            self.target.divergence = Divergence()
            with contextlib.suppress(*NO_ANSWER):  # if that stops the worker, so will some cell
                limit = _TRACING_IS_SLOWER * self.executor.settings.timeout
                self.target.divergence = self.executor.call("divergence", timeout=limit)
        return self.target.divergence.needed_for(usual.arcs or None)


def _how_good(verdict: Verdict) -> int:
    return WORST_FIRST.index(s) if (s := verdict.result.status) in ("error", *FINDINGS) else 99
