import torch

from broken.registry import caught_by
from sound import Grouped, Labelled, Measured

aten = torch.ops.aten


class Editing(Measured):
    """Sound: a child changes the result of one operator."""

    operator = None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return cls.edited(result) if func is cls.operator else result


@caught_by("metadata.child-classes-stay-instances")
class NamesItselfInSigmoid(Editing):
    operator = aten.sigmoid.default
    edited = staticmethod(lambda result: NamesItselfInSigmoid(result.wrapped))


@caught_by("metadata.blanks-stay-instances")
class NewEmptyIsPlain(Editing):
    operator = aten.new_empty.default
    edited = staticmethod(lambda result: result.wrapped)


@caught_by("metadata.views-keep-their-labels")
class ViewResetsTheUnit(Measured):
    def inherit(self, source, func):
        super().inherit(source, func)
        self.unit = "" if func is aten.view.default else self.unit


@caught_by("metadata.results-work-as-new-ones")
class ReshapeKeepsTheRowCount(Labelled):
    def reshape(self, *shape):
        result = super().reshape(*shape)
        result.rows = len(self)
        return result

    def __getitem__(self, index):
        if getattr(self, "rows", len(self)) < len(self):
            raise ValueError("it has no entry for that row")
        return super().__getitem__(index)


@caught_by("metadata.later-instances-leave-it-alone")
class KeepsItsScaleOnTheClass(Labelled):
    def __init__(self, dense, requires_grad=False):
        super().__init__(dense)
        type(self).scale = self.own_scale = float(dense.abs().max())

    def to_dense(self):
        return self.as_subclass(torch.Tensor) * (self.scale / self.own_scale)


@caught_by("metadata.pickling-adds-no-attribute")
class PicklesThroughItsDict(Grouped):
    def __reduce_ex__(self, protocol):
        reduction = type(self), (self.data,)
        vars(self)["data"] = self.data
        return reduction


@caught_by("ops.stores-no-idle-bytes")
class KeepsHalfOfABuffer(Labelled):
    def __new__(cls, dense, requires_grad=False):
        return super().__new__(cls, torch.stack([dense, dense])[0], requires_grad)


@caught_by("ops.loops-over-no-rows")
class CopiesRowByRow(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        if func is aten.copy_.default and args[1].dim():
            args = (args[0], torch.stack([row.clone() for row in args[1]]))
        return func(*args, **kwargs)
