import dataclasses
import os
import re
from pathlib import Path

import pytest

from lab import run_command
from subclass_lab import Result, SubclassInfo
from subclass_lab.checks import CHECKS
from subclass_lab.cli import check
from subclass_lab.reports.catalogue import as_markdown

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_catalogue_is_current():
    page = ROOT / "docs" / "checks.md"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        page.write_text(as_markdown(CHECKS.values()))
    assert page.read_text() == as_markdown(CHECKS.values())


def test_the_readme_shows_real_output():
    readme = (ROOT / "README.md").read_text()
    command, shown = re.search(r"\$ subclass-lab (.*?)\n(.*?)```", readme, re.S).groups()
    printed = run_command(*command.split(), cwd=ROOT).stdout.splitlines()
    # The counts and the list of torch's own faults differ between versions of torch.
    finding = re.search(r"^FAIL.*?(?=^  cells)", shown, re.S | re.M)[0].splitlines()
    assert printed[printed.index(finding[0]) :][: len(finding)] == finding


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("subjects.md", [field.name for field in dataclasses.fields(SubclassInfo)]),
        ("results.md", [field.name for field in dataclasses.fields(Result)]),
        ("running.md", [param.opts[0] for param in check.params[1:]]),
    ],
)
def test_the_reference_is_complete(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}" not in text] == []
