"""``--lab-watch``: each test under a watch of its own, and one summary of them all."""

import warnings
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from subclass_lab.results import Report, explain, findings
from subclass_lab.vocabulary.words import printable
from subclass_lab.watching.session import NOTHING_SEEN, Watch, listed

_WATCH = pytest.StashKey[Watch]()
_WORDS = {"fail": "went wrong", "warn": "imprecise", "pass": "compared"}
_WORST_FIRST = (*_WORDS, "skip")


class Watching:
    """What a watch saw rides on the test's report, which pytest-xdist brings to one process."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._has_run = strict, False
        self._seen: dict[str, dict[str, tuple[str, str]]] = {}
        self._has_compiled = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if item.get_closest_marker("lab"):  # the lab's own cases do their own comparing
            return (yield)
        with item.stash.setdefault(_WATCH, Watch(None, self._strict)):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        __tracebackhide__ = True
        if _WATCH not in item.stash:
            return (yield)
        watch = item.stash[_WATCH]
        try:
            with watch:
                yield
        except BaseException:
            item.add_report_section("call", "subclass-lab watch", _told(watch.report))
            raise
        report = watch.report
        if report.exit_code == 1:
            pytest.fail(_told(report), pytrace=False)
        if told := _told(report):
            warnings.warn(told, stacklevel=1)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        made = yield
        if call.when == "teardown" and _WATCH in item.stash:
            report = item.stash[_WATCH].report
            del item.stash[_WATCH]
            made.lab_compiled = "torch.compile" in report.notes
            made.lab_watched = [
                (r.subject, r.operator, r.status, r.message) for r in report.results if r.operator
            ]
        return made

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_run = True
        self._has_compiled |= getattr(report, "lab_compiled", False)
        for subject, operator, status, message in getattr(report, "lab_watched", ()):
            operators = self._seen.setdefault(subject, {})
            both = operators.get(operator, (status, message)), (status, message)
            operators[operator] = min(both, key=lambda one: _WORST_FIRST.index(one[0]))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._problem() and not (exitstatus or hasattr(session.config, "workerinput")):
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._has_run:
            terminalreporter.section("subclass-lab watch")
            terminalreporter.write_line(printable("\n".join(self._summary())))

    def _problem(self) -> str | None:
        statuses = {status for one in self._seen.values() for status, _ in one.values()}
        if not self._has_run or statuses - {"skip"}:
            return None
        return "no call could be compared" if statuses else NOTHING_SEEN

    def _summary(self) -> Iterator[str]:
        for subject, operators in self._seen.items():
            groups: dict[str, list[str]] = {}
            for operator, (status, message) in operators.items():
                groups.setdefault(_WORDS.get(status, f"skipped, as {message}"), []).append(operator)
            yield from (f"{subject}: {words}: {listed(groups[words])}" for words in sorted(groups))
        if self._has_compiled:
            yield "torch.compile: what it traced was not seen"
        if problem := self._problem():
            yield f"Error: {problem}"


def _told(report: Report) -> str:
    firsts = [group[0] for group in findings(report.results) if group[0].operator]
    return printable("\n\n".join(f"{r.subject}: {r.heading}\n{explain(r)}" for r in firsts))
