import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting, without_keywords
from on_bases import RowScaled
from sound import Grouped, Labelled, Measured


@caught_by("geometry-agrees")
class ForgetsTheOffset(Measured):
    @classmethod
    def get_wrapper_properties(cls, inner):
        return inner, {"storage_offset": 0}


@caught_by("memory-format")
class CloneIgnoresTheFormat(Rewriting):
    rewrites = {"clone": without_keywords}


@caught_by("conjugate-and-negative")
class ConjugateIsAnAlias(Rewriting):
    rewrites = {"_conj": lambda func, x: x.detach()}


@caught_by("bits-agree")
class HidesTheBits(Measured):
    def __init__(self, inner):
        super().__init__(inner)
        torch._C._set_conj(self, False)


@caught_by("results-are-initialized")
class SplitIsNotLabelled(Labelled):
    def split(self, size):
        with torch._C.DisableTorchFunctionSubclass():
            return tuple(part.as_subclass(type(self)) for part in torch.Tensor.split(self, size))


@caught_by("kin-carry-state")
class StackLosesTheUnit(Measured):
    def inherit(self, source, func):
        self.unit = None if func is torch.ops.aten.stack.default else source.unit


@caught_by("kin-keep-the-type")
class LooksAtTheFirstArgumentOnly(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        if args and isinstance(args[0], cls):
            return super().call(func, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


@caught_by("in-place-keeps-state")
class CopyResetsTheUnit(Measured):
    def copy_(self, source):
        self.unit = None
        return super().copy_(source)


@caught_by("edited-state-survives")
class ResultsGetTheDefaultUnit(Measured):
    def inherit(self, source, func):
        self.tags = list(source.tags)


@caught_by("operands-are-untouched")
class MergesLabelsIntoTheLeft(Labelled):
    def __add__(self, other):
        self.labels.update(getattr(other, "labels", {}))
        return super().__add__(other)


@caught_by("results-own-their-state")
class ProductsShareTags(Measured):
    def inherit(self, source, func):
        if func is torch.ops.aten.mul.Tensor:
            self.tags = source.tags


@caught_by("unusual-input")
class SumsItsRawStorage(Measured):
    def sum(self, *args):
        return (
            super().sum(*args) if args else self.wrapped.as_strided((self.numel(),), (1,), 0).sum()
        )


class Placed(Labelled):
    def __init__(self, dense):
        self.labels = {"origin": torch.ones(3)}


class OwnsItsOrigin(Placed):
    def clone(self):
        result = super().clone()
        result.labels["origin"] = result.labels["origin"].clone()
        return result


@caught_by("conversions-keep-state")
class CastResetsTheOrigin(Placed):
    fixed = Placed

    def double(self):
        result = super().double()
        result.labels = {"origin": torch.zeros(3)}
        return result


@caught_by("copy.clone-owns-metadata")
class CloneSharesTheOrigin(Placed):
    """Its results get a new dict, with the same tensor in it."""

    fixed = OwnsItsOrigin


@caught_by("instances-own-their-state")
class HasAMutableDefault(Labelled):
    def __init__(self, dense, labels={"organ": "liver"}):  # noqa: B006
        self.labels = labels


@caught_by("unusual-input")
class WritesWholeBlocksOnly(Measured):
    def mul_(self, other):
        whole = self.numel() - self.numel() % 256 or None
        self.view(-1)[:whole].wrapped.mul_(other)
        return self


class Named(Labelled):
    """Sound: a name for each row, which follows a slice, and which all else drops."""

    names = None

    def __init__(self, dense):
        super().__init__(dense)
        self.names = getattr(dense, "names_given", None) or [f"row {n}" for n in range(len(dense))]

    def __getitem__(self, index):
        part = super().__getitem__(index)
        if type(index) is slice and self.names:
            part.names = part.names_given = self.picked(index)
        return part

    def picked(self, index):
        return self.names[index]


@caught_by("rows-keep-their-entries[by=slice]")
class KeepsEveryName(Named):
    def picked(self, index):
        return self.names


@caught_by("constructor-takes-an-instance[given=sliced]")
class NamesAnInstanceAgain(Named):
    def __init__(self, dense):
        super().__init__(dense.as_subclass(torch.Tensor))


@caught_by("constructor-lets-gradients-through")
class BecomesANewLeaf(Labelled):
    def __new__(cls, dense, requires_grad=False):
        return super().__new__(cls, dense, dense.requires_grad)


@caught_by("constructor-takes-requires-grad")
class IsAlwaysFrozen(Grouped):
    def __new__(cls, data, requires_grad=False):
        return super().__new__(cls, data)


class Open(Grouped):
    """Sound: it takes any attribute."""

    def __new__(cls, data, requires_grad=False, **attributes):
        parameter = super().__new__(cls, data, requires_grad)
        vars(parameter).update(attributes)
        return parameter


@caught_by("constructor-takes-its-attributes")
class TakesOnlyItsOwn(Open):
    def __new__(cls, data, requires_grad=False, group="no_decay"):
        return super().__new__(cls, data, requires_grad, group=group)


@caught_by("differing-labels-are-not-merged")
class TakesTheFirstUnit(Measured):
    require_agreement = staticmethod(lambda func, operands, name: None)


@caught_by("differing-labels-are-not-overwritten")
class TakesOnTheUnitOfAnOperand(Measured):
    def add_(self, other, *, alpha=1):
        self.unit = getattr(other, "unit", self.unit)
        return super().add_(other, alpha=alpha)


@caught_by("parts-stay-instances", "results-stay-instances[family=view]")
class SplitsAndTransposesArePlain(Measured):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("split", "transpose"):
            return func(args[0].wrapped, *args[1:])
        return super().__torch_dispatch__(func, types, args, kwargs)


@caught_by("named-results-keep-the-class")
class PassesOverNamedTuples(Labelled):
    @classmethod
    def call(cls, func, types, args, kwargs):
        result = super().call(func, types, args, kwargs)
        is_named = hasattr(type(result), "n_fields")
        return type(result)([x.as_subclass(torch.Tensor) for x in result]) if is_named else result


class Quantized(RowScaled):
    """Sound."""


@caught_by("factory-uses-its-bits")
class ScaleHasAHighFloor(Quantized):
    @staticmethod
    def encode(dense):
        scales = (dense.abs().amax(-1, keepdim=True) / 127).clamp(min=2**-7)
        return {"codes": (dense / scales).round().to(torch.int8), "scales": scales}


@caught_by("spellings-keep-the-same")
class OnlyTheFunctionKeepsTheType(Labelled):
    def chunk(self, chunks, dim=0):
        return self.as_subclass(torch.Tensor).chunk(chunks, dim)


@caught_by("modes-keep-the-same[mode=inference_mode]")
class ServesWithoutItsUnit(Measured):
    def inherit(self, source, func):
        self.unit = None if torch.is_inference_mode_enabled() else source.unit


@caught_by("conversions-can-be-repeated")
class MovesForgetThatItIsScaled(Labelled):
    is_scaled = True

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs).clone()
        moved.is_scaled = False
        return moved if self.is_scaled else moved * 2


class Largest(Measured):
    """Sound: it knows its largest magnitude."""

    def __init__(self, inner, requires_grad=False):
        super().__init__(inner)
        self.largest = float(inner.abs().max()) if inner.numel() else None


@caught_by("joins-ignore-the-order")
class JoinsTakeTheFirstOnesLargest(Largest):
    def inherit(self, source, func):
        super().inherit(source, func)
        self.largest = source.largest


@caught_by("factory-ignores-the-default-dtype")
class ScalesByAConstantOfTheDefaultDtype(Measured):
    def __init__(self, inner, requires_grad=False):
        super().__init__(inner)
        self.wrapped = inner * round(torch.tensor(0.1).item() * 10, 5)


class HasAnotherNameForItsData(Labelled):
    """Sound."""

    def __init__(self, dense, requires_grad=False):
        super().__init__(dense)
        self.codes = dense

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        moved.codes = moved.as_subclass(torch.Tensor)
        return moved


@caught_by("moves-between-devices")
class LeavesThatNameBehind(HasAnotherNameForItsData):
    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        moved.codes = self.codes
        return moved
