import copy
import io
import pickle
from typing import ClassVar

import pytest
import torch

from on_bases import EncodedScan, Origin, Scan, WrappedScan
from subclass_lab import reducers
from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor, field

on_each_base = pytest.mark.parametrize("cls", [Scan, WrappedScan, EncodedScan])
where_results_are_instances = pytest.mark.parametrize("cls", [Scan, WrappedScan])
BASES = [AnnotatedTensor, EncodedTensor, ForwardingTensor]


def scan(cls, **fields):
    usual = {"unit": "s", "tags": ["a"], "affine": torch.eye(2), "ids": list("abcd")}
    return cls(torch.randn(4, 8), **usual | fields)


def through_torch_save(x, folder):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(x, folder):
    reducers.save_safetensors({"x": x}, folder / "x")
    return reducers.load_safetensors(folder / "x", allow=[type(x)])["x"]


@on_each_base
@pytest.mark.parametrize(
    "copier",
    [
        lambda x, _: x.clone(),
        lambda x, _: x.double().float(),
        lambda x, _: copy.deepcopy(x),
        lambda x, _: pickle.loads(pickle.dumps(x)),
        through_torch_save,
        through_safetensors,
    ],
)
def test_a_copy_has_fields_of_its_own(cls, copier, tmp_path):
    x = scan(cls)
    y = copier(x, tmp_path)
    assert (type(y), y.unit, y.tags, y.ids) == (cls, "s", ["a"], list("abcd"))
    assert y.tolist() == x.tolist()
    y.tags.append("b")
    y.affine.zero_()
    assert (x.tags, x.affine.tolist()) == (["a"], [[1, 0], [0, 1]])


@on_each_base
def test_a_mutable_default_is_not_shared(cls):
    cls(torch.ones(2)).tags.append("edited")
    assert cls(torch.ones(2)).tags == ["raw"]


@on_each_base
@pytest.mark.parametrize(
    "other", [{"unit": "kg"}, {"tags": ["b"]}, {"affine": torch.ones(2, 2)}, {"affine": None}]
)
@pytest.mark.parametrize("operation", [torch.add, lambda x, y: x.copy_(y), lambda *x: torch.cat(x)])
def test_operands_that_differ_raise(cls, other, operation):
    x = scan(cls)
    before = x.tolist()
    with pytest.raises(ValueError, match=rf"differ in {cls.__name__}\.{next(iter(other))}"):
        operation(x, scan(cls, **other))
    assert x.tolist() == before


@where_results_are_instances
def test_equal_objects_agree_and_others_combine(cls):
    x, y = (scan(cls, unit=Origin("here"), quality=quality) for quality in (0.9, 0.2))
    assert ((x + y).unit, (x + y).quality, x.add_(y).quality) == (Origin("here"), 0.2, 0.9)


@on_each_base
def test_weights_with_other_fields_share_an_optimizer(cls):
    weights = [torch.nn.Parameter(scan(cls, unit=unit)) for unit in "ms"]
    before = [weight.sum().item() for weight in weights]
    for weight in weights:
        weight.sum().backward()
    torch.optim.SGD(weights, lr=1, foreach=True).step()
    assert [weight.unit for weight in weights] == ["m", "s"]
    assert [w.sum().item() + 32 for w in weights] == pytest.approx(before, abs=0.3)


@where_results_are_instances
@pytest.mark.parametrize(
    ("program", "ids"),
    [
        ("x[1:3]", "bc"),
        ("x[::2, 1:]", "ac"),
        ("x[torch.tensor([True, False, False, True])]", "ad"),
        ("x[[3, 3, 0]]", "dda"),
        ("x.flip(0)", "dcba"),
        ("x.chunk(2)[1]", "cd"),
        ("torch.cat([x[2:], x[:1]])", "cda"),
        ("(x * 2).sin()", "abcd"),
        ("torch.cat([x, x.clone()], 1)", "abcd"),
        ("torch.cat([x[:1], x[:1]])", "aa"),
        ("torch.cat([x[:2], x[2:]], 1)", None),
        ("x[:, :4].t()", None),
        ("x[:, :4].sum(0)", None),
        ("x[:, :4] @ x[:, :4]", None),
        ("x.sort(0).values", None),
        ("torch.cat([x, torch.ones(1, 8)])", None),
    ],
)
def test_a_field_on_an_axis_follows_or_is_dropped(cls, program, ids):
    assert eval(program, {"x": scan(cls), "torch": torch}).ids == (ids and list(ids))


def test_the_rows_of_an_encoded_tensor_keep_their_entries():
    x = scan(EncodedScan, ids=torch.arange(4))
    assert (x[1:3].clone().ids.tolist(), x.t().ids) == ([1, 2], None)


@on_each_base
def test_a_tensor_field_moves_but_keeps_its_dtype(cls):
    moved = scan(cls).to(torch.float64)
    assert (moved.dtype, moved.affine.dtype) == (torch.float64, torch.float32)


@on_each_base
def test_the_constructor_stays_in_the_graph_unless_told(cls):
    dense = torch.randn(2, 4, requires_grad=True)
    (cls(dense) * 3).sum().backward()
    assert dense.grad.unique().tolist() == [3]
    assert cls(dense, requires_grad=True).is_leaf
    assert not cls(dense, requires_grad=False).requires_grad


@on_each_base
def test_bad_arguments_are_named(cls):
    with pytest.raises(TypeError, match="has no field 'units'; its fields are: unit, tags"):
        cls(torch.ones(2), units="m")
    with pytest.raises(TypeError, match="built from a tensor, got a list"):
        cls([1.0])
    with pytest.raises(ValueError, match="ids needs an entry for each position on axis 0"):
        cls(torch.ones(2), ids=["one"])


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("name", ["shape", "device", "mean"])
def test_a_field_may_not_shadow_an_attribute(base, name):
    with pytest.raises(TypeError, match=rf"Bad\.{name} would shadow Tensor\.{name}"):
        type("Bad", (base,), {"__annotations__": {name: int}})


def test_what_is_and_is_not_a_field():
    class Stamped(AnnotatedTensor):
        time: float
        registry: ClassVar[dict] = {}

    class Child(Stamped):
        time = 2.0

    with pytest.raises(TypeError, match="needs a value for its field 'time'"):
        Stamped(torch.ones(1))
    with pytest.raises(TypeError, match="no field 'registry'"):
        Child(torch.ones(1), registry={})
    assert Child(torch.ones(1)).cos().time == 2.0
    with pytest.raises(TypeError, match="needs a public name and a type hint"):
        type("Bad", (AnnotatedTensor,), {"unit": field("m")})


@where_results_are_instances
@pytest.mark.parametrize("make", [float, torch.tensor])
def test_nan_agrees_with_nan(cls, make):
    x, y = (scan(cls, unit=make(float("nan"))) for _ in range(2))
    assert (x + y).unit != (x + y).unit


def test_a_wrapper_follows_a_target_that_an_in_place_operator_resizes():
    x, left, right = WrappedScan(torch.ones(())), torch.ones(2, 3, 4), torch.ones(2, 4, 5)
    assert x.addbmm_(left, right).shape == x.wrapped.shape == (3, 5)
