"""The state machine that picks the steps, and the replay of a program that it picked."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Callable
from typing import IO, Any

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from subclass_lab.cell.signals import Skip
from subclass_lab.fuzz.agreement import Diverged
from subclass_lab.fuzz.pool import Pool
from subclass_lab.fuzz.program import (
    COMPUTING,
    FAMILIES,
    MODES,
    ROOTS,
    Failures,
    Program,
    Step,
    Tally,
)
from subclass_lab.subject.instances import Subject

CleanSlate = Callable[[], contextlib.AbstractContextManager[Any]]

_SETTINGS = hypothesis.settings(
    hypothesis.settings.get_profile("default"),  # whatever profile the user or a CI host loads
    max_examples=10,  # later ones would be mutations of these, and so much alike
    stateful_step_count=14,
    phases=[hypothesis.Phase.generate],
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
_PICK = st.sampled_from(range(60))
_MODE = st.sampled_from([None] * 17 + [MODES[0]] * 2 + [MODES[1]])


class Batch:
    """One batch of programs, which its seed alone decides.

    Before each step, the program so far goes to ``journal``, to outlive a crash or a hang.
    """

    def __init__(self, subject: Subject, clean_slate: CleanSlate, journal: IO[str]) -> None:
        self.subject, self.clean_slate, self._journal = subject, clean_slate, journal
        self.divergences: Failures = []
        self.counts: Counter[str] = Counter()
        self.deadline = 0.0

    def run(self, seed: str, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        machine: Any = hypothesis.seed(seed)(lambda: Programs(self))
        stateful.run_state_machine_as_test(machine, settings=_SETTINGS)

    @property
    def tally(self) -> Tally:
        return Tally(*(self.counts[name] for name in ("programs", "ran", "refused", "operations")))

    def record(self, program: Program) -> None:
        print(json.dumps([self.tally, program]), file=self._journal, flush=True)


class _Machine(stateful.RuleBasedStateMachine):
    """It never raises: the runner finds out whose fault a divergence is."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._batch, self._slate = batch, contextlib.ExitStack()
        self._pool: Pool | None = None
        self._is_over = False

    def _live_pool(self) -> Pool | None:
        batch = self._batch
        # Only a whole batch without an operation shows that the class refuses them all.
        if self._is_over or (batch.counts["operations"] and time.monotonic() > batch.deadline):
            return None
        if self._pool is None:
            self._slate.enter_context(batch.clean_slate())
            self._pool = Pool(batch.subject)
            batch.counts["programs"] += 1
        return self._pool

    def pick(self, template: str, first: int, second: int, mode: str | None) -> None:
        if pool := self._live_pool():
            # Few variables, met again and again, make the longer chains of cause and effect.
            names = [*pool.twins, "x", "x", *list(pool.twins)[len(ROOTS) :][-2:]]
            self._on(pool, template, names[first % len(names)], second, mode)

    def _on(self, pool: Pool, template: str, a: str, second: int, mode: str | None) -> None:
        """The step, after whatever a plain tensor would need for it."""
        twin = pool.twins[a]
        alike = [name for name, other in pool.twins.items() if other.shape == twin.shape]
        step = Step(template, a, alike[second % len(alike)], "", mode)
        if step.family == "backward" and not twin.requires_grad:
            self._take(step._replace(template=FAMILIES["requires_grad"][0], mode=None))
        if ".grad" in template and twin.is_leaf and twin.grad is None:
            self._take(step._replace(template=FAMILIES["backward"][0], mode=None))
        writes = not step.target and step.family not in ("backward", "requires_grad")
        if writes and twin.is_leaf and twin.requires_grad:
            step = step._replace(mode=mode or "no_grad")
        self._take(step)

    def _take(self, step: Step) -> None:
        if not (pool := self._live_pool()):
            return
        batch, step = self._batch, step._replace(new=f"v{len(pool.program)}")
        batch.record((*pool.program, step))
        on_instance = any(isinstance(pool.ours[name], batch.subject.cls) for name in step.operands)
        try:
            ending = pool.take(step)
            batch.counts[ending] += on_instance
            batch.counts["operations"] += (
                on_instance and ending == "ran" and step.family in COMPUTING
            )
        except Diverged as divergence:
            batch.counts["ran"] += 1
            batch.divergences.append((pool.program, divergence.outcome(pool.program)))
            self._is_over = True
        except (Exception, Skip):  # its earlier steps do not run a second time
            batch.counts["refused"] += 1
            self._is_over = True

    @stateful.rule(write=st.sampled_from(FAMILIES["in_place"]), first=_PICK, second=_PICK)
    def write_and_read_again(self, write: str, first: int, second: int) -> None:
        """What a stale cache needs, and chance alone seldom brings."""
        pool = self._live_pool()
        if pool and (reads := [step for step in pool.program if step.target]):
            read = reads[first % len(reads)]
            self._on(pool, write, read.a, second, None)
            self._take(read)

    def teardown(self) -> None:
        self._slate.close()


def _rule(family: str) -> Any:
    def step(self: _Machine, template: str, first: int, second: int, mode: str | None) -> None:
        self.pick(template, first, second, mode)

    step.__name__ = family
    templates = st.sampled_from(FAMILIES[family])
    return stateful.rule(template=templates, first=_PICK, second=_PICK, mode=_MODE)(step)


Programs: Any = type("Programs", (_Machine,), {family: _rule(family) for family in FAMILIES})


def replay(subject: Subject, program: Program) -> tuple[Program, Diverged] | None:
    """The steps up to the first divergence, and that. None if a step is dropped first."""
    pool = Pool(subject)
    try:
        for step in program:
            if pool.take(step) != "ran":
                break
    except Diverged as divergence:
        return pool.program, divergence
    except (Exception, Skip):  # as in the search
        pass
    return None
