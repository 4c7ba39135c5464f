import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

from on_bases import Packed, RowScaled, Stochastic, TensorScaled, Tiled
from subclass_lab.bases import EncodedTensor, field

BY_ROWS = [RowScaled, Stochastic, Packed, Tiled]
on_each_format = pytest.mark.parametrize("cls", [*BY_ROWS, TensorScaled])


def counted(cls):
    """A child class, and the number of elements in each of its calls."""
    calls = {"encode": [], "decode": []}

    class Counted(cls):
        pass

    def watch(name):
        real = getattr(cls, name)

        def call(*args, **kwargs):
            result = real(*args, **kwargs)
            calls[name].append((args[0] if args else result).numel())
            return result

        call.__wrapped__ = real
        setattr(Counted, name, staticmethod(call))

    watch("encode")
    watch("decode")
    x = Counted(torch.randn(64, 16))
    calls["encode"].clear()
    calls["decode"].clear()
    return x, calls


@on_each_format
def test_a_view_decodes_nothing(cls):
    x, calls = counted(cls)
    views = [x[3], x.t(), x[2:8, 1:], x.view(-1), x.detach(), *x.chunk(4)]
    assert {type(view) for view in views} == {type(x)}
    assert calls == {"encode": [], "decode": []}


@on_each_format
def test_copies_and_its_own_value_are_never_encoded_again(cls):
    x, calls = counted(cls)
    value = x.to_dense()
    copies = [x.clone(), copy.deepcopy(x), x.double().float(), x.t().clone().t(), type(x)(x)]
    copies += [x.clone().copy_(x), x.clone().copy_(value), x.clone().mul_(1)]
    assert calls["encode"] == []
    assert all(one.to_dense().equal(value) for one in copies)


@pytest.mark.parametrize("cls", BY_ROWS)
def test_reading_a_row_decodes_no_other_band(cls):
    x, calls = counted(cls)
    row = x[5] + 0
    assert max(calls["decode"]) <= 2 * 16
    assert row.equal(x.to_dense()[5])


def test_an_embedding_decodes_the_rows_that_it_looks_up():
    (x, calls), tokens = counted(RowScaled), torch.tensor([[3, 60], [3, 0]])
    found = F.embedding(tokens, x)
    assert calls["decode"] == [4 * 16]
    assert found.equal(x.to_dense()[tokens])


@pytest.mark.parametrize("cls", BY_ROWS)
def test_a_write_to_one_row_leaves_the_others(cls):
    x = cls(torch.randn(8, 16))
    before = x.to_dense()
    x[2] = 100
    after = x.to_dense()
    assert after[2].tolist() == pytest.approx([100] * 16, rel=0.01)
    assert after[:2].equal(before[:2]) and after[4:].equal(before[4:])


def test_a_write_beyond_a_shared_scale_lands():
    x = TensorScaled(torch.randn(8, 16))
    expected = x.to_dense()
    x[2], expected[2] = 10, 10
    torch.testing.assert_close(x.to_dense(), expected, atol=10 / 127, rtol=0)


@pytest.mark.parametrize("cls", [*BY_ROWS, TensorScaled])
def test_a_cloned_slice_holds_only_its_rows(cls):
    x = cls(torch.randn(512, 64))
    piece = x[2:4].clone()
    assert piece.to_dense().equal(x.to_dense()[2:4])
    assert (type(piece), piece.whole_shape) == (cls, (2, 64))
    assert len(pickle.dumps(piece)) < len(pickle.dumps(x)) / 5


@on_each_format
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_write_that_cannot_land_changes_nothing(cls):
    x = cls(torch.randn(8, 16))
    before = x.to_dense()
    with pytest.raises(ValueError, match="cannot hold NaN or infinity"):
        x[0, 0] = torch.inf
    with pytest.raises(NotImplementedError, match="cannot resize"):
        torch.add(torch.ones(16, 16), 1, out=x)
    assert x.to_dense().equal(before)


@on_each_format
def test_small_steps_add_up(cls):
    weight = torch.nn.Parameter(cls(torch.randn(16, 16)))
    before, signs = weight.detach().to_dense(), torch.randn(16, 16).sign()
    optimizer = torch.optim.SGD([weight], lr=1e-3)
    for _ in range(300):
        weight.grad = signs
        optimizer.step()
    moved = ((before - weight.detach().to_dense()) * signs).mean()
    assert (type(weight), moved.item()) == (cls, pytest.approx(0.3, rel=0.1))


def test_only_training_starts_a_residue():
    x = RowScaled(torch.randn(4, 16))
    x.copy_(torch.randn(4, 16)).mul_(3).add_(10)
    assert x.residue.numel() == 0
    value = x.add_(1e-4 * torch.randn(4, 16)).to_dense()
    assert x.residue.shape == x.shape
    assert x.drop_residue().residue.numel() == 0
    assert x.to_dense().equal(value)


@pytest.mark.parametrize("op", [F.linear, torch.ops.aten.linear, torch.ops.aten.linear.default])
def test_a_fast_path_for_linear_runs_unless_the_weight_trains(op):
    class Fast(RowScaled):
        pass

    Fast.implements(op)(lambda x, weight, bias=None: "fast")
    weight, x = Fast(torch.randn(4, 8)), torch.ones(2, 8)
    assert F.linear(x, weight) == "fast"
    assert type(F.linear(x, RowScaled(torch.randn(4, 8)))) is torch.Tensor
    F.linear(x, weight.requires_grad_()).sum().backward()
    assert weight.grad.unique().tolist() == [2]


def test_a_fast_path_may_decline():
    class Fast(RowScaled):
        pass

    @Fast.implements(torch.ops.aten.neg.default)
    def neg(x):
        parts = {"codes": -x.codes, "scales": x.scales.clone()}
        return Fast.from_parts(parts, x.shape, x.dtype) if x.is_whole() else NotImplemented

    x = Fast(torch.randn(4, 8))
    assert (type(-x), type(-x[1:])) == (Fast, torch.Tensor)
    assert (-x).tolist() == (-x.to_dense()).tolist()


def a_format(encode, decode):
    methods = {"encode": staticmethod(encode), "decode": staticmethod(decode)}
    return type("Bad", (EncodedTensor,), methods)


@pytest.mark.parametrize(
    ("encode", "decode", "message"),
    [
        (lambda x: (x,), lambda a: a, r"Bad\.encode must return a dict of tensors"),
        (lambda x: {"a": x, "n": 3}, lambda a, n: a, "but 'n' is a int"),
        (lambda x: {"a": x}, lambda b: b, r"Bad\.decode does not take the parts a"),
        (lambda x: {"shape": x}, lambda shape: shape, "names a part 'shape', which is taken"),
        (lambda x: {"a": x}, lambda a: a.flatten(), r"gave the shape \(6,\) for .* \(2, 3\)"),
        (lambda x: {"a": x}, lambda a: None, r"Bad\.decode gave None"),
    ],
)
def test_a_bad_format_is_named(encode, decode, message):
    with pytest.raises((TypeError, ValueError), match=message):
        a_format(encode, decode)(torch.ones(2, 3)).sum()


def test_a_missing_function_or_a_wrong_dtype_is_named():
    with pytest.raises(TypeError, match="Empty needs a static method encode"):
        type("Empty", (EncodedTensor,), {})(torch.ones(2))
    with pytest.raises(TypeError, match=r"cannot hold torch\.int64"):
        RowScaled(torch.arange(3))


@pytest.mark.parametrize("cls", [RowScaled, Packed, TensorScaled])
def test_weight_decay_does_not_wipe_the_residue(cls):
    weight = torch.nn.Parameter(cls(torch.randn(16, 16)))
    before, signs = weight.detach().to_dense(), torch.randn(16, 16).sign()
    optimizer = torch.optim.AdamW([weight], lr=1e-3)
    for _ in range(300):
        weight.grad = signs
        optimizer.step()
    assert ((before - weight.detach().to_dense()) * signs).mean() == pytest.approx(0.3, rel=0.1)
    precise = weight.detach().to_dense() + weight.residue
    weight = weight.detach().mul_(1e-3)
    torch.testing.assert_close(
        weight.to_dense() + weight.residue, precise * 1e-3, rtol=0, atol=1e-8
    )


@pytest.mark.parametrize("height", [2, 3, 4, 32, 128, 300])
def test_tiles_of_any_height_are_read_with_their_own_scale(height):
    def encode(dense):
        scales = torch.stack([tile.abs().max() for tile in dense.split(height)]) / 127
        each = scales.repeat_interleave(height)[: len(dense), None]
        return {"codes": (dense / each).round().to(torch.int8), "scales": scales}

    def decode(codes, scales):
        return codes * scales.repeat_interleave(height)[: len(codes), None]

    dense = torch.ones(2 * height, 4)
    dense[height:] = 100
    x = a_format(encode, decode)(dense)
    reads = x[-1] + 0, x[height:].clone()[0], F.embedding(torch.tensor(height), x)
    assert [read.tolist() for read in reads] == [pytest.approx([100] * 4)] * 3


def test_a_write_gets_to_nothing_that_encode_was_given_or_had():
    shared, dense = torch.ones(1), torch.ones(2, 2)
    cls = a_format(lambda x: {"a": x, "gain": shared}, lambda a, gain: a * gain)
    x, other = cls(dense), cls(dense)
    x.copy_(cls.from_parts({"a": dense * 2, "gain": shared * 3}, (2, 2), dense.dtype))
    assert [one.sum().item() for one in (x, other, dense, shared)] == [24, 4, 4, 1]


def test_fast_paths_that_would_be_wrong_are_passed_over():
    class Fast(RowScaled):
        pass

    Fast.implements(torch.matmul)(lambda x, weight: torch.zeros(1))
    Fast.implements(F.linear)(lambda x, weight: None)

    class Negated(Fast):
        decode = staticmethod(lambda codes, scales: -codes * scales)

    x, dense = torch.ones(2, 2), torch.eye(2)
    assert (x @ Fast(dense)).tolist() == [0]
    assert (x @ Negated(dense)).equal(-x)
    assert (x.requires_grad_() @ Fast(dense)).requires_grad
    with pytest.raises(TypeError, match="of Fast returned None"):
        F.linear(x, Fast(dense))


def test_a_field_of_the_format():
    class Gained(EncodedTensor):
        gain: torch.Tensor
        encode = staticmethod(lambda dense, gain: {"a": dense / gain})
        decode = staticmethod(lambda a, gain: a * gain)

    assert (Gained(torch.ones(2, 2), gain=torch.ones(2)).to("meta") + 1).is_meta
    with pytest.raises(TypeError, match=r"cannot take Bad\.gain"):
        type("Bad", (Gained,), {"gain": field(axis=0), "__annotations__": {"gain": list}})
