"""The simulated device, and the lab on it."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from broken import devices as broken
from broken.rewriting import Rewriting
from lab import TESTS, invoke, judged, statuses
from sound import Measured
from subclass_lab import SubclassInfo, check_subclass, fuzz_subclass
from subclass_lab._torch import simulated
from subclass_lab.results import findings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(simulated.why_impossible()), reason="this torch cannot simulate one"),
]


def test_the_device_itself():
    cases = Path(__file__).with_name("on_the_device.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", cases], capture_output=True, text=True
    )
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout


def test_it_stays_in_the_workers():
    local = type("Local", (Measured,), {})
    for device in ("cpu", "sim"):
        assert check_subclass(local, only="there-and-back,clone-equal", device=device).ok
    assert not hasattr(torch, "sim")


@pytest.mark.parametrize(
    ("cls", "heading"),
    [
        (broken.LeavesItsScaleBehind, "a move to another device leaves part of it behind"),
        (broken.DriftsWithEachOffload, "a move to another device changes it"),
        (broken.MakesAConstantOnTheCpu, "it mixes tensors of two devices"),
        (broken.ZerosAreOnTheCpu, "`torch.zeros_like(x)` gives a tensor on cpu"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_mistake_is_one_finding(cls, heading):
    results = judged(cls, "devices", "moves-between-devices")
    [finding] = findings(r for r in results if r.status in ("fail", "warn", "error"))
    assert finding[0].heading.startswith(heading)


def test_a_tensor_of_the_wrong_device_is_no_refusal_in_any_area():
    [result] = check_subclass(broken.MakesAConstantOnTheCpu, only="*[op=mm]", device="sim").results
    assert (result.status, "torch.zeros" in result.location) == ("fail", True)


def test_a_script_shows_it_without_a_gpu(tmp_path):
    only = "devices.there-and-back[via=tensor]"
    [result] = check_subclass(broken.DriftsWithEachOffload, only=only, repro_dir=tmp_path).results
    done = subprocess.run(
        [sys.executable, result.repro], env={"PYTHONPATH": TESTS}, capture_output=True
    )
    assert "check_subclass" not in Path(result.repro).read_text()
    assert (done.returncode, b"AssertionError" in done.stderr) == (1, True)


MOVE = "devices.move-takes-everything[direction=out,spelling=device]"


def only_for_cuda(func, x, **kwargs):
    is_known = kwargs.get("device", x.device).type in ("cpu", "cuda")
    return func(x, **kwargs) if is_known else x.clone()


def asks_and_drifts(func, x, **kwargs):
    return func(x, **kwargs) * (0.9 if x.is_cuda else 0.99)


@pytest.mark.parametrize(
    ("move", "status"),
    [
        (only_for_cuda, "unsupported"),
        (lambda func, x, **kwargs: x.cuda(), "unsupported"),
        (lambda func, x, **kwargs: {"cpu": func}[kwargs["device"].type](x), "unsupported"),
        (asks_and_drifts, "fail"),
        (
            lambda func, x, **kw: (
                func(x, **kw) + (torch.ones(6) if kw["device"].type == "cuda" else 0)
            ),
            "fail",
        ),
        (
            lambda func, x, **kw: func(x, **kw) if kw["device"].type != "cuda" else torch.cuda.nccl,
            "pass",
        ),
    ],
)
def test_insisting_on_cuda_is_no_fault_and_excuses_none(move, status):
    assert statuses(type("X", (Rewriting,), {"rewrites": {"_to_copy": move}}), MOVE) == {status}


def through_sparse(func, x, *args, **kwargs):
    return func(x.to_sparse().to_dense(), *args, **kwargs)


def test_a_hole_is_skipped_and_hides_nothing():
    holed = type("X", (Rewriting,), {"rewrites": {"_to_copy": through_sparse}})
    [result] = judged(holed, MOVE.replace("out", "back"))
    assert (result.status, result.message) == ("skip", "the simulated device has no sparse tensors")
    rewrites = {"sum": through_sparse, "_softmax": broken.with_a_constant}
    also_wrong = type("X", (Rewriting,), {"rewrites": rewrites})
    assert statuses(also_wrong, "devices.computes-there[family=reduce]") == {"fail"}


def take_the_backend():
    torch.utils.rename_privateuse1_backend("npu")


def drop_the_hook():
    del torch.utils.backend_registration._setup_privateuseone_for_python_backend


TAKEN = SubclassInfo("taken", from_dense=broken.LeavesItsScaleBehind, setup=take_the_backend)
OLD = SubclassInfo("old", from_dense=broken.LeavesItsScaleBehind, setup=drop_the_hook)
OLD_AND_SOUND = SubclassInfo("old", from_dense=Measured, setup=drop_the_hook)


@pytest.mark.parametrize(("info", "words"), [(TAKEN, "'npu' has taken"), (OLD, "cannot simulate")])
def test_without_it_meta_shows_what_it_can(info, words):
    on_meta, skipped = check_subclass(info, only=[MOVE, "*.there-and-back[via=tensor]"]).results
    assert (on_meta.status, "reports meta" in on_meta.message) == ("fail", True)
    assert (skipped.status, words in skipped.message) == ("skip", True)


def test_meta_alone_does_not_show_that_offloading_works():
    state = check_subclass(OLD_AND_SOUND, only="devices").readiness["old"]["offload"]
    assert (state["status"], "cannot simulate" in state["reason"]) == ("untried", True)


@pytest.mark.parametrize("device", ["gpu", "sim:3", "hpu"])
def test_a_bad_device_names_the_good_ones(device):
    done = invoke("check", "--device", device)
    assert (done.exit_code, "Available: cpu" in done.output, "sim" in done.output) == (
        2,
        True,
        True,
    )


def test_fuzzing_runs_there():
    report = fuzz_subclass(Measured, seconds=2, device="sim")
    assert (report.exit_code, report.searches["Measured"]["steps"] > 0) == (0, True)
