import dataclasses
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from catalogue_page import as_markdown
from lab import invoke
from subclass_lab import Result, SubclassInfo
from subclass_lab.baseline import document
from subclass_lab.checks import CHECKS
from subclass_lab.cli import check, fuzz, watch
from subclass_lab.user_files import config
from subclass_lab.user_files.config import load_defaults
from subclass_lab.vocabulary.workflows import WORKFLOWS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_catalogue_is_current():
    page = ROOT / "docs" / "checks.md"
    if os.environ.get("EXPECTTEST_ACCEPT"):
        page.write_text(as_markdown(CHECKS.values()))
    assert page.read_text() == as_markdown(CHECKS.values())


def test_the_readme_names_checks_that_exist():
    readme = (ROOT / "README.md").read_text()
    names = re.findall(r"(?m)^  rerun .*--only '?([\w.-]+)", readme)
    assert names and set(names) <= set(CHECKS)


def test_the_example_has_its_mistake():
    done = invoke("check", ROOT / "examples/units.py", "--only", "save-round-trip")
    assert "x.unit: expected 'm', got None" in done.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("subjects.md", [field.name for field in dataclasses.fields(SubclassInfo)]),
        ("results.md", [field.name for field in dataclasses.fields(Result)]),
        ("running.md", [param.opts[0] for param in check.params[1:]]),
        ("running.md", config.KEYS),
        ("readiness.md", WORKFLOWS),
        ("fuzzing.md", [param.opts[0] for param in fuzz.params[1:]]),
        ("watch.md", [param.opts[0] for param in watch.params[:-2]]),
    ],
)
def test_the_reference_is_complete(page, names):
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}" not in text] == []


def test_the_workflows_are_valid(tmp_path):
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not on PATH")
    recipe = tmp_path / "recipe.yml"
    recipe.write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.S)[1])
    done = subprocess.run(
        ["actionlint", recipe, ROOT / ".github/workflows/ci.yml"], capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b"")


def test_the_toml_in_the_docs_is_valid(tmp_path):
    config, baseline = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.S)
    (tmp_path / "pyproject.toml").write_text(config)
    (tmp_path / "b.toml").write_text(baseline)
    assert load_defaults(tmp_path).keys() == {"targets", "baseline"}
    assert len(document.load(tmp_path / "b.toml").entries) == 2
