"""A job summary, in GitHub's Markdown."""

import re
from collections import Counter
from collections.abc import Sequence

from subclass_lab.reports import own_code, readiness, summary
from subclass_lab.results import Report, Result, offer_of_a_base, torch_failures
from subclass_lab.vocabulary.words import coverage_text, printable, readiness_text

_MOST_FINDINGS = 100  # of each section; GitHub drops a summary of more than 1 MiB


def render(report: Report) -> str:
    ran = [result for result in report.results if result.area != "setup"]
    lines = ["# subclass-lab", "", as_text(summary.environment(report)), ""]
    for problem in torch_failures(report):
        lines += as_block(problem)
    if conclusion := summary.conclusion(report):
        lines += [f"**{as_text(conclusion)}**", ""]
    for problem in (*summary.errors(report), *summary.other_failures(report)):
        lines += as_block(problem)
    if ran:
        lines += [*_grid(ran), "", f"Cells passed / cells run. In all: {summary.totals(ran)}.", ""]
    urgent, folded = summary.titled(report)
    lines += _readiness(report)
    for title, groups in urgent:
        lines += [f"## {title}", "", *_findings(groups)]
    lines += _own_code(report)
    for title, groups in folded:
        lines += [f"<details><summary>{title}</summary>", "", *_findings(groups), "</details>", ""]
    lines += [as_text(offer)] if (offer := offer_of_a_base(report.results)) else []
    return "\n".join(lines).rstrip() + "\n"


def as_text(content: str) -> str:
    """No markup, link, mention or emoji can start where each such character is an entity."""
    one_line = printable(content).replace("\n", " ")
    # An underscore inside a word is no emphasis.
    special = r"[\\`*\[\]<>&|~#!@$]|(?<![^\W_])_|_(?![^\W_])|:(?! )|(?<=www)\.|^[-+]"
    return re.sub(special, lambda found: f"&#{ord(found[0])};", one_line)


def as_block(content: str, language: str = "text") -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return [f"{fence}{language}", printable(content), fence, ""]


def _grid(results: Sequence[Result]) -> list[str]:
    areas = list(dict.fromkeys(result.area for result in results))
    table = [["subject", *areas], ["---"] * (1 + len(areas))]
    for subject, counts in summary.counts_by_area(results).items():
        scores = [summary.score(counts.get(area, Counter())) for area in areas]
        bold = [f"**{text}**" if status in ("fail", "error") else text for text, status in scores]
        table.append([as_text(subject), *bold])
    return [f"| {' | '.join(row)} |" for row in table]


def _readiness(report: Report) -> list[str]:
    if not (names := readiness.workflows(report)):
        return []
    table = [["subject", *names], ["---"] * (1 + len(names))]
    for subject, states in report.readiness.items():
        table.append([as_text(subject), *(as_text(readiness_text(states[name])) for name in names)])
    lines = ["## Readiness", "", *(f"| {' | '.join(row)} |" for row in table), ""]
    for subject, states in report.readiness.items():
        told = (row for row in readiness.rows(states, None) if row[0] != "works")
        lines += [f"- {as_text(f'{subject}, {label.strip()}: {said}')}" for label, said in told]
    return [*lines, ""]


def _own_code(report: Report) -> list[str]:
    lines = [f"## {own_code.TITLE}", ""] * bool(report.code_coverage)
    for subject, coverage in report.code_coverage.items():
        lines += [f"{as_text(subject)}: {coverage_text(coverage)}.", ""]
        if unreached := own_code.unreached(coverage, _MOST_FINDINGS):
            block = as_block("\n".join(unreached))
            lines += ["<details><summary>Never ran</summary>", "", *block, "</details>", ""]
    return lines


def _findings(groups: Sequence[Sequence[Result]]) -> list[str]:
    lines = []
    for finding in groups[:_MOST_FINDINGS]:
        first = finding[0]
        title = (
            f"{summary.whose(first)}: {first.heading}" if first.heading else summary.whose(first)
        )
        lines += [f"### {summary.badge(first)} {as_text(title)}", ""]
        rows = dict([("cell", first.id), *summary.rows(finding)]).items()
        lines += as_block("\n".join(f"{label:<7} {text}" for label, text in rows))
    if (rest := len(groups) - _MOST_FINDINGS) > 0:
        lines += [f"And {rest} more, which `--html` and `--json` hold.", ""]
    return lines
