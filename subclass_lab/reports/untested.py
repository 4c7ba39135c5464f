"""The part of the terminal's report that says what a run did not test."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console

from subclass_lab.reports.console import labelled, show, text
from subclass_lab.results import COVERAGE_COUNTS, Result, is_inconclusive, operator_coverage
from subclass_lab.vocabulary.areas import SWEEP
from subclass_lab.vocabulary.causes import BASIC_FACTS
from subclass_lab.vocabulary.harms import EVERYDAY
from subclass_lab.vocabulary.words import first_of, plural

_REASONS_SHOWN, _NAMES_SHOWN = 4, 8


def show_untested(console: Console, results: Sequence[Result], verbose: bool) -> None:
    sweep = [result for result in results if result.id.startswith(f"{SWEEP}[")]
    others = [result for result in results if not result.id.startswith(f"{SWEEP}[")]
    doubts = [result for result in results if is_inconclusive(result)]
    skipped = [r for r in (results if verbose else others) if r.status == "skip" and not r.cause]
    rows = _by_reason(doubts, "inconclusive", verbose) + _by_reason(skipped, "skipped", verbose)
    rows += _lines_left_out(others, verbose) + _refused(results, verbose)
    for subject, coverage in operator_coverage(sweep).items():
        counts = ", ".join(f"{coverage[key]} {key.replace('_', ' ')}" for key in COVERAGE_COUNTS)
        untried = [_operator(r) for r in sweep if r.subject == subject and r.status == "skip"]
        untried.sort(key=lambda name: name.rpartition(".")[2] not in EVERYDAY)
        names = f": {_listed(untried, verbose)}" if untried else ""
        rows.append(("operators", f"{subject}: {counts}{names}"))
    if rows:
        console.print(text("\nNot tested", "bold"))
        show(console, labelled(rows))


def _by_reason(cells: Sequence[Result], label: str, verbose: bool) -> list[tuple[str, str]]:
    reasons = Counter(_gist(cell.message) for cell in cells).most_common()
    # A reason that points at a finding must not be folded away.
    repeated = {_gist(cell.message) for cell in cells if cell.cause in BASIC_FACTS.values()}
    reasons.sort(key=lambda pair: pair[0] not in repeated)
    shown = reasons if verbose else reasons[:_REASONS_SHOWN]
    rows = [(f"{count} {label}", reason) for reason, count in shown]
    if rest := reasons[len(shown) :]:
        others = f"for {plural(len(rest), 'other reason')}; see --verbose"
        rows.append((f"{sum(count for _, count in rest)} {label}", others))
    return rows


def _lines_left_out(results: Sequence[Result], verbose: bool) -> list[tuple[str, str]]:
    """Of the cells that have a verdict. Refused ones are counted by their operators."""
    judged = (result for result in results if result.status != "skip")
    lines = [line for result in judged for line in result.untested if line.why != "refused"]
    reasons = [f"{why} ({n})" for why, n in Counter(_gist(x.reason) for x in lines).most_common()]
    said = f"in other cells: {first_of(reasons, None if verbose else _REASONS_SHOWN)}"
    return [(plural(len(lines), "line"), said)] if lines else []


def _gist(reason: str) -> str:
    return reason.partition(" (")[0][:160]


def _refused(results: Sequence[Result], verbose: bool) -> list[tuple[str, str]]:
    unsupported = [result for result in results if result.status == "unsupported"]
    bare = [result for result in unsupported if not result.refused]
    reasons = Counter(
        r.message.partition(" (")[0][:160] + f", at {r.location}" * bool(r.location) for r in bare
    )
    shown = reasons.most_common(None if verbose else 1)
    rows = [(f"{count} refused", reason) for reason, count in shown]
    operators = Counter(operator for result in results for operator in result.refused)
    if operators:
        blocked = len(unsupported) - reasons.total()
        partly = sum(bool(result.refused) for result in results) - blocked
        names = _listed([f"{name} ({count})" for name, count in operators.most_common()], verbose)
        label = f"{blocked} refused" if blocked else f"{partly} in part"
        more = f"and {partly} more in part. " * bool(partly) if blocked else "refused. "
        rows.append((label, f"{more}By cells blocked: {names}"))
    return rows


def _operator(result: Result) -> str:
    return result.id.partition("=")[2].removesuffix("]")


def _listed(names: Sequence[str], verbose: bool) -> str:
    return first_of(names, None if verbose else _NAMES_SHOWN)
