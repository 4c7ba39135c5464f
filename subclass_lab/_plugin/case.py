"""A cell as a test, and its verdict as pytest's outcome."""

import warnings
from collections.abc import Callable

import pytest

from subclass_lab._plugin.lab import REFRESH, Lab
from subclass_lab.results import Result, explain, printable, stale_message
from subclass_lab.runner.cells import Cell
from subclass_lab.runner.entries import Entry


class Case:
    """One cell on one subject."""

    def __init__(self, entry: Entry, name: str, cell: Cell, lab: Callable[[], Lab]) -> None:
        self._entry, self._cell, self._lab = entry, cell, lab
        self.subject = name
        self.id = cell.id
        self.area = cell.area

    def __repr__(self) -> str:
        return f"{self.subject}-{self.id}"

    def run(self) -> Result:
        """Fail, skip, xfail or warn as the verdict says."""
        __tracebackhide__ = True
        lab = self._lab()
        return conclude(repr(self), *lab.run(self._entry, self._cell, self.subject), lab)


def conclude(title: str, result: Result, stale: str | None, lab: Lab) -> Result:
    __tracebackhide__ = True
    told = printable(f"{title}\n{explain(result)}")
    if result.change and not lab.updates:
        pytest.fail(f"{result.change}, against the baseline: {told}\n{REFRESH}", pytrace=False)
    if result.known:
        pytest.xfail(printable(result.known))
    if result.status in ("skip", "unsupported"):
        pytest.skip(printable(f"{result.status}: {result.message}"))
    if result.change in ("new", "worse"):
        pytest.xfail(printable(f"accepted into the baseline: {result.message}"))
    if result.status in ("fail", "error") or (lab.strict and result.status != "pass"):
        pytest.fail(told, pytrace=False)
    if result.status == "upstream":
        pytest.xfail(printable(f"torch's doing: {result.message}"))
    if stale:
        pytest.fail(printable(stale_message(stale)), pytrace=False)
    if result.status == "warn":
        warnings.warn(told, stacklevel=3)
    return result
