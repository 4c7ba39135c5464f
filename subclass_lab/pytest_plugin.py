"""The same cells as pytest items. Until a test uses the lab, this loads nothing more of it."""

import functools
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from subclass_lab._areas import AREAS

if TYPE_CHECKING:
    from subclass_lab._plugin.lab import Lab

__all__ = ["parametrize_with_checks", "parametrize_with_fuzzing"]

_sessions: list["_Session"] = []  # a stack, since pytest can run inside pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("subclass_lab")
    group.addoption(
        "--lab-isolate",
        action="store_true",
        help="run each subclass in a worker process, so that a crash or a hang is one failed test",
    )
    group.addoption("--lab-baseline", metavar="FILE", help="fail only on what differs from it")
    group.addoption(
        "--lab-update-baseline", action="store_true", help="accept this run's results into it"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "lab: every case of subclass-lab")
    for area in (*AREAS, "fuzz"):
        config.addinivalue_line("markers", f"lab_{area}: the {area} checks of subclass-lab")
    session = _Session(config)
    config.pluginmanager.register(session)
    config.add_cleanup(session.close)
    _sessions.append(session)
    if config.getoption("lab_baseline") or config.getoption("lab_update_baseline"):
        session.lab()  # a bad file is one error, before any test


class _Session:
    """Results ride on the test reports, which is how pytest-xdist brings them to one process."""

    def __init__(self, config: pytest.Config | None) -> None:
        self._config = config
        self._lab: Lab | None = None
        self._records: list[dict[str, Any]] = []
        self._last_word = ""

    def lab(self) -> "Lab":
        from subclass_lab._plugin.lab import Lab
        from subclass_lab.results import LabError, printable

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


@functools.cache
def _without_plugin() -> _Session:
    return _Session(None)


def _lab() -> "Lab":
    return (_sessions[-1] if _sessions else _without_plugin()).lab()


def _marks(area: str) -> list[pytest.MarkDecorator]:
    return [pytest.mark.lab, getattr(pytest.mark, f"lab_{area}")] if _sessions else []


def parametrize_with_checks(
    subjects: Any,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
) -> pytest.MarkDecorator:
    """Give a test's ``case`` argument each cell of each subject; the test calls ``case.run()``."""
    from subclass_lab._plugin.case import Case
    from subclass_lab.runner.api import entries_for
    from subclass_lab.runner.cells import split_selectors
    from subclass_lab.runner.entries import distinct
    from subclass_lab.runner.plan import plan

    _lab()  # a bad configuration is one error, at collection
    cells = plan(split_selectors(only), split_selectors(skip))
    entries, marks = entries_for(subjects), {area: _marks(area) for area in AREAS}
    cases = [
        pytest.param(Case(entry, name, cell, _lab), marks=marks[cell.area])
        for entry, name in zip(entries, distinct([entry.name for entry in entries]), strict=True)
        for cell in cells
    ]
    return pytest.mark.parametrize("case", cases, ids=repr)


def parametrize_with_fuzzing(
    subjects: Any, *, seconds: float = 30, seed: int | None = None
) -> pytest.MarkDecorator:
    """Give a test's ``case`` argument a search of each subject; the test calls ``case.run()``."""
    from subclass_lab._plugin.fuzz_case import FuzzCase
    from subclass_lab.runner.api import entries_for
    from subclass_lab.runner.entries import distinct

    entries = entries_for(subjects)
    cases = [
        pytest.param(FuzzCase(entry, name, seconds, seed, _lab), marks=_marks("fuzz"))
        for entry, name in zip(entries, distinct([entry.name for entry in entries]), strict=True)
    ]
    return pytest.mark.parametrize("case", cases, ids=repr)
