import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from lab import statuses
from sound import Labelled
from subclass_lab import SubclassInfo

SLICES = "metadata.rows-keep-their-entries[by=slice]"


class Weighted(Labelled):
    """A weight for each element."""

    weights = None

    def __init__(self, dense):
        super().__init__(dense)
        self.weights = dense.detach().abs()

    def __getitem__(self, index):
        part = super().__getitem__(index)
        if self.weights is not None:
            part.weights = self.picked(index)
        return part

    def picked(self, index):
        return self.weights[index]


class TakesTheLastColumns(Weighted):
    def picked(self, index):
        is_of_columns = type(index) is tuple and index[0] == slice(None)
        return (self.weights.flip(-1) if is_of_columns else self.weights)[index]


@pytest.mark.parametrize(
    ("subject", "status"),
    [
        (
            SubclassInfo("two", from_dense=lambda dense: TwoTensor(dense, torch.clone(dense))),
            "pass",
        ),
        (Weighted, "pass"),
        (TakesTheLastColumns, "fail"),
    ],
)
def test_an_entry_for_each_element_follows_the_columns_too(subject, status):
    assert statuses(subject, SLICES) == {status}
