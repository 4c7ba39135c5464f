"""The checks on several ranks: their causes, their scripts, and what they skip."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from broken import distributed as broken
from broken.rewriting import Rewriting
from lab import TESTS, judged, statuses
from on_bases import Stochastic
from sound import Grouped, Measured
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab._torch.distributed import fsdp_can_gather
from subclass_lab.results import findings
from subclass_lab.vocabulary.areas import LOOPBACKS
from subclass_lab.zoo import QuantizedTensor

pytestmark = pytest.mark.slow
gathers = pytest.mark.skipif(not fsdp_can_gather("cpu"), reason="this FSDP2 needs a GPU to gather")


def own_findings(subject, *selectors):
    return findings(r for r in judged(subject, *selectors) if r.status in ("fail", "warn", "error"))


@pytest.mark.parametrize(
    ("cls", "checks", "heading"),
    [
        (
            broken.BroadcastsIntoATemporary,
            ["collectives-land", "dtensor-distributes"],
            "what a collective writes is lost",
        ),
        pytest.param(
            broken.SendsItsShardAsItIs,
            ["distributed.fsdp-*[*"],
            "its all-gather hook sends a short shard",
            marks=gathers,
        ),
        (broken.NewZerosArePlain, ["distributed.fsdp-*"], "its shards lose the class"),
        (
            broken.NarrowIsACopy,
            ["checkpoint-loads", "distributed.fsdp-*=even]", "aliasing.item-assignment"],
            "a view is a copy, so a write to it is lost",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_mistake_is_one_finding(cls, checks, heading):
    assert [heading in finding[0].heading for finding in own_findings(cls, *checks)] == [True]


@gathers
def test_sound_hooks_pass_in_either_signature_where_that_can_work():
    assert statuses(broken.KeepsTheParts, "distributed.fsdp-*") == {"pass"}
    assert statuses(broken.SendsItsShardAsItIs, "distributed.fsdp-*=even]") == {"pass"}


@gathers
def test_what_torch_says_about_a_hook_is_no_refusal():
    class ReturnsOnlyTheTensor(broken.Hooked):
        def fsdp_post_all_gather(self, parts, metadata, dtype, *, out=None):
            return type(self)(parts[0])

    [finding] = own_findings(ReturnsOnlyTheTensor, "distributed.fsdp-trains[shards=even]")
    assert finding[0].heading.startswith("its all-gather hooks go wrong")


@gathers
def test_nor_is_an_error_of_torchs_inside_a_hook():
    class TakesAMaximum(broken.Hooked):
        def fsdp_pre_all_gather(self, mesh, size, stride, module, policy):
            return super().fsdp_pre_all_gather(mesh, size, stride, module, policy)[0], self.max()

    assert statuses(TakesAMaximum, "distributed.fsdp-trains[shards=empty]") == {"fail"}


def test_nor_is_an_error_that_follows_from_a_wrong_split():
    class SplitsRows(Rewriting):
        rewrites = {"split": lambda func, x, size, dim=0: func(x, len(x) // 2)}

    [finding] = own_findings(SplitsRows, "distributed.parallel-linear[style=row]")
    assert finding[0].operator == "aten.split.Tensor"


def test_an_error_inside_a_checkpoint_keeps_its_line_and_its_operator():
    def refuse(func, *args):
        raise NotImplementedError

    cell = "distributed.checkpoint-loads[route=plain_shards_to_whole]"
    hows = refuse, lambda func, x, *args: x.scales
    results = [
        next(judged(type("X", (Rewriting,), {"rewrites": {"slice": h}}), cell)) for h in hows
    ]
    assert [(r.status, r.operator) for r in results] == [
        ("unsupported", "aten.slice.Tensor"),
        ("fail", "aten.slice.Tensor"),
    ]


def test_rounding_excuses_no_lost_broadcast_and_no_drift():
    class Drifts(QuantizedTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if func._schema.is_mutable and isinstance(args[0], cls):
                args[0].scales.mul_(0.995)
            return result

    class Deaf(QuantizedTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func.namespace == "c10d":
                args = ([x.dequantize() for x in args[0]], *args[1:])
                return func(*args)
            return super().__torch_dispatch__(func, types, args, kwargs)

    assert statuses(Drifts, "ddp-leaves-frozen-weights") == {"fail"}
    assert statuses(Deaf, "distributed.collectives-land[collective=broadcast]") == {"fail"}


def test_what_a_minimal_subclass_loses_too_is_upstream():
    assert statuses(Grouped, "distributed.fsdp-keeps-the-class[shards=even]") == {"upstream"}


def test_without_torch_distributed_the_area_skips(monkeypatch):
    monkeypatch.setattr(dist, "is_available", lambda: False)
    results = judged(type("New", (Measured,), {}), "distributed")
    reason = "this torch was built without torch.distributed"
    assert {(r.status, r.message) for r in results} == {("skip", reason)}


def test_a_torch_that_cannot_gather_is_not_the_fault_of_the_class(monkeypatch):
    monkeypatch.delattr(torch.cpu.Stream, "record_event", raising=False)
    report = check_subclass(type("New", (broken.Hooked,), {}), only="distributed.fsdp-*")
    assert {result.status for result in report.results} == {"pass", "skip"}
    assert report.readiness["New"]["fsdp2"]["status"] == "untried"


def in_a_group_of_one():
    if loopback := LOOPBACKS.get(sys.platform):
        os.environ["GLOO_SOCKET_IFNAME"] = loopback
    dist.init_process_group("gloo", os.environ["MEETING_PLACE"], rank=0, world_size=1)


WITH_A_GROUP = SubclassInfo("with a group", from_dense=Measured, setup=in_a_group_of_one)
ONLY_ONCE = SubclassInfo("once", from_dense=Measured, setup=lambda: os.mkdir(os.environ["LOCK"]))


def test_a_setup_may_start_a_group_of_its_own_on_a_fixed_port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MEETING_PLACE", f"tcp://127.0.0.1:{free.getsockname()[1]}")
    report = check_subclass(WITH_A_GROUP, only="ddp-syncs-at-the-start")
    assert [result.status for result in report.results] == ["pass"]


def test_a_setup_that_cannot_run_twice_costs_only_these_cells(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCK", str(tmp_path / "lock"))
    report = check_subclass(ONLY_ONCE, only="copy.clone-equal,distributed.ddp-*", jobs=1)
    assert [result.status for result in report.results] == ["pass"] * 4 + ["skip"] * 6
    assert "cannot be started on several ranks" in report.results[-1].message


@pytest.mark.parametrize(
    ("cls", "cell", "words"),
    [
        (broken.NarrowIsACopy, "*[route=plain_shards_to_whole]", "AssertionError: what was loaded"),
        (Grouped, "*.fsdp-keeps-the-class[shards=even]", "AssertionError: the shard is a Tensor"),
    ],
)
def test_a_script_starts_its_own_ranks(cls, cell, words, tmp_path):
    [result] = check_subclass(cls, only=cell, repro_dir=tmp_path).results
    assert "import subclass_lab" not in Path(result.repro).read_text()
    command, env = [sys.executable, result.repro], {"PYTHONPATH": TESTS}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert (done.returncode, words in done.stderr) == (1, True)


class RoundsAtRandom(Rewriting):
    rewrites = {"add_": lambda func, x, *args, **kwargs: dither(func(x, *args, **kwargs))}


def dither(x):
    return x.mul_(1024).add_(torch.rand_like(x)).floor_().div_(1024)


def test_ranks_have_random_streams_of_their_own():
    info = SubclassInfo("random", from_dense=RoundsAtRandom, atol=0.01)
    [result] = judged(info, "ddp-keeps-replicas-equal")
    assert (result.status, "drift apart" in result.heading) == ("fail", True)
    assert statuses(Stochastic, "ddp-keeps-replicas-equal") == {"pass"}
