"""A finding points at the code that must change, which need not be the code that raised."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from lab import judged
from sound import Labelled
from subclass_lab.zoo.controls import TraceableControl

aten = torch.ops.aten


def rebuild_a_view(x, size):
    return Listed(x.values_.view(size), x.stride())


def take_a_slice(x, dim, start, end, step=1):
    return Listed(aten.slice(x.values_, dim, start, end, step))


HANDLERS = {aten.view.default: rebuild_a_view, aten.slice.Tensor: take_a_slice}


class Listed(torch.Tensor):
    def __new__(cls, values, strides=None):
        return cls._make_wrapper_subclass(cls, values.shape, strides, dtype=values.dtype)

    def __init__(self, values, strides=None):
        self.values_ = values

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in HANDLERS:
            return HANDLERS[func](*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, lambda x: x.values_, (args, kwargs or {}))
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("handlers.agrees-with-plain[handler=aten.view.default]", "x.values_.view(size)"),
        ("handlers.agrees-with-plain[handler=aten.slice.Tensor]", "aten.slice(x.values_"),
    ],
)
def test_the_line_is_in_the_handler(cell, line):
    [result] = judged(Listed, cell)
    assert (result.kind, line in result.location) == ("raised", True), result


def test_a_table_with_no_detach_is_told_so():
    [result] = judged(Listed, "parameter.wraps-an-instance[requires_grad=False]")
    assert (result.location, result.missing) == (None, "`detach`")


class DecodesInACast(TraceableControl):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return result.wrapped if func is aten._to_copy.default else result

    def to_dense(self):
        return self.wrapped


def test_a_cast_that_is_right_is_not_blamed_for_the_assignment_of_its_result():
    only = "module.converts-dtype[as_param=True,dtype=float64,future=default]"
    [result] = judged(DecodesInACast, only)
    assert (result.missing, "`data` setter" in result.fix) == ("`data`", True), result


class CopiesItsDict(Labelled):
    def __getstate__(self):
        return dict(vars(self))


def test_a_heading_names_the_way_of_copying():
    [result] = judged(CopiesItsDict, "serialization.self-reference[reducer=torch,transport=pickle]")
    assert "`pickle.dumps(x)` raises RecursionError" in result.heading
