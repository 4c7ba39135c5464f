"""``fully_shard``, with and without the all-gather hooks."""

import inspect
from typing import Any

import torch
import torch.distributed as dist

from subclass_lab._causes import GATHER_HOOKS
from subclass_lab._check import check
from subclass_lab._signals import Thrown, Violation, expect, expect_none
from subclass_lab.checks.distributed import steps
from subclass_lab.checks.distributed.steps import PATIENCE, RANKS, SHARDS
from subclass_lab.subject.instances import Subject

_SHARDING = (
    "x.chunk(2)",
    "z = x.new_zeros(x.shape); z.narrow(0, 0, 1).copy_(x[:1])",
    "x.view(-1)",
    "p.copy_(x)",
)
_TRAINING = ("F.linear(p, x)", "x.add_(p, alpha=-0.5)")
_OPTIONS: Any = {"params": (SHARDS,), "level": "optional", "patience": PATIENCE, "ranks": RANKS}
_HOOKS = tuple(GATHER_HOOKS)


def _sharded(subject: Subject, shape: tuple[int, ...], trains: bool) -> Any:
    from torch.distributed.fsdp import fully_shard

    layer = steps.linear_layer(subject, subject.make_variant(shape, 0), trains)
    fully_shard(layer, mesh=steps.mesh_of(subject), reshard_after_forward=True)
    return layer


def _shard_of(layer: Any) -> Any:
    with torch.no_grad():
        return layer.weight.to_local()


def _own_rows(whole: Any) -> Any:
    share = -(-len(whole) // dist.get_world_size())
    return whole[share * dist.get_rank() :][:share]


def _require_equal_parts(layer: Any) -> None:
    """Torch notices a short part on the short rank at best, and the others then wait or crash."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    weight = layer.weight
    if hook := getattr(weight.to_local(), "fsdp_pre_all_gather", None):
        arguments = weight.device_mesh, weight.shape, weight.stride(), layer, MixedPrecisionPolicy()
        parts, _ = hook(*arguments[: len(inspect.signature(hook).parameters)])
        sent: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(sent, [tuple(part.shape) for part in parts])
        if sent != sent[:1] * len(sent):
            raise Violation(f"by rank, fsdp_pre_all_gather sends parts of the shapes {sent}")


def _forward(subject: Subject, layer: Any, batch: Any) -> Any:
    try:
        with torch.no_grad():
            _require_equal_parts(layer)
        return layer(batch)
    except Exception as error:
        expect_none(_about_the_hooks(subject, error), "FSDP2 cannot use what its hooks return")
        raise


def _about_the_hooks(subject: Subject, error: Exception) -> Thrown | None:
    """Hooks promise FSDP2 support, so torch's complaint about them is no refusal."""
    thrown = Thrown.of(error)
    is_torchs = thrown.stack[0].file.endswith("_fsdp_param.py") and not thrown.is_deliberate
    return thrown if is_torchs and any(hasattr(subject.cls, name) for name in _HOOKS) else None


@check(relies_on=_SHARDING, **_OPTIONS)
def fsdp_keeps_the_class(subject: Subject, shards: str) -> None:
    """After ``fully_shard``, each rank holds its own rows as an instance, with its metadata.

    Why: a quantized weight that turns into floats takes four times the memory, and saves as floats.
    Fix: keep the type in ``chunk``, ``new_zeros``, ``narrow`` and ``view``, and let a write through
    ``narrow`` land.
    """
    shape = steps.weight_shape(subject, shards)
    shard = _shard_of(_sharded(subject, shape, subject.trains))
    steps.expect_class_kept(subject, shard, "the shard")
    due = _own_rows(subject.read(subject.make_variant(shape, 0)))
    if len(due):
        steps.expect_same(subject, shard, due, "the shard")


@check(relies_on=_SHARDING + _TRAINING[:1], methods=_HOOKS, **_OPTIONS)
def fsdp_gathers_the_weight(subject: Subject, shards: str) -> None:
    """Each forward pass of a frozen, sharded layer has the whole weight, and reshards it after.

    Why: the second gather fills memory that was freed, and a short shard shifts every later row.
    Fix: let a shard be flattened with ``view`` and copied into a plain tensor.
    """
    from torch.distributed.tensor import DTensor

    shape = steps.weight_shape(subject, shards)
    alone = steps.linear_layer(subject, subject.make_variant(shape, 0), False)
    batch = steps.batch_for(subject, alone, dist.get_rank())
    due, layer = alone(batch), _sharded(subject, shape, False)
    for number in (1, 2):
        steps.expect_same(
            subject, _forward(subject, layer, batch), due, f"the output of call {number}"
        )
        expect(isinstance(layer.weight, DTensor), f"after call {number}, the weight is not sharded")


@check(relies_on=_SHARDING + _TRAINING, methods=_HOOKS, **_OPTIONS)
def fsdp_trains(subject: Subject, shards: str) -> None:
    """Steps under FSDP2 give the weights and the gradients that one process gets.

    Why: the optimizer writes to one view of a shard, and the next gather reads another.
    Fix: let views of a shard share its memory, and let a step land in it.
    """
    shape, rank = steps.weight_shape(subject, shards), dist.get_rank()
    alone = steps.linear_layer(subject, subject.make_variant(shape, 0), subject.trains)
    batches = [steps.batch_for(subject, alone, rank).requires_grad_() for _ in range(2)]
    steps.step_alone(subject, alone)
    due = alone(batches[0])
    steps.loss_of(subject, due, rank).backward()
    layer = _sharded(subject, shape, subject.trains)
    steps.step_together(subject, layer, _forward(subject, layer, batches[1].detach()))
    output = _forward(subject, layer, batches[1])
    steps.loss_of(subject, output, rank).backward()
    steps.expect_same(subject, output, due, "the output after a step, against one process")
    steps.expect_same(subject, batches[1].grad, batches[0].grad, "the gradient of its input")
