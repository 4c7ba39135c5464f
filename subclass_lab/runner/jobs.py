"""The other jobs that go into a report: a fuzz search, and the notes on a subject."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from subclass_lab.diagnosis import headings
from subclass_lab.diagnosis.verdicts import result_of
from subclass_lab.fuzz import search
from subclass_lab.fuzz.program import Tally
from subclass_lab.processes.stops import NO_ANSWER
from subclass_lab.results import Result
from subclass_lab.runner import scripts
from subclass_lab.runner.cell_jobs import CellRunner
from subclass_lab.runner.controls import Controls
from subclass_lab.runner.executors import Executor
from subclass_lab.runner.plan import Target
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.words import plural

_SHARE_OF_HANDLERS = 1 / 3  # of a search's time


class NotesJob:
    """Ask what inference and the info switch off. If that stops the worker, so has some cell."""

    is_local = False

    def run(self, target: Target, executor: Executor, controls: Controls) -> Iterator[Result]:
        target.standing_by(executor)
        with contextlib.suppress(*NO_ANSWER):
            target.notes = executor.call("notes", timeout=executor.settings.timeout)
            target.functions = executor.call("own_functions", timeout=executor.settings.timeout)
        return iter(())


@dataclass
class SearchJob:
    seconds: float
    on_progress: Callable[[], object]
    tally: Tally = field(default_factory=Tally)
    is_local = False

    def _advance(self, tally: Tally) -> None:
        self.tally = tally
        self.on_progress()

    def _of_handlers(
        self, runner: CellRunner, cells: list[Cell], deadline: float
    ) -> Iterator[Result]:
        """The calls of the ``handlers`` area, drawn anew in each turn, up to the first failure."""
        for turn in itertools.takewhile(lambda _: cells, itertools.count(1)):
            for cell in list(cells):
                if time.monotonic() > deadline:
                    return
                result = runner.result_of(cell.given(turn=turn))
                self._advance(self.tally.plus(Tally(result.compared, result.compared)))
                if result.status == "fail":
                    yield self._as_found(runner, result)
                    return
                if not result.compared:
                    cells.remove(cell)

    def _as_found(self, runner: CellRunner, result: Result) -> Result:
        target, found_id = runner.target, f"fuzz.handler[{result.id.partition('[')[2]}"
        assert target.profile
        job = scripts.ScriptJob([target.verdicts[result.id].cell], result)
        job.run(target, runner.executor, runner.controls)
        text = target.scripts[found_id] = target.scripts.pop(result.id)
        rerun = target.rerun_command(
            ["fuzz", "--seconds", f"{self.seconds:g}"], runner.executor.settings
        )
        shown = scripts.importing(text, target.profile.roots)
        return dataclasses.replace(result, id=found_id, area="fuzz", program=shown, rerun=rerun)

    def run(self, target: Target, executor: Executor, controls: Controls) -> Iterator[Result]:
        runner = CellRunner(target, executor, controls)
        each = executor.call("cell_of_each_handler", timeout=self.seconds + 60)
        cells = [each.named(name) for name in runner.names_for(each)]
        deadline = time.monotonic() + self.seconds
        seconds = self.seconds * (1 - _SHARE_OF_HANDLERS * bool(cells))
        results = list(self._of_programs(runner, seconds))
        yield from results
        if all(result.status != "fail" for result in results):
            yield from self._of_handlers(runner, cells, deadline)

    def _of_programs(self, runner: CellRunner, seconds: float) -> Iterator[Result]:
        target, executor, controls = runner.target, runner.executor, runner.controls
        profile, settings = target.profile, executor.settings
        assert profile
        is_shared = functools.partial(controls.share, profile.family)
        seed, timeout = settings.seed, settings.timeout
        searching = search.Search(executor, is_shared, seed, timeout, self._advance)
        for result_id, program, outcome, is_upstream in searching.run(seconds):
            if not outcome.failed:
                status: Any = "unsupported" if outcome.ending == "refused" else outcome.ending
                yield Result(target.name, result_id, "fuzz", status, None, outcome.message)
                continue
            if is_upstream:
                with controls.executor(profile.family, program) as control:
                    theirs = control.replay(program)
                    text = shown = scripts.of_program(control, program, theirs)
                fix = rerun = None
            else:
                text = scripts.of_program(executor, program, outcome)
                shown, fix = scripts.importing(text, profile.roots), search.fix_for(outcome)
                rerun = target.rerun_command(["fuzz", "--seconds", f"{self.seconds:g}"], settings)
            target.scripts[result_id] = text
            said = f"after {plural(len(program), 'step')}, {outcome.message}"
            more = {"rule": search.RULE, "fix": fix, "cause": result_id, "rerun": rerun}
            more["heading"] = headings.heading_of(outcome, None, None)
            more |= {"harm": "high", "owner": "torch" if is_upstream else None}
            status = "upstream" if is_upstream else "fail"
            outcome = outcome._replace(message=said)
            yield result_of(profile, result_id, status, outcome, program=shown, **more)
