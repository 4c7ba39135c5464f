import dataclasses

import pytest
import torch

from subclass_lab import SubclassInfo


def test_positional_fields_are_pytorchs():
    info = SubclassInfo("name", torch.randn, False)
    assert (info.name, info.create_fn, info.closed_under_ops) == ("name", torch.randn, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.name = "other"


@pytest.mark.parametrize("factories", [{}, {"create_fn": torch.randn, "from_dense": torch.clone}])
def test_exactly_one_factory(factories):
    with pytest.raises(ValueError, match="exactly one of create_fn"):
        SubclassInfo("name", **factories)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", " "),
        ("name", 3),
        ("to_dense", "dequantize"),
        ("shapes", (32, 64)),
        ("shapes", []),
        ("shapes", [(-1,)]),
        ("dtypes", ["float32"]),
        ("dtypes", torch.float32),
        ("rtol", -1),
        ("atol", float("nan")),
        ("ignore", "_spec"),
        ("views", "no"),
        ("expected_failures", ["copy.*"]),
        ("expected_failures", {"copy.*": ""}),
        ("autograd", "yes"),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises((TypeError, ValueError), match=f"{field} must be"):
        SubclassInfo(**{"name": "name", "from_dense": torch.clone, field: value})


def test_create_fn_is_derived_and_follows_a_replaced_factory():
    info = SubclassInfo("name", from_dense=torch.abs, dtypes=[torch.int32])
    assert (info.create_fn(3).shape, info.create_fn((2, 3)).dtype) == ((3,), torch.int32)
    assert dataclasses.replace(info, from_dense=torch.zeros_like).create_fn(2).tolist() == [0, 0]
