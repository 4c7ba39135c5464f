"""A run against a baseline."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from subclass_lab.baseline.diffing import is_worse, now_passes, verdict
from subclass_lab.baseline.document import Baseline
from subclass_lab.baseline.entries import Entry
from subclass_lab.baseline.globs import Catalogue, alternatives, varies
from subclass_lab.results import FINDINGS, Change, Report, Result
from subclass_lab.vocabulary.words import printable


class AcceptedCells(NamedTuple):
    """What a baseline says of one subject, on one torch and device."""

    known: list[tuple[Entry, set[str]]]
    coverage: Entry | None
    passed: set[str]


class Comparison:
    def __init__(self, baseline: Baseline, catalogue: Catalogue, run: Report) -> None:
        self._baseline, self._catalogue, self._strict = baseline, catalogue, run.strict
        self._entries = [entry for entry in baseline.entries if entry.applies(run.environment)]
        self._of_owners = [entry for entry in self._entries if entry.owner]
        self._entries = [entry for entry in self._entries if not entry.owner]
        self.accepted = functools.cache(self._accepted)

    def _accepted(self, subject: str) -> AcceptedCells:
        name = printable(subject).strip()
        entries = [entry for entry in self._entries if entry.subject == name]
        entries = entries or [e for e in self._entries if e.subject.lower() == name.lower()]
        known = [(e, self._catalogue.cells(e.ids)) for e in entries if e.table == "known"]
        tables = [entry for entry in entries if entry.table == "passed"]
        coverage = max(tables, key=lambda e: bool(e.torch) + bool(e.device), default=None)
        if coverage is None:
            return AcceptedCells(known, None, set())
        passed = self._catalogue.cells(coverage.ids) - self._catalogue.cells(coverage.excepted)
        passed = {i for i in passed if i in self._baseline.seen and not varies(i)}
        # A subject's handlers are listed by name, since a glob would also match its later ones.
        named = {one for glob in coverage.ids for one in alternatives(glob) if varies(one)}
        return AcceptedCells(known, coverage, passed | named & set(self._catalogue.ids))

    def entries_for(self, result: Result) -> list[Entry]:
        return [entry for entry, cells in self.accepted(result.subject).known if result.id in cells]

    def entry_of_its_owner(self, result: Result) -> Entry | None:
        for entry in self._of_owners:
            is_its = (entry.owner, entry.subject) == (
                result.owner,
                printable(result.subject).strip(),
            )
            if is_its and result.id in self._catalogue.cells(entry.ids):
                return entry
        return None

    def judge(self, result: Result) -> Result:
        """The result, marked as known or as a change. One cell is enough to tell."""
        accepted, entries = self.accepted(result.subject), self.entries_for(result)
        was = "pass" if result.id in accepted.passed else None
        if result.known:  # as an expected failure, whose kind only the baseline may remember
            if entries and all(is_worse(entry.status, entry.kind, result) for entry in entries):
                return _changed(dataclasses.replace(result, known=None), "worse", entries[0])
            return result
        if inherited := self.entry_of_its_owner(result):
            return dataclasses.replace(result, known=inherited.reason or f"{result.owner}'s")
        if result.status in FINDINGS:
            for entry in entries:
                if not is_worse(entry.status, entry.kind, result):
                    return dataclasses.replace(result, known=entry.reason or "in the baseline")
            if entries:
                return _changed(result, "worse", entries[0])
            if result.status != "warn" or self._strict:
                is_newer = self._baseline.seen.is_newer(result.id)
                return dataclasses.replace(
                    result, change="unreviewed" if is_newer else "new", was=was
                )
        elif result.status in ("skip", "unsupported") and was and not entries:
            return dataclasses.replace(result, change="lost", was=was)
        # A glob that someone widened also matches cells that passed all along.
        did_not_pass = accepted.coverage and not was and result.id in self._baseline.seen
        if now_passes([result.status]) and entries and did_not_pass:
            return _changed(result, "fixed", entries[0])
        return result

    def judge_all(self, results: Sequence[Result]) -> list[Result]:
        """Also finds the globs that none of their cells needs any longer."""
        statuses: dict[str, dict[str, str]] = {}
        for result in results:
            statuses.setdefault(result.subject, {})[result.id] = result.status
        needless: dict[tuple[str, str], Entry] = {}
        for subject, status_of in statuses.items():
            for entry, _ in self.accepted(subject).known:
                for glob in (one for written in entry.ids for one in alternatives(written)):
                    cells = self._catalogue.matching(glob)
                    if now_passes(map(status_of.get, cells)):
                        needless |= {(subject, i): entry for i in cells if status_of[i] == "pass"}
        pairs = ((result, needless.get((result.subject, result.id))) for result in results)
        return [_changed(r, "fixed", entry) if entry else self.judge(r) for r, entry in pairs]


def passed_by_name(
    baseline: Baseline | None, environment: Mapping[str, str], subject: str
) -> list[str]:
    """Cells of handlers and methods. They run even if those are gone, so that the loss shows."""
    if baseline is None:
        return []
    comparison = Comparison(baseline, Catalogue([]), Report(environment, ()))
    coverage = comparison.accepted(subject).coverage
    globs = coverage.ids if coverage else ()
    return [one for glob in globs for one in alternatives(glob) if varies(one)]


def _changed(result: Result, change: Change, entry: Entry) -> Result:
    was = verdict(entry.status or "fail", entry.kind)
    return dataclasses.replace(result, change=change, was=was)


def compared(report: Report, baseline: Baseline, catalogue: Catalogue) -> Report:
    comparison = Comparison(baseline, catalogue, report)
    results = tuple(comparison.judge_all(report.results))
    return dataclasses.replace(report, results=results, baseline=str(baseline.path))
