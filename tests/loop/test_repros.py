"""Each broken subclass gets a script that fails, and that passes on the class it was made from."""

import re
import signal
import subprocess
import sys

import pytest
import torch

from broken import CAUGHT_BY
from lab import TESTS, judged, read_results, require_a_sound_torch, run_command, statuses
from sound import SOUND, Labelled
from subclass_lab import check_subclass
from subclass_lab._areas import AREAS
from subclass_lab.repro.script import new_namespace
from subclass_lab.results import FINDINGS
from subclass_lab.runner import targets
from subclass_lab.runner.bench import Bench
from subclass_lab.runner.cells import Settings
from subclass_lab.runner.plan import plan

CLASSES = [(check, cls) for check, cls in CAUGHT_BY if isinstance(cls, type)]


def test_every_area_is_covered():
    assert {check.partition(".")[0] for check, _ in CLASSES} == set(AREAS)


def failure_of(bench, script, tmp_path):
    if "in_new_process(" in script:  # which only a file of its own can start
        (tmp_path / "script.py").write_text(script)
        done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True)
        return done.stderr if done.returncode else None
    with bench._clean_slate():
        try:
            exec(script, new_namespace())
        except SystemExit:
            pass
        except Exception as error:
            return repr(error)
    return None


@pytest.mark.parametrize(
    ("check", "cls"), CLASSES, ids=lambda value: getattr(value, "__name__", value)
)
def test_script_fails_until_the_class_is_fixed(check, cls, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    parent = next(base for base in cls.__mro__ if base in SOUND)
    require_a_sound_torch(parent, check)
    finding = next(
        result
        for result in judged(cls, check)
        if result.status in FINDINGS and statuses(parent, result.id) == {"pass"}
    )
    [cell] = plan([finding.id])
    bench = Bench(targets.locate(cls), Settings())
    bench.load()
    bench.build()
    script = bench.script(cell.check, cell.labels)
    assert script.count("\n") < 80
    ours = set(re.findall(r".*\bsubclass_lab\b.*", script))
    assert ours <= ({"from subclass_lab import reducers"} if cell.reducer == "lab" else set())
    assert failure_of(bench, script, tmp_path)

    fixed = getattr(cls, "fixed", parent)
    imported = f"from {fixed.__module__} import {fixed.__name__} as {cls.__name__}"
    mended = script.replace(f"from {cls.__module__} import {cls.__name__}", imported)
    torch.compiler.reset()
    assert failure_of(bench, mended, tmp_path) is None


@pytest.mark.parametrize(("name", "status"), [("Segfaults", -signal.SIGSEGV), ("Hangs", 1)])
def test_a_crash_or_a_hang_gets_a_script_too(tmp_path, monkeypatch, name, status):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    target = f"{TESTS / 'runner' / 'hazards.py'}:{name}"
    options = ["--timeout", 1, "--repro-dir", "out", "--json", "r.json"]
    run_command(
        "check", target, "--only", "*shallow-copy-equal[*False*torch]", *options, cwd=tmp_path
    )
    [result] = read_results(tmp_path / "r.json")
    command = [sys.executable, "-X", "faulthandler", result["repro"]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == status
    assert "in __copy__" in done.stderr


def test_users_text_stays_a_comment(tmp_path):
    (tmp_path / "odd-name.py").write_text(
        "from sound import Measured\n"
        "from subclass_lab import SubclassInfo\n"
        "class Odd(Measured):\n"
        "    def clone(self): raise ValueError('coding: x\\rprint(1)\\n\\0')\n"
        "INFO = SubclassInfo('../x\\nprint(2)', from_dense=lambda dense: Odd(dense))\n"
    )
    run_command("check", "odd-name.py", "--only", "clone-equal", "--repro-dir", "out", cwd=tmp_path)
    [script] = (tmp_path / "out").iterdir()
    done = subprocess.run([sys.executable, script], capture_output=True, env={"PYTHONPATH": TESTS})
    assert done.stdout == b""
    assert b"ValueError: coding: x" in done.stderr


def test_a_subject_with_no_address_says_why_it_has_no_script(tmp_path):
    class Local(Labelled):
        def clone(self):
            raise KeyError

    report = check_subclass(Local, only="copy.clone-equal", repro_dir=tmp_path)
    assert "no script could be written" in report.notes["Local"][-1]
