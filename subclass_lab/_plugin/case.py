"""A cell or a search as a test, and its verdict as pytest's outcome."""

import dataclasses
import warnings
from collections.abc import Callable

import pytest

from subclass_lab._plugin.lab import REFRESH, Lab
from subclass_lab._run import Run
from subclass_lab.results import LabError, Result, explain, is_let_pass
from subclass_lab.runner.cell_jobs import CellJob
from subclass_lab.runner.plan import Target, plan_for_objects
from subclass_lab.vocabulary.words import printable, stale_message


class Case:
    """One cell on one subject. Its handlers are one case: listing them would run its code."""

    def __init__(self, target: Target, name: str, job: CellJob, lab: Callable[[], Lab]) -> None:
        self._target, self._job, self._lab = target, job, lab
        self.subject = name
        self.id = job.cell.id
        self.area = job.cell.area

    def __repr__(self) -> str:
        return f"{self.subject}-{self.id}"

    def run(self) -> Result:
        """Fail, skip, xfail or warn as the verdict says."""
        __tracebackhide__ = True
        lab = self._lab()
        verdicts = lab.run(self._target, self._job, self.subject)
        if len(verdicts) == 1:
            return conclude(f"{self.subject}-{verdicts[0][0].id}", *verdicts[0], lab)
        passed, endings = [], list[BaseException]()
        for result, stale in verdicts:
            try:
                passed.append(conclude(f"{self.subject}-{result.id}", result, stale, lab))
            except (pytest.fail.Exception, pytest.skip.Exception) as ending:
                endings.append(ending)
        expected = [one for one in endings if isinstance(one, pytest.xfail.Exception)]
        failed = [str(one) for one in endings if type(one) is pytest.fail.Exception]
        if failed:
            pytest.fail("\n\n".join(dict.fromkeys(failed)), pytrace=False)
        if expected or not passed:
            raise [*expected, *endings, pytest.skip.Exception("it has no such handler")][0]
        return passed[0]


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
    if is_let_pass(result, lab.fail_on) and result.status != "warn":
        whose = f"{result.owner}'s" if result.owner else f"of {result.harm} harm"
        pytest.xfail(printable(f"{whose}: {result.heading or result.message}"))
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
