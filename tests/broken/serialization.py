import copy
import itertools
from multiprocessing.reduction import ForkingPickler

import torch

from broken.registry import caught_by
from sound import Labelled, Measured
from subclass_lab._torch import shell


@caught_by("pickle-round-trip", "save-round-trip", "copy.shallow-copy-equal")
class ForgetsTags(Measured):
    def __getstate__(self):
        return {**vars(self), "tags": []}


@caught_by("pickle-round-trip", "hooks.pack-through-reducer")
class SavesHalfPrecision(Measured):
    def __getstate__(self):
        return {**vars(self), "wrapped": self.wrapped.bfloat16().to(self.dtype)}


class Calibration(list):
    pass


@caught_by("weights-only")
class HoldsListSubclass(Measured):
    def __init__(self, inner):
        super().__init__(inner)
        self.calibration = Calibration([1, 2])


def rebuild(cls, inner, state):
    tensor = cls(inner)
    vars(tensor).update(state, wrapped=inner)
    return tensor


@caught_by("allowlist-is-types-only", "stays-leaf", "copy.stays-leaf")
class RebuildsWithoutRequiresGrad(Measured):
    def __reduce_ex__(self, protocol):
        return rebuild, (type(self), self.wrapped, dict(vars(self)))


@caught_by("map-location")
class StoresItsDevice(Measured):
    def __getstate__(self):
        return {**vars(self), "wrapped": self.wrapped.tolist(), "home": str(self.device)}

    def __setstate__(self, state):
        values = torch.tensor(state["wrapped"], dtype=self.dtype, device=state.pop("home"))
        vars(self).update(state, wrapped=values)


@caught_by("another-process", "loaded-is-independent")
class PicklesATicket(Measured):
    cloakroom = {}
    tickets = itertools.count()

    def __getstate__(self):
        ticket = next(self.tickets)
        self.cloakroom[ticket] = self.wrapped
        return {**vars(self), "wrapped": ticket}

    def __setstate__(self, state):
        vars(self).update(state, wrapped=self.cloakroom[state["wrapped"]])


@caught_by("forking-pickler", "dataloader-worker")
class SendsOnlyValues(Labelled):
    pass


def bare(data):
    return torch.Tensor._make_subclass(SendsOnlyValues, data)


ForkingPickler.register(SendsOnlyValues, lambda x: (bare, (shell.plain_alias(x),)))


@caught_by("share-memory")
class SharesACopy(Labelled):
    def share_memory_(self):
        return self.clone().as_subclass(torch.Tensor).share_memory_()


@caught_by("unusual-input", "copy.unusual-input")
class SavesAsFloat32(Measured):
    def __getstate__(self):
        return {**vars(self), "wrapped": self.wrapped.float()}


@caught_by("added-attribute", "copy.added-attribute")
class SavesKnownFieldsOnly(Measured):
    def __getstate__(self):
        known = ("wrapped", "unit", "tags", "_is_param")
        return {name: value for name, value in vars(self).items() if name in known}


@caught_by("views-stay-shared")
class SavesClones(Measured):
    def __getstate__(self):
        return {**vars(self), "wrapped": self.wrapped.clone()}


@caught_by("hooks-are-not-saved")
class RemembersHooks(Measured):
    def register_hook(self, hook):
        self.hooks = [hook]
        return super().register_hook(hook)


@caught_by("source-untouched", "copy.source-untouched")
class SavingEmptiesTags(Measured):
    def __getstate__(self):
        state = {**vars(self), "tags": copy.copy(self.tags)}
        self.tags.clear()
        return state


@caught_by("self-reference")
class StateAmongTheArguments(Measured):
    def __getstate__(self):
        return {name: None if value is self else value for name, value in vars(self).items()}


@caught_by("out-of-band")
class PicklesAList(Measured):
    def __getstate__(self):
        return {**vars(self), "wrapped": self.wrapped.tolist()}

    def __setstate__(self, state):
        vars(self).update(state, wrapped=torch.tensor(state["wrapped"], dtype=self.dtype))
