import copy

import torch

from broken.registry import caught_by
from sound import Labelled, Measured
from subclass_lab import reducers
from subclass_lab.reducers._copying import deepcopy_tensor

aten = torch.ops.aten


@caught_by("deepcopy-equal", "module-keeps-tied-weights")
class DeepcopyDemotesParameter(Measured):
    def __deepcopy__(self, memo):
        twin = super().__deepcopy__(memo)
        vars(twin).pop("_is_param", None)
        return twin


@caught_by("deepcopy-equal")
class NewEmptyIsPlain(Labelled):
    new_empty = torch.Tensor.new_empty


@caught_by("deepcopy-independent")
class DeepcopySharesMemory(Measured):
    def __deepcopy__(self, memo):
        memo[id(self.wrapped)] = self.wrapped.detach()
        return super().__deepcopy__(memo)


@caught_by("deepcopy-independent")
class DeepcopySharesLabels(Labelled):
    def __deepcopy__(self, memo):
        memo[id(self.labels)] = self.labels
        return super().__deepcopy__(memo)


@caught_by("deepcopy-memo")
class MemoKeyedByShape(Measured):
    def __deepcopy__(self, memo):
        if self.shape not in memo:
            memo[self.shape] = super().__deepcopy__(memo)
        return memo[self.shape]


@caught_by("deepcopy-cycle", "deepcopy-keeps-views")
class IgnoresTheMemo(Measured):
    def __deepcopy__(self, memo):
        return deepcopy_tensor(self, {})


@caught_by("deepcopy-grad")
class DeepcopyDropsGrad(Measured):
    def __deepcopy__(self, memo):
        twin = super().__deepcopy__(memo)
        twin.grad = None
        return twin


@caught_by("deepcopy-self-reference")
class EntersMemoLate(Measured):
    def __deepcopy__(self, memo):
        twin = type(self)(self.wrapped.clone())
        vars(twin).update(reducers.deepcopy(copy.copy(vars(self)), {id(self): self}))
        return twin


@caught_by("clone-equal", "detach-equal")
class OperationsResetTheUnit(Measured):
    def inherit(self, source, func):
        self.unit = None


@caught_by("clone-independent")
class CloneIsAnAlias(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        return args[0].detach() if func is aten.clone.default else func(*args, **kwargs)


@caught_by("clone-owns-metadata")
class ResultsShareTags(Measured):
    def inherit(self, source, func):
        self.tags = source.tags


@caught_by("detach-shares-data")
class DetachCopies(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        return args[0].clone() if func is aten.detach.default else func(*args, **kwargs)


@caught_by("deepcopy-copies-once", "deepcopy-honours-getstate", "inner-geometry-agrees")
class CopiesAsTorchDoes(Measured):
    def __deepcopy__(self, memo):
        twin = self.clone()
        twin.__dict__ = copy.deepcopy(vars(self), memo)
        return twin
