"""Each broken subclass gets a script that fails, and that passes on the class it was made from."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from broken import CAUGHT_BY, parent_of
from broken.serialization import ForgetsTags
from lab import (
    TESTS,
    cells,
    judged,
    read_results,
    require_a_sound_torch,
    run_command,
    statuses,
)
from sound import Grouped, Labelled, Measured, Sized
from subclass_lab import check_subclass
from subclass_lab.repro.sources import new_namespace
from subclass_lab.results import FINDINGS
from subclass_lab.runner.local_executor import LocalExecutor
from subclass_lab.subject import targets
from subclass_lab.vocabulary.areas import AREAS
from subclass_lab.vocabulary.cells import Settings

pytestmark = pytest.mark.slow

# The scripts of checks on several ranks are run by the tests of that area.
CLASSES = [(c, cls) for c, cls in CAUGHT_BY if isinstance(cls, type) and "distributed." not in c]


def test_every_area_is_covered():
    assert {check.partition(".")[0] for check, _ in CLASSES} == set(AREAS) - {"distributed"}


def failure_of(host, script, tmp_path):
    if "in_new_process(" in script:  # which only a file of its own can start
        (tmp_path / "script.py").write_text(script)
        command, env = [sys.executable, tmp_path / "script.py"], {"PYTHONPATH": TESTS}
        done = subprocess.run(command, capture_output=True, env=env)
        return done.stderr if done.returncode else None
    outcome = host.call("outcome_of", script, timeout=200)
    return outcome.message if outcome.failed else None


@pytest.mark.parametrize(
    ("check", "cls"), CLASSES, ids=lambda value: getattr(value, "__name__", value)
)
def test_script_fails_until_the_class_is_fixed(check, cls, tmp_path, monkeypatch, request):
    monkeypatch.setattr(sys, "path", sys.path[:])
    parent = parent_of(cls)
    require_a_sound_torch(parent, check)
    finding = next(
        result
        for result in judged(cls, check)
        if result.status in FINDINGS and statuses(parent, result.id) == {"pass"}
    )
    [cell] = cells(finding.id)
    executor = LocalExecutor(targets.locate(cls), Settings())
    request.addfinalizer(executor.close)
    executor.open()
    host = executor.for_cell(cell)
    script = host.call("script", cell, timeout=200)
    assert script.count("\n") < 80
    ours = set(re.findall(r".*\bsubclass_lab\b.*", script))
    allowed = ["reducers"] * (cell.reducer == "lab" or "the-lab" in check)
    allowed += ["simulated_device"] * (cell.conduct.may_simulate)
    assert ours <= {f"from subclass_lab import {name}" for name in allowed}
    assert "in_new_process(" in script or failure_of(host, script, tmp_path)

    fixed = getattr(cls, "fixed", parent)
    imported = f"from {fixed.__module__} import {fixed.__name__} as {cls.__name__}"
    mended = script.replace(f"from {cls.__module__} import {cls.__name__}", imported)
    torch.compiler.reset()
    assert failure_of(host, mended, tmp_path) is None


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


def test_a_subject_with_no_address_gets_a_script_to_fill_in(tmp_path):
    class Local(Labelled):
        def clone(self):
            raise KeyError

    [result, *_] = check_subclass(Local, only="copy.clone-equal", repro_dir=tmp_path).results
    script = Path(result.repro).read_text().replace("SUBJECT = ...", "")
    with pytest.raises(AssertionError, match="KeyError"):
        exec(script, {"SUBJECT": Local})
    exec(script, {"SUBJECT": Labelled})


@pytest.mark.parametrize(
    ("cls", "cell"),
    [
        (Measured, "serialization.map-location[as_param=False,location=dict,reducer=torch]"),
        (Sized, "cache.dispatch-flags-survive[as_param=False,reducer=torch,transport=pickle]"),
        (Labelled, "hooks.backward-receives-the-subclass"),
        (Grouped, "serialization.pickle-round-trip[as_param=False,protocol=2,reducer=torch]"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_script_of_torchs_fault_needs_only_torch(cls, cell, tmp_path):
    [result] = check_subclass(cls, only=cell, repro_dir=tmp_path).results
    if result.status != "upstream":
        pytest.skip("this torch has mended it")
    script = Path(result.repro).read_text()
    assert "Control(" in script
    assert not re.search(r"(from|import) (sound|subclass_lab)|sys.path", script)
    with pytest.raises(AssertionError):
        exec(script, new_namespace())


def test_a_script_names_a_path_only_for_code_that_python_cannot_find(tmp_path, monkeypatch):
    def script(folder):
        report = check_subclass(ForgetsTags, only="weights-only", repro_dir=tmp_path / folder)
        return Path(report.results[0].repro).read_text()

    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    assert "sys.path" not in script("found")
    monkeypatch.delenv("PYTHONPATH")
    [path] = re.findall(r"sys.path.insert.*parent / '(.*)'", script("lost"))
    assert not Path(path).is_absolute()
    assert (tmp_path / "lost" / path).resolve() == TESTS
