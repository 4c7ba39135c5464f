"""Fuzz one subject: search in batches, ask whose fault each failure is, and shrink it."""

import contextlib
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from subclass_lab.fuzz.program import Failures, Program, Step, Tally, Topic, suspect
from subclass_lab.fuzz.shrinking import shrunk
from subclass_lab.processes.stops import Died, TimedOut, stopped
from subclass_lab.vocabulary.outcomes import Outcome
from subclass_lab.vocabulary.words import plural

ID = "fuzz.search"
RULE = "After every step, instances agree with plain tensors that took the same steps."
_FIXES: dict[str, str] = {
    Topic.VALUES: "Look at the earliest step below: a write that is lost or reaches too far, or a "
    "cache that outlives it.",
    Topic.GEOMETRY: "Keep the outer size, stride and dtype in step with the value.",
    Topic.ALIASING: "Let a view share the storage of its base, and let nothing else do so.",
    Topic.GRADIENTS: "Keep operations on the autograd graph, and let `add_` on a gradient land.",
    Topic.STATE: "Carry every attribute through copies and pickles.",
}
_STOPS = {"crash": "crash", "timeout": "hang"}
_ONLY_WHEN_NEW = "it happens in a new process, and not a second time in the same one"
_NOT_AGAIN = "it did not happen again, so it depends on chance or on what the process ran before"
_START_SECONDS = 60.0  # for importing Hypothesis


class Host(Protocol):
    """Where the subject's programs run."""

    def call(self, method: str, *args: Any, timeout: float, **options: Any) -> Any: ...

    def replay(self, program: Program) -> Outcome: ...

    def close(self) -> None:
        """The next call gets a new process, where there is one to be had."""


class Found(NamedTuple):
    id: str
    program: Program
    outcome: Outcome
    is_upstream: bool = False


def _topic(outcome: Outcome) -> str:
    return _STOPS.get(outcome.ending) or (outcome.cause.about if outcome.cause else "")


def fix_for(outcome: Outcome) -> str | None:
    return _FIXES.get(_topic(outcome))


@dataclass
class Search:
    """``is_shared`` says whether a control fails a program in the same way."""

    host: Host
    is_shared: Callable[[Program, Outcome], bool]
    seed: int
    timeout: float
    on_progress: Callable[[Tally], object]
    tally: Tally = field(default_factory=Tally)
    _shared: set[tuple[str, str]] = field(default_factory=set)

    def run(self, seconds: float) -> Iterator[Found]:
        """Until the time is up, or the class itself has failed."""
        if obstacle := self.host.call("fuzz", "obstacle", timeout=_START_SECONDS):
            yield Found(ID, (), Outcome("skip", obstacle))
            return
        deadline, reported = time.monotonic() + seconds, set()
        for batch in itertools.count():
            for program, outcome in self._batch(batch, deadline - time.monotonic()):
                found = self._shrunk(program, outcome) if program else None
                if found and not (found.is_upstream and found.id in reported):
                    reported.add(found.id)
                    yield found
                    if not found.is_upstream:
                        return
            if time.monotonic() >= deadline:
                break
        passed = Outcome("pass", f"nothing found in {plural(self.tally.steps, 'step')}")
        refused = Outcome("refused", "it refused every operation")
        yield Found(ID, (), passed if self.tally.operations else refused)

    def _batch(self, number: int, seconds: float) -> Failures:
        with tempfile.TemporaryDirectory(prefix="lab-") as folder:
            journal = Path(folder, "journal")
            journal.touch()

            def pulse() -> object:
                tally, program = _latest(journal)
                self.on_progress(self.tally.plus(tally))
                return journal.stat().st_size if program else time.monotonic()

            job = "search", f"{self.seed}/{number}", seconds, str(journal)
            try:
                tally, failures = self.host.call("fuzz", *job, timeout=self.timeout, pulse=pulse)
            except (Died, TimedOut) as stop:
                tally, program = _latest(journal)
                failures = [(program, stopped(stop)._replace(step=len(program)))]
        self.tally = self.tally.plus(tally)
        self.on_progress(self.tally)
        return failures

    def _shrunk(self, program: Program, outcome: Outcome) -> Found | None:
        """None for a fault of torch that is known."""
        is_shared = self.is_shared(program, outcome)
        signature = _topic(outcome), program[-1].template
        if is_shared and signature in self._shared:
            return None

        def still_fails(candidate: Program) -> Program | None:
            again = self.host.replay(candidate)
            failing = candidate[: again.step]
            is_alike = again.ending == outcome.ending
            return failing if is_alike and self.is_shared(failing, again) == is_shared else None

        if still_fails(program):
            short = shrunk(program, still_fails)
            if (again := self.host.replay(short)).failed:
                program, outcome = short[: again.step], again
        else:
            self.host.close()
            note = _ONLY_WHEN_NEW if still_fails(program) else _NOT_AGAIN
            outcome = outcome._replace(message=f"{outcome.message}; {note}")
            self.host.close()  # so that its script is written in a new process too
        if is_shared:
            self._shared.add(signature)
        result_id = f"fuzz.{_topic(outcome)}[after={suspect(program)}]"
        return Found(result_id, program, outcome, is_shared)


def _latest(journal: Path) -> tuple[Tally, Program]:
    for line in reversed(journal.read_text(encoding="utf-8").splitlines()):
        with contextlib.suppress(ValueError):  # half written
            tally, steps = json.loads(line)
            return Tally(*tally), tuple(Step(*step) for step in steps)
    return Tally(), ()
