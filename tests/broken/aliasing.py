import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting, on_a_copy
from sound import Measured
from subclass_lab._torch import dispatch, shell
from subclass_lab.bases import EncodedTensor


@caught_by("view-writes-through", "item-assignment")
class SelectCopies(Rewriting):
    rewrites = {"select": on_a_copy}


@caught_by("view-shares-outer-storage")
class TransposeGetsANewShell(Measured):
    def t(self):
        return type(self)(self.wrapped.t())


@caught_by("in-place-lands")
class NegatesACopy(Rewriting):
    rewrites = {"neg_": on_a_copy}


@caught_by("in-place-returns-self")
class WrapsInPlaceResults(Measured):
    def __iadd__(self, other):
        return self.add_(other).detach()


@caught_by("earlier-aliases-see-writes")
class ZeroRebinds(Measured):
    def zero_(self):
        self.wrapped = torch.zeros_like(self.wrapped)
        return self


@caught_by("writes-into-plain-tensors")
class RunsEveryWriteTwice(Rewriting):
    rewrites = {
        "add_": lambda func, *args, **kwargs: (func(*args, **kwargs), func(*args, **kwargs))[1]
    }


@caught_by("foreach")
class ForeachStopsAfterOne(Rewriting):
    rewrites = {"_foreach_mul_": lambda func, tensors, factor: func(tensors[:1], factor)}


@caught_by("in-place-view")
class ReshapesOnlyTheInside(Measured):
    def t_(self):
        self.wrapped.t_()
        return self


@caught_by("out-argument")
class OutGoesToATemporary(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        return func(*args, **dispatch.tree_map_only(torch.Tensor, torch.clone, kwargs))


@caught_by("results-are-fresh")
class TimesOneIsFree(Rewriting):
    rewrites = {
        "mul": lambda func, a, b, **kw: (
            shell.plain_alias(a) if type(b) is int and b == 1 and not kw else func(a, b, **kw)
        )
    }


@caught_by("in-place-lands")
class PutIgnoresAccumulate(Rewriting):
    rewrites = {"index_put_": lambda func, *args: func(*args[:3])}


@caught_by("own-value-changes-nothing[written=its_value]")
class LeavesHeadroomEachTime(Rewriting):
    rewrites = {"copy_": lambda func, x, source, *rest: func(x, source * 0.99, *rest)}


@caught_by("running-statistics-land")
class UpdatesCopiesOfItsStatistics(Rewriting):
    rewrites = {
        "native_batch_norm": lambda func, x, w, b, mean, var, *rest: func(
            x, w, b, mean.clone(), var.clone(), *rest
        )
    }


class IndependentRows(EncodedTensor):
    """Sound: each row is its own."""

    independent_rows = True
    encode = staticmethod(lambda dense: {"rest": dense})
    decode = staticmethod(lambda rest: rest)


@caught_by("declared-rows-are-independent")
class KeepsOutliersApart(IndependentRows):
    independent_rows = True
    shared_parts = ("at", "far")

    @staticmethod
    def encode(dense):
        is_far = dense.abs() > 100
        at = is_far.flatten().nonzero()[:, 0]
        return {"rest": dense.masked_fill(is_far, 0), "at": at, "far": dense[is_far]}

    @staticmethod
    def decode(rest, at, far):
        return rest.flatten().index_put((at % max(1, rest.numel()),), far).view(rest.shape)
