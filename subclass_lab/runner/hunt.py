"""Fuzz one subject: search in batches, ask the control about each divergence, and shrink."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from subclass_lab._location import user_line
from subclass_lab._process import Died, Stack, TimedOut
from subclass_lab.fuzz.program import Program, Step, Tally, suspect
from subclass_lab.fuzz.shrinking import shrunk
from subclass_lab.results import Kind, Result, plural
from subclass_lab.runner.cells import Profile, Settings
from subclass_lab.runner.executors import Executor

SEARCH_ID = "fuzz.search"
_RULE = "After every step, instances agree with plain tensors that took the same steps."
_FIXES = {
    "values": "Look at the earliest step below: a write that is lost or reaches too far, or a "
    "cache that outlives it.",
    "geometry": "Keep the outer size, stride and dtype in step with the value.",
    "aliasing": "End `__torch_dispatch__` with `return_and_correct_aliasing`.",
    "gradients": "Keep the operations on the autograd graph, and let `add_` on a gradient land.",
    "state": "Carry every attribute through `__getstate__` and `__deepcopy__`.",
}
_SETUP_SECONDS = 60.0  # Hypothesis's start, and the writing of a script


class Failure(NamedTuple):
    program: Program
    kind: Kind
    aspect: str
    message: str
    stack: Stack = ()


class Hunt:
    def __init__(
        self,
        executor: Executor,
        control: Executor,
        profile: Profile,
        settings: Settings,
        journal: Path,
    ) -> None:
        self._executor, self._control, self._profile = executor, control, profile
        self._settings, self._journal = settings, journal
        self._shared: set[tuple[str, str]] = set()
        self.tally = Tally()
        self.found: dict[str, Result] = {}

    def run(self, seconds: float, on_progress: Callable[[Tally], object]) -> None:
        """Until the time is up, or the class itself has failed."""
        if obstacle := self._executor.call("fuzz", "obstacle", timeout=_SETUP_SECONDS):
            self._conclude("skip", obstacle)
            return
        deadline = time.monotonic() + seconds
        for batch in itertools.count():
            for failure in self._search(batch, deadline - time.monotonic(), on_progress):
                if self._is_the_classes_own(failure):
                    return
            if time.monotonic() >= deadline:
                break
        if self.tally.steps:
            self._conclude("pass", f"nothing found in {plural(self.tally.steps, 'step')}")
        else:
            self._conclude("unsupported", "it refused every step")

    def _conclude(self, status: Any, message: str) -> None:
        self.found[SEARCH_ID] = Result(self._profile.name, SEARCH_ID, "fuzz", status, None, message)

    def _search(
        self, batch: int, seconds: float, on_progress: Callable[[Tally], object]
    ) -> Iterator[Failure]:
        self._journal.write_text("")

        def pulse() -> object:
            tally, program = self._latest()
            on_progress(self.tally.plus(tally))
            return self._journal.stat().st_size if program else time.monotonic()

        job = "search", f"{self._settings.seed}/{batch}", seconds, str(self._journal)
        try:
            tally, divergences = self._executor.call(
                "fuzz", *job, timeout=self._settings.timeout, pulse=pulse
            )
            failures = [Failure(d.program, "wrong", d.aspect, d.message) for d in divergences]
        except (Died, TimedOut) as stop:
            tally, program = self._latest()
            failures = [self._stopped(program, stop)]
        self.tally = self.tally.plus(tally)
        on_progress(self.tally)
        yield from failures

    def _latest(self) -> tuple[Tally, Program]:
        for line in reversed(self._journal.read_text(encoding="utf-8").splitlines()):
            with contextlib.suppress(ValueError):  # half written
                tally, steps = json.loads(line)
                return Tally(*tally), tuple(Step(*step) for step in steps)
        return Tally(), ()

    def _stopped(self, program: Program, stop: Died | TimedOut) -> Failure:
        if isinstance(stop, Died):
            return Failure(program, "crash", "crash", f"the process {stop.how}", stop.stack)
        message = f"a step did not finish within {self._settings.timeout:g} s"
        return Failure(program, "timeout", "hang", message, stop.stack)

    def _replay(self, executor: Executor, program: Program) -> Failure | None:
        limit = self._settings.timeout
        try:
            found = executor.call("fuzz", "replay", program, timeout=limit, pulse=None)
        except (Died, TimedOut) as stop:
            return self._stopped(program, stop)
        return found and Failure(found.program, "wrong", found.aspect, found.message)

    def _control_shares(self, failure: Failure) -> bool:
        theirs = self._replay(self._control, failure.program)
        return theirs is not None and theirs.program == failure.program

    def _is_the_classes_own(self, failure: Failure) -> bool:
        """Records what it finds. A failure that does not come again is no finding."""
        if not failure.program:
            return False
        is_shared = self._control_shares(failure)
        signature = failure.aspect, failure.program[-1].template
        if is_shared and signature in self._shared:
            return False

        def still_fails(program: Program) -> Program | None:
            again = self._replay(self._executor, program)
            is_alike = again and again.kind == failure.kind
            return (
                again.program
                if again and is_alike and self._control_shares(again) == is_shared
                else None
            )

        if not still_fails(failure.program):
            return False
        short = self._replay(self._executor, shrunk(failure.program, still_fails)) or failure
        is_upstream = self._replay(self._control, short.program) is not None
        if is_upstream:
            self._shared.add(signature)
        result_id = f"fuzz.{short.aspect}[after={suspect(short.program)}]"
        if not is_upstream or result_id not in self.found:
            self.found[result_id] = self._result(result_id, short, is_upstream)
        return not is_upstream

    def _result(self, result_id: str, failure: Failure, is_upstream: bool) -> Result:
        stops = failure.kind != "wrong"
        drafts = self._executor.call(
            "fuzz", "drafts", failure.program, stops, timeout=_SETUP_SECONDS
        )
        confirmed = stops and self._executor.confirm(drafts, self._settings.timeout, failure.kind)
        return Result(
            self._profile.name,
            result_id,
            "fuzz",
            "upstream" if is_upstream else "fail",
            failure.kind,
            f"after {plural(len(failure.program), 'step')}, {failure.message}",
            location=user_line(failure.stack, self._profile.class_files),
            rule=_RULE,
            fix=None if is_upstream else _FIXES.get(failure.aspect),
            cause=result_id,
            program=confirmed or drafts[-1],
        )
