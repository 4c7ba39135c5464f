"""The same cells as pytest items. Loading this plugin does not import torch."""

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from subclass_lab.results import Result
    from subclass_lab.runner.cells import Cell
    from subclass_lab.runner.single import OneAtATime

__all__ = ["parametrize_with_checks"]

_RUNNER: "pytest.StashKey[OneAtATime]" = pytest.StashKey()
_configs: list[pytest.Config] = []  # a stack, since pytest can run inside pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("subclass_lab").addoption(
        "--lab-isolate",
        action="store_true",
        help="run each subclass in a worker process, so that a crash or a hang is one failed test",
    )


def pytest_configure(config: pytest.Config) -> None:
    _configs.append(config)


def pytest_unconfigure(config: pytest.Config) -> None:
    if config in _configs:
        _configs.remove(config)
    if _RUNNER in config.stash:
        config.stash[_RUNNER].close()


def _runner() -> "OneAtATime":
    from subclass_lab.runner import single

    if not _configs:  # the plugin is turned off
        return single.shared()
    config = _configs[-1]
    if _RUNNER not in config.stash:
        config.stash[_RUNNER] = single.OneAtATime(config.getoption("lab_isolate"))
    return config.stash[_RUNNER]


class Case:
    """One cell on one subject."""

    def __init__(self, entry: Any, cell: "Cell") -> None:
        self._entry, self._cell = entry, cell
        self.subject: str = entry.name
        self.id = cell.id
        self.area = cell.area

    def __repr__(self) -> str:
        return f"{self.subject}-{self.id}"

    def run(self) -> "Result":
        """Fail, skip, xfail or warn as the verdict says."""
        from subclass_lab.results import explain, stale_message

        __tracebackhide__ = True
        result, stale = _runner().run(self._entry, self._cell)
        if result.known:
            pytest.xfail(result.known)
        if result.status == "upstream":
            pytest.xfail(f"torch's doing: {result.message}")
        if result.status in ("skip", "unsupported"):
            pytest.skip(f"{result.status}: {result.message}")
        if result.status in ("fail", "error"):
            pytest.fail(f"{self!r}\n{explain(result)}", pytrace=False)
        if stale:
            pytest.fail(stale_message(stale), pytrace=False)
        if result.status == "warn":
            warnings.warn(f"{self!r}\n{explain(result)}", stacklevel=2)
        return result


def parametrize_with_checks(
    subjects: Any,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
) -> pytest.MarkDecorator:
    """Give a test's ``case`` argument each cell of each subject; the test calls ``case.run()``."""
    from subclass_lab.runner.api import entries_for
    from subclass_lab.runner.cells import split_selectors
    from subclass_lab.runner.plan import plan

    cells = plan(split_selectors(only), split_selectors(skip))
    cases = [Case(entry, cell) for entry in entries_for(subjects) for cell in cells]
    return pytest.mark.parametrize("case", cases, ids=repr)
