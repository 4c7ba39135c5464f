"""A script for each finding: getting its text from a worker, and saving it."""

import dataclasses
import hashlib
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from subclass_lab import _files
from subclass_lab.results import FINDINGS, Report, Result, findings, printable
from subclass_lab.runner.cells import Cell
from subclass_lab.runner.entries import Entry
from subclass_lab.runner.executors import Executor

_CELLS_TRIED = 4  # of one finding
_NAME_LENGTH = 110


def prepare(directory: Path) -> None:
    _files.make_directory(directory)
    _files.require_writable(directory / "script.py", "scripts")


def scripts(
    executor: Executor, cells: Sequence[Cell], results: Mapping[str, Result]
) -> dict[str, str]:
    """By the id of the cell that each comes from."""
    cell_of = {cell.id: cell for cell in cells}
    found = {}
    for finding in findings(results[i] for i in cell_of if results[i].status in FINDINGS):
        # Stock torch first: such a script needs nothing of this package.
        ordered = sorted(finding, key=lambda result: cell_of[result.id].reducer == "lab")
        is_slow = finding[0].kind in ("crash", "timeout")
        for result in ordered[: 1 if is_slow else _CELLS_TRIED]:
            if text := executor.script(cell_of[result.id], result.kind):
                found[result.id] = text
                break
    return found


def saved(report: Report, entries: Sequence[Entry], directory: Path) -> Report:
    """The report, with each cell of a finding naming that finding's script."""
    paths: dict[Result, str] = {}
    for entry in entries:
        for finding in findings(r for r in entry.results if r.status in FINDINGS):
            source = next((result for result in finding if result.id in entry.scripts), None)
            if source is None:
                why = "" if entry.address else ": it has no import address"
                entry.notes.append(f"no script could be written for {finding[0].id}{why}")
                continue
            path = directory / _file_name(source)
            _files.write(path, _header(source, report) + entry.scripts[source.id], "script")
            paths |= dict.fromkeys(finding, str(path))
    results = [dataclasses.replace(r, repro=paths[r]) if r in paths else r for r in report.results]
    return dataclasses.replace(report, results=tuple(results))


def _file_name(result: Result) -> str:
    """With hyphens, so that it shadows no module; with a hash, since names differ in case alone."""
    digest = hashlib.sha256(f"{result.subject} {result.id}".encode(errors="replace")).hexdigest()
    words = re.findall(r"[A-Za-z0-9_]+", f"{result.subject[:40]} {result.id.partition('[')[0]}")
    return f"{result.status}-{'-'.join(words)[:_NAME_LENGTH]}-{digest[:6]}.py"


def _header(result: Result, report: Report) -> str:
    whose = "Torch's doing: a minimal subclass fails too." if result.status == "upstream" else ""
    versions = f"torch {report.environment['torch']}, Python {report.environment['python']}"
    paragraphs = [f"Expected: {result.rule}", f"Seen with {versions}: {result.message}", whose]
    paragraphs.append(f"Found by subclass-lab in {result.subject}, {result.id}")
    lines = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(
            printable(" ".join(paragraph.split())), 98, break_on_hyphens=False
        )
    ]
    # Python would take "coding: x" in the first two lines for the file's encoding.
    return "".join(f"# {re.sub('coding(?=[:=])', 'coding ', line)}\n" for line in lines) + "\n"
