"""Groups of workers: who is blamed, and that nothing is left behind."""

import ctypes
import functools
import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from broken.rewriting import Rewriting
from sound import Measured
from subclass_lab import SubclassInfo, check_subclass, fuzz_subclass
from subclass_lab.authoring import check, expect

pytestmark = pytest.mark.slow


def raises():
    raise RuntimeError("alone")


def crashes():
    ctypes.string_at(0)


def hangs():
    time.sleep(600)


class OnTheLastRank(Measured):
    def meet(self, how):
        if how and dist.get_rank() == 2:
            how()
        dist.barrier()


MEETINGS = {"raises": raises, "crashes": crashes, "hangs": hangs, "well": None}


@check(area="ranks", ranks=3, params={"how": MEETINGS})
def meets(subject, how):
    """The ranks meet."""
    subject.make().meet(how)


@check(area="ranks", ranks=2, params={"n": range(3)})
def tells_its_process(subject, n):
    """Never holds."""
    expect(False, str(os.getpid()))


def workers():
    children = psutil.Process().children(recursive=True)
    return {child.pid for child in children if os.getsid(child.pid) == child.pid}


def test_one_rank_ends_the_group_and_costs_one_cell():
    before = workers()
    report = check_subclass(OnTheLastRank, only="meets", checks=meets, timeout=4, jobs=1)
    assert [(r.status, r.kind) for r in report.results] == [
        *(("fail", kind) for kind in ("raised", "crash", "timeout")),
        ("pass", None),
    ]
    lines = ['RuntimeError("alone")', "string_at(0)", "sleep(600)"]
    for result, line in zip(report.results, lines, strict=False):
        assert ("rank 2 of 3" in result.message, line in result.location) == (True, True)
    assert workers() <= before


@check(area="ranks", ranks=2, params={"turn": ["first", "second"]})
def leaves_a_mess(subject, turn):
    """The second would crash in the group of the first."""
    if turn == "second" and "MESS" in os.environ:
        crashes()
    os.environ["MESS"] = turn


def test_a_cell_is_not_blamed_for_what_an_earlier_one_left_in_the_group():
    assert check_subclass(Measured, only="leaves-a-mess", checks=leaves_a_mess, jobs=1).ok


def test_one_group_serves_many_cells():
    report = check_subclass(Measured, only="tells-its-process", checks=tells_its_process, jobs=1)
    assert len({result.message for result in report.results}) == 1


def test_a_check_and_a_class_with_no_address_get_ranks_too():
    class Local(Measured):
        pass

    @check(area="ranks", ranks=2)
    def sums(subject):
        """The ranks add up."""
        total = torch.ones(())
        dist.all_reduce(total)
        expect(total == 3, f"the total is {int(total)}")

    [result] = check_subclass(Local, only="sums", checks=sums).results
    assert result.message == "on rank 0 of 2: the total is 2"


@functools.cache
def mesh():
    return torch.distributed.device_mesh.init_device_mesh("cpu", (2,))


def sharded(dense):
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(dense, mesh(), [Shard(0)])


SHARDED = SubclassInfo("sharded", from_dense=sharded, ranks=2, ignore=["_spec"])


def test_a_distributed_class_runs_every_cell_on_its_ranks():
    only = ["ops.opinfo[op=mm]", "copy.clone-equal", "ddp-syncs-at-the-start"]
    results = check_subclass(SHARDED, only=only).results
    assert [result.status for result in results] == ["pass"] * 5 + ["skip"]
    assert "ranks of its own" in results[-1].message
    assert "ranks of its own" in fuzz_subclass(SHARDED, seconds=1).results[0].message


class DividesOnRank0(Rewriting):
    rewrites = {"div": lambda func, *args, **kwargs: func(*args, **kwargs) + rank_0_only()}


def rank_0_only():
    if dist.get_rank():
        raise RuntimeError("not here")
    dist.barrier()
    return 0


LOPSIDED = SubclassInfo("lopsided", from_dense=DividesOnRank0, ranks=2)


def test_a_check_does_not_go_on_past_an_exception_of_one_rank():
    [result] = check_subclass(LOPSIDED, only="ops.operators[dtype=float32]").results
    assert result.message.startswith("on rank 1 of 2: RuntimeError: not here")
    assert result.message.endswith("the other ranks went on")


def off_on_rank(rank):
    def sine(func, x, **out):
        return func(x, **out) if out else func(x) + (dist.get_rank() == rank)

    class Apart(Rewriting):
        rewrites = {"sin": sine}

    def read(x):
        dist.barrier()  # as a real one's reader does
        return x.to_dense()

    return SubclassInfo("apart", from_dense=Apart, to_dense=read, ranks=2)


@pytest.mark.parametrize(("rank", "words"), [(0, "aten.sin"), (1, "rank 1 reads another value")])
def test_a_value_that_differs_between_ranks_is_wrong_and_no_hang(rank, words):
    [result] = check_subclass(off_on_rank(rank), only="ops.opinfo[op=sin]").results
    assert (result.status, result.kind, words in result.message) == ("fail", "wrong", True)


@pytest.mark.parametrize(("ranks", "nearest"), [(0, 1), (99, 16), (2.2, 2), ("two", 2)])
def test_a_bad_number_of_ranks_names_the_nearest(ranks, nearest):
    with pytest.raises(ValueError, match=f"did you mean {nearest}"):
        SubclassInfo("x", from_dense=Measured, ranks=ranks)
    with pytest.raises(ValueError, match=f"did you mean {nearest}"):
        check(area="ranks", ranks=ranks)(tells_its_process)
