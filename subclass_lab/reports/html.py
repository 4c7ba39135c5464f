"""One self-contained page: a heat map of checks by subject, filters, and each finding."""

import base64
import hashlib
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from subclass_lab.reports import own_code, readiness, summary
from subclass_lab.results import Report, Result, offer_of_a_base, tally, torch_failures
from subclass_lab.vocabulary.words import coverage_text, printable

_WORST_FIRST = ("error", "fail", "warn", "upstream", "known", "pass", "unsupported", "skip")


class _Square(NamedTuple):
    """One check on one subject."""

    status: str
    statuses: str
    label: str
    title: str


def _shown(result: Result) -> str:
    return "fail" if result.change in ("lost", "fixed") else summary.shown_status(result)


def _square(results: Sequence[Result]) -> _Square:
    counts = Counter(map(_shown, results))
    worst = next(status for status in _WORST_FIRST if counts[status])
    label = worst if counts[worst] == len(results) else f"{counts[worst]}/{len(results)} {worst}"
    reasons = dict.fromkeys(r.message[:200] for r in results if r.status in ("skip", "unsupported"))
    return _Square(worst, " ".join(counts), label, "\n".join([tally(results), *list(reasons)[:3]]))


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath("page", name).read_text(encoding="utf-8")


def _plain(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def render(report: Report) -> str:
    ran = [result for result in report.results if result.area != "setup"]
    cells: dict[str, dict[str, list[Result]]] = {}
    for result in ran:
        by_subject = cells.setdefault(result.id.partition("[")[0], {})
        by_subject.setdefault(result.subject, []).append(result)
    script = _asset("filters.js")
    templates = jinja2.Environment(
        autoescape=True, finalize=_plain, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    present = set(map(_shown, ran))
    return templates.from_string(_asset("report.html")).render(
        report=report,
        summary=summary,
        own_code=own_code,
        coverage_text=coverage_text,
        shown=_shown,
        totals=summary.totals(ran),
        subjects=list(dict.fromkeys(result.subject for result in ran)),
        areas=list(dict.fromkeys(result.area for result in ran)),
        statuses=[status for status in _WORST_FIRST if status in present],
        heat={
            check: {subject: _square(results) for subject, results in by_subject.items()}
            for check, by_subject in cells.items()
        },
        offer=offer_of_a_base(report.results),
        torch_failures=torch_failures(report),
        halves=summary.titled(report),
        readiness=readiness,
        style=_asset("style.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
