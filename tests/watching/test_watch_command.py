import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from lab import COMMAND, TESTS, read_results, run_command

pytestmark = pytest.mark.slow

PATH = f"{TESTS}{os.pathsep}{TESTS / 'watching'}"
START = """
import os, signal, sys
import torch
from faults import IgnoresAlpha
x = IgnoresAlpha(torch.ones(3))
"""
HEED = "signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background run ignores it
WRONG = "torch.add(x, x, alpha=2)\n"


def watching(folder, source, *arguments):
    (folder / "train.py").write_text(textwrap.dedent(source))
    options = "--json", "report.json", "--repro-dir", "scripts"
    return run_command("watch", *options, "train.py", *arguments, cwd=folder, PYTHONPATH=PATH)


def failed_in(path):
    return [result["operator"] for result in read_results(path) if result["status"] == "fail"]


def test_the_output_is_the_programs_and_the_report_goes_beside_it(tmp_path):
    source = START + "print(__name__, sys.argv[1:], x.sin().shape); os.chdir('/')"
    done = watching(tmp_path, source, "--json", "-h")
    assert (done.returncode, done.stdout) == (0, "__main__ ['--json', '-h'] torch.Size([3])\n")
    assert "compared 1 of 1 call: sin" in done.stderr
    assert [r["status"] for r in read_results(tmp_path / "report.json")] == ["pass"]


def test_a_class_of_the_program_itself_gets_a_script_that_fails_until_it_is_mended(tmp_path):
    source = """
        import torch

        class Mine(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                return super().__torch_function__(func, types, args, {})

        print("training")
        torch.add(torch.ones(3).as_subclass(Mine), 1, alpha=2)
    """
    done = watching(tmp_path, source)
    assert done.returncode == 1
    assert "train.py:10" in done.stderr
    [script] = (tmp_path / "scripts").glob("*.py")
    again = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (again.stdout, "are not close" in again.stderr) == ("", True)
    (tmp_path / "train.py").write_text(textwrap.dedent(source).replace("{}", "kwargs"))
    assert subprocess.run([sys.executable, script]).returncode == 0


@pytest.mark.parametrize(
    ("ending", "status", "shown"),
    [
        ("raise KeyError('lost')", 1, "KeyError: 'lost'"),
        ("sys.exit(7)", 7, ""),
        ("sys.exit('no data')", 1, "no data"),
        (f"{HEED}; signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "KeyboardInterrupt"),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, ""),
    ],
)
def test_a_program_that_fails_keeps_its_status_and_has_a_report(tmp_path, ending, status, shown):
    done = watching(tmp_path, START + WRONG + ending)
    assert (done.returncode, shown in done.stderr) == (status, True)
    assert "runpy" not in done.stderr
    assert failed_in(tmp_path / "report.json") == ["aten.add.Tensor"]
    assert not json.loads((tmp_path / "report.json").read_text())["complete"]


def test_bad_input_is_exit_2(tmp_path):
    done = run_command("watch", "missing.py", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "Error: there is no script missing.py\n")
    done = watching(tmp_path, "import torch; torch.ones(3).sin()")
    assert (done.returncode, "nothing to watch" in done.stderr) == (2, True)


def test_each_rank_writes_its_own_report(tmp_path):
    ranks = "torch.distributed.init_process_group('gloo')\nx.sin()\n"
    ranks += f"if os.environ['RANK'] == '1': {WRONG}torch.distributed.barrier()"
    (tmp_path / "train.py").write_text(START + ranks)
    launch = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --no-python"
    launch += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = COMMAND, "watch", "--json", "r.json", "--repro-dir", ".", "train.py"
    done = subprocess.run(
        [sys.executable, *launch.split(), *command],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": PATH},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert "watch rank1" in done.stderr
    assert [failed_in(tmp_path / f"r.rank{n}.json") for n in (0, 1)] == [[], ["aten.add.Tensor"]]


SUITE = """
    import pytest, torch
    from faults import IgnoresAlpha
    from subclass_lab import parametrize_with_checks

    @pytest.fixture
    def x():
        return IgnoresAlpha(torch.ones(3)).cos()

    def test_sound(x):
        assert torch.rand_like(x.sin()).shape == (3,)

    def test_wrong(x):
        assert torch.add(x, x, alpha=2).shape == (3,)

    def test_fails_by_itself(x):
        assert torch.add(x, x, alpha=2).shape == (4,), "its own message"

    def test_plain():
        assert torch.ones(3).sum() == 3

    @parametrize_with_checks([IgnoresAlpha], only="copy.clone-equal[as_param=False,reducer=lab]")
    def test_case(case):
        case.run()
"""


@pytest.fixture
def suite(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PATH)
    monkeypatch.setenv("TMPDIR", str(pytester.path))
    pytester.makepyfile(SUITE)
    return pytester


@pytest.mark.parametrize("workers", ["0", "1"])
def test_pytest_fails_the_tests_that_meet_a_fault(suite, workers):
    result = suite.runpytest_subprocess("--lab-watch", "-n", workers)
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*_ test_wrong _*",
            "*aten.add.Tensor(IgnoresAlpha float32 (3,)*",
            "E*its own message",
            "*Captured subclass-lab watch call*",
            "IgnoresAlpha: compared: cos, sin",
            "IgnoresAlpha: skipped, as it draws random numbers: rand_like",
            "IgnoresAlpha: went wrong: add.Tensor",
        ]
    )


def test_pytest_with_nothing_to_watch_is_exit_2(suite):
    result = suite.runpytest_subprocess("--lab-watch", "-k", "test_plain")
    assert result.ret == 2
    result.stdout.fnmatch_lines(["Error: *nothing to watch"])


LATE = """
    import atexit, os, pickle, random, signal, threading, torch
    from subclass_lab.bases import ForwardingTensor

    class Mine(ForwardingTensor):
        def to_dense(self):  # only the watch calls this
            random.random()
            if is_armed:
                os.kill(os.getpid(), signal.SIGTERM)
            return self.wrapped.clone()

    def save():
        threading.main_thread() is threading.current_thread() or threading.main_thread().join()
        print("saved", bool(pickle.dumps(x)))

    is_armed, state = False, random.getstate()
    x = Mine(torch.ones(3)) * 2
    assert random.getstate() == state
"""


def test_the_script_stays_main_for_its_threads_and_exit_handlers(tmp_path):
    done = watching(
        tmp_path, LATE + "    atexit.register(save); threading.Thread(target=save).start()"
    )
    assert (done.returncode, done.stdout) == (0, "saved True\n" * 2)


def test_a_signal_in_the_middle_of_a_comparison_loses_no_report(tmp_path):
    done = watching(tmp_path, LATE + "    is_armed = True; x.sin()")
    assert (done.returncode, "compared 1 of 2 calls" in done.stderr) == (-signal.SIGTERM, True)
