"""An instance inside a DTensor, and tensor parallelism."""

from typing import Any

import torch
import torch.distributed as dist

from subclass_lab.cell.signals import Violation
from subclass_lab.checks.distributed import steps
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check

_OPTIONS: Any = {"level": "optional", "patience": steps.PATIENCE, "ranks": 2}
SPLITTING = (
    "x.view_as(x)",
    "x.chunk(2)[1].clone()",
    "x.chunk(2, -1)[1].contiguous()",
    "torch.cat([x, y])",
)


def _placement(name: str) -> Any:
    from torch.distributed.tensor import Partial, Replicate, Shard

    return {"rows": Shard(0), "columns": Shard(1), "copies": Replicate(), "terms": Partial()}[name]


def require_a_buffer_of_its_class(subject: Subject, x: Any, dim: int) -> None:
    """Scattering wrappers into a plain tensor reaches no handler, and may crash or not."""
    part = x.chunk(2, dim)[0].contiguous()
    if isinstance(part, subject.cls) and not isinstance(torch.empty_like(part), subject.cls):
        raise Violation(
            "empty_like of a part is plain, so each rank's part is", Fault.SHARDS_ARE_PLAIN
        )


_ROUTES = [("rows", "copies"), ("copies", "rows"), ("terms", "copies"), ("rows", "columns")]
ROUTE = Param("route", {f"{start}_to_{end}": (start, end) for start, end in _ROUTES})


@check(params=(ROUTE,), relies_on=SPLITTING, **_OPTIONS)
def dtensor_redistributes(subject: Subject, route: tuple[str, str]) -> None:
    """``from_local`` keeps an instance, and ``redistribute`` and ``full_tensor`` keep its value.

    Why: FSDP2, tensor parallelism and distributed checkpoints all hold their shards so.
    Fix: keep the type in ``view_as``, and the value in ``chunk``, ``cat`` and collectives.
    """
    from torch.distributed.tensor import DTensor

    shape, (start, end) = steps.weight_shape(subject, None), route
    mesh, cause = steps.mesh_of(subject), steps.collective_cause(subject)
    x = subject.make_variant(shape, dist.get_rank() * (start != "copies"))
    plain = DTensor.from_local(subject.read(x), mesh, [_placement(start)])
    ours = DTensor.from_local(x, mesh, [_placement(start)])
    steps.expect_class_kept(subject, ours.to_local(), "the local tensor")
    plain, ours = (t.redistribute(mesh, [_placement(end)]) for t in (plain, ours))
    steps.expect_same(subject, ours.to_local(), plain.to_local(), "the new local tensor", cause)
    steps.expect_same(subject, ours.full_tensor(), plain.full_tensor(), "the full tensor", cause)


@check(params=(Param.of("placement", "rows", "copies"),), relies_on=SPLITTING, **_OPTIONS)
def dtensor_distributes(subject: Subject, placement: str) -> None:
    """``distribute_tensor`` gives each rank its part of rank 0's instance, as an instance.

    Why: ``parallelize_module`` and loading a full checkpoint into a sharded model both use it.
    Fix: keep the type in ``chunk``, ``contiguous`` and ``empty_like``, and let collectives land.
    """
    from torch.distributed.tensor import distribute_tensor

    shape = steps.weight_shape(subject, "even")
    mesh, cause = steps.mesh_of(subject), steps.collective_cause(subject)
    x = subject.make_variant(shape, dist.get_rank())
    if placement == "rows":
        require_a_buffer_of_its_class(subject, x, 0)
    plain, ours = (
        distribute_tensor(t, mesh, [_placement(placement)]) for t in (subject.read(x), x)
    )
    steps.expect_class_kept(subject, ours.to_local(), "the local tensor")
    steps.expect_same(subject, ours.to_local(), plain.to_local(), "the local tensor", cause)


@check(
    params=(Param.of("style", "column", "row"),),
    relies_on=(*SPLITTING, "F.linear(p, x)"),
    **_OPTIONS,
)
def parallel_linear(subject: Subject, style: str) -> None:
    """A column- or row-parallel linear layer keeps the class, and computes as the whole one does.

    Why: a scale that does not follow a split along its axis scales the wrong numbers.
    Fix: split scales along with the data, in either dimension, or raise.
    """
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    shape = steps.weight_shape(subject, "even")
    mesh, cause = steps.mesh_of(subject), steps.collective_cause(subject)
    layer, alone = (
        steps.linear_layer(subject, subject.make_variant(shape, 0), subject.trains)
        for _ in range(2)
    )
    batch, its_batch = (steps.batch_for(subject, alone, 0).requires_grad_() for _ in range(2))
    due = alone(its_batch)
    steps.loss_of(subject, due, 0).backward()
    require_a_buffer_of_its_class(subject, layer.weight.detach(), int(style == "row"))
    plan = ColwiseParallel if style == "column" else RowwiseParallel
    parallelize_module(layer, mesh, plan(input_layouts=Replicate(), output_layouts=Replicate()))
    with torch.no_grad():
        steps.expect_class_kept(subject, layer.weight.to_local(), "the local weight")
    output = layer(batch)
    steps.loss_of(subject, output, 0).backward()
    steps.expect_same(subject, output, due, "the output", cause)
    steps.expect_same(subject, batch.grad, its_batch.grad, "the gradient of its input", cause)
    if subject.trains:
        steps.expect_same(
            subject, layer.weight.grad.full_tensor(), alone.weight.grad, "its gradient", cause
        )
