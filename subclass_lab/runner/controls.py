"""The workers of the controls and the references, which all subjects of a run share."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from subclass_lab.fuzz.program import Program
from subclass_lab.runner.executors import Executor
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.outcomes import Outcome
from subclass_lab.vocabulary.profiles import Family

Trial = Cell | Program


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

    def run(self, family: Family, trial: Trial) -> Outcome:
        if (family, trial) not in self._outcomes:  # a known answer need not wait for the lock
            with self.executor(family, trial) as executor:
                if (family, trial) not in self._outcomes:
                    ran = executor.run(trial) if isinstance(trial, Cell) else executor.replay(trial)
                    self._outcomes[family, trial] = ran
        return self._outcomes[family, trial]

    def share(self, family: Family, program: Program, problem: Outcome) -> bool:
        return any(map(problem.is_like, self.run(family, program).problems))
