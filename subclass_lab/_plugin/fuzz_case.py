"""One subject's search as a test."""

import dataclasses
from collections.abc import Callable

from subclass_lab._plugin.case import conclude
from subclass_lab._plugin.lab import Lab
from subclass_lab.results import Result
from subclass_lab.runner.api import fuzz_entries
from subclass_lab.runner.entries import Entry


class FuzzCase:
    id, area = "fuzz.search", "fuzz"

    def __init__(
        self, entry: Entry, name: str, seconds: float, seed: int | None, lab: Callable[[], Lab]
    ) -> None:
        self._entry, self._seconds, self._seed, self._lab = entry, seconds, seed, lab
        self.subject = name

    def __repr__(self) -> str:
        return f"{self.subject}-{self.id}"

    def run(self) -> Result:
        """Fails with the shrunk program."""
        __tracebackhide__ = True
        lab = self._lab()
        seed = lab.settings.seed if self._seed is None else self._seed
        settings = dataclasses.replace(lab.settings, seed=seed, thorough=False)
        entry = Entry(self._entry.address, self._entry.obj, self._entry.name)
        report = fuzz_entries([entry], settings, self._seconds, None, lab.strict, None)
        return conclude(repr(self), (report.failures or report.results[-1:])[0], None, lab)
