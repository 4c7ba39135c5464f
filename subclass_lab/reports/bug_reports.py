"""A Markdown page for each high finding, to paste into an issue tracker."""

import dataclasses
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from subclass_lab.cell.location import within_its_package
from subclass_lab.reports import summary
from subclass_lab.reports.markdown import as_block, as_text
from subclass_lab.results import Report, Result, findings
from subclass_lab.user_files import access
from subclass_lab.vocabulary.words import printable

_OUTPUT_LINES = 25
_TO_IMPORT = 60.0  # seconds


def written(
    report: Report,
    packages: Mapping[str, str],
    timeout: float,
    workers: int,
    environ: Mapping[str, str] | None = None,
) -> Report:
    """The report, with each cell of such a finding naming its page. ``packages`` is by subject."""
    failing = findings(result for result in report.results if result.status == "fail")
    chosen = [group for group in failing if group[0].harm == "high" and group[0].repro]
    scripts = [Path(group[0].repro or "") for group in chosen]
    with ThreadPoolExecutor(workers) as pool:
        outputs = list(pool.map(lambda script: _output_of(script, timeout, environ), scripts))
    paths: dict[Result, str] = {}
    for finding, script, output in zip(chosen, scripts, outputs, strict=True):
        first, path = finding[0], script.with_suffix(".md")
        versions = _versions(report, packages.get(first.subject), first.owner)
        page = render(first, script.read_text(encoding="utf-8"), output, versions)
        access.write(path, page, "bug report")
        paths |= dict.fromkeys(finding, str(path))
    results = [dataclasses.replace(r, bug_report=paths.get(r)) for r in report.results]
    return dataclasses.replace(report, results=tuple(results))


def render(result: Result, script: str, output: str, versions: str) -> str:
    lines = [f"# {as_text(result.subject)}: {_with_its_code(summary.heading(result))}", ""]
    told = {"Expected": result.rule, "Seen": result.message, "At": result.location}
    lines += as_block("\n".join(f"{label}: {text}" for label, text in told.items() if text))
    lines += ["## To reproduce", "", *as_block(script.rstrip(), "python")]
    lines += ["## Output", "", *as_block(output), "## Versions", "", *as_block(versions)]
    return "\n".join(lines)


def _with_its_code(heading: str) -> str:
    """Nothing is markup inside a code span."""
    parts = re.split("(`[^`]+`)(?!`)", " ".join(printable(heading).split()))
    return "".join(part if n % 2 else as_text(part) for n, part in enumerate(parts))


def _output_of(script: Path, timeout: float, environ: Mapping[str, str] | None) -> str:
    """In an empty folder, since it may call a method that writes files."""
    command, limit = [sys.executable, str(script.resolve())], timeout + _TO_IMPORT
    try:
        with tempfile.TemporaryDirectory(prefix="lab-") as folder:
            done = subprocess.run(
                command,
                cwd=folder,
                env=environ,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=limit,
            )
    except subprocess.TimeoutExpired:
        return f"(it had not ended after {limit:g} s)"
    # What is printed before the traceback is the noise of imports, and paths are this machine's.
    output = done.stderr[max(done.stderr.find("Traceback"), 0) :]
    output = re.sub('(?<=File ")[^"]+', lambda found: within_its_package(found[0]), output)
    lines = (done.stdout + output).splitlines()[-_OUTPUT_LINES:]
    return "\n".join([*lines, f"(exit status {done.returncode})"])


def _versions(report: Report, *packages: str | None) -> str:
    installed = metadata.packages_distributions()
    names = [name for package in packages for name in installed.get(package or "", ())]
    found = {name: metadata.version(name) for name in (*names, "subclass-lab")}
    return "\n".join(f"{name} {value}" for name, value in (found | {**report.environment}).items())
