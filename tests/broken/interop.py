import numpy as np
import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting
from sound import Grouped, Labelled, Measured
from subclass_lab._torch import dispatch


@caught_by("unknown-subclass-is-reached")
class IgnoresTypes(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        return super().call(func, (cls,), args, kwargs)


@caught_by("nests")
class SkipsUnknownInnerTensors(Rewriting):
    rewrites = {"mul_": lambda func, x, n: func(x, n) if type(x) is torch.Tensor else x}


@caught_by("under-a-mode")
class TakesAnyModeForTracing(Measured):
    def sum(self, *args):
        total = super().sum(*args)
        return torch.zeros_like(total) if torch._C._len_torch_dispatch_stack() else total


@caught_by("ignores-global-defaults")
class SumsIntoTheDefaultDtype(Rewriting):
    rewrites = {"sum": lambda func, *args, **kw: func(*args, **kw).to(torch.get_default_dtype())}


@caught_by("random-follows-the-seed")
class SeedsEveryDraw(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        if torch.Tag.nondeterministic_seeded in func.tags:
            torch.manual_seed(0)
        return func(*args, **kwargs)


@caught_by("dropout-is-consistent")
class MaskIsAlwaysAHalf(Rewriting):
    rewrites = {"bernoulli_": lambda func, x, *args, **kwargs: x.fill_(0.75)}


@caught_by("vmap")
class SumsEverything(Rewriting):
    rewrites = {
        "sum": lambda func, *args, **kw: dispatch.tree_map(
            lambda total: total * 0 + args[0].sum(), func(*args, **kw)
        )
    }


@caught_by("converts")
class ListsItsStorage(Measured):
    def tolist(self):
        return self.wrapped.as_strided(self.shape, self.stride(), 0).tolist()


@caught_by("autocast")
class CastsProductsBack(Labelled):
    def __matmul__(self, other):
        return super().__matmul__(other).to(self.dtype)


@caught_by("converts")
class EqualsOnlyItsOwnKind(Measured):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.equal.default and type(args[0]) is not type(args[1]):
            return False
        return super().__torch_dispatch__(func, types, args, kwargs)


@caught_by("meets-a-sibling")
class RefusesOtherSubclasses(Grouped):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert all(issubclass(other, cls) or other is torch.Tensor for other in types)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@caught_by("numpy-operands")
class TakesOnlyIntsForRows(Labelled):
    def __getitem__(self, index):
        is_of_numpy = isinstance(index, np.integer)
        return super().__getitem__(slice(index, index + 1) if is_of_numpy else index)


class SpeaksNumPy(Measured):
    """Sound: NumPy's functions see its values."""

    def __array_function__(self, func, types, args, kwargs):
        args, kwargs = dispatch.tree_map_only(Measured, lambda x: x.wrapped.numpy(), (args, kwargs))
        return func(*args, **kwargs)


@caught_by("numpy-protocols")
class DropsNumPysKeywords(SpeaksNumPy):
    def __array_function__(self, func, types, args, kwargs):
        return super().__array_function__(func, types, args, {})
