import torch

from broken.registry import caught_by
from sound import Labelled, Measured


class Points(Labelled):
    """Sound: a batch of points, with methods that no plain tensor has."""

    def plain(self):
        return self.as_subclass(torch.Tensor)

    def lengths(self):
        return self.plain().square().sum(-1).sqrt()

    def moved(self, offset: torch.Tensor):
        return self.plain() + offset

    def astype(self, dtype: torch.dtype):
        return self.to(dtype)

    def centred(self, dim: int = -1):
        return self.plain() - self.plain().mean(dim, keepdim=True)


@caught_by("behaves-alike[method=lengths]")
class CachesItsLengths(Points):
    def lengths(self):
        if torch.is_grad_enabled() and self.requires_grad:
            return Points.lengths(self)
        if "_lengths" not in vars(self):
            self._lengths = Points.lengths(self)
        return self._lengths


@caught_by("behaves-alike[method=lengths]")
class LengthsPassNoGradient(Points):
    def lengths(self):
        return Points.lengths(self).detach()


@caught_by("behaves-alike[method=lengths]")
class LengthsOfStridedRows(Points):
    def lengths(self):
        rows = self.plain()
        if rows.dim() == 2 and rows.stride(-1) == 1:
            rows = rows.as_strided(rows.shape, (rows.shape[1], 1))
        return rows.square().sum(-1).sqrt()


@caught_by("behaves-alike[method=lengths]")
class LengthsOfNoRows(Points):
    def lengths(self):
        return Points.lengths(self) if self.numel() else self.plain()


@caught_by("behaves-alike[method=lengths]")
class LengthsInTheDefaultDtype(Points):
    def lengths(self):
        lengths = Points.lengths(self)
        return lengths * 2 if torch.get_default_dtype() is torch.float64 else lengths


@caught_by("behaves-alike[method=moved]")
class MovesItsArgument(Points):
    def moved(self, offset: torch.Tensor):
        moved = self.plain() + offset
        offset.data.zero_()
        return moved


@caught_by("behaves-alike[method=astype]")
class AsTypeIsPlain(Points):
    def astype(self, dtype: torch.dtype):
        return self.plain().to(dtype)


@caught_by("behaves-alike[method=astype]")
class AsTypeDropsTheLabels(Points):
    def astype(self, dtype: torch.dtype):
        cast = self.to(dtype, copy=True)
        cast.labels = None
        return cast


@caught_by("behaves-alike[method=centred]")
class CentresWithATypo(Points):
    def centred(self, dim: int = -1):
        return Points.centred(self, dim) if dim else self.plian()


class Placed(Labelled):
    """Sound: its origin is held in float64."""

    _origin = torch.zeros(2, dtype=torch.float64)

    @property
    def origin(self):
        return self._origin.clone()

    @origin.setter
    def origin(self, value):
        self._origin = torch.as_tensor(value, dtype=torch.float64)


@caught_by("behaves-alike[method=origin]")
class RoundsAnOriginFromAList(Placed):
    @Placed.origin.setter
    def origin(self, value):
        self._origin = torch.as_tensor(value)


class Bounded(Measured):
    """Sound: it knows a bound of its values, or None."""

    def __init__(self, inner, requires_grad=False):
        super().__init__(inner)
        self.bound = float(inner.abs().max()) if inner.numel() else None

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        target = (kwargs or {}).get("out", args[0])
        if func._schema.is_mutable and isinstance(target, cls):
            target.written()
        return result

    def written(self):
        self.bound = None

    def validate(self):
        if self.bound is not None and self.wrapped.abs().max() > self.bound:
            raise ValueError(f"a value is over its bound of {self.bound:.2f}")


@caught_by("results-meet-the-invariant")
class KeepsItsBoundAfterAWrite(Bounded):
    def written(self):
        pass
