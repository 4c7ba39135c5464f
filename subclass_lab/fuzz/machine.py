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

from subclass_lab.checks._subject import Subject
from subclass_lab.fuzz.oracle import Mismatch
from subclass_lab.fuzz.pool import Pool
from subclass_lab.fuzz.program import FAMILIES, MODES, ROOTS, Divergence, Program, Step, Tally

CleanSlate = Callable[[], contextlib.AbstractContextManager[Any]]

_SETTINGS = hypothesis.settings(
    hypothesis.settings.get_profile("default"),  # whatever profile the user or a CI host loads
    max_examples=30,
    stateful_step_count=20,
    phases=[hypothesis.Phase.generate],
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
_PICK = st.sampled_from(range(60))
_MODE = st.sampled_from([None] * 17 + [MODES[0]] * 2 + [MODES[1]])
# Most faults need a write between two reads, so these families have a second rule.
_FAVOURED = ("in_place", "view", "matmul")


class Search:
    """One batch of programs, which its seed alone decides.

    Before each step, the program so far goes to ``journal``, to outlive a crash or a hang.
    """

    def __init__(self, subject: Subject, clean_slate: CleanSlate, journal: IO[str]) -> None:
        self.subject, self.clean_slate, self._journal = subject, clean_slate, journal
        self.divergences: list[Divergence] = []
        self.counts: Counter[str] = Counter()
        self.deadline = 0.0

    def run(self, seed: str, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        machine: Any = hypothesis.seed(seed)(lambda: Programs(self))
        stateful.run_state_machine_as_test(machine, settings=_SETTINGS)

    @property
    def tally(self) -> Tally:
        return Tally(self.counts["programs"], self.counts["ran"], self.counts["refused"])

    def record(self, program: Program) -> None:
        print(json.dumps([self.tally, program]), file=self._journal, flush=True)


class _Machine(stateful.RuleBasedStateMachine):
    """It never raises: whether a divergence is the class's own is for the runner to find out."""

    def __init__(self, search: Search) -> None:
        super().__init__()
        self._search, self._slate = search, contextlib.ExitStack()
        self._pool: Pool | None = None
        self._is_over = False

    def take(self, template: str, first: int, second: int, mode: str | None) -> None:
        search = self._search
        if self._is_over or (search.counts["ran"] and time.monotonic() > search.deadline):
            return
        if self._pool is None:
            self._slate.enter_context(search.clean_slate())
            self._pool = Pool(search.subject)
            search.counts["programs"] += 1
        pool, names = self._pool, list(self._pool.twins)
        # Few variables, met again and again, make the longer chains of cause and effect.
        names += ["x", "x", *names[len(ROOTS) :][-2:]]
        a = names[first % len(names)]
        alike = [name for name in names if pool.twins[name].shape == pool.twins[a].shape]
        step = Step(template, a, alike[second % len(alike)], f"v{len(pool.program)}", mode)
        search.record((*pool.program, step))
        try:
            search.counts[pool.take(step)] += 1
        except Mismatch as mismatch:
            search.counts["ran"] += 1
            search.divergences.append(Divergence(pool.program, mismatch.aspect, str(mismatch)))
            self._is_over = True
        except Exception:  # its earlier steps do not run a second time, so nothing is comparable
            search.counts["refused"] += 1
            self._is_over = True

    def teardown(self) -> None:
        self._slate.close()


def _rule(name: str, family: str) -> Any:
    def step(self: _Machine, template: str, first: int, second: int, mode: str | None) -> None:
        self.take(template, first, second, mode)

    step.__name__ = name
    templates = st.sampled_from(FAMILIES[family])
    return stateful.rule(template=templates, first=_PICK, second=_PICK, mode=_MODE)(step)


_RULES = {family: family for family in FAMILIES} | {f"{f}_again": f for f in _FAVOURED}
Programs: Any = type("Programs", (_Machine,), {name: _rule(name, f) for name, f in _RULES.items()})


def replay(subject: Subject, program: Program) -> tuple[Program, Mismatch] | None:
    """The steps up to the first mismatch, and that. None if a step is dropped first."""
    pool = Pool(subject)
    try:
        for step in program:
            if pool.take(step) != "ran":
                break
    except Mismatch as mismatch:
        return pool.program, mismatch
    except Exception:  # as in the search
        pass
    return None
