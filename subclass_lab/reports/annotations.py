"""Findings as annotations of GitHub Actions."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from subclass_lab.reports import summary
from subclass_lab.results import Report, explain
from subclass_lab.vocabulary.words import printable


@contextlib.contextmanager
def annotating(report: Report) -> Iterator[None]:
    """Around the printing of the report, in which no text of a user's may pass for a command."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        yield
        return
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"::{token}::", *commands(report), sep="\n", flush=True)


def commands(report: Report) -> Iterator[str]:
    sections, failures = summary.sections(report), set(report.failures)
    for finding in (*sections.own, *sections.low, *sections.inherited):
        first = finding[0]
        title = f"{first.subject}: {summary.heading(first)}"
        properties = _place(first.location) | {"title": title}
        listed = ",".join(f"{key}={_escaped(text, ':,')}" for key, text in properties.items())
        level = "warning" if failures.isdisjoint(finding) else "error"
        yield f"::{level} {listed}::{_escaped(explain(first))}"


def _place(location: str | None) -> dict[str, str]:
    """Only a file of the checkout has lines to annotate."""
    found = re.match(r"(.+?):(\d+): ", location or "")
    workspace = Path(os.environ.get("GITHUB_WORKSPACE", ".")).resolve()
    if not found or not (file := Path(found[1]).resolve()).is_file():
        return {}
    inside = file.is_relative_to(workspace)
    return {"file": file.relative_to(workspace).as_posix(), "line": found[2]} if inside else {}


def _escaped(text: str, more: str = "") -> str:
    return re.sub(f"[%\n{more}]", lambda found: f"%{ord(found[0]):02X}", printable(text))
