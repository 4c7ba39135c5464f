"""The way in which serving engines load weights."""

from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Skip
from subclass_lab.checks.scenarios.declaring import scenario
from subclass_lab.subject import toy_model
from subclass_lab.subject.acceptance import allowed, expect_near
from subclass_lab.subject.instances import Shape, Subject
from subclass_lab.subject.toy_model import (
    USUAL,
    WIDE,
    can_be_made,
)
from subclass_lab.subject.traits import require_a_linear_weight, require_values
from subclass_lab.vocabulary.checks import Param


@InScripts.SETTLED
def _stored_shape(subject: Subject, way: str) -> Shape:
    """The factory's input for a weight in the checkpoint."""
    require_values(subject)
    require_a_linear_weight(subject)
    if subject.info.ranks:
        raise Skip("it has ranks of its own, and so is sharded already")
    subject.make_other()
    shape = WIDE if can_be_made(subject, WIDE) else toy_model.factory_shape(subject)
    if min(shape[0] // 2, shape[-1]) < 2:
        raise Skip("it takes no matrix that is large enough to be shared out")
    if way == "experts" and not can_be_made(subject, (2, *shape)):
        raise Skip("it takes no weight of three dimensions")
    return shape


@InScripts.SETTLED
def _shard_shape(subject: Subject, way: str) -> Shape | None:
    """None if the factory takes no such shape."""
    rows, columns = _stored_shape(subject, way)
    shape = (rows // 2, columns) if way == "rows" else (rows, columns // 2)
    return shape if can_be_made(subject, shape) else None


def _weight_in_the_file(subject: Subject, way: str, number: int) -> Any:
    """They differ in size, as a model's weights do, so that one cannot have another's scale."""
    if subject.info.from_dense and subject.is_lossy and not subject.is_live:
        dense = subject.plain(_stored_shape(subject, way), number) * number
        return subject.recipe.factory(dense.to(subject.recipe.dtype)).requires_grad_(False)
    return subject.make_variant(_stored_shape(subject, way), number)


def _load_a_shard(subject: Subject, way: str) -> tuple[Any, Any]:
    dim, stored = int(way == "columns"), _weight_in_the_file(subject, way, 2)
    half = subject.read(stored).shape[dim] // 2
    if _shard_shape(subject, way):
        empty = subject.make_variant(_shard_shape(subject, way), 0)  # type: ignore[arg-type]
    else:
        empty = _weight_in_the_file(subject, way, 1).narrow(dim, 0, half)
    parameter = toy_model.as_parameter(empty)
    size = parameter.data.shape[dim]
    parameter.data.copy_(stored.narrow(dim, size, size))
    return parameter, subject.read(stored).narrow(dim, half, half)


def _load_three_into_one(subject: Subject, way: str) -> tuple[Any, Any]:
    parameter = toy_model.as_parameter(subject.make_variant(_stored_shape(subject, way), 0))
    rows, start, due = parameter.shape[0], 0, []
    for number, size in enumerate([rows - rows // 4 * 2, rows // 4, rows // 4], 1):
        stored = _weight_in_the_file(subject, way, number)
        parameter.data.narrow(0, start, size).copy_(stored.narrow(0, rows - size, size))
        value = subject.read(stored)
        due.append(value[(rows - size) * len(value) // rows :])
        start += size
    return parameter, torch.cat(due)


def _load_experts(subject: Subject, way: str) -> tuple[Any, Any]:
    parameter = toy_model.as_parameter(subject.make_variant((2, *_stored_shape(subject, way)), 0))
    due = []
    for expert in range(2):
        stored = _weight_in_the_file(subject, way, 1 + 2 * expert)
        parameter.data[expert].copy_(stored)
        due.append(subject.read(stored))
    return parameter, torch.stack(due)


@scenario("module", params=(Param.of("way", "rows", "columns", "fused", "experts"),))
def shard_loading_scenario(subject: Subject, way: str) -> None:
    """A parameter takes its shard of a stored weight through ``narrow`` and ``copy_``.

    That holds along each dimension, for three weights fused into one, and expert by expert.

    Why: vLLM and SGLang load every weight so, and serve noise if a scale does not follow.
    Fix: let ``narrow`` and ``select`` give views of the data and of its scales, or raise.
    """
    if way == "fused":
        parameter, due = _load_three_into_one(subject, way)
    elif way == "experts":
        parameter, due = _load_experts(subject, way)
    else:
        parameter, due = _load_a_shard(subject, way)
    expect_near(subject.read(parameter), due, allowed(subject, USUAL, 2), "the loaded weight")
