"""Scripts for unusual subjects and endings. `checks/test_catches.py` runs one for every check."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from broken.serialization import ForgetsTags
from lab import (
    TESTS,
    invoke,
    read_results,
)
from sound import Grouped, Labelled, Measured, Sized
from subclass_lab import check_subclass
from subclass_lab.repro.sources import new_namespace

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "status"), [("Segfaults", -signal.SIGSEGV), ("Hangs", 1)])
def test_a_crash_or_a_hang_gets_a_script_too(tmp_path, monkeypatch, name, status):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    target = f"{TESTS / 'runner' / 'hazards.py'}:{name}"
    options = ["--timeout", 1, "--repro-dir", tmp_path, "--json", tmp_path / "r.json"]
    invoke("check", target, "--only", "*shallow-copy-equal[*False*torch]", *options)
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
    options = "--only", "clone-equal", "--repro-dir", tmp_path / "out"
    invoke("check", tmp_path / "odd-name.py", *options)
    [script] = (tmp_path / "out").glob("*.py")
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
