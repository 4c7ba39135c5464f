import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting
from sound import Labelled, Measured


def is_a_move(x, kwargs):
    return kwargs.get("device") not in (None, x.device)


class Scaled(Measured):
    """Sound, with a second tensor on the device of the data."""

    def __init__(self, inner, requires_grad=False):
        super().__init__(inner)
        self.scale = inner.new_ones(2, dtype=torch.float32)


@caught_by(
    "move-takes-everything[direction=out,spelling=device]",
    "module-moves[as_param=True,direction=out,future=overwrite]",
)
class LeavesItsScaleBehind(Scaled):
    def inherit(self, source, func):
        super().inherit(source, func)
        self.scale = source.scale.clone()


class Stateful(Labelled):
    """Sound in `to` and `cpu`, with a list of tensors that `sum` adds to."""

    def __init__(self, dense):
        super().__init__(dense)
        self.state = [dense.abs()]

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func in (torch.Tensor.to, torch.Tensor.cpu) and hasattr(args[0], "state"):
            result.state = args[0].state_on(result.device, func)
        elif func is torch.Tensor.sum and hasattr(args[0], "state"):
            args[0].state.append(torch.ones(2, device=result.device))
        return result

    def state_on(self, device, func):
        return [part.to(device) for part in self.state]


@caught_by("move-takes-everything[direction=back,spelling=method]")
class ForgetsItsStateInCpu(Stateful):
    def state_on(self, device, func):
        return super().state_on(device, func) if func is torch.Tensor.to else list(self.state)


@caught_by("move-takes-everything[direction=out,spelling=name]")
class MovesItsStateInPlace(Stateful):
    def state_on(self, device, func):
        self.state[:] = super().state_on(device, func)
        return self.state


@caught_by("computes-after-a-move[via=tensor]")
class LeavesItsCacheWhereItRan(Stateful):
    def state_on(self, device, func):
        return [self.state[0].to(device), *self.state[1:]]


@caught_by("there-and-back[via=tensor]")
class DriftsWithEachOffload(Rewriting):
    rewrites = {
        "_to_copy": lambda func, x, **kw: func(x, **kw) * (0.999 if is_a_move(x, kw) else 1)
    }


@caught_by("nothing-stays-on-the-cpu")
class KeepsATableOnTheCpu(Scaled):
    def __init__(self, inner, requires_grad=False):
        super().__init__(inner)
        self.scale = torch.ones(2)


@caught_by("factory-follows-its-input")
class ScalesByATableOfTheCpu(Labelled):
    def __new__(cls, dense):
        return super().__new__(cls, dense * torch.ones(dense.shape[-1]))


def with_a_constant(func, x, *args, **kwargs):
    result = func(x, *args, **kwargs)
    return result + torch.zeros(result.shape, dtype=result.dtype)


@caught_by("computes-there[family=product]", "gradients-follow[leaf=here]")
class MakesAConstantOnTheCpu(Rewriting):
    rewrites = {"mm": with_a_constant}


@caught_by("computes-there[family=copy]", "optimizer-state-follows[direction=back]")
class ZerosAreOnTheCpu(Rewriting):
    rewrites = {"zeros_like": lambda func, x, **kw: func(x, **kw | {"device": "cpu"})}


@caught_by("computes-there[family=device_argument]")
class NewZerosIgnoresItsDevice(Rewriting):
    rewrites = {"new_zeros": lambda func, x, size, **kw: func(x, size, **kw | {"device": x.device})}


@caught_by("computes-there[family=random]")
class DrawsFromTheCpu(Rewriting):
    rewrites = {"normal_": lambda func, *args, **kw: func(*args, generator=torch.Generator())}


@caught_by("copy-across-lands[direction=out,source=plain]")
class CopiesIntoAMovedTemporary(Rewriting):
    rewrites = {"copy_": lambda func, x, source, *rest: func(x.to(source.device), source, *rest)}


@caught_by("map-location[direction=back,location=name,reducer=lab]")
class RemembersItsDevice(Measured):
    def __getstate__(self):
        return {k: v for k, v in vars(self).items() if "capsule" not in k}, str(self.device)

    def __setstate__(self, state):
        vars(self).update(state[0], wrapped=state[0]["wrapped"].to(state[1]))


@caught_by("copies-stay-there[reducer=torch,transport=pickle]")
class PicklesFromTheCpu(Measured):
    def __reduce_ex__(self, protocol):
        return type(self), (self.wrapped.cpu(),)


@caught_by("pins")
class PinningDropsItsUnit(Measured):
    def inherit(self, source, func):
        super().inherit(source, func)
        self.unit = None if "pin" in func.name() else self.unit


@caught_by("pins-every-part")
class PinsNothing(Rewriting):
    rewrites = {"_pin_memory": lambda func, x, *rest: x.clone(), "is_pinned": lambda *_: False}


@caught_by("move-with-a-cast[direction=out,spelling=keywords]")
class MovesAndForgetsTheDtype(Rewriting):
    rewrites = {
        "_to_copy": lambda func, x, **kw: func(
            x, **kw | ({"dtype": None} if is_a_move(x, kw) else {})
        )
    }


@caught_by("empty-like-takes-a-device[direction=out]")
class EmptyLikeIgnoresItsDevice(Rewriting):
    rewrites = {"empty_like": lambda func, x, **kw: func(x, **kw | {"device": x.device})}
