"""A GPU server, a Mac and Windows, each played by a stand-in."""

import ctypes
import os
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from broken.rewriting import Rewriting
from lab import altered_torch, read_results, run_command
from sound import Measured
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab._torch import accelerators, distributed, simulated
from subclass_lab.authoring import check, expect
from subclass_lab.processes.worker import Worker
from subclass_lab.runner.launcher import on_ranks
from subclass_lab.runner.worker.subject_host import SubjectHost
from subclass_lab.vocabulary.cells import Settings

needs_a_device = pytest.mark.skipif(bool(simulated.why_impossible()), reason="no second device")

# Whoever can see this GPU and opens it leaves a note, and is told that it is busy.
BUSY_GPU = """
import os
def is_available():
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "-1"
def _lazy_init():
    if is_available():
        open(os.environ["OPENED"], "w").close()
    raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
def is_current_stream_capturing():
    _lazy_init()
def device_count():
    return int(is_available())
"""


def beside_a_busy_gpu(*args, cwd):
    env = altered_torch(["torch.cuda", "", BUSY_GPU]) | {"OPENED": str(cwd / "opened")}
    run_command("check", *args, "--json", "report.json", cwd=cwd, **env)
    return read_results(cwd / "report.json"), (cwd / "opened").exists()


@pytest.mark.slow
def test_a_run_on_the_cpu_leaves_the_gpu_alone(tmp_path):
    only = "ops.opinfo[op=sin],training-scenario,compile.traces,checkpoint-loads,another-process"
    results, was_opened = beside_a_busy_gpu("sound:Measured", "--only", only, cwd=tmp_path)
    assert ({r["status"] for r in results}, was_opened) == ({"pass"}, False)


A_CUDA_BUILD = f"""{BUSY_GPU}
_device_count_nvml = torch._C._cuda_getDeviceCount = device_count
"""


@check(area="workers")
def start_preloaded(subject):
    """The fork server has done the slow imports."""
    expect("torch.distributed.checkpoint" in sys.modules, "nothing was preloaded")


@pytest.mark.slow
def test_workers_are_preloaded_beside_a_gpu(tmp_path):
    edits = ["torch.cuda", "", A_CUDA_BUILD], ["torch.backends.cuda", "", "is_built = lambda: True"]
    env = altered_torch(*edits) | {"OPENED": str(tmp_path / "opened")}
    options = "--checks", "test_other_machines", "--only", "*start-preloaded", "--json", "r.json"
    run_command("check", "sound:Measured", *options, cwd=tmp_path, **env)
    assert [r["status"] for r in read_results(tmp_path / "r.json")] == ["pass"]


def needing_a_gpu(dense):
    if not torch.cuda.is_available():
        raise RuntimeError("this format needs a GPU")
    return Measured(dense)


NEEDS_A_GPU = SubclassInfo("needs", from_dense=needing_a_gpu)


@pytest.mark.slow
def test_a_subject_that_cannot_be_built_without_one_gets_it_and_the_report_says_so(tmp_path):
    target = "test_other_machines:NEEDS_A_GPU"
    results, _ = beside_a_busy_gpu(target, "--only", "clone-equal", cwd=tmp_path)
    assert {r["status"] for r in results} == {"pass"}
    assert "the GPUs were not hidden" in (tmp_path / "report.json").read_text()


def spins():
    """As a rank does that waits in NCCL: in one call of C code, and never asleep."""
    lock, libc = ctypes.c_int(), ctypes.CDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))


def computes_and_slips():
    end = time.monotonic() + 1.5
    while time.monotonic() < end:
        torch.ones(9).sum().item()
    return {}["late"]


def polls():
    work = dist.all_reduce(torch.ones(1), async_op=True)
    while not work.is_completed():
        torch.ones(9).sum().item()


def waits_and_slips():
    time.sleep(1)
    return {}["late"]


class RefusesOnRank0(Measured):
    def meet(self, meanwhile):
        if not dist.get_rank():
            raise NotImplementedError("not here")
        meanwhile()


MEANWHILE = {"waits": dist.barrier, "spins": spins, "polls": polls}
MEANWHILE |= {"slips": computes_and_slips, "slips_later": waits_and_slips}


@check(area="ranks", ranks=2, level="optional", params={"other": MEANWHILE})
def one_refuses(subject, other):
    """The ranks meet."""
    subject.make().meet(other)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="its spin lock is glibc's")
def test_a_refusal_is_no_hang_where_no_process_sleeps_and_hides_no_slower_fault(monkeypatch):
    monkeypatch.setattr(psutil.Process, "status", lambda self: psutil.STATUS_RUNNING)
    report = check_subclass(RefusesOnRank0, only="one-refuses", checks=one_refuses, timeout=20)
    assert [r.status for r in report.results] == ["unsupported"] * 3 + ["fail"] * 2
    assert {r.kind for r in report.results} == {"raised"}


def test_windows_is_given_no_interface(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(dist, "init_process_group", lambda *args, **kwargs: None)
    distributed.join(0, 1, str(tmp_path / "store"), torch.device("cpu"))
    assert os.environ == {}
    monkeypatch.setattr(subprocess, "Popen", lambda command, env: sys.exit(env))
    with pytest.raises(SystemExit) as launch:
        exec(on_ranks("import torch\n\n\npass\n", 2, "cpu"), {"__file__": "script.py"})
    assert set(launch.value.code) == {"STORE", "RANK"}


class Starter:
    def start(self):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid


def test_without_process_groups_a_kill_still_takes_the_children(monkeypatch):
    worker = Worker(Starter)
    started = psutil.Process(worker.call("start", timeout=200))
    monkeypatch.delattr(os, "killpg", raising=False)
    worker.close()
    for _ in range(500):
        if not started.is_running() or started.status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.01)
    pytest.fail("it lives on")


# As MPS does, it raises for a tensor of 64-bit floats.
NO_FLOAT64 = """
_on_any_device = on_device
def on_device(storage, like):
    if like.dtype in (torch.float64, torch.complex128):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return _on_any_device(storage, like)
"""


def without_float64(*args, cwd):
    env = altered_torch(["subclass_lab._torch.simulated.memory", "", NO_FLOAT64])
    run_command("check", *args, "--device", "sim", "--json", "report.json", cwd=cwd, **env)
    return read_results(cwd / "report.json")


@pytest.mark.slow
@needs_a_device
@pytest.mark.parametrize("subject", ["sound:Measured", "subclass_lab.zoo:QuantizedTensor"])
def test_a_device_without_float64_turns_nothing_red(subject, tmp_path):
    # Torch's own printing and loss scaling avoid float64 on a device that is named "mps".
    skip = "ops.opinfo,compile,distributed,parameter.prints,training.mixed-precision"
    results = without_float64(subject, "--skip", skip, cwd=tmp_path)
    assert [r for r in results if r["status"] in ("fail", "warn", "error")] == []
    lacking = [r for r in results if "MPS" in r["message"]]
    assert {r["status"] for r in lacking} == {"skip"}
    assert [r["id"] for r in lacking if r["area"] == "training" or "-scenario" in r["id"]] == []


class ClonesThroughFloat64(Rewriting):
    rewrites = {"clone": lambda func, x, **kwargs: func(x.double(), **kwargs).to(x.dtype)}


@pytest.mark.slow
@needs_a_device
def test_float64_of_the_classs_own_is_not_excused(tmp_path):
    target = "test_other_machines:ClonesThroughFloat64"
    results = without_float64(target, "--only", "clone-equal", cwd=tmp_path)
    assert {r["status"] for r in results} == {"fail"}


IN_A_NOTEBOOK = """
import sys, torch
from subclass_lab import check_subclass, simulated_device
from sound import Measured

class Mine(Measured):
    def halved(self):
        return self / 2

simulated_device()
if sys.argv[1] == "after":
    torch.ones(1, requires_grad=True).sum().backward()
for _ in range(2):
    only = "autograd.gradients,lora-trains,*[method=halved],distributed.ddp-scenario[variant=usual]"
    for result in check_subclass(Mine, only=only).results:
        print(result.area, result.status, "move it into a .py file" in result.message)
"""


@pytest.mark.slow
@needs_a_device
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_class_with_no_address_beside_an_accelerator(when):
    env = os.environ | altered_torch()
    done = subprocess.run(
        [sys.executable, "-c", IN_A_NOTEBOOK, when], env=env, capture_output=True, text=True
    )
    in_a_fork = "pass False" if when == "before" else "skip True"
    areas = ("libraries", "methods", "distributed")
    due = {"autograd pass False", *(f"{area} {in_a_fork}" for area in areas)}
    assert set(done.stdout.splitlines()) == due, done.stderr


class TwoGpus:
    """It notes which one each call goes to."""

    def __init__(self):
        self.current, self.used = 0, set()

    def device(self, index):
        return mock.patch.object(self, "current", index)

    def use(self, *args):
        self.used.add(self.current)

    manual_seed = synchronize = get_rng_state = set_rng_state = use


def test_the_gpu_that_is_named_is_the_one_that_is_seeded_and_synchronized(monkeypatch):
    gpus = TwoGpus()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    for name in ("device", "manual_seed", "synchronize", "get_rng_state", "set_rng_state"):
        monkeypatch.setattr(torch.cuda, name, getattr(gpus, name))
    host = SubjectHost(Measured, Settings("cuda:1"))
    with host.clean_slate():
        accelerators.synchronize()
    assert (host.is_poisoned(), gpus.used, gpus.current) == (False, {1}, 0)


WITH_THE_NEWER_SWITCHES = """
import torch
from subclass_lab._torch import accelerators

torch.cuda.is_initialized = lambda: True
kernels = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
for one, precision in zip(kernels, ["tf32", "ieee", "tf32"]):
    one.fp32_precision = precision
with accelerators.without_tf32():
    print(*(one.fp32_precision for one in kernels))
print(*(one.fp32_precision for one in kernels))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="it has only the older")
def test_tf32_is_off_for_a_subject_that_uses_the_newer_switches():
    done = subprocess.run([sys.executable, "-c", WITH_THE_NEWER_SWITCHES], capture_output=True)
    assert done.stdout.split() == b"ieee ieee ieee tf32 ieee tf32".split(), done.stderr
