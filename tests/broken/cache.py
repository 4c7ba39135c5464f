import torch

from broken.registry import caught_by
from sound import Measured, Sized
from subclass_lab._torch import shell
from subclass_lab.reducers import ReducibleMixin

aten = torch.ops.aten


@caught_by("capsules-are-cached")
class PurgesCapsules(Sized):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.size, torch.Tensor.stride):
            for key in shell.CAPSULE_KEYS:
                vars(args[0]).pop(key, None)
        return result


@caught_by("capsules-round-trip")
class CopiesItsDictFirst(Sized):
    def __getstate__(self):
        return dict(vars(self))


def rebuild_without_policy(cls, state):
    tensor = torch.Tensor._make_wrapper_subclass(cls, state["wrapped"].shape)
    vars(tensor).update(state)
    return tensor


@caught_by("dispatch-flags-survive")
class CopyDropsThePolicy(ReducibleMixin, Sized):
    def __deepcopy__(self, memo):
        return rebuild_without_policy(type(self), shell.attributes_of(self))


@caught_by("no-stale-results")
class RemembersItsSum(Measured):
    def sum(self, *args, **kwargs):
        if args or kwargs or self.requires_grad:
            return super().sum(*args, **kwargs)
        if not hasattr(self, "total"):
            self.total = self.wrapped.sum()
        return self.total


@caught_by("no-stale-results")
class ComputesItsMeanOnce(Measured):
    def __init__(self, inner):
        super().__init__(inner)
        self.average = self.wrapped.double().mean().to(inner.dtype)

    def mean(self):
        return self.average


@caught_by("no-stale-results")
class TrustsTheVersionCounter(Measured):
    def norm(self):
        if vars(self).get("seen_version") != self._version:
            self.seen_version, self.length = self._version, self.wrapped.norm()
        return self.length


@caught_by("freed-when-dropped")
class KeepsEveryOperand(Measured):
    kept = []

    @classmethod
    def compute(cls, func, args, kwargs):
        if func is aten.mm.default:
            cls.kept.append(args)
        return func(*args, **kwargs)


@caught_by("freed-at-once")
class HoldsABoundMethod(Measured):
    def __init__(self, inner):
        super().__init__(inner)
        self.reader = self.tolist


@caught_by("source-keeps-capsules")
class ClearsTheLiveDict(Sized):
    def __copy__(self):
        for key in shell.CAPSULE_KEYS:
            vars(self).pop(key, None)
        return self.detach()


@caught_by("round-trip-sees-writes")
class PacksItsStateOnce(Measured):
    def __getstate__(self):
        state = dict(vars(self))
        state["wrapped"] = vars(self).setdefault("packed", self.wrapped.clone())
        return state
