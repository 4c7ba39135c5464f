"""``DistributedDataParallel``."""

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from subclass_lab.checks.distributed import steps
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_writes
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import check

_SYNCING = ("x.detach().view(-1)", "torch.cat([x.view(-1), y.view(-1)])", "x.detach().copy_(p)")


@check(level="optional", patience=steps.PATIENCE, ranks=2, relies_on=_SYNCING)
def ddp_syncs_at_the_start(subject: Subject) -> None:
    """DDP gives every rank the weights of rank 0.

    Why: ranks that start apart stay apart, since only gradients are shared afterwards.
    Fix: let `copy_` into a detached weight land, and encode a value in one way on every rank.
    """
    require_writes(subject)
    shape = steps.weight_shape(subject, None, may_be_packed=True)
    x = subject.make_variant(shape, dist.get_rank())
    layer = steps.linear_layer(subject, x, subject.trains)
    cause = steps.collective_cause(subject)
    DistributedDataParallel(layer)
    steps.expect_same(
        subject, layer.weight, subject.make_variant(shape, 0), "the weight, against rank 0's", cause
    )


@check(level="optional", patience=steps.PATIENCE, ranks=2, relies_on=_SYNCING)
def ddp_leaves_frozen_weights(subject: Subject) -> None:
    """Frozen weights that are equal on every rank keep their values under DDP.

    Why: a weight that is encoded again on some ranks makes each replica another model.
    Fix: let a decoded value encode to the same again.
    """
    shape = steps.weight_shape(subject, None, may_be_packed=True)
    weights = [subject.make_variant(shape, n) for n in range(2)]
    values = [subject.read(x) for x in weights]
    model = nn.Sequential(*(steps.linear_layer(subject, x, False) for x in weights))
    DistributedDataParallel(model)
    for layer, value in zip(model, values, strict=True):
        steps.expect_exactly(subject, layer.weight, value, "a frozen weight", Fault.ENCODES_AGAIN)


@check(level="optional", patience=steps.PATIENCE, ranks=2, relies_on=_SYNCING + steps.TRAINING)
def ddp_keeps_replicas_equal(subject: Subject) -> None:
    """Steps under DDP leave the replicas equal, and where one process with all batches gets to.

    Why: replicas that drift give each rank another model, and no error says so.
    Fix: let the averaged gradient land in `.grad`, and take a step in one way on every rank.
    """
    shape = steps.weight_shape(subject, None, may_be_packed=True)
    layer, alone = (
        steps.linear_layer(subject, subject.make_variant(shape, 0), subject.trains)
        for _ in range(2)
    )
    steps.step_alone(subject, alone)
    steps.step_alone(subject, alone)
    model, batch = DistributedDataParallel(layer), steps.batch_for(subject, layer, dist.get_rank())
    lost, apart = steps.collective_cause(subject), steps.cause_if_apart(subject, layer.weight)
    steps.step_together(subject, model, model(batch))
    steps.step_together(subject, model, model(batch))
    steps.expect_same(subject, layer.weight, alone.weight, "the weight, against one process", lost)
    steps.expect_same(subject, layer.bias, alone.bias, "the bias, against one process", lost)
    cause = lost or steps.cause_of_drift(subject) or apart
    steps.expect_equal_replicas(subject, layer.weight, "the weight after two steps", cause)
