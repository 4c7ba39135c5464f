"""What every format says of a run, in the same words."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from subclass_lab import results as model
from subclass_lab.results import CHANGES, Report, Result, details, findings
from subclass_lab.vocabulary.areas import VARYING
from subclass_lab.vocabulary.causes import BASIC_FACTS
from subclass_lab.vocabulary.words import plural, stale_message

_KINDS = {"wrong": "silently wrong", "raised": "raises", "crash": "crashes", "timeout": "hangs"}
_CHECKS_NAMED = 4


def shown_status(result: Result) -> str:
    return "known" if result.known else result.status


def counts_by_area(results: Sequence[Result]) -> dict[str, dict[str, Counter[str]]]:
    counts: dict[str, dict[str, Counter[str]]] = {}
    for result in results:
        by_area = counts.setdefault(result.subject, {})
        status = "upstream" if result.status == "upstream" else shown_status(result)
        by_area.setdefault(result.area, Counter())[status] += 1
    return counts


def score(counts: Counter[str]) -> tuple[str, str]:
    """Such as "3/8 4 fail", and the status that colours it."""
    ran = counts.total() - counts["skip"] - counts["unsupported"]
    if not ran:
        return "-", "skip"
    worst = next((s for s in ("error", "fail", "warn", "known") if counts[s]), None)
    label = f" {counts[worst]} {worst}" if worst else ""
    return f"{counts['pass']}/{ran}{label}", worst or "pass"


def badge(result: Result) -> str:
    if result.change in ("new", "worse", "unreviewed"):
        return f"{result.change} {result.status}".upper()
    if result.known and result.status == "upstream":
        return "KNOWN UPSTREAM"
    return (result.change or shown_status(result)).upper()


class Sections(NamedTuple):
    """The findings of a run, in the order in which every format shows them.

    Attributes:
        own: the class's own that are high, and whatever differs from the baseline.
        low: its own that are low.
        inherited: those whose line lies in a base class of another package.
        traps: faults of torch that are silent or fatal, and that the class can avoid.
        upstream: the other faults of torch.
        known: those that the baseline or ``expected_failures`` accept.
    """

    own: list[list[Result]]
    low: list[list[Result]]
    inherited: list[list[Result]]
    traps: list[list[Result]]
    upstream: list[list[Result]]
    known: list[list[Result]]


Titled = tuple[str, list[list[Result]]]
TITLES = {
    "own": "Findings",
    "low": "Low: only a contract is broken, or few of its users make the call",
    "inherited": "In a base class of another package",
    "traps": "Traps: torch's default is wrong here, and your class can avoid it",
    "upstream": "Other faults of torch, which a minimal subclass shows too",
    "known": "Known",
}


def sections(report: Report) -> Sections:
    found = Sections([], [], [], [], [], [])
    for finding in findings(result for result in report.results if result.area != "setup"):
        first = finding[0]
        is_usual = not first.change or model.is_let_pass(first, report.fail_on)
        if first.known:
            (found.upstream if first.status == "upstream" else found.known).append(finding)
        elif is_usual and model.inherited_from(first):
            found.inherited.append(finding)
        elif is_usual and first.harm == "low" and first.status != "upstream":
            found.low.append(finding)
        elif (
            first.status != "upstream" or first.change in ("new", "worse", "fixed") or report.strict
        ):
            found.own.append(finding)
        else:
            (found.traps if model.is_trap(first) else found.upstream).append(finding)
    return found


def titled(report: Report) -> tuple[list[Titled], list[Titled]]:
    """The sections that hold anything, with their counts: those to show, and those to fold."""
    named = [
        (f"{TITLES[name]} ({len(groups)})", groups)
        for name, groups in sections(report)._asdict().items()
    ]
    return [one for one in named[:4] if one[1]], [one for one in named[4:] if one[1]]


def heading(result: Result) -> str:
    """A cell that is lost or fixed has no symptom. A report of an older release may have none."""
    return result.id if result.change in ("lost", "fixed") else result.heading or result.id


def whose(result: Result) -> str:
    is_finding = result.kind and result.change not in ("lost", "fixed")
    owner = "torch" if result.status == "upstream" else result.owner
    name = f"{owner} (seen on {result.subject})" if owner and is_finding else result.subject
    return f"{name}, {_KINDS[result.kind or '']}" if is_finding else name


def rows(finding: Sequence[Result]) -> list[tuple[str, str]]:
    """The labelled lines of a finding or a change."""
    # The other cells' problems may be of another mistake, and then no finding would show them.
    also = [*finding[0].also[:1], *(cell.also[0] for cell in finding[1:] if cell.also)]
    also = list(dict.fromkeys([*also, *finding[0].also]))
    seen_in = tuple(dict.fromkeys(one for cell in finding for one in cell.configurations))
    found = details(dataclasses.replace(finding[0], also=tuple(also), configurations=seen_in))
    found += [("harm", harm)] if (harm := finding[0].harm) else []
    if len(finding) > 1:
        checks = Counter(map(_check_or_handler, finding))
        shown = [f"{check} ({count})" for check, count in list(checks.items())[:_CHECKS_NAMED]]
        rest = len(checks) - _CHECKS_NAMED
        more = f" and {plural(rest, 'more check')}" if rest > 0 else ""
        found.append(("cells", f"{len(finding)}, in {', '.join(shown)}{more}"))
    elif heading(finding[0]) != finding[0].id:
        found.append(("cell", finding[0].id))
    return found


def _check_or_handler(result: Result) -> str:
    check = result.id.partition("[")[0]
    return result.id if check in VARYING else check


def environment(report: Report) -> str:
    return ", ".join(f"{name} {value}" for name, value in report.environment.items())


def errors(report: Report) -> list[str]:
    """Why the run could not be done."""
    found = [result.message for result in report.results if result.area == "setup"]
    if not report.complete:
        found.append("interrupted; the report holds the cells that had finished")
    elif not found and report.exit_code == 2 and all(r.status != "error" for r in report.results):
        found.append("nothing ran: every chosen cell was skipped or refused")
    return found


def other_failures(report: Report) -> list[str]:
    """What fails the run, and is no cell."""
    stale = [f"{name}: {stale_message(g)}" for name, globs in report.stale.items() for g in globs]
    return stale + [problem for _, problem in model.unmet(report)]


def conclusion(report: Report) -> str:
    failing = [result for result in report.failures if result.area != "setup"]
    changes = Counter(result.change for result in failing)
    if report.baseline and (said := [c for c in CHANGES if changes[c]]):
        counts = ", ".join(f"{changes[change]} {change}" for change in said)
        return (
            f"Cells that differ from {report.baseline}: {counts}. "
            "To accept them, run this again with --update-baseline."
        )
    found = sections(report)
    firsts = [group[0] for group in (*found.own, *found.low, *found.inherited)]
    mild = sum(first not in failing and not first.change for first in firsts)
    warnings = f"{plural(mild, 'finding')} let pass" if report.fail_on else plural(mild, "warning")
    if failing:
        high = sum(first.harm != "low" for first in firsts)
        split = f": {high} high, {len(firsts) - high} low" if high < len(firsts) else ""
        return f"{plural(len(firsts), 'finding')}{split}."
    if report.ok:
        ending = f"Nothing differs from {report.baseline}" if report.baseline else "Nothing failed"
        # Only where the check that reports the fault was left out of the run.
        causes = {r.cause for r in report.results if r.status == "skip"}
        unseen = {home for home in BASIC_FACTS.values() if home in causes}
        unseen -= {result.id.partition("[")[0] for result in report.results}
        hint = f", but cells were skipped for a fault that {' and '.join(sorted(unseen))} reports"
        ending += ", but torch cannot work here" if model.torch_failures(report) else ""
        count = sum(result.change == "unreviewed" for result in report.results)
        newer = f" Unreviewed cells of newer checks: {count}. --update-baseline accepts them."
        return f"{ending}{hint * bool(unseen)}{f'; {warnings}' * bool(mild)}.{newer * bool(count)}"
    return ""


def totals(results: Sequence[Result]) -> str:
    known = sum(bool(result.known) for result in results)
    return model.tally(results) + (f" ({known} known)" if known else "")
