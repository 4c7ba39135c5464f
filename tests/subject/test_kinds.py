"""Sound classes that are no dense tensor in some way, which must cause no alarm."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from broken.rewriting import Rewriting
from lab import judged, statuses
from sound import Measured
from subclass_lab import SubclassInfo
from subclass_lab.subject.building import build_subject

MODE = FakeTensorMode()
FAKE = SubclassInfo("fake", from_dense=MODE.from_tensor, ignore=["fake_mode"])
JAGGED = SubclassInfo(
    "jagged",
    from_dense=lambda d: torch.nested.nested_tensor_from_jagged(d, torch.tensor([0, 1, len(d)])),
    to_dense=lambda x: x.values(),
)


def by_key(func, x, dim, key):
    if dim:
        return func(x, dim, key)
    return func(x, 0, key - 100) if key >= 100 else torch.full_like(func(x, 0, 0), torch.nan)


class Keyed(Rewriting):
    rewrites = {"select": by_key}


class OffByOne(Rewriting):
    rewrites = {"select": lambda func, x, dim, index: func(x, dim, index - 1)}


class Edges(Measured):
    def to_dense(self):
        return torch.zeros(9, 9)

    def to_sparse(self, *args):
        return self.to_dense().to_sparse()

    def as_tensor(self):
        return self.wrapped


class Indexes(Measured):
    def lookup(self):
        if self.wrapped.max() > 9:
            return torch.rand(1)  # as a read out of bounds would
        return self.wrapped.clone()


INDEXES = SubclassInfo("i", from_dense=Indexes, use=Indexes.lookup, dtypes=[torch.int64])


@pytest.mark.parametrize(
    ("subject", "cells"),
    [
        (FAKE, "copy.shallow-copy-equal,copy.clone-equal,aliasing"),
        (JAGGED, "capsules-are-cached,reports-its-value,aliasing.view-writes-through,converts"),
        (Keyed, "aliasing.view-writes-through,autograd.gradients,ops.opinfo[op=select]"),
        (Edges, "reports-its-value,copy.clone-equal,ops.opinfo[op=to_sparse]"),
        (INDEXES, "no-stale-results,round-trip-sees-writes"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_no_false_alarm(subject, cells):
    results = list(judged(subject, *cells.split(",")))
    assert [(r.id, r.message) for r in results if r.status in ("fail", "error")] == []
    assert "pass" in {result.status for result in results}


def test_a_wrong_index_is_not_taken_for_a_key():
    assert statuses(OffByOne, "ops.opinfo[op=select]") == {"fail"}


def test_a_class_that_is_made_empty_and_then_filled():
    class State(Measured):
        def __new__(cls, inner):
            assert not inner.any()
            return super().__new__(cls, inner)

        @classmethod
        def zeros(cls, shape):
            return cls(torch.zeros(shape))

        def copy_(self, source):
            self.wrapped.copy_(source)
            return self

        def to_dense(self):
            return self.wrapped

    assert build_subject(State, "cpu", 0).notes[0].endswith("zeros(dense.shape).copy_(dense)")


def test_an_input_that_keeps_its_shape_is_preferred():
    subject = build_subject(lambda dense: Measured(torch.atleast_3d(dense)), "cpu", 0)
    assert subject.shape == subject.recipe.shape == (3, 4, 5)
