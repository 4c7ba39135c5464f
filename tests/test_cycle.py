"""The author's loop, through the command."""

import shlex
import subprocess
import sys

import pytest

from lab import TESTS, invoke, read_results, run_command

pytestmark = pytest.mark.slow

SOURCE = """
from sound import Measured

class Mine(Measured):
    def clone(self):
        result = super().clone()
        {clone}
        return result

    def detach(self):
        result = super().detach()
        {detach}
        return result
"""
CELLS = "copy.clone-equal[as_param=False,*],copy.detach-equal[as_param=False,*]"
LOSES_UNIT = "result.unit = None"


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "my project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    write_class(folder, clone=LOSES_UNIT)
    return folder


def write_class(folder, clone="pass", detach="pass"):
    (folder / "mine.py").write_text(SOURCE.format(clone=clone, detach=detach))


def test_the_whole_cycle(project):
    def lab(*more):
        done = invoke("check", "mine.py", "--only", CELLS, *more)
        assert done.stderr == ""
        return done.exit_code, done.stdout

    baseline = project / "known.toml"
    gate, accept = ["--baseline", baseline.name], ["--baseline", baseline.name, "--update-baseline"]
    assert lab()[0] == 1
    assert lab(*accept)[0] == 0
    assert lab(*gate)[0] == 0

    write_class(project, clone=LOSES_UNIT, detach="result.tags = []")
    status, said = lab(*gate)
    assert status == 1
    assert "NEW FAIL Mine, silently wrong: " in said
    assert "copy.clone-equal" not in said

    write_class(project)
    status, said = lab(*gate)
    assert status == 1
    assert "FIXED Mine: copy.clone-equal" in said
    assert "--update-baseline" in said

    assert lab(*accept)[0] == 0
    assert "[[known]]" not in baseline.read_text()
    assert lab(*gate)[0] == 0


def test_a_script_fails_until_the_class_is_fixed(project, tmp_path):
    invoke("check", "mine.py", "--only", CELLS, "--repro-dir", "out", "--json", "out/r.json")
    [script] = {r["repro"] for r in read_results("out/r.json") if r["status"] == "fail"}
    assert "subclass_lab" not in (project / script).read_text()

    def run():
        return subprocess.run([sys.executable, project / script], cwd=tmp_path, capture_output=True)

    assert b"AssertionError: x.unit: expected 'kg', got None" in run().stderr
    write_class(project)
    assert run().returncode == 0


def test_the_printed_command_reruns_that_one_cell(project):
    (project / "pyproject.toml").write_text('[tool.subclass-lab]\njson = "all.json"\n')
    (project / "several.py").write_text("from mine import *\nBOTH = {1: [Measured], 2: [Mine]}\n")
    printed = invoke("check", "several.py:BOTH", "--only", CELLS, "--seed", 3).output
    [command] = [line.split(None, 1)[1] for line in printed.splitlines() if "  rerun " in line]
    assert invoke(*shlex.split(command)[1:], "--json", "one.json").exit_code == 1
    [again] = read_results("one.json")
    assert again | {"rerun": command} in read_results("all.json")
    assert len(read_results("all.json")) == 8


def test_pdb_stops_in_the_class(project):
    write_class(project, clone="secret = 6 * 7; raise KeyError")
    done = run_command(
        "check", "mine.py", "--only", CELLS, "--pdb", cwd=project, input="p secret\nc\n"
    )
    assert done.returncode == 1
    assert "(Pdb) 42" in done.stdout


def test_diff(project):
    invoke("check", "mine.py", "--only", CELLS, "--json", "old.json")
    write_class(project, detach="result.tags = []")
    invoke("check", "mine.py", "--only", CELLS, "--json", "new.json")
    done = invoke("diff", "old.json", "new.json")
    assert done.exit_code == 1
    assert "NEW FAIL Mine, silently wrong: " in done.output
    assert done.output.endswith("Of 4 cells: 2 new, 2 fixed.\n")
    assert invoke("diff", "new.json", "new.json").exit_code == 0


def test_init_writes_a_test_that_runs_and_overwrites_nothing(project):
    (project / "tests").mkdir()
    assert invoke("init", "mine:Mine").exit_code == 0
    written = project / "tests" / "test_mine_lab.py"
    assert "from_dense=Mine," in written.read_text()
    command = [sys.executable, "-m", "pytest", written, "-m", "lab_copy", "-k", "clone-equal"]
    done = subprocess.run(command, cwd=project.parent, capture_output=True, text=True)
    assert "4 failed" in done.stdout

    written.write_text("mine")
    again = invoke("init", "mine:Mine")
    assert (again.exit_code, written.read_text()) == (2, "mine")
    assert "--output" in again.output


def test_init_leaves_a_gap_for_what_it_cannot_know(project):
    (project / "scaled.py").write_text(
        "import torch\nclass Scaled(torch.Tensor):\n    def __new__(cls, data, scale): ...\n"
    )
    assert "complete the info" in invoke("init", "scaled.py", "-o", "t.py").output
    assert "lambda dense: Scaled(dense, scale=...)" in (project / "t.py").read_text()


def test_defaults_come_from_pyproject_and_flags_win(project, monkeypatch):
    text = (
        f'[Tool.Subclass_Lab]\r\nTargets = "mine.py "\r\nonly = ["{CELLS}"]\r\nJSON = "r.json"\r\n'
    )
    (project / "pyproject.toml").write_bytes(text.encode("utf-8-sig"))
    (project / "deeper").mkdir()
    monkeypatch.chdir(project / "deeper")
    assert invoke("check").exit_code == 1
    assert len(read_results(project / "r.json")) == 4
    assert invoke("check", "--only", "copy.detach-equal").exit_code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("timout = 3", "unknown key 'timout'; did you mean 'timeout'?"),
        ("timeout = -1", "timeout must be a positive number, got -1"),
        ("jobs = true", "jobs must be a positive whole number"),
        ("only = [1]", "only must be a list of strings"),
        ("strict = yes", "pyproject.toml, line 2: this is not valid TOML"),
        ('baseline = "b.toml"', "there is no baseline b.toml; --update-baseline writes one"),
        ('baseline = "b"\njson = "b"', "--baseline and --json both name b"),
    ],
)
def test_a_bad_configuration(project, line, message):
    (project / "pyproject.toml").write_text(f"[tool.subclass-lab]\n{line}\n")
    done = invoke("check")
    assert done.exit_code == 2
    assert message in done.output


def test_a_run_that_cannot_be_done_leaves_the_baseline(project):
    accept = ["--only", CELLS, "--baseline", "b.toml", "--update-baseline"]
    invoke("check", "mine.py", *accept)
    before = (project / "b.toml").read_bytes()
    write_class(project)
    assert invoke("check", "mine.py", "os:getpid", *accept).exit_code == 2
    assert (project / "b.toml").read_bytes() == before


def test_a_known_class_whose_constructor_breaks_is_not_left_out(project):
    # A base of another class may be abstract, so a module's run would pass over it.
    source = (project / "mine.py").read_text() + "\nclass Other(Measured):\n    pass\n"
    source += "class Child(Other):\n    __init__ = Measured.__init__\n"
    command = "check", "mine.py", "--only", CELLS
    (project / "mine.py").write_text(source)
    invoke(*command, "--baseline", "b.toml", "--update-baseline", "--json", "old.json")
    (project / "mine.py").write_text(source + "Other.__init__ = None\n")
    done = invoke(*command, "--baseline", "b.toml")
    assert (done.exit_code, "cannot check Other" in done.output) == (2, True)
    invoke(*command, "--json", "new.json")
    done = invoke("diff", "old.json", "new.json")
    assert "LOST Other" in done.output
    assert done.exit_code == 1
