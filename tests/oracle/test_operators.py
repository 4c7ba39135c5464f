"""What is special about an operator comes from its schema and tags."""

import pytest
import torch

from subclass_lab.oracle.operators import draws, traits_of

aten = torch.ops.aten


@pytest.mark.parametrize(
    "func", [aten.linalg_pinv.default, torch.linalg.pinv, aten.pinverse.default, "linalg.ldl_solve"]
)
def test_a_part_of_a_name_decides_nothing(func):
    traits = traits_of(func)
    assert (traits.computes, traits.why_not, traits.addresses_memory) == (True, None, False)


@pytest.mark.parametrize("func", [aten.add_.Tensor, torch.add, torch.Tensor.add_, "add"])
def test_every_spelling_is_one_family(func):
    assert (traits_of(func).family, traits_of(func).is_known) == ("add", True)


def test_the_schema_tells_queries_and_memory():
    assert not traits_of(aten.is_contiguous.default).computes
    assert traits_of(aten._local_scalar_dense.default).computes
    assert traits_of(aten.as_strided.default).addresses_memory
    assert traits_of(aten.t.default).may_alias


@pytest.mark.parametrize(("train", "due"), [(True, True), (False, False)])
def test_an_operator_draws_only_while_it_is_switched_on(train, due):
    assert draws(aten.native_dropout.default, (torch.ones(2), 0.5, train), {}) is due
