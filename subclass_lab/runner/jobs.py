"""The jobs that go into a report: a cell, a fuzz search, and the notes on a subject."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from subclass_lab.diagnosis.problem import Reruns
from subclass_lab.diagnosis.verdicts import result_of, verdict_on
from subclass_lab.fuzz import search
from subclass_lab.fuzz.program import Tally
from subclass_lab.processes.stops import NO_ANSWER
from subclass_lab.results import FINDINGS, LabError, Result, plural
from subclass_lab.runner import scripts
from subclass_lab.runner.controls import Controls
from subclass_lab.runner.executors import Executor
from subclass_lab.runner.plan import Target
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.profiles import Profile

_TRACING_IS_SLOWER = 10  # times; a trace runs the cell several times, line by line


class CellJob(NamedTuple):
    cell: Cell

    @property
    def is_local(self) -> bool:
        return self.cell.is_local

    def run(self, target: Target, executor: Executor, controls: Controls) -> Iterator[Result]:
        cell = self.cell
        assert target.profile
        try:
            reruns = _reruns(cell, executor, target.profile, controls)
            verdict = verdict_on(cell, executor.run(cell), target.profile, reruns)
            result, target.verdicts[cell.id] = verdict.result, verdict
        except LabError as error:
            result = Result(target.name, cell.id, cell.area, "error", message=str(error))
        if result.status in ("error", *FINDINGS) and not cell.is_local:
            own = ["--checks", str(cell.source)] if cell.source else []
            rerun = target.rerun_command(["check", "--only", cell.id, *own], executor.settings)
            result = dataclasses.replace(result, rerun=rerun)
        yield result


def _reruns(cell: Cell, executor: Executor, profile: Profile, controls: Controls) -> Reruns:
    def trace(question: str, *args: Any) -> Any:
        limit = _TRACING_IS_SLOWER * cell.time_limit(executor.settings, profile)
        alone = executor if cell.ranks else executor.for_cell(cell)
        with contextlib.suppress(*NO_ANSWER):
            return alone.call("trace", cell, question, *args, timeout=limit)
        return None

    return Reruns(functools.cache(executor.run), controls.run, functools.cache(trace))


class NotesJob:
    """Ask what inference and the info switch off. If that stops the worker, so has some cell."""

    is_local = False

    def run(self, target: Target, executor: Executor, controls: Controls) -> Iterator[Result]:
        with contextlib.suppress(*NO_ANSWER):
            target.notes = executor.call("notes", timeout=executor.settings.timeout)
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

    def run(self, target: Target, executor: Executor, controls: Controls) -> Iterator[Result]:
        profile, settings = target.profile, executor.settings
        assert profile
        is_shared = functools.partial(controls.share, profile.family)
        seed, timeout = settings.seed, settings.timeout
        searching = search.Search(executor, is_shared, seed, timeout, self._advance)
        for result_id, program, outcome, is_upstream in searching.run(self.seconds):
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
            status = "upstream" if is_upstream else "fail"
            outcome = outcome._replace(message=said)
            yield result_of(profile, result_id, status, outcome, program=shown, **more)
