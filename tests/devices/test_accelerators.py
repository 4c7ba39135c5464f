"""What a real accelerator needs, as far as a machine without one can show."""

import subprocess
import sys

import pytest
import torch

from broken.rewriting import Rewriting
from lab import TESTS
from sound import Measured
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab._torch import accelerators, simulated
from subclass_lab.authoring import check, expect

needs_a_device = pytest.mark.skipif(bool(simulated.why_impossible()), reason="no second device")


@check(area="forks")
def is_a_good_one(subject):
    """The worker can use an accelerator."""
    expect(not accelerators.is_a_bad_fork(), "it is a bad fork")


USERS_PROGRAM = """
import multiprocessing, sys, torch

def look():
    return torch.cuda._is_in_bad_fork(), "subclass_lab.checks" in sys.modules, torch.get_num_threads()

if __name__ == "__main__":
    from subclass_lab import check_subclass
    from test_accelerators import Measured, is_a_good_one

    only = ["is-a-good-one", "ops.opinfo[op=sin]", "compile.traces"]
    assert check_subclass(Measured, only=only, checks=is_a_good_one).ok
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert not pool.apply(look)[0]
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.apply(look) == (False, False, torch.get_num_threads())
"""


@pytest.mark.slow
def test_no_fork_is_spoilt_and_nothing_is_printed(tmp_path):
    """On a CUDA build, even with no GPU, one question about it would spoil them."""
    (program := tmp_path / "program.py").write_text(USERS_PROGRAM)
    env = {"PYTHONPATH": f"{TESTS}:{TESTS / 'devices'}"}
    done = subprocess.run([sys.executable, program], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def assert_on_the_device(func, x, *args, **kwargs):
    def fail():
        raise RuntimeError("device-side assert triggered")

    torch.sim.synchronize = fail
    fail()


class Asserts(Rewriting):
    rewrites = {"sin": assert_on_the_device}


@pytest.mark.slow
@needs_a_device
def test_a_device_side_assert_costs_one_cell():
    report = check_subclass(Asserts, only="*[op=sin],*[op=sinh]", device="sim", jobs=1)
    assert [(r.status, r.kind) for r in report.results] == [("fail", "crash"), ("pass", None)]


def with_kernels_that_assert():
    """As a GPU's do, for plain tensors too."""
    stock = torch.nn.functional.binary_cross_entropy

    def asserting(x, *args, **kwargs):
        if not x.is_cpu and x.numel() and x.max() > 1:
            assert_on_the_device(stock, x)
        return stock(x, *args, **kwargs)

    from subclass_lab._torch import opinfo

    opinfo.operators()["nn.functional.binary_cross_entropy"].op = asserting


OVERSHOOTS = SubclassInfo(
    "overshoots", from_dense=lambda dense: Measured(dense * 1.3), setup=with_kernels_that_assert
)


@pytest.mark.slow
@needs_a_device
def test_the_sweep_feeds_a_device_nothing_outside_a_domain():
    [result] = check_subclass(OVERSHOOTS, only="*[op=*.binary_cross_entropy]", device="sim").results
    assert result.status in ("pass", "skip")


@pytest.mark.slow
@needs_a_device
def test_making_an_instance_leaves_the_devices_generator_alone():
    only = "interop.random-*,checkpoint-replays-randomness"
    assert {r.status for r in check_subclass(Measured, only=only, device="sim").results} == {"pass"}


def test_tf32_is_off_in_a_cell_and_back_afterwards(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with accelerators.without_tf32():
        assert not torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.allow_tf32
