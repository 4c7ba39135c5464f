import inspect
import re
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline

from subclass_lab import SubclassInfo, reducers, register, snapshot, zoo

NAMES = [info.name for info in zoo.subclass_db.values()]


def build(name):
    info = next(info for info in zoo.subclass_db.values() if info.name == name)
    return info.from_dense(torch.randn(4) if name.startswith("diag") else torch.randn(4, 4))


def plain(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).as_subclass(torch.Tensor)


def assert_equal(actual, expected, atol=0.0):
    torch.testing.assert_close(plain(actual), expected, atol=atol + 1e-6, rtol=1e-5)


def test_the_database_lists_the_zoo():
    assert NAMES == [
        "base_tensor",
        "wrapper_with_custom_sizes",
        "wrapper_with_custom_strides",
        "sparse_tensor",
        "diag_tensor_below",
        "non_wrapper_tensor",
        "logging_tensor",
        "tensor_factory",
        "quantized_tensor",
        "stock_wrapper",
        "stock_storage",
        "stock_parameter",
    ]
    assert not any(info.expected_failures for info in zoo.subclass_db.values())


@pytest.mark.parametrize("name", NAMES)
class TestEveryClass:
    def test_no_attribute_shadows_a_tensor_method(self, name):
        assert not [key for key in snapshot.attributes(build(name)) if hasattr(torch.Tensor, key)]

    def test_writes_land_through_views_both_ways(self, name):
        x = build(name)
        expected, row = plain(x), x[1]
        for tensor in (x, expected):
            tensor.mul_(2)
            tensor.t()[2].mul_(3)
        assert_equal(x, expected, atol=0.1 * (name == "quantized_tensor"))
        assert_equal(row, plain(x)[1])

    def test_a_reduction_has_the_dense_shape(self, name):
        x = build(name)
        assert_equal(x.sum(0), plain(x).sum(0))
        assert_equal(x.sum(), plain(x).sum())

    def test_new_empty_keeps_the_dtype(self, name):
        assert build(name).double().new_empty(2).dtype is torch.float64

    def test_repr_names_the_class(self, name):
        x = build(name)
        assert type(x).__name__.lower() in repr(x).lower()


def test_a_diagonal_takes_a_step_or_refuses_it():
    weight = torch.nn.Parameter(zoo.DiagTensorBelow(torch.tensor([1.0, 2.0])))
    optimizer = torch.optim.SGD([weight], lr=0.25)
    (weight * weight).sum().backward()
    optimizer.step()
    assert weight.diagonal_values.tolist() == [0.5, 1.0]
    weight.grad = torch.ones(2, 2)
    with pytest.raises(ValueError, match="off its diagonal"):
        optimizer.step()
    assert weight.diagonal_values.tolist() == [0.5, 1.0]


def test_a_sparse_write_changes_the_stored_entries():
    x = zoo.SparseTensor.from_dense(torch.tensor([[0.0, 2.0], [0.0, 0.0]]))
    x[1, 0] = 5
    assert x.nonzero_indices.tolist() == [[0, 1], [1, 0]]
    assert x.nonzero_values.tolist() == [2, 5]
    assert x.zero_().nonzero_values.numel() == 0


def test_handled_operators_do_not_decode(monkeypatch):
    diagonal, sparse = build("diag_tensor_below"), build("sparse_tensor")
    dense_diagonal, dense_sparse = plain(diagonal), plain(sparse)
    with monkeypatch.context() as patch:
        patch.delattr(zoo.DiagTensorBelow, "decode")
        patch.delattr(zoo.SparseTensor, "decode")
        results = [diagonal.add(diagonal, alpha=3), diagonal * diagonal, sparse.abs(), sparse.sum()]
    expected = [4 * dense_diagonal, dense_diagonal**2, dense_sparse.abs(), dense_sparse.sum()]
    for result, wanted in zip(results, expected, strict=True):
        assert_equal(result, wanted)
    assert torch.ops.aten.abs.default not in zoo.DiagTensorBelow.handled_ops


def test_quantization_error_is_half_a_step():
    dense = torch.randn(8, 32)
    x = zoo.QuantizedTensor.from_dense(dense)
    assert ((x.dequantize() - dense).abs() <= x.scales * 0.501).all()
    with pytest.raises(ValueError, match="NaN or infinity"):
        x.div_(0)


def test_custom_geometry_follows_the_inner_tensor():
    sized, strided = build("wrapper_with_custom_sizes"), build("wrapper_with_custom_strides")
    assert {"_sym_sizes_capsule", "_sym_strides_capsule"} <= vars(sized).keys()
    assert "_sym_strides_capsule" in vars(strided)
    sized.wrapped, strided.wrapped = torch.ones(5), strided.wrapped.t()
    assert (sized.shape, strided.stride()) == ((5,), (1, 4))


def test_non_wrapper_names_the_last_function():
    assert build("non_wrapper_tensor").cos().extra_state == {"last_func_called": "cos"}


def test_logging_trace():
    x = zoo.LoggingTensor(torch.ones(2, 3), requires_grad=True)
    with zoo.LoggingTensor.capture() as log:
        torch.autograd.grad(torch.add(x, x, alpha=2).sum(1), x, torch.ones(2))
        x.sin().neg_()
    x.cos()
    assert not vars(x)
    assert_expected_inline(
        "\n".join(line for line in log if "detach" not in line),
        """\
aten.add.Tensor(float32[2, 3], float32[2, 3], alpha=2) -> float32[2, 3]
aten.sum.dim_IntList(float32[2, 3], [1]) -> float32[2]
aten.sin.default(float32[2, 3]) -> float32[2, 3]
aten.neg_.default(float32[2, 3]) -> float32[2, 3]""",
    )


@pytest.mark.parametrize("name", ["size", "stride", "dtype", "layout", "device", "requires_grad"])
def test_a_wrapper_may_not_override_what_cpp_reads(name):
    cls = type("Overriding", (zoo.WrapperTensorWithCustomSizes,), {name: property(lambda _: 1)})
    with pytest.raises(RuntimeError, match=f"overrides {name} in Python"):
        cls(torch.ones(2))


def test_register_validates():
    info = SubclassInfo("sparse_tensor", torch.randn)
    with pytest.raises(TypeError, match=r"torch\.Tensor subclass"):
        register(int, info)
    with pytest.raises(TypeError, match="SubclassInfo"):
        register(torch.nn.Parameter, "info")
    with pytest.raises(ValueError, match="already registered"):
        register(torch.nn.Parameter, info)


@pytest.mark.parametrize("file", ["v1.pickle", "v1.pt", "v1-stock.pt"])
def test_stored_zoo_classes_keep_loading(file):
    path = Path(__file__).with_name("golden") / file
    is_pickle = path.suffix == ".pickle"
    loaded = (
        reducers.loads(path.read_bytes()) if is_pickle else torch.load(path, weights_only=False)
    )
    assert len(loaded) == 9
    for cls, info in list(zoo.subclass_db.items())[:9]:
        given = torch.arange(1.0, 5.0) if "diag" in info.name else torch.arange(6.0).reshape(2, 3)
        assert type(loaded[info.name]) is cls
        assert loaded[info.name].tolist() == info.from_dense(given).tolist()


def test_the_non_wrapper_warns_that_sharding_loses_its_class(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    with pytest.warns(UserWarning, match="becomes a plain tensor"):
        torch.chunk(zoo.NonWrapperTensor(torch.ones(4)), 2)


@pytest.mark.parametrize("cls", zoo.subclass_db)
def test_an_entry_creates_an_instance(cls):
    x = zoo.subclass_db[cls].create_fn(3)
    assert (type(x), x.shape[0]) == (cls, 3)


def test_a_sparse_weight_can_be_parametrized():
    class Doubled(torch.nn.Module):
        def forward(self, weight):
            return weight * 2

    layer = torch.nn.Linear(4, 4)
    layer.weight = torch.nn.Parameter(build("sparse_tensor"))
    expected = plain(layer.weight.detach()) * 2
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", Doubled())
    assert type(layer.parametrizations.weight.original) is zoo.SparseTensor
    assert_equal(layer.weight.detach(), expected)


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_specimen_says_what_it_shows_and_imports_nothing_private(name):
    for base in type(build(name)).__mro__:
        if base.__module__.startswith("subclass_lab.zoo."):
            imported = re.findall(
                r"from (\S+) import (.*)", inspect.getsource(inspect.getmodule(base))
            )
            ours = [" ".join(one) for one in imported if one[0].startswith("subclass_lab")]
            assert [one for one in ours if re.search(r"\b_[a-z]", one)] == []
            assert not (ours and name.startswith("stock_"))
    assert inspect.getmodule(type(build(name))).__doc__.startswith("Shows: ")


@pytest.mark.parametrize("name", ["quantized_tensor", "sparse_tensor", "diag_tensor_below"])
def test_a_handler_written_for_the_first_release(name):
    x = build(name)
    cls = type("Negating", (type(x),), {})
    x.__class__, seen = cls, []

    @cls.implements(torch.ops.aten.neg.default)
    def neg(tensor):
        seen.append(tensor.decode())
        values, *others = (getattr(tensor, part) for part in tensor.part_names)
        return tensor.rebuilt([-values, *(part.clone() for part in others)])

    assert type(-x[1:]) is cls and plain(-x[1:]).equal(-plain(x)[1:])
    assert seen[0].equal(plain(x))
    assert x.decode(**x.parts, **{"shape": x.shape} if "sparse" in name else {}).equal(plain(x))
    assert plain(x.rebuilt(x.parts, plain(x).t())).equal(plain(x).t())
