import json
import subprocess
import sys

import pytest
from expecttest import assert_expected_inline

from lab import TESTS, invoke, read_results, run_command
from subclass_lab.checks import AREAS, CHECKS

CORE = "serialization,copy,cache,hooks"


def test_help_and_the_plugin_do_not_import_torch():
    code = (
        "import sys, subclass_lab.pytest_plugin, subclass_lab._run\n"
        "import subclass_lab.reports.terminal\n"
        "from subclass_lab.cli import main\n"
        "main(['check', '--help'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_the_installed_command_checks_the_zoo_by_default(tmp_path):
    done = run_command("check", "--only", "copy.clone-equal", "--json", "out.json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["schema"] == 1
    assert report["environment"].keys() == {"torch", "python", "device"}
    assert len({result["subject"] for result in report["results"]}) == 12
    assert report["results"][0].keys() >= {"subject", "id", "area", "status", "kind", "message"}


def test_findings_as_an_author_sees_them(monkeypatch):
    monkeypatch.chdir(TESTS)
    targets = ["broken.serialization:RemembersHooks", "broken.serialization:ForgetsTags"]
    only = "weights-only,*hooks-are-not-saved[*transport=save],dispatch-flags-survive"
    done = invoke("check", *targets, "--only", only)
    assert done.exit_code == 1
    lines = done.output.splitlines()[1:]
    first, second = (line for line in lines if line.startswith("FAIL"))
    assert first.startswith("FAIL ForgetsTags, silently wrong: ")
    assert second.startswith("FAIL RemembersHooks, raises: `torch.save(x, file)` raises ")
    assert_expected_inline(
        "\n".join(lines[:19]),
        """\
RemembersHooks  built with RemembersHooks(dense); read with .to_dense()
ForgetsTags     built with ForgetsTags(dense); read with .to_dense()

                serialization  cache
RemembersHooks  4/8 4 fail     -
ForgetsTags     4/8 4 fail     -
cells passed / cells run. Failures caused by torch are counted below

FAIL ForgetsTags, silently wrong: it does not come through its own `__getstate__` whole: in the copy: x.tags[0] is missing; it was 'raw' (due: a checkpoint loads with `weights_only=True` once all that it names is allowlisted)
  rule   A checkpoint loads with `weights_only=True` once all that it names is allowlisted.
  seen   in the copy: x.tags[0] is missing; it was 'raw'
  path   .tags[0]
  at     broken/serialization.py:15: return {**vars(self), "tags": []}
  fix    Carry the data as the very tensors, with no clone, cast or stored device, and `requires_grad` and every
         attribute unchanged. Leave out only what cannot be pickled, such as torch's `_*_capsule` entries, name only
         plain classes and functions, and edit a copy of `__dict__`, never the live instance.
  harm   high
  cells  4, in serialization.weights-only (4)
  rerun  subclass-lab check broken.serialization:ForgetsTags --only 'serialization.weights-only[as_param=False,reducer=torch]'""",
    )
    assert (
        "  40 skipped  it has no dispatch flags"
        in invoke("check", *targets, "--only", only, "-v").output
    )
    assert lines[-1] == "2 findings."


def test_strict_fails_on_upstream():
    args = ["check", "sound:Sized", "--only", "dispatch-flags-survive"]
    assert (invoke(*args).exit_code, invoke(*args, "--strict").exit_code) == (0, 1)


def test_the_seed_changes_the_input():
    args = ["check", "broken.serialization:SavesHalfPrecision", "--only", "weights-only", "--seed"]
    assert invoke(*args, 1).output == invoke(*args, 1).output != invoke(*args, 2).output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nowhere:X"], "there is no module named 'nowhere'"),
        (["--only", "cahce"], "did you mean 'cache'?"),
        (["sound:Measured", "--only", "capsules-are-cached"], "nothing ran"),
        (["--device", "abacus"], "the device 'abacus' cannot be used"),
        (["--json", "no/such/folder/r.json", "nowhere:X"], "its directory does not exist"),
        (["--json", ".", "nowhere:X"], "it is a directory"),
        (["--timeout", "0"], "--timeout"),
        (["os:getpid"], "getpid(dense) raised on torch.float32 (4, 6): TypeError"),
    ],
)
def test_bad_input(args, message):
    done = invoke("check", *args)
    assert done.exit_code == 2
    assert done.output.count(message) == 1
    assert "Traceback" not in done.output


def test_a_broken_factory_outranks_findings_and_the_rest_still_runs(tmp_path):
    report = tmp_path / "r.json"
    targets = ["os:getpid", "broken.serialization:ForgetsTags"]
    assert invoke("check", *targets, "--only", "weights-only", "--json", report).exit_code == 2
    assert [result["status"] for result in read_results(report)] == ["error"] + ["fail"] * 4


def test_an_import_that_crashes_is_a_bad_target(tmp_path):
    (tmp_path / "crash.py").write_text("import ctypes\nctypes.string_at(0)\n")
    done = invoke("check", tmp_path / "crash.py")
    assert done.exit_code == 2
    assert "killed by SIGSEGV while importing" in done.output


def test_users_text_stays_text(tmp_path):
    (tmp_path / "odd.py").write_text(
        "from sound import Measured\n"
        "from subclass_lab import SubclassInfo\n"
        "class Odd(Measured):\n"
        "    def clone(self): raise ValueError('[/bold] \\x07 \\u00e9')\n"
        "INFO = SubclassInfo('[red]odd\\x1b[2J', from_dense=Odd)\n"
    )
    done = run_command(
        "check", "odd.py", "--only", "clone-equal", cwd=tmp_path, PYTHONIOENCODING="ascii"
    )
    assert done.returncode == 1
    assert r"FAIL [red]odd\x1b[2J, raises" in done.stdout
    assert r"ValueError: [/bold] \x07 \xe9" in done.stdout
    assert "odd.py:4: def clone(self)" in done.stdout


@pytest.mark.slow
def test_pytorchs_own_database(tmp_path):
    from torch.testing._internal.common_subclass import subclass_db

    report = tmp_path / "r.json"
    target = "torch.testing._internal.common_subclass:subclass_db"
    # Pickling one of them in a cycle recurses without end, and ever more slowly. From Python 3.14
    # only a full C stack stops that, so it is a true hang, with or without the lab.
    skip = ["--skip", "serialization.self-reference"] * (sys.version_info >= (3, 14))
    assert invoke("check", target, "--only", CORE, *skip, "--json", report).exit_code == 0
    results = read_results(report)
    assert {result["subject"] for result in results} == {x.name for x in subclass_db.values()}
    passed = [result["id"] for result in results if result["status"] == "pass"]
    for area in CORE.split(","):
        for reducer in ("torch", "lab"):
            assert any(cell.startswith(area) and f"reducer={reducer}" in cell for cell in passed)


def test_list_names_every_subject_and_check():
    words = set(invoke("list").output.split())
    assert words >= {*CHECKS, *AREAS, "quantized_tensor"}


def test_explain():
    done = invoke("explain", "copy.deepcopy-independent[as_param=True,reducer=torch]")
    assert_expected_inline(
        done.output,
        """\
copy.deepcopy-independent
  Rule:      Writing to a deep copy leaves the original unchanged.
  Why:       EMA and best-checkpoint copies of a model otherwise follow the live weights.
  Fix:       let nothing put the original's data or metadata back onto the copy.
  Level:     required: an exception is a failure
  as_param:  False, True
  reducer:   torch, lab
""",
    )
    done = invoke("explain", "copy.deepcopy-independant")
    assert done.exit_code == 2
    assert "did you mean 'copy.deepcopy-independent'" in done.output
