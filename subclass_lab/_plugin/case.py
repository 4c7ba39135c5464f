"""A cell or a search as a test, and its verdict as pytest's outcome."""

import dataclasses
import warnings
from collections.abc import Callable

import pytest

from subclass_lab._plugin.lab import REFRESH, Lab
from subclass_lab._run import Run
from subclass_lab.results import LabError, Result, explain, printable, stale_message
from subclass_lab.runner.plan import Target, plan_for_objects
from subclass_lab.vocabulary.cells import Cell


class Case:
    """One cell on one subject."""

    def __init__(self, target: Target, name: str, cell: Cell, lab: Callable[[], Lab]) -> None:
        self._target, self._cell, self._lab = target, cell, lab
        self.subject = name
        self.id = cell.id
        self.area = cell.area

    def __repr__(self) -> str:
        return f"{self.subject}-{self.id}"

    def run(self) -> Result:
        """Fail, skip, xfail or warn as the verdict says."""
        __tracebackhide__ = True
        lab = self._lab()
        return conclude(repr(self), *lab.run(self._target, self._cell, self.subject), lab)


class FuzzCase:
    """One subject's search."""

    id, area = "fuzz.search", "fuzz"

    def __init__(
        self, target: Target, name: str, seconds: float, seed: int | None, lab: Callable[[], Lab]
    ) -> None:
        if not seconds > 0:
            raise LabError(f"seconds must be positive, got {seconds}")
        self._target, self._seconds, self._seed, self._lab = target, seconds, seed, lab
        self.subject = name

    def __repr__(self) -> str:
        return f"{self.subject}-{self.id}"

    def run(self) -> Result:
        """Fails with the shrunk program."""
        __tracebackhide__ = True
        lab, given = self._lab(), self._target
        seed = lab.settings.seed if self._seed is None else self._seed
        settings = dataclasses.replace(lab.settings, seed=seed, thorough=False)
        plan = plan_for_objects([Target(given.address, given.obj, given.name)], None, settings)
        report = Run(settings, strict=lab.strict).fuzz(plan, self._seconds)
        if not report.complete:
            raise KeyboardInterrupt
        return conclude(repr(self), (report.failures or report.results[-1:])[0], None, lab)


def conclude(title: str, result: Result, stale: str | None, lab: Lab) -> Result:
    __tracebackhide__ = True
    told = printable(f"{title}\n{explain(result)}")
    if result.change == "unreviewed" and not (lab.strict or lab.updates):
        pytest.xfail(printable(f"unreviewed, in a check newer than the baseline: {result.message}"))
    if result.change and not lab.updates:
        pytest.fail(f"{result.change}, against the baseline: {told}\n{REFRESH}", pytrace=False)
    if result.known:
        pytest.xfail(printable(result.known))
    if result.status in ("skip", "unsupported"):
        pytest.skip(printable(f"{result.status}: {result.message}"))
    if result.change in ("new", "worse", "unreviewed"):
        pytest.xfail(printable(f"accepted into the baseline: {result.message}"))
    if result.status in ("fail", "error") or (lab.strict and result.status != "pass"):
        pytest.fail(told, pytrace=False)
    if result.status == "upstream":
        pytest.xfail(printable(f"caused by torch: {result.message}"))
    if stale:
        pytest.fail(printable(stale_message(stale)), pytrace=False)
    if result.status == "warn":
        warnings.warn(told, stacklevel=3)
    return result
