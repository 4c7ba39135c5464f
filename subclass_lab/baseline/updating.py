"""The baseline after a run: what ran is brought up to date, and all else stays as it is."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit
from packaging.version import Version

from subclass_lab.baseline.comparing import Comparison
from subclass_lab.baseline.document import Baseline, load
from subclass_lab.baseline.entries import KEYS, Entry
from subclass_lab.baseline.globs import Catalogue, alternatives, packed, varies
from subclass_lab.results import FINDINGS, Report, Result, findings
from subclass_lab.user_files import access, toml
from subclass_lab.vocabulary.words import printable

_REASON_LENGTH = 160
_UPSTREAM = "caused by torch: a minimal subclass fails these too"
_GENERATED = ("", _UPSTREAM, "torch's doing: a minimal subclass fails these too")  # in older files


def update(path: Path, report: Report, catalogue: Catalogue) -> Baseline:
    """``report`` is complete, has no error, and has not been compared with a baseline."""
    with access.locked(path, "baseline"):
        # Read only now: a person or another run may have changed it while the cells ran.
        baseline = load(path, may_be_new=True)
        _bring_up_to_date(baseline, report, catalogue)
        # A run that is reading it must get the old text or the new, so never in place for that.
        access.write(path, baseline.text(), "baseline", updates_handles=False)
    return baseline


def _bring_up_to_date(baseline: Baseline, report: Report, catalogue: Catalogue) -> None:
    comparison, is_first = Comparison(baseline, catalogue, report), not baseline.entries
    by_subject: dict[str, list[Result]] = {}
    for result in report.results:
        by_subject.setdefault(result.subject, []).append(result)
    for subject, results in by_subject.items():
        _narrow_known(comparison, catalogue, results)
        failing = FINDINGS if report.strict else ("fail", "upstream")
        to_list = [
            r for r in results if r.status in failing and not comparison.entry_of_its_owner(r)
        ]
        _add_known(baseline, comparison, catalogue, to_list)
        coverage = comparison.accepted(subject).coverage
        if coverage is None:
            coverage = _new_coverage(baseline, printable(subject).strip(), report.environment)
            baseline.entries.append(coverage)
        _update_coverage(coverage, comparison.accepted(subject).passed, catalogue, results)
    for entry in [e for e in baseline.entries if e.table == "known" and not e.ids]:
        baseline.entries.remove(entry)
        baseline.tail += f"\n{entry.remarks}\n" if entry.remarks.strip() else ""
    # A newer check that this run left out has still not been reviewed.
    ran = {result.id for result in report.results}
    baseline.seen.add(
        [i for i in catalogue.ids if is_first or i in ran or not baseline.seen.is_newer(i)]
    )


def _describes(entry: Entry, result: Result) -> bool:
    is_same = entry.status in (None, result.status) and entry.kind in (None, result.kind)
    return is_same and result.status in FINDINGS


def _narrow_known(comparison: Comparison, catalogue: Catalogue, results: Sequence[Result]) -> None:
    ran = {result.id: result for result in results}
    fixed = {result.id for result in comparison.judge_all(results) if result.change == "fixed"}
    for entry, cells in comparison.accepted(results[0].subject).known:
        obsolete = {i for i in cells if i in ran and not _describes(entry, ran[i])}
        # Passing cells alone do not narrow a glob that was written to be wide.
        outdated = {i for i in obsolete if i in fixed or ran[i].status in FINDINGS}
        for one in (one for glob in entry.ids for one in alternatives(glob)):
            if "*" not in one.partition("[")[0] or catalogue.matching(one) <= obsolete:
                outdated |= obsolete & catalogue.matching(one)
        if outdated:
            touched = [glob for glob in entry.ids if catalogue.cells([glob]) & outdated]
            rest = catalogue.describe(catalogue.cells(touched) - obsolete)
            kept = [glob for glob in entry.ids if glob not in touched]
            _set_globs(entry, [*kept, *packed([*rest, *catalogue.absent(touched)])])


def _add_known(
    baseline: Baseline, comparison: Comparison, catalogue: Catalogue, results: Sequence[Result]
) -> None:
    unlisted: dict[tuple[Any, ...], set[str]] = {}
    for finding in findings(results):
        for result in finding:
            before = comparison.entries_for(result)
            if not any(_describes(entry, result) for entry in before):
                # A failure that changed its kind keeps the reason and the scope that it had.
                old = before[0] if before else Entry("known", "", [])
                reason = old.reason if old.reason not in _GENERATED else _reason(finding[0])
                key = result.status, result.kind, reason, old.torch, old.device
                unlisted.setdefault(key, set()).add(result.id)
    for key, cells in unlisted.items():
        subject = results[0].subject
        listed = (entry for entry, _ in comparison.accepted(subject).known)
        entry = {(e.status, e.kind, e.reason, e.torch, e.device): e for e in listed}.get(key)
        if entry is None:
            entry = Entry("known", printable(subject).strip(), [], [], *key)
            baseline.entries.append(entry)
        _set_globs(entry, [*entry.ids, *packed(catalogue.describe(cells))])


def _reason(result: Result) -> str:
    if result.status == "upstream":
        return _UPSTREAM
    text = printable(" ".join((result.known or result.message).split()))
    return text if len(text) <= _REASON_LENGTH else f"{text[: _REASON_LENGTH - 3]}..."


def _new_coverage(baseline: Baseline, subject: str, environment: Mapping[str, str]) -> Entry:
    """Scoped in the way that the subject's entries for other environments are."""
    others = [e for e in baseline.entries if e.table == "passed" and e.subject == subject]
    entry = Entry("passed", subject, [])
    if any(other.torch for other in others):
        entry.torch = ".".join(map(str, Version(environment["torch"]).release[:2]))
    if any(other.device for other in others):
        entry.device = environment["device"].partition(":")[0]
    return entry


def _update_coverage(
    entry: Entry, before: set[str], catalogue: Catalogue, results: Sequence[Result]
) -> None:
    passed = before - {r.id for r in results} | {r.id for r in results if r.status == "pass"}
    # A wide glob also matches the cells of a check that is new, whether or not they pass.
    matched = catalogue.cells(entry.ids) - catalogue.cells(entry.excepted)
    is_too_wide = any(r.id in matched and r.status != "pass" for r in results)
    if passed == before and entry.text and not is_too_wide:
        return
    ids, excepted = catalogue.absent(entry.ids), catalogue.absent(entry.excepted)
    for area in dict.fromkeys(check.partition(".")[0] for check in catalogue.by_check):
        checks = [check for check in catalogue.by_check if check.startswith(f"{area}.")]
        plans = [_shortest(check, catalogue, passed) for check in checks]
        listed = [glob for plan in plans for glob in plan[0]]
        left_out = [glob for plan in plans for glob in plan[1]]
        missing = catalogue.describe(catalogue.matching(f"{area}.*") - passed)
        # An exception for a whole check would also strike out its cells that are absent today.
        has_absent = any(glob.startswith(f"{area}.") for glob in ids)
        if len(missing) < len(listed) + len(left_out) and not (
            has_absent or any(map(varies, checks))
        ):
            listed, left_out = [f"{area}.*"], missing
        ids, excepted = ids + listed, excepted + left_out
    _set_globs(entry, packed(ids), packed(excepted))


def _shortest(check: str, catalogue: Catalogue, passed: set[str]) -> tuple[list[str], list[str]]:
    cells = set(catalogue.by_check[check])
    listed, left_out = catalogue.describe(cells & passed), catalogue.describe(cells - passed)
    return (
        (listed, []) if len(listed) <= len(left_out) + 1 or varies(check) else ([check], left_out)
    )


def _set_globs(entry: Entry, ids: list[str], excepted: Sequence[str] = ()) -> None:
    entry.ids, entry.excepted = sorted(ids), sorted(excepted)
    document = tomlkit.parse(entry.text or _new_text(entry))
    table: Any = next(iter(document.values()))[0]
    for key, globs in (("ids", entry.ids), ("except", entry.excepted)):
        written = next((name for name in table if toml.plain_key(name) == key), key)
        if globs or key == "ids" or written in table:
            old = table[written].as_string() if written in table else ""
            table[written] = tomlkit.array(_array_text(globs, old))
    entry.text = document.as_string()


def _new_text(entry: Entry) -> str:
    values = dataclasses.asdict(entry)
    keys = [key for key in KEYS[entry.table] if key != "ids" and values.get(key)]
    return f"[[{entry.table}]]\n" + tomlkit.dumps({key: values[key] for key in keys})


def _array_text(globs: Sequence[str], old: str) -> str:
    """A comment beside a glob stays there; the array's other comments go to its top."""
    beside, loose = {}, []
    for line in old.splitlines():
        code, mark, comment = line.partition("#")
        owner = next((g for g in re.findall(r"""["'](.*?)["']""", code)[-1:] if g in globs), None)
        if mark and owner:
            beside[owner] = f"  #{comment}"
        elif mark:
            loose.append(f"  #{comment}")
    quoted = [tomlkit.string(glob).as_string() for glob in globs]
    if len(globs) <= 1 and not (beside or loose):
        return f"[{''.join(quoted)}]"
    lines = [f"  {text},{beside.get(glob, '')}" for glob, text in zip(globs, quoted, strict=True)]
    return "\n".join(["[", *loose, *lines, "]"])
