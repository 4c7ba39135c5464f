import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import hazards
from broken.serialization import ForgetsTags
from lab import COMMAND, TESTS, judged, run_command
from sound import Measured
from subclass_lab import SubclassInfo, check_subclass, register, zoo
from subclass_lab._torch import files, lookup
from subclass_lab.processes import worker
from subclass_lab.runner import executors

pytestmark = pytest.mark.slow

CELLS = ["copy.shallow-copy-equal", "copy.clone-equal"]


@pytest.mark.parametrize(
    ("cls", "kind", "message", "line"),
    [
        (hazards.Segfaults, "crash", "killed by SIGSEGV", "ctypes.string_at(0)"),
        (hazards.Exits, "crash", "exited with status 3", ""),
        (hazards.Hangs, "timeout", "did not finish within 3 s", "time.sleep(600)"),
    ],
)
def test_a_disaster_costs_only_its_own_cells(cls, kind, message, line, capfd):
    report = check_subclass(cls, only=CELLS, timeout=3)
    verdicts = [(result.status, result.kind) for result in report.results]
    assert verdicts == [("fail", kind)] * 4 + [("pass", None)] * 4
    assert message in report.results[0].message
    assert line in (report.results[0].location or "")
    assert report.exit_code == 1
    assert not report
    assert "noise" not in capfd.readouterr().out


def test_setup_is_outside_the_time_limit_and_lambdas_cross():
    report = check_subclass(hazards.SLOW_SETUP, only="copy.clone-equal", timeout=2)
    assert report.ok
    assert report.notes == {"slow_setup": []}


def test_a_subject_with_no_address_runs_here_and_says_so():
    class Local(Measured):
        pass

    report = check_subclass(Local, only=["copy.clone-equal", "another-process", "share-memory"])
    assert "ran in this process" in report.notes["Local"][-1]
    assert {result.status for result in report.results} == {"pass", "skip"}
    assert all("no import address" in r.message for r in report.results if r.status == "skip")


def test_an_info_registered_at_run_time_is_used(monkeypatch):
    monkeypatch.setitem(zoo.subclass_db, ForgetsTags, None)
    del zoo.subclass_db[ForgetsTags]
    register(
        ForgetsTags, SubclassInfo("mine", from_dense=lambda d: ForgetsTags(d), ignore=["tags"])
    )
    report = check_subclass(ForgetsTags, only="weights-only")
    assert {(result.subject, result.status) for result in report.results} == {("mine", "pass")}


def test_results_do_not_depend_on_jobs_or_on_other_cells():
    subjects = [ForgetsTags, zoo.SparseTensor, ForgetsTags]
    together = check_subclass(subjects, only="copy", jobs=2).results
    alone = check_subclass(subjects, only="copy.shallow-copy-equal", jobs=1).results
    assert alone == tuple(result for result in together if "shallow-copy-equal" in result.id)
    assert {result.subject for result in alone} == {
        "ForgetsTags",
        "ForgetsTags (2)",
        "sparse_tensor",
    }


def test_a_stale_expected_failure_fails_the_run():
    info = SubclassInfo("x", from_dense=Measured, expected_failures={"copy.clone-equal": "fixed"})
    assert check_subclass(info, only="copy.clone-equal[as_param=True*").ok
    report = check_subclass(info, only="copy.clone-equal")
    assert report.exit_code == 1
    assert "'copy.clone-equal' now passes" in str(report)


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_a_script_needs_no_main_guard(tmp_path, start_method):
    script = tmp_path / "my script.py"
    script.write_text(
        "from subclass_lab import check_subclass, zoo\nfrom subclass_lab.processes import starting\n"
        f"starting.START_METHOD = {start_method!r}\n"
        "print(repr(check_subclass(zoo.LoggingTensor, only='copy.clone-equal')))\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200)
    assert done.stdout == "<Report: 4 pass>\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_the_partial_report_and_leaves_nothing(tmp_path, tmp_path_factory, number):
    marker, report, scratch = tmp_path / "pid", tmp_path / "r.json", tmp_path_factory.mktemp("t")
    env = {**os.environ, "PYTHONPATH": TESTS, "HANGING_MARKER": marker, "TMPDIR": scratch}
    command = [COMMAND, "check", f"{hazards.__file__}:Hangs", "--only", "copy", "--json", report]
    # A test run in the background ignores the signal, and so would its children.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, preexec_fn=heed, **pipes) as lab:
        while not (marker.exists() and marker.read_text()) and lab.poll() is None:
            time.sleep(0.1)
        lab.send_signal(number)
        _, errors = lab.communicate(timeout=30)
    assert lab.returncode == 2
    assert b"interrupted" in errors
    assert b"Traceback" not in errors
    written = json.loads(report.read_text())
    assert not written["complete"]
    assert {result["status"] for result in written["results"]} == {"pass"}
    with pytest.raises(ProcessLookupError):
        os.kill(int(marker.read_text()), 0)
    assert [path for path in Path(scratch).iterdir() if "torchinductor" not in path.name] == []


def test_endless_allocation_is_stopped(monkeypatch):
    monkeypatch.setattr(worker, "MOST_GROWTH", 2**29)  # importing a CUDA build takes half of it
    report = check_subclass(hazards.AllocatesWithoutEnd, only=CELLS)
    assert [result.kind for result in report.results] == ["crash"] * 4 + [None] * 4
    assert "took more than 0.5 GiB" in report.results[0].message


def test_a_class_that_hangs_in_every_cell_is_given_up():
    report = check_subclass(hazards.HangsEverywhere, only="pickle-round-trip", timeout=1, jobs=1)
    assert [result.kind for result in report.results] == ["timeout"] * 3 + [None] * 21
    assert report.results[-1].message == "not run: 3 cells of this area timed out"


def test_restarts_cannot_take_for_ever_either(monkeypatch):
    monkeypatch.setattr(executors, "_LEAST_SECONDS_LOST", 0)
    monkeypatch.setattr(executors, "_HANGS_PER_AREA", 1e-9)
    report = check_subclass(hazards.Exits, only=CELLS[0])
    assert [result.status for result in report.results] == ["fail"] + ["skip"] * 3


def test_leaked_modes_do_not_change_later_cells():
    report = check_subclass(hazards.LeaksModes, only=[*CELLS, "autograd.gradients"], jobs=1)
    later = [result.status for result in report.results if "shallow" not in result.id]
    assert (len(report.failures), set(later)) == (4, {"pass"})


def test_one_subject_spread_over_workers_gives_the_same_report():
    reports = [check_subclass(ForgetsTags, only="copy", jobs=jobs).to_json() for jobs in (1, 3, 3)]
    assert reports[0] == reports[1] == reports[2]


def test_a_private_api_that_has_gone_is_a_skip(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_alias_of")
    monkeypatch.setattr(files, "rebuild_wrapper", lookup.private("torch._utils._no_longer"))
    [result, *_] = judged(Measured, "aliasing.view-shares-outer-storage")
    assert result.status == "skip"
    assert "torch lacks a private API" in result.message
    assert "_is_alias_of" in result.message
    with pytest.raises(AttributeError, match="_utils' has no attribute '_no_longer'"):
        files.rebuild_wrapper()


def test_no_color(tmp_path):
    def colours(**env):
        done = run_command(
            "diff", *[TESTS / "reports/golden/report-v1.json"] * 2, cwd=tmp_path, **env
        )
        return re.findall(r"\x1b\[[\d;]*3\dm", done.stdout)

    assert colours(FORCE_COLOR="1", TERM="xterm", NO_COLOR="")
    assert not colours(FORCE_COLOR="1", TERM="xterm", NO_COLOR="1")


@pytest.mark.parametrize("cls", [hazards.AbortsACopy, hazards.InterruptsACopy])
def test_a_base_exception_is_a_finding_at_its_line(cls, tmp_path):
    [first, *_] = check_subclass(cls, only=CELLS, repro_dir=tmp_path).failures
    assert (first.status, first.kind, "raise " in first.location) == ("fail", "raised", True)
    assert first.repro


def test_a_base_exception_while_building_is_one_message():
    [error] = check_subclass(hazards.AbortsWhenRead, only=CELLS).results
    assert "raised Abort: no reading" in error.message
    assert "Traceback" not in error.message


def test_only_ctrl_c_gets_past_a_cell_in_this_process():
    assert {result.status for result in judged(hazards.AbortsACopy, CELLS[0])} == {"fail"}
    with pytest.raises(KeyboardInterrupt):
        list(judged(hazards.InterruptsACopy, CELLS[0]))


def test_a_closed_pipe_leaves_a_green_run_green(tmp_path):
    command = [COMMAND, "check", f"{TESTS}/sound.py:Measured", "--only", "copy.clone-equal"]
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(command, cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_c_stack_does_not_hide_the_line_of_a_crash():
    dump = (
        "Fatal Python error: Segmentation fault\n\n"
        'Thread 0x01 [other] (most recent call first):\n  File "b.py", line 1 in wait\n\n'
        'Current thread 0x02 [python] (most recent call first):\n  File "a.py", line 7 in f\n\n'
        "Current thread's C stack trace (most recent call first):\n"
        '  Binary file "python", at _Py_DumpStack+0x42 [0x1]\n'
    )
    assert worker.stack_in(dump) == (("a.py", 7, "f"),)
