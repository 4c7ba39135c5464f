"""Checks of one's own, through the command, Python and pytest."""

import re
import runpy
import shlex
import sys
import textwrap
from pathlib import Path

import pytest

from lab import TESTS, invoke, read_results, run_command
from sound import Measured
from subclass_lab import check_subclass
from subclass_lab.authoring import Twins, check, expect, skip
from subclass_lab.checks import CHECKS

HEAD = "import torch\nfrom subclass_lab.authoring import Twins, check, expect, skip\n"
CLASS = """
from sound import Measured

class Mine(Measured):
    def sum(self):
        result = super().sum()
        result.unit = {}
        return result
"""
KEEPS_THE_UNIT = '''
@check(area="units")
def sum_keeps_the_unit(subject):
    """A sum has the unit of its terms.

    Fix: pass the unit on.
    """
    x = subject.make()
    {}
'''
EXPECTS = 'expect(x.sum().unit == x.unit, "the unit is lost")'


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    (tmp_path / "mine.py").write_text(CLASS.format(None))
    write_checks(EXPECTS)
    yield tmp_path
    for module in ("mine", "rules"):
        sys.modules.pop(module, None)


def write_checks(last_lines):
    Path("rules.py").write_text(HEAD + KEEPS_THE_UNIT.format(last_lines.replace("\n", "\n    ")))


def lab(*more):
    return invoke("check", "mine.py", "--checks", "rules.py", "--only", "units", *more)


def test_a_finding_with_a_rerun_and_a_baseline(project):
    assert lab("--json", "r.json").exit_code == 1
    [result] = read_results("r.json")
    assert (result["id"], result["kind"]) == ("units.sum-keeps-the-unit", "wrong")
    assert (result["message"], result["fix"]) == ("the unit is lost", "Pass the unit on.")
    assert result["location"].startswith("rules.py:")
    assert invoke(*shlex.split(result["rerun"])[1:]).exit_code == 1

    assert lab("--baseline", "b.toml", "--update-baseline").exit_code == 0
    assert lab("--baseline", "b.toml").exit_code == 0
    (project / "mine.py").write_text(CLASS.format("self.unit"))
    assert "FIXED Mine: units.sum-keeps-the-unit" in lab("--baseline", "b.toml").output


@pytest.mark.parametrize(
    ("body", "is_plain_torch"),
    [
        (EXPECTS, True),
        ("assert x.sum().unit == x.unit", True),
        (f"while x.dim():\n    {EXPECTS}\n    break", False),
        (f"import math\n{EXPECTS}", False),
        ("match x.sum().unit:\n    case None:\n        assert False", False),
    ],
    ids=["expect", "assert", "while", "import", "match"],
)
def test_its_script_fails_until_the_class_is_fixed(project, body, is_plain_torch):
    write_checks(body)
    lab("--repro-dir", "out")
    [script] = (project / "out").glob("*.py")
    assert ("subclass_lab" not in script.read_text()) == is_plain_torch
    assert str(project) not in script.read_text()

    def run():
        sys.modules.pop("mine", None)
        runpy.run_path(str(script))

    with pytest.raises(AssertionError):
        run()
    (project / "mine.py").write_text(CLASS.format("self.unit"))
    run()


@pytest.mark.slow
def test_pdb_stops_in_the_check(project):
    write_checks(f"secret = 6 * 7\n{EXPECTS}")
    args = "check", "mine.py", "--checks", "rules", "--only", "units", "--pdb"
    assert "(Pdb) 42" in run_command(*args, cwd=project, input="p secret\nc\n").stdout


def test_pyproject_and_entry_points_load_them(project):
    (project / "pyproject.toml").write_text('[tool.subclass-lab]\nchecks = ["rules.py"]')
    assert invoke("check", "mine.py", "--only", "units").exit_code == 1
    assert "units.sum-keeps-the-unit" in invoke("list").output
    assert "pass the unit on" in invoke("explain", "units").output

    (info := project / "rules-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: rules\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[subclass_lab.checks]\nunits = rules\n")
    sys.path.insert(0, str(project))
    assert check_subclass(Measured, only="units", checks="rules.py").ok  # named twice, run once
    assert len(check_subclass(Measured, only="units").results) == 1


@pytest.mark.slow
def test_pytest_with_markers_and_a_baseline_under_xdist(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    pytester.makepyfile(mine=CLASS.format(None), rules=HEAD + KEEPS_THE_UNIT.format(EXPECTS))
    pytester.makepyfile(
        """
        import rules
        from mine import Mine
        from subclass_lab import parametrize_with_checks

        @parametrize_with_checks([Mine], only="units,prints", checks=rules)
        def test_subclass(case):
            case.run()
        """
    )
    accept = "--lab-baseline", "b.toml", "--lab-update-baseline", "--strict-markers"
    pytester.runpytest_subprocess("-n2", *accept).assert_outcomes(passed=2, xfailed=1)
    assert "units.sum-keeps-the-unit" in (pytester.path / "b.toml").read_text()
    pytester.runpytest_subprocess("-m", "lab_units").assert_outcomes(failed=1)


class Refuses(Measured):
    def sum(self):
        assert not self.dim(), "the class's own"


def verdict(body, subject=Measured, **options):
    @check(area="mine", **options)
    def local(subject):
        """It holds."""
        return body(subject)

    [result] = check_subclass(subject, only="mine", checks=local).results
    return result.status, result.kind


def fail():
    raise RuntimeError("a bug in the check")


def test_how_a_check_can_end():
    assert verdict(lambda s: Twins(s).expect("x + y")) == ("pass", None)
    assert verdict(lambda s: skip("why")) == ("skip", None)
    assert verdict(lambda s: expect(False, "no")) == ("fail", "wrong")
    assert verdict(lambda s: expect(False, "no"), level="advisory") == ("warn", "wrong")
    assert verdict(lambda s: expect(False, "no"), control=True) == ("upstream", "wrong")
    assert verdict(lambda s: s.make().sum(), Refuses) == ("fail", "raised")
    assert verdict(lambda s: s.make().sum(), Refuses, level="optional") == ("unsupported", "raised")
    for bug in (lambda s: s.mak(), lambda s: fail(), lambda s: False, lambda s: (yield)):
        assert verdict(bug) == ("error", None)
    assert "mine.local" not in CHECKS


@check(area="mine", params={"n": [1, 2], "how": {"up": abs}})
def with_params(subject, n, how):
    """The first passes."""
    assert how(n) == 1


def test_params_are_cells_that_run_in_workers():
    results = check_subclass(Measured, only="mine", checks=with_params).results
    assert [(r.id, r.status) for r in results] == [
        ("mine.with-params[how=up,n=1]", "pass"),
        ("mine.with-params[how=up,n=2]", "fail"),
    ]
    assert "--checks" in results[1].rerun


ONE = '@check(area="{}")\ndef {}(subject):\n    {}\n'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no file rules.py"),
        ("1 / 0", "importing rules raised ZeroDivisionError"),
        ("", "rules.py defines no check"),
        (ONE.format("a", "b", "'Holds.'") * 2, "the id a.b is taken by the check at rules.py:3"),
        (ONE.format("copy", "clone_equal", "'Holds.'"), "is taken by a built-in check"),
        (ONE.format("a", "b", "pass"), "the check b has no docstring"),
        (ONE.format("My Area", "b", "'Holds.'"), "has the area 'My Area'"),
        (ONE.format('a", level="high', "b", "'Holds.'"), "has the level 'high'"),
        ("@check(area='a', params={'n': [1]})\ndef b(subject): 'Holds.'", "must take a subject"),
        ("@check(area='a', params={'n': [(1, 2)]})\ndef b(s, n): 'Holds.'", "a one-word label"),
    ],
)
def test_a_bad_checks_file(project, source, message):
    (project / "rules.py").unlink()
    if source is not None:
        (project / "rules.py").write_text(HEAD + source)
    done = lab()
    assert (done.exit_code, done.output.count(message)) == (2, 1)
    assert "Traceback" not in done.output


def test_the_examples_in_the_docs_run(project):
    page = (TESTS.parent / "docs/authoring.md").read_text()
    blocks = [b for b in re.findall(r"```python\n(.*?)```", page, re.S) if "@check(" in b]
    (project / "rules.py").write_text("\n".join(map(textwrap.dedent, blocks)))
    assert lab().exit_code == 1
    assert (
        invoke("check", "sound:Measured", "--checks", "rules.py", "--only", "units").exit_code == 0
    )
