"""A write lands whole or changes nothing, and the residue follows it."""

import threading

import awkward_formats as awkward
import pytest
import torch

from on_bases import Packed, RowScaled, Stochastic, TensorScaled
from subclass_lab import snapshot
from subclass_lab.bases import EncodedTensor
from subclass_lab.bases._encoded import rows

MASK = torch.arange(16) % 3 != 0


@pytest.fixture(params=[2**17, 32], ids=["at once", "in bands"], autouse=True)
def band(request, monkeypatch):
    monkeypatch.setattr(rows, "_LEAST_BAND", request.param)


def trained(cls=RowScaled):
    x = cls(torch.randn(8, 16) * (torch.arange(16) > 0))  # so that some show 0, and have a residue
    for _ in range(5):
        x.add_(torch.randn(8, 16), alpha=1e-3)
    assert x.residue.any()
    return x


def precise(x):
    return x.to_dense().float() + x.residue


@pytest.mark.parametrize(
    "prune",
    [
        "x.mul_(MASK)",
        "x.masked_fill_(~MASK, 0)",
        "x[:, ~MASK] = 0",
        "x[:, ::3].zero_()",
        "x.copy_(x * MASK)",
        "torch._foreach_mul_([x], [MASK.float().expand(8, 16)])",
        "x.index_fill_(1, (~MASK).nonzero()[:, 0], 0)",
    ],
)
@pytest.mark.parametrize("cls", [RowScaled, TensorScaled, awkward.undeclared(RowScaled)])
def test_what_is_pruned_stays_zero(cls, prune):
    x = trained(cls)
    kept = precise(x)[:, MASK]
    exec(prune)
    if "copy_" not in prune:
        torch.testing.assert_close(precise(x)[:, MASK], kept)
    for _ in range(20):
        x.mul_(0.999).add_(torch.randn(8, 16) * MASK, alpha=1e-2)
    assert not x.to_dense()[:, ~MASK].any()


@pytest.mark.parametrize("write", ["x.mul_(3)", "x.neg_()", "x.div_(p)", "x.lerp_(p, 0.25)"])
def test_the_residue_is_scaled_with_the_value(write):
    x, p = trained(), torch.rand(8, 16) / 2 + 1
    due = eval(write, {"x": precise(x), "p": p})
    torch.testing.assert_close(precise(eval(write)), due, rtol=0, atol=1e-5)


def test_a_row_that_is_cancelled_does_not_become_its_residue():
    x = trained()
    assert not x.sub_(x.to_dense()).to_dense().any()
    assert not x.residue.any()


def test_an_operator_that_jumps_sees_the_value_and_not_the_residue():
    x = trained()
    due = x.to_dense().sign()
    assert x.sign_().to_dense().equal(due)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiny_steps_do_not_stall(dtype):
    x, signs = Packed((torch.randn(2, 16) * 0.02).to(dtype)), torch.randn(2, 16).sign()
    start = x.to_dense().float()
    for _ in range(500):
        x.add_(signs.to(dtype), alpha=2e-6)
    torch.testing.assert_close(precise(x) - start, signs * 1e-3, rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "write",
    [
        "x[-1, 0] = 1e9",
        "x.add_(bad)",
        "x.copy_(bad)",
        "x.data = bad",
        "torch._foreach_add_([y, x], [torch.ones(8, 16), bad])",
        "type(x)(bad)",
    ],
)
@pytest.mark.parametrize("worst", [1e9, torch.inf, torch.nan])
def test_what_the_format_cannot_hold_changes_nothing(write, worst):
    x, y, bad = trained(awkward.HalfScales), trained(awkward.HalfScales), torch.ones(8, 16)
    bad[-1, 0] = worst
    before = snapshot.take([x, y])
    with pytest.raises(ValueError, match="a HalfScales cannot hold"):
        exec(write)
    assert snapshot.diff(before, snapshot.take([x, y])) == []


@pytest.mark.parametrize("cls", [awkward.Narrowest, awkward.DeclaredNarrowest])
@pytest.mark.parametrize("rows", [slice(None), slice(2, 4)])
@pytest.mark.parametrize("is_encoded", [False, True])
def test_a_part_may_change_its_dtype(cls, rows, is_encoded):
    x, due = cls(torch.ones(8, 16)), torch.ones(8, 16)
    view, due[rows] = x[3], 100
    x[rows].copy_(cls(due[rows]) if is_encoded else due[rows])
    assert x.to_dense().equal(due) and view.tolist() == [100] * 16


def test_a_write_that_would_need_other_parts_is_refused():
    x = awkward.Offset(torch.ones(2, 2))
    with pytest.raises(TypeError, match=r"gave the parts \['a', 'b'\]"):
        x.fill_(7)
    assert x.tolist() == [[1, 1]] * 2


def test_a_later_position_of_a_list_sees_the_earlier_write():
    x = awkward.ByPeak(torch.ones(8, 16))
    torch._foreach_add_([x, x[:1]], 1)
    assert x.to_dense()[:2, 0].tolist() == [3, 2]


def test_a_cast_keeps_the_value_of_a_part_that_only_looks_like_floats():
    class Bits(EncodedTensor):
        encode = staticmethod(lambda x: {"raw": x.half().view(torch.float32)})
        decode = staticmethod(lambda raw: raw.view(torch.float16))

    assert Bits(torch.ones(2, 4)).double().tolist() == [[1] * 4] * 2


@pytest.mark.parametrize("cls", awkward.UNDECLARED)
def test_an_undeclared_format_still_keeps_and_gives_its_rows(cls):
    x = cls(torch.randn(8, 16))
    before = x.to_dense()
    shard = x.new_zeros(6, 16)
    shard[:4] = x[4:].clone()
    assert type(shard) is cls and shard.to_dense()[:4].equal(before[4:])
    x[2] = 100
    assert x.to_dense()[4:].equal(before[4:])


def test_a_child_with_another_format_does_not_inherit_the_declaration():
    child = type("Child", (RowScaled,), {"encode": staticmethod(TensorScaled.encode)})
    assert (child.independent_rows, type("Same", (RowScaled,), {}).independent_rows) == (0, 1)
    with pytest.raises(TypeError, match="must be True or a number of rows"):
        type("Bad", (RowScaled,), {"independent_rows": "yes"})


@pytest.mark.parametrize("cls", [RowScaled, TensorScaled, awkward.undeclared(RowScaled)])
def test_a_compiled_write_to_some_rows_lands(cls):
    torch.compiler.reset()
    x, due = cls(torch.ones(8, 16)), torch.ones(8, 16)
    due[2:4] = 3
    torch.compile(lambda view: view.mul_(3), backend="aot_eager", fullgraph=True)(x[2:4])
    torch.testing.assert_close(x.to_dense(), due, rtol=0, atol=3 / 127)


def test_a_blank_neither_draws_from_the_default_stream_nor_rewinds_it():
    drawn = []

    class Interrupted(Stochastic):
        @staticmethod
        def encode(dense):
            thread = threading.Thread(target=lambda: drawn.append(torch.rand(()).item()))
            thread.start(), thread.join()
            return Stochastic.encode(dense)

    x = Interrupted(torch.ones(2, 4))
    torch.manual_seed(0)
    assert type(torch.empty_like(x)) is Interrupted
    seen = [drawn[-1], torch.rand(()).item()]
    torch.manual_seed(0)
    assert seen == [torch.rand(()).item() for _ in seen]


def test_nothing_is_tried_out_on_meta():
    places = []

    class Noted(RowScaled):
        @staticmethod
        def encode(dense):
            places.append(dense.device.type)
            return RowScaled.encode(dense)

    assert type(Noted(torch.empty(8, 16, device="meta"))[2:4].clone()) is Noted
    assert places == ["meta"]


@pytest.mark.parametrize("write", ["x.data = other", "x.set_(other)"])
@pytest.mark.parametrize(("old", "new"), [(1.0, 7.0), (7.0, 1.0)])
def test_taking_another_value_takes_its_optional_parts_and_no_others(write, old, new):
    x, other = (awkward.Offset(torch.full((2, 2), value)) for value in (old, new))
    exec(write)
    assert x.parts.keys() == other.parts.keys()
    assert x.tolist() == x.clone().tolist() == [[new] * 2] * 2
    assert hasattr(x, "b") == (new == 7)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_optimizer_does_not_stall_in_half_precision(optimizer):
    start = torch.randn(8, 16).bfloat16()
    ours, beside = torch.nn.Parameter(RowScaled(start)), torch.nn.Parameter(start.clone())
    plain = torch.nn.Parameter(ours.detach().to_dense().float())
    steps = [optimizer(ws, lr=1e-4, fused=True) for ws in ([ours, beside], [plain])]
    before = plain.detach().clone()
    for _ in range(100):
        for weight in (ours, beside, plain):
            weight.grad = torch.ones(8, 16, dtype=weight.dtype)
        for one in steps:
            one.step()
    torch.testing.assert_close(precise(ours) - before, plain - before, rtol=0.05, atol=0)


def test_a_write_that_overflows_its_own_dtype_is_refused():
    x = RowScaled(torch.full((2, 16), 6e4, dtype=torch.float16))
    with pytest.raises(ValueError, match="cannot hold"):
        x.mul_(2)
    assert x.float().max() == 6e4


def test_in_a_process_group_random_rounding_needs_no_shared_seed(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    start = Stochastic(torch.linspace(0.1, 1, 16).view(1, 16))
    step = (torch.arange(16) < 12).float()  # the last one keeps the scale
    replicas = start.clone(), start.clone()
    for rank, x in enumerate(replicas):
        torch.manual_seed(rank)
        for _ in range(400):  # most of which change nothing, and must not stall it
            x.add_(step, alpha=2e-4)
    assert replicas[0].to_dense().equal(replicas[1].to_dense())
    assert (replicas[0] - start)[0, :12].mean() == pytest.approx(0.08, rel=0.4)
