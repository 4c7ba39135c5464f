"""Collectives, called on an instance."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from subclass_lab._torch.distributed import functional
from subclass_lab.cell.signals import no_dense_result
from subclass_lab.checks.distributed.steps import (
    PATIENCE,
    expect_same,
    let_rank_0_go_first,
    usual_shape,
)
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_writes
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check


def _broadcast(x: Any, y: Any, p: Any) -> None:
    dist.broadcast(x, src=1)


def _all_reduce(x: Any, y: Any, p: Any) -> None:
    dist.all_reduce(x)


def _all_gather(x: Any, y: Any, p: Any) -> None:
    dist.all_gather([x, y], p[: len(x)])


def _all_gather_into_tensor(x: Any, y: Any, p: Any) -> None:
    dist.all_gather_into_tensor(p, x)


def _reduce_scatter_tensor(x: Any, y: Any, p: Any) -> None:
    dist.reduce_scatter_tensor(x, p)


def _scatter(x: Any, y: Any, p: Any) -> None:
    rank = dist.get_rank()
    dist.scatter(x, list(p.chunk(2)) if rank == 1 else None, src=1)


def _send_and_recv(x: Any, y: Any, p: Any) -> None:
    # A group of its own, since a message that nobody waits for would block later cells.
    rank, group = dist.get_rank(), dist.new_group()
    if rank == 1:
        dist.send(y, dst=0, group=group)
    else:
        dist.recv(x, src=1, group=group)


_IN_PLACE = [_broadcast, _all_reduce, _all_gather, _all_gather_into_tensor]
_IN_PLACE += [_reduce_scatter_tensor, _scatter, _send_and_recv]
IN_PLACE = Param("collective", {function.__name__[1:]: function for function in _IN_PLACE})


@check(params=(IN_PLACE,), level="optional", patience=PATIENCE, ranks=2)
def collectives_land(subject: Subject, collective: Callable[..., None]) -> None:
    """An in-place collective sends an instance's value, and writes into it what arrives.

    Why: a broadcast into a decoded temporary syncs nothing, and every rank trains its own model.
    Fix: run the collective on the memory that holds the value, or wait for it and store its result.
    """
    require_writes(subject)
    shape, rank = usual_shape(subject), dist.get_rank()
    x, y = subject.make_variant(shape, rank), subject.make_variant(shape, 2 + rank)
    p = torch.cat([subject.read(subject.make_variant(shape, n + 2 * rank)) for n in (4, 5)])
    plain = [subject.read(x).contiguous(), subject.read(y).contiguous(), p.clone()]
    try:
        collective(*plain)
    except Exception as error:
        raise no_dense_result(error) from None
    let_rank_0_go_first()
    collective(x, y, p)
    for name, got, due in zip("xyp", (x, y, p), plain, strict=True):
        expect_same(subject, got, due, f"{name} after the collective", Fault.COLLECTIVE_LOST)


FUNCTIONAL = Param(
    "collective",
    {
        "broadcast": ("broadcast", 1),
        "all_reduce": ("all_reduce", "sum"),
        "all_gather": ("all_gather_tensor", 0),
        "reduce_scatter": ("reduce_scatter_tensor", "sum", 0),
    },
)


@check(params=(FUNCTIONAL,), level="optional", patience=PATIENCE, ranks=2)
def functional_collectives(subject: Subject, collective: tuple[Any, ...]) -> None:
    """A functional collective returns what it returns for plain tensors, and leaves its input.

    Why: DTensor and compiled code communicate this way, and the result is filled in later.
    Fix: do not read a collective's result before it has been waited for.
    """
    x = subject.make_variant(usual_shape(subject), dist.get_rank())
    name, *arguments = collective
    before = subject.read(x).contiguous()
    try:
        due = functional(name, before, *arguments)
    except Exception as error:
        raise no_dense_result(error) from None
    let_rank_0_go_first()
    expect_same(subject, functional(name, x, *arguments), due, "its result", Fault.COLLECTIVE_LOST)
    expect_same(subject, x, before, "its input", Fault.COLLECTIVE_LOST)
