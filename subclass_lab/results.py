"""Results and reports: plain data, with no torch."""

import dataclasses
import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from subclass_lab import _notebook
from subclass_lab.vocabulary.areas import SWEEP, VARYING
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.harms import PRODUCTS, Harm
from subclass_lab.vocabulary.profiles import DEFAULT
from subclass_lab.vocabulary.words import (
    caveat_text,
    coverage_text,
    plural,
    printable,
    readiness_text,
    searched,
    stale_message,
)

__all__ = ["Report", "Result"]

SCHEMA = 1
BUILD_ID = "setup.build"  # the one result of a subject that cannot be built

Status = Literal["pass", "fail", "warn", "upstream", "unsupported", "skip", "error"]
Kind = Literal["wrong", "raised", "crash", "timeout"]
Change = Literal["new", "worse", "lost", "fixed", "unreviewed"]

CHANGES: tuple[Change, ...] = ("new", "worse", "lost", "fixed", "unreviewed")
FINDINGS = ("fail", "warn", "upstream")
STATUSES: tuple[Status, ...] = ("pass", "fail", "warn", "upstream", "unsupported", "skip", "error")
_COVERAGE_OF = {"pass": "right", "skip": "not_tried"} | {s: s for s in ("unsupported", "upstream")}
COVERAGE_COUNTS = ("right", "wrong", "unsupported", "upstream", "not_tried")
_OTHER_PROBLEMS_SHOWN = 3
_STATUS_ORDER = ("error", *FINDINGS, "unsupported", "skip", "pass")
_KIND_ORDER = ("wrong", "crash", "timeout", "raised", None)  # silent corruption first


class LabError(ValueError):
    """The run cannot be done. The message names the cause and needs no traceback."""


class UntestedLine(NamedTuple):
    """``why`` is "refused", "not applicable" or "inconclusive"."""

    line: str
    why: str
    reason: str


@dataclass(frozen=True)
class Result:
    """The verdict on one cell: one check, with one set of parameters, on one subject.

    Attributes:
        path: the part of the instance's state that differs, such as ``._meta.affine``.
        location: the subject's own line in the traceback, as ``file:line: source``.
        cause: equal for the cells of a subject that fail for one reason. Its text may change.
            A skipped cell has one if it applies and is inconclusive.
        operator: the ATen operator that first goes wrong, or that the class refused.
        known: the reason given for this failure, in ``expected_failures`` or the baseline.
        repro: the path of a script that fails for the same cause.
        rerun: the command that runs this one cell.
        change: how it differs from the baseline, and ``was`` what the baseline says.
        program: the script that ``fuzz`` found.
        heading: the call that went wrong, and what it gave against what was due.
        avoidable: for ``upstream``, whether a well-written class of its family passes the cell.
        refused: the operators that the class refused in this cell, whatever its status.
        compared: how many of the lines that it tried were compared; ``untested`` has the rest.
        also: the messages of the class's other problems in this cell.
        configuration: the options that the factory was called with, if it has any.
        configurations: for a finding, each in which it was seen, by what is not the default.
        harm: for a finding, ``"high"`` or ``"low"``.
        owner: the other package whose base class holds its line; ``"torch"`` for ``upstream``.
        missing: for a finding with no line, the method or handler that the class lacks.
        base: the base class of ours on which this cell has passed.
        bug_report: the path of a Markdown page with its script and that script's output.
    """

    subject: str
    id: str
    area: str
    status: Status
    kind: Kind | None = None
    message: str = ""
    path: str | None = None
    location: str | None = None
    rule: str | None = None
    fix: str | None = None
    cause: str | None = None
    operator: str | None = None
    known: str | None = None
    repro: str | None = None
    rerun: str | None = None
    change: Change | None = None
    was: str | None = None
    program: str | None = None
    heading: str | None = None
    avoidable: bool | None = None
    refused: tuple[str, ...] = ()
    compared: int = 0
    untested: tuple[UntestedLine, ...] = ()
    also: tuple[str, ...] = ()
    configuration: str | None = None
    configurations: tuple[str, ...] = ()
    harm: Harm | None = None
    owner: str | None = None
    missing: str | None = None
    base: str | None = None
    bug_report: str | None = None


@dataclass(frozen=True)
class Report:
    """The results of one run. ``print(report)`` lists its findings.

    Attributes:
        notes: by subject, what the lab inferred and where it could not isolate.
        stale: by subject, the ``expected_failures`` whose cells now pass.
        complete: False if the run was interrupted.
        baseline: the path of the baseline that the results were compared with.
        searches: by subject, how many programs and steps ``fuzz`` ran.
        readiness: by subject and workflow, its ``status``, its ``reason`` and its ``caveats``.
        required: the workflows that must work, or the run fails.
        code_coverage: by subject, how many ``lines`` its own code has, how many ``ran``, and
            what is ``unreached``.
        min_coverage: the percentage of those lines that must run.
        configurations: by subject, those that were tried.
        roles: by subject, what it is for.
        fail_on: ``"high"`` lets low findings pass, and ``"own"`` those with another owner.
        left_out: the ids of the cells that the run did not choose.
    """

    environment: Mapping[str, str]
    results: tuple[Result, ...]
    notes: Mapping[str, list[str]] = field(default_factory=dict)
    stale: Mapping[str, list[str]] = field(default_factory=dict)
    strict: bool = False
    complete: bool = True
    baseline: str | None = None
    searches: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    readiness: Mapping[str, Mapping[str, Mapping[str, Any]]] = field(default_factory=dict)
    required: Sequence[str] = ()
    code_coverage: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    min_coverage: float | None = None
    configurations: Mapping[str, Sequence[str]] = field(default_factory=dict)
    roles: Mapping[str, Sequence[str]] = field(default_factory=dict)
    fail_on: Sequence[str] = ()
    left_out: Sequence[str] = ()

    @property
    def failures(self) -> tuple[Result, ...]:
        """The results that fail the run."""
        failing = ("error", "fail", "warn", "upstream") if self.strict else ("error", "fail")
        reviewed = (r for r in self.results if self.strict or r.change != "unreviewed")
        counted = (r for r in reviewed if not is_let_pass(r, self.fail_on))
        return tuple(r for r in counted if r.change or (r.status in failing and not r.known))

    @property
    def exit_code(self) -> int:
        """0: nothing failed. 1: findings. 2: the run could not be done."""
        seen = {result.status for result in self.results}
        is_idle = seen <= {"skip", "unsupported"} and not (self.failures or unmet(self))
        if not self.complete or "error" in seen or is_idle:
            return 2
        is_blind = self.strict and torch_failures(self)
        return int(bool(self.failures or self.stale or unmet(self) or is_blind))

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def to_json(self) -> str:
        document = {"schema": SCHEMA, **dataclasses.asdict(dataclasses.replace(self, results=()))}
        document["coverage"] = operator_coverage(self.results)
        del document["results"]  # the long lists go last, so that the rest is easy to find
        document["left_out"] = document.pop("left_out")
        document["results"] = [
            vars(result) | {"untested": [line._asdict() for line in result.untested]}
            for result in self.results
        ]
        return json.dumps(document, indent=1) + "\n"

    def __bool__(self) -> bool:
        return self.ok  # or `assert check_subclass(...)` could never fail

    def __repr__(self) -> str:
        return f"<Report: {tally(self.results)}>"

    def __str__(self) -> str:
        lines = torch_failures(self)
        lines += [f"{name}: {note}" for name, notes in self.notes.items() for note in notes]
        lines += [f"{name}: {searched(counts)}" for name, counts in self.searches.items()]
        lines += [f"{name}: {coverage_text(one)}" for name, one in self.code_coverage.items()]
        for finding in findings(self.results):
            lines += ["", _title(finding), textwrap.indent(explain(finding[0]), "  ")]
        for name, globs in self.stale.items():
            lines += ["", *(f"{name}: {stale_message(glob)}" for glob in globs)]
        lines += [line for _, problem in unmet(self) for line in ("", problem)]
        lines += ["", offer] if (offer := offer_of_a_base(self.results)) else []
        return printable("\n".join([*lines, "", tally(self.results)]).lstrip())

    def _repr_html_(self) -> str:
        failures = set(self.failures)
        sections = [("torch", problem, True) for problem in torch_failures(self)]
        sections += [(_title(f), explain(f[0]), f[0] in failures) for f in findings(self.results)]
        sections += [(n, stale_message(g), True) for n, globs in self.stale.items() for g in globs]
        sections += [(name, problem, True) for name, problem in unmet(self)]
        sections += [(f"about {n}", "\n".join(s), False) for n, s in self.notes.items() if s]
        plain = [(printable(title), printable(text), is_open) for title, text, is_open in sections]
        return _notebook.folded(tally(self.results), self.ok, plain)


def is_let_pass(result: Result, fail_on: Sequence[str]) -> bool:
    is_low = "high" in fail_on and result.harm == "low"
    return is_low or ("own" in fail_on and result.owner is not None)


def unmet(report: Report) -> list[tuple[str, str]]:
    """Each subject that misses a required workflow or coverage, with a sentence that says so."""
    found = []
    for subject, states in report.readiness.items():
        for name, state in ((name, states[name]) for name in report.required):
            start = f"{subject}: {name} is required, but"
            if state["status"] != "works":
                found.append((subject, f"{start} is {readiness_text(state)}: {state['reason']}"))
            for caveat in state.get("caveats", ()) if report.strict else ():
                found.append((subject, f"{start} has a caveat: {caveat_text(caveat)}"))
    for subject, coverage in report.code_coverage.items():
        if misses_its_coverage(report, subject):
            wanted = f"{report.min_coverage:g}% must"
            found.append((subject, f"{subject}: {coverage_text(coverage)}, and {wanted}"))
    return found


def misses_its_coverage(report: Report, subject: str) -> bool:
    lines, ran = (report.code_coverage[subject][key] for key in ("lines", "ran"))
    return report.complete and 100 * ran < (report.min_coverage or 0) * lines


def is_inconclusive(result: Result) -> bool:
    """Whether the cell applies to its subject, and yet has no verdict."""
    return result.status == "skip" and result.cause is not None


def torch_failures(report: Report) -> list[str]:
    """A sentence for each area in which plain tensors fail. Every report starts with these."""
    by_area: dict[str, list[Result]] = {}
    for result in report.results:
        if is_inconclusive(result) and result.cause == Fault.TORCH_FAILS.value:
            by_area.setdefault(result.area, []).append(result)
    return [
        f"Torch cannot work here, so {plural(len(cells), 'cell')} of {area} could tell nothing. "
        f"In {cells[0].id}, {cells[0].message}"
        for area, cells in by_area.items()
    ]


def inherited_from(result: Result) -> str | None:
    return None if result.status == "upstream" else result.owner


def offer_of_a_base(results: Iterable[Result]) -> str | None:
    shown = (r for r in results if not r.known and (r.status != "upstream" or is_trap(r)))
    groups = [group[0] for group in findings(shown) if group[0].base]
    names = " or ".join(dict.fromkeys(f"`subclass_lab.bases.{one.base}`" for one in groups))
    kinds = Counter("trap" if one.status == "upstream" else "finding" for one in groups)
    counts = " and ".join(plural(count, kind) for kind, count in kinds.items())
    return f"A class on {names} passes the checks behind {counts} here." if groups else None


def _title(finding: list[Result]) -> str:
    first = finding[0]
    status = f"{first.change}: {first.status}" if first.change else first.status
    status += "".join(f" ({word})" for word in (first.harm, inherited_from(first)) if word)
    title = f"{status} {first.subject} {first.id} ({plural(len(finding), 'cell')})"
    return f"{title}: {first.heading}" if first.heading else title


def findings(results: Iterable[Result]) -> list[list[Result]]:
    """The cells that did not hold or that changed, grouped by cause, most urgent first.

    Torch's own faults are grouped across subjects, since they have one remedy.
    """
    groups: dict[tuple[object, ...], list[Result]] = {}
    results = list(results)
    accepted = {(r.subject, r.cause): r.known for r in results if r.known and r.status == "fail"}
    for result in results:
        if result.status in ("error", *FINDINGS) or result.change:
            owner = None if result.status == "upstream" else result.subject
            status = "fail" if result.status == "warn" else result.status
            only_warns = result.status == "warn" and not result.change
            known = (
                accepted.get((result.subject, result.cause), result.known)
                if only_warns
                else result.known
            )
            key = owner, status, known, result.change, result.cause or result.message
            groups.setdefault(key, []).append(result)
    ordered = [
        sorted(group, key=lambda r: (_urgency(r)[1:], _how_roundabout(r)))
        for group in groups.values()
    ]
    return sorted(ordered, key=lambda group: (_urgency(group[0]), _reach(group)))


def _reach(finding: list[Result]) -> tuple[bool, int]:
    """Lower for one that more users meet: a wrong product, and then one that fails many cells."""
    is_a_product = not set(PRODUCTS).isdisjoint((finding[0].operator or "").split("."))
    return not is_a_product, -len(finding)


def is_trap(result: Result) -> bool:
    """A fault of torch that is silent or fatal, and that the class's author can avoid."""
    return bool(result.avoidable) and result.kind != "raised"


def _how_roundabout(result: Result) -> int:
    """A cell of its finding with a lower number shows the mistake more plainly."""
    if result.id.startswith(tuple(VARYING)):
        return -1  # its call has been reduced
    is_traced = result.operator and result.kind == "wrong"
    return "form=" in result.id or bool(is_traced and result.area not in ("ops", "aliasing"))


def _urgency(result: Result) -> tuple[bool, int, bool, bool, int]:
    status, kind = _STATUS_ORDER.index(result.status), _KIND_ORDER.index(result.kind)
    return bool(result.known), status, not is_trap(result), result.harm == "low", kind


def operator_coverage(results: Iterable[Result]) -> dict[str, dict[str, Any]]:
    """By subject, the tally of the OpInfo sweep, and the ATen operators that block most of it."""
    by_subject: dict[str, list[Result]] = {}
    for result in results:
        if result.id.startswith(f"{SWEEP}["):
            by_subject.setdefault(result.subject, []).append(result)
    coverage = {}
    for subject, sweep in by_subject.items():
        counts = Counter(_COVERAGE_OF.get(result.status, "wrong") for result in sweep)
        missing = Counter(r.operator for r in sweep if r.operator and r.status == "unsupported")
        coverage[subject] = {
            **{key: counts[key] for key in COVERAGE_COUNTS},
            "implement_next": dict(missing.most_common(5)),
        }
    return coverage


def details(result: Result) -> list[tuple[str, str]]:
    """The labelled lines that tell an author what went wrong and what to do."""
    remedy = "workaround" if result.status == "upstream" and not result.avoidable else "fix"
    labelled = [
        ("rule", result.rule),
        ("seen", result.message),
        ("options", _where_it_shows(result)),
        ("also", listed_problems(result.also)),
        ("path", result.path),
        ("at", result.location or (result.missing and f"it has no {result.missing} of its own")),
        (remedy, result.fix),
        ("known", result.known),
        ("was", result.was and f"{result.was}; now {result.status}"),
        ("repro", result.repro),
        ("report", result.bug_report),
        ("rerun", result.rerun),
    ]
    return [(label, text) for label, text in labelled if text]


def _where_it_shows(result: Result) -> str | None:
    """What its configurations have in common points at the cause."""
    if not result.configurations:
        return None
    first, *others = result.configurations
    if not others:
        return first
    parts = re.split(r", (?=\w+=)", first)
    shared = ", ".join(part for part in parts if all(part in other for other in others))
    rest = f"all with {shared}" if shared else "the default among them" * (DEFAULT in others)
    return ", ".join(filter(None, [f"{first}; and {len(others)} more", rest]))


def listed_problems(messages: Sequence[str]) -> str:
    rest = len(messages) - _OTHER_PROBLEMS_SHOWN
    more = [f"and {rest} more, which --json lists"] if rest > 0 else []
    return "\n".join([*messages[:_OTHER_PROBLEMS_SHOWN], *more])


def explain(result: Result) -> str:
    lines = [f"{label}: {text}" for label, text in details(result)]
    return "\n".join([*lines, "", result.program.rstrip()] if result.program else lines)


def tally(results: Iterable[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[s]} {s}" for s in STATUSES if counts[s]) or "no cells"
