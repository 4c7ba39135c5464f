"""How one run differs from another."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from subclass_lab.results import BUILD_ID, FINDINGS, Change, LabError, Report, Result
from subclass_lab.vocabulary.outcomes import STOPS

_BLAME = {"upstream": 0, "warn": 1, "fail": 2, "error": 3}


def verdict(status: str, kind: str | None) -> str:
    return f"{status} ({kind})" if kind and status in FINDINGS else status


def is_worse(status: str | None, kind: str | None, now: Result) -> bool:
    """Whether a failure has become the class's own, or is no longer a plain exception."""
    if status and _BLAME[now.status] > _BLAME[status]:
        return True
    is_other_kind = bool(kind) and now.kind not in (kind, "raised")
    return is_other_kind and {kind, now.kind} != set(STOPS)


def now_passes(statuses: Iterable[str | None]) -> bool:
    """Whether a known failure is gone: all of its cells ran, none failed, and one passed."""
    seen = set(statuses)
    return "pass" in seen and seen <= {"pass", "skip", "unsupported"}


class ReportDiff(NamedTuple):
    """``changed`` holds the newer results, with ``change`` and ``was`` set."""

    changed: list[Result]
    common: int
    only_old: list[Result]
    only_new: list[Result]

    @property
    def regressions(self) -> list[Result]:
        return [result for result in self.changed if result.change != "fixed"]


def between(old: Report, new: Report) -> ReportDiff:
    before = {(result.subject, result.id): result for result in old.results}
    old_subjects = {result.subject for result in old.results if result.area != "setup"}
    changed, only_new = [], []
    for result in new.results:
        earlier = before.pop((result.subject, result.id), None)
        if earlier is None and result.area == "setup" and result.subject in old_subjects:
            changed.append(dataclasses.replace(result, change="new", was="built"))
        elif earlier is None:
            only_new.append(result)
        elif change := _change(earlier, result, new.strict):
            was = verdict(earlier.status, earlier.kind)
            changed.append(dataclasses.replace(result, change=change, was=was, known=None))
    # A class that can no longer be built is left out of a module, and keeps only its note.
    left_out = (old_subjects & new.notes.keys()) - {result.subject for result in new.results}
    for subject in sorted(left_out if new.complete else ()):
        note = "; ".join(new.notes[subject])
        changed.append(
            Result(subject, BUILD_ID, "setup", "skip", None, note, change="lost", was="built")
        )
    if len(only_new) == len(new.results):
        raise LabError("the two reports have no cell of one subject in common")
    return ReportDiff(changed, len(new.results) - len(only_new), list(before.values()), only_new)


def _change(old: Result, new: Result, strict: bool) -> Change | None:
    if new.status not in _BLAME:
        if now_passes([new.status]):
            return "fixed" if old.status in _BLAME else None
        return "lost" if old.status == "pass" else None
    if old.status in _BLAME:
        return "worse" if is_worse(old.status, old.kind, new) else None
    return "new" if new.status != "warn" or strict else None
