"""What FSDP2's hooks may do from torch 2.16 on."""

import contextlib
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from broken.distributed import Hooked
from lab import statuses
from sound import Measured
from subclass_lab._torch import distributed
from subclass_lab.cell.signals import Violation
from subclass_lab.checks.distributed import fsdp

pytestmark = pytest.mark.skipif(not distributed.fsdp_can_gather("cpu"), reason="it cannot gather")


@pytest.mark.parametrize("rows_elsewhere", [2, 1])
def test_a_record_is_measured_by_its_tensor(rows_elsewhere, monkeypatch):
    def gather(sent, own):
        sent[:] = own, [(rows_elsewhere, 3)]

    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "all_gather_object", gather)
    record = types.SimpleNamespace(tensor=torch.ones(2, 3), dim=0)
    shard = types.SimpleNamespace(fsdp_pre_all_gather=lambda mesh: ([record], None))
    weight = mock.Mock(to_local=lambda: shard)
    with (
        pytest.raises(Violation, match="shapes")
        if rows_elsewhere == 1
        else contextlib.nullcontext()
    ):
        fsdp.require_equal_parts(weight, None)


class SendsRecords(Hooked):
    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        from torch.distributed.fsdp.experimental import AllGatherInput

        [part], _ = super().fsdp_pre_all_gather(mesh, outer_size, outer_stride, module, mp_policy)
        return (AllGatherInput(part, dim=0),), None


class CopiesAndReleases(Hooked):
    def fsdp_should_release_all_gather_outputs_after_post_all_gather(self):
        return True

    def fsdp_post_all_gather(self, parts, metadata, dtype, *, out=None):
        if out is None:
            return type(self)(own := parts[0].clone()), (own,)
        out.wrapped.data.copy_(parts[0][: len(out)])


class AdoptsTheSecondGather(CopiesAndReleases):
    def fsdp_post_all_gather(self, parts, metadata, dtype, *, out=None):
        if out is None:
            return super().fsdp_post_all_gather(parts, metadata, dtype)
        out.wrapped = parts[0]


class AnswersWithANumber(CopiesAndReleases):
    def fsdp_should_release_all_gather_outputs_after_post_all_gather(self):
        return 1


class HasNoOtherHook(Measured):
    def fsdp_should_release_all_gather_outputs_after_post_all_gather(self):
        return False


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.16", reason="it has no AllGatherInput")
def test_a_hook_may_return_records():
    assert statuses(SendsRecords, "distributed.fsdp*") <= {"pass", "skip"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "status"),
    [
        (CopiesAndReleases, "pass"),
        (AdoptsTheSecondGather, "fail"),
        (AnswersWithANumber, "fail"),
        (HasNoOtherHook, "fail"),
    ],
)
def test_an_early_release(cls, status):
    assert statuses(cls, "fsdp-hooks-release-only-what-is-spare") == {status}
