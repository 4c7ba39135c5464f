import os

import torch

from broken.registry import caught_by
from broken.rewriting import Rewriting, on_a_copy
from sound import Measured

aten = torch.ops.aten


@caught_by("collectives-land[collective=broadcast]", "dtensor-distributes[placement=copies]")
class BroadcastsIntoATemporary(Rewriting):
    rewrites = {"broadcast_": lambda func, xs, *rest: func([x.clone() for x in xs], *rest)}


@caught_by("functional-collectives[collective=all_reduce]")
class ReadsBeforeItArrives(Rewriting):
    rewrites = {"all_reduce": lambda func, *args: func(*args).clone()}


class CopiesItsOwnWay(Measured):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is aten.copy_.default and isinstance(args[0], cls):
            args = (args[0], cls.taken(*args[:2]))
        return super().__torch_dispatch__(func, types, args, kwargs)


@caught_by(
    "ddp-syncs-at-the-start",
    "dcp-scenario[variant=usual]",
    "module.checkpoint-scenario[variant=usual]",
)
class IgnoresACopy(CopiesItsOwnWay):
    taken = staticmethod(lambda x, source: x)


@caught_by("ddp-leaves-frozen-weights")
class ShrinksInACopy(CopiesItsOwnWay):
    taken = staticmethod(lambda x, source: source * 0.96)


@caught_by("ddp-keeps-replicas-equal", "ddp-scenario[variant=usual]")
class StepsByItsProcess(Rewriting):
    rewrites = {"add_": lambda func, *args, **kw: func(*args, **kw).add_(os.getpid() % 7919 / 99)}


class MakesPlainTensors(Measured):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return result.wrapped if func.overloadpacket is cls.factory else result


@caught_by("fsdp-keeps-the-class[shards=even]")
class NewZerosArePlain(MakesPlainTensors):
    factory = aten.new_zeros


@caught_by("dtensor-distributes[placement=rows]")
class EmptyLikeIsPlain(MakesPlainTensors):
    factory = aten.empty_like


class Hooked(Measured):
    """Sound, with FSDP2's hooks."""

    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        missing = -(-outer_size[0] // mesh.size()) - len(self.wrapped)
        padded = torch.nn.functional.pad(self.wrapped, (0, 0, 0, missing))
        return (padded.to(mp_policy.param_dtype or self.dtype),), None

    def fsdp_post_all_gather(self, parts, metadata, dtype, *, out=None):
        return (type(self)(parts[0]), parts) if out is None else None


@caught_by("fsdp-gathers-the-weight[shards=uneven]", "fsdp-hooks-cast")
class SendsItsShardAsItIs(Hooked):
    def fsdp_pre_all_gather(self, mesh):
        return (self.wrapped,), None


@caught_by("fsdp-gathers-the-weight[shards=even]")
class GathersInAnotherUnit(Hooked):
    def fsdp_post_all_gather(self, parts, metadata, dtype, *, out=None):
        if built := super().fsdp_post_all_gather(parts, metadata, dtype, out=out):
            built[0].unit = "g"
        return built


@caught_by(
    "fsdp-trains[shards=even]", "fsdp-hooks-free-the-weight", "fsdp2-scenario[variant=usual]"
)
class KeepsItsFirstGather(Hooked):
    def fsdp_post_all_gather(self, parts, metadata, dtype, *, out=None):
        return (type(self)(parts[0].clone()), ()) if out is None else None


class KeepsTheParts(Hooked):
    """Sound."""

    def fsdp_should_release_all_gather_outputs_after_post_all_gather(self):
        return False


@caught_by("fsdp-hooks-release-only-what-is-spare")
class ReleasesItsOwnMemory(KeepsTheParts):
    def fsdp_should_release_all_gather_outputs_after_post_all_gather(self):
        return True


@caught_by(
    "dtensor-redistributes[route=copies_to_rows]",
    "parallel-linear[style=column]",
    "tensor-parallel-scenario",
)
class SplitsBackwards(Rewriting):
    rewrites = {"split": lambda func, *args: func(*args)[::-1]}


@caught_by(
    "checkpoint-loads[route=plain_shards_to_whole]", "module.shard-loading-scenario[way=fused]"
)
class NarrowIsACopy(Rewriting):
    rewrites = {"slice": on_a_copy}
