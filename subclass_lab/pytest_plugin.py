"""The same cells as pytest items. Until a test uses the lab, this loads nothing more of it."""

import functools
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from subclass_lab.vocabulary.areas import AREAS

if TYPE_CHECKING:
    from subclass_lab._plugin.lab import Lab

__all__ = ["parametrize_with_checks", "parametrize_with_fuzzing"]

_sessions: list["_Session"] = []  # a stack, since pytest can run inside pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("subclass_lab")
    flag = functools.partial(group.addoption, action="store_true")
    flag("--lab-isolate", help="run each subclass in a worker, so that a crash fails one test")
    group.addoption("--lab-checks", action="append", default=[], help="a file or module of checks")
    group.addoption("--lab-baseline", metavar="FILE", help="fail only on what differs from it")
    group.addoption("--lab-fail-on", metavar="any|high|own[,...]", help="let other findings xfail")
    flag("--lab-update-baseline", help="accept this run's results into it")
    flag("--lab-watch", help="compare each operator that a test calls on a subclass with its twin")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "lab: every case of subclass-lab")
    session = _Session(config)
    for area in (*AREAS, "fuzz"):
        session.add_marker(area)
    config.pluginmanager.register(session)
    config.add_cleanup(session.close)
    _sessions.append(session)
    early = "baseline", "update_baseline", "checks", "fail_on"
    if any(config.getoption(f"lab_{name}") for name in early):
        session.lab()  # a bad file is one error, before any test
    if config.getoption("lab_watch"):
        from subclass_lab._plugin.watching import Watching

        config.pluginmanager.register(Watching(session.lab().strict))


class _Session:
    """Results ride on the test reports, which is how pytest-xdist brings them to one process."""

    def __init__(self, config: pytest.Config | None) -> None:
        self._config = config
        self._lab: Lab | None = None
        self._records: list[dict[str, Any]] = []
        self._last_word = ""

    def add_marker(self, area: str) -> None:
        assert self._config
        self._config.addinivalue_line("markers", f"lab_{area}: the {area} checks of subclass-lab")

    def lab(self) -> "Lab":
        from subclass_lab._plugin.lab import Lab
        from subclass_lab.results import LabError
        from subclass_lab.vocabulary.words import printable

        try:
            self._lab = self._lab or Lab(self._config)
        except LabError as error:
            raise pytest.UsageError(printable(str(error))) from None
        return self._lab

    def close(self) -> None:
        _sessions.remove(self)
        if self._lab:
            self._lab.close()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        outcome = yield
        if self._lab and self._lab.unreported:
            outcome.get_result().lab_results, self._lab.unreported = self._lab.unreported, []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._records += getattr(report, "lab_results", ())

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._records or hasattr(session.config, "workerinput"):
            return
        from subclass_lab.results import LabError

        is_complete = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        try:
            self._last_word, is_well = self.lab().finish(self._records, is_complete)
        except LabError as error:
            self._last_word, is_well = str(error), False
        if not is_well and not exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._last_word:
            terminalreporter.section("subclass-lab")
            terminalreporter.write_line(self._last_word)


@pytest.fixture
def sim_device() -> Any:
    """A second device, simulated on the CPU. It stays for the rest of this pytest process."""
    from subclass_lab._torch import simulated

    if reason := simulated.why_impossible():
        pytest.skip(reason)
    return simulated.simulated_device()


@functools.cache
def _without_plugin() -> _Session:
    return _Session(None)


def _lab() -> "Lab":
    return (_sessions[-1] if _sessions else _without_plugin()).lab()


def _marks(area: str) -> list[pytest.MarkDecorator]:
    if not _sessions:
        return []
    if area not in (*AREAS, "fuzz"):
        _sessions[-1].add_marker(area)
    return [pytest.mark.lab, getattr(pytest.mark, f"lab_{area}")]


def parametrize_with_checks(
    subjects: Any,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    checks: Any = None,
) -> pytest.MarkDecorator:
    """Give a test's ``case`` argument each cell of each subject; the test calls ``case.run()``."""
    from subclass_lab._plugin.case import Case
    from subclass_lab.runner.cell_jobs import CellJob
    from subclass_lab.runner.plan import distinct_names, targets_in
    from subclass_lab.runner.selection import Selection

    selection = Selection.of(only, skip, checks)
    cells, targets = _lab().cells(selection), targets_in(subjects)
    marks = {area: _marks(area) for area in {cell.area for cell in cells}}
    cases = [
        pytest.param(Case(target, name, CellJob(cell, selection), _lab), marks=marks[cell.area])
        for target, name in zip(targets, distinct_names(targets), strict=True)
        for cell in cells
    ]
    return pytest.mark.parametrize("case", cases, ids=repr)


def parametrize_with_fuzzing(
    subjects: Any, *, seconds: float = 30, seed: int | None = None
) -> pytest.MarkDecorator:
    """Give a test's ``case`` argument a search of each subject; the test calls ``case.run()``."""
    from subclass_lab._plugin.case import FuzzCase
    from subclass_lab.runner.plan import distinct_names, targets_in

    targets = targets_in(subjects)
    cases = [
        pytest.param(FuzzCase(target, name, seconds, seed, _lab), marks=_marks("fuzz"))
        for target, name in zip(targets, distinct_names(targets), strict=True)
    ]
    return pytest.mark.parametrize("case", cases, ids=repr)
