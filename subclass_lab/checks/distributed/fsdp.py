"""``fully_shard``, with and without the all-gather hooks."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import distributed
from subclass_lab.cell.signals import NotRun, Skip, Violation, expect, expect_none, refusable
from subclass_lab.cell.thrown import Thrown
from subclass_lab.checks.distributed import steps
from subclass_lab.checks.distributed.steps import PATIENCE, RANKS, SHARDS
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import GATHER_HOOKS, Fault
from subclass_lab.vocabulary.checks import check

SHARDING = (
    "x.chunk(2)",
    "z = x.new_zeros(x.shape); z.narrow(0, 0, 1).copy_(x[:1])",
    "x.view(-1)",
    "p.copy_(x)",
)
_OPTIONS: Any = {"params": (SHARDS,), "level": "optional", "patience": PATIENCE, "ranks": RANKS}
_HOOKS = tuple(GATHER_HOOKS)
_RELEASES = "fsdp_should_release_all_gather_outputs_after_post_all_gather"


def _sharded(subject: Subject, shape: tuple[int, ...], trains: bool, dtype: Any = None) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layer = steps.linear_layer(subject, subject.make_variant(shape, 0), trains)
    mesh, policy = steps.mesh_of(subject), MixedPrecisionPolicy(dtype)
    fully_shard(layer, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    return layer


def _weights_seen(layer: Any) -> list[Any]:
    """Each forward pass adds the weight that it is given."""
    seen: list[Any] = []
    layer.register_forward_pre_hook(lambda module, _: seen.append(module.weight))
    return seen


@InScripts.SETTLED
def _labels(subject: Subject) -> dict[str, str]:
    held = vars(subject.make())
    return {n: held[n] for n in steps.attributes_of_a_part(subject) if type(held[n]) is str}


@InScripts.SETTLED
def require_gathering(subject: Subject) -> None:
    if not distributed.fsdp_can_gather(subject.device.type):
        raise NotRun("this torch's FSDP2 cannot gather on the CPU")


@InScripts.SETTLED
def _require_hooks(subject: Subject) -> None:
    require_gathering(subject)
    if not hasattr(subject.cls, _HOOKS[0]):
        raise Skip("it has no all-gather hooks")


def _shard_of(layer: Any) -> Any:
    with torch.no_grad():
        return layer.weight.to_local()


def require_equal_parts(weight: Any, layer: Any) -> None:
    """Torch notices a short part on the short rank at best, and the others then wait or crash."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if hook := getattr(weight.to_local(), "fsdp_pre_all_gather", None):
        arguments = weight.device_mesh, weight.shape, weight.stride(), layer, MixedPrecisionPolicy()
        parts, _ = hook(*arguments[: len(inspect.signature(hook).parameters)])
        sent: list[Any] = [None] * dist.get_world_size()
        # From torch 2.16, a part may be an AllGatherInput, which holds its tensor.
        tensors = [part if isinstance(part, Tensor) else part.tensor for part in parts]
        dist.all_gather_object(sent, [tuple(tensor.shape) for tensor in tensors])
        if sent != sent[:1] * len(sent):
            raise Violation(
                f"by rank, fsdp_pre_all_gather sends parts of the shapes {sent}", Fault.SHORT_PARTS
            )


def _forward(subject: Subject, layer: Any, batch: Any) -> Any:
    try:
        with torch.no_grad():
            require_equal_parts(layer.weight, layer)
        return layer(batch)
    except Exception as error:
        expect_none(_about_the_hooks(subject, error), "gathering through its hooks raises")
        raise


def _about_the_hooks(subject: Subject, error: Exception) -> Thrown | None:
    """Hooks promise FSDP2 support, so torch's error in or about them is no refusal."""
    thrown = Thrown.of(error)
    is_inside = any(frame.function in _HOOKS for frame in thrown.stack)
    is_torchs = is_inside and not thrown.is_stated
    is_torchs |= thrown.stack[0].file.endswith("_fsdp_param.py")
    has_hooks = any(hasattr(subject.cls, name) for name in _HOOKS)
    return thrown if has_hooks and is_torchs and not thrown.is_declined else None


@check(relies_on=SHARDING, **_OPTIONS)
def fsdp_keeps_the_class(subject: Subject, shards: str) -> None:
    """After ``fully_shard``, each rank holds its own rows as an instance, with its metadata.

    Why: a quantized weight that turns into floats takes four times the memory, and saves as floats.
    Fix: keep the type in ``chunk``, ``new_zeros``, ``narrow`` and ``view``, and let a write through
    ``narrow`` land.
    """
    shape = steps.weight_shape(subject, shards)
    shard = _shard_of(_sharded(subject, shape, subject.trains))
    steps.expect_class_kept(subject, shard, "the shard")
    due = steps.own_rows(subject.read(subject.make_variant(shape, 0)))
    if len(due):
        steps.expect_same(subject, shard, due, "the shard")


@check(relies_on=SHARDING + steps.TRAINING[:1], methods=_HOOKS, **_OPTIONS)
def fsdp_gathers_the_weight(subject: Subject, shards: str) -> None:
    """Each forward pass of a frozen, sharded layer has the whole weight, and reshards it after.

    Why: the second gather fills memory that was freed, and a short shard shifts every later row.
    Fix: let a shard be flattened with ``view`` and copied into a plain tensor.
    """
    from torch.distributed.tensor import DTensor

    require_gathering(subject)
    shape = steps.weight_shape(subject, shards)
    alone = steps.linear_layer(subject, subject.make_variant(shape, 0), False)
    batch = steps.batch_for(subject, alone, dist.get_rank())
    due, layer = alone(batch), _sharded(subject, shape, False)
    seen, cause = _weights_seen(layer), steps.collective_cause(subject)
    for number in (1, 2):
        steps.expect_same(
            subject, _forward(subject, layer, batch), due, f"the output of call {number}", cause
        )
        expect(isinstance(layer.weight, DTensor), f"after call {number}, the weight is not sharded")
    for name, label in _labels(subject).items():
        got = getattr(seen[0], name, None) if type(seen[0]) is subject.cls else label
        expect(got == label, f"the gathered weight has {name}={got!r}, not {label!r}")


@check(level="advisory", patience=PATIENCE, ranks=2, methods=_HOOKS)
def fsdp_hooks_cast(subject: Subject) -> None:
    """Under mixed precision, the all-gather hooks give a weight of the policy's ``param_dtype``.

    Why: FSDP2 casts the inputs, and leaves the cast of such a weight to its hooks.
    Fix: cast to ``mp_policy.param_dtype`` in ``fsdp_pre_all_gather``, or to ``param_dtype`` after.
    """
    _require_hooks(subject)
    dtype = torch.float32 if subject.dtype is torch.bfloat16 else torch.bfloat16
    with refusable():
        layer = _sharded(subject, steps.weight_shape(subject, "even"), False, dtype)
        layer.unshard()
    got = layer.weight.dtype
    expect(got is dtype, f"with param_dtype={dtype}, the weight is {got}", Fault.GATHERED_DTYPE)


@check(level="advisory", patience=PATIENCE, ranks=2, methods=_HOOKS[1:])
def fsdp_hooks_free_the_weight(subject: Subject) -> None:
    """Resharding frees the memory of the weight that the all-gather hooks built.

    Why: otherwise every rank holds the whole model, and sharding saves nothing.
    Fix: return each tensor that ``fsdp_post_all_gather`` makes as the second part of its result.
    """
    _require_hooks(subject)
    with refusable():
        layer = _sharded(subject, steps.weight_shape(subject, "even"), False)
        layer.unshard()
        weight = layer.weight
        layer.reshard()
    parts = [part for part in (weight, *vars(weight).values()) if type(part) in (Tensor, Parameter)]
    large = [part for part in parts if 2 * part.numel() >= weight.numel()]
    held = sum(part.untyped_storage().nbytes() for part in large)
    expect(not held, f"after resharding, it still holds {held} bytes", Fault.GATHERED_IS_KEPT)


@InScripts.SETTLED
def _require_an_early_release(subject: Subject) -> None:
    require_gathering(subject)
    if not hasattr(subject.cls, _RELEASES):
        raise Skip("it does not ask FSDP2 to release the gathered parts early")


def _storages_of(weight: Any) -> list[Any]:
    """Its own, and those of the tensors inside it at any depth."""
    storages, pending, seen = [], [weight], set()
    while pending:
        if isinstance(part := pending.pop(), Tensor) and id(part) not in seen:
            seen.add(id(part))
            storages.append(part.untyped_storage())
            names = part.__tensor_flatten__()[0] if hasattr(part, "__tensor_flatten__") else ()
            pending += [*vars(part).values(), *(getattr(part, name) for name in names)]
    return storages


@check(level="optional", patience=PATIENCE, ranks=2, methods=(_RELEASES,))
def fsdp_hooks_release_only_what_is_spare(subject: Subject) -> None:
    """A class that lets FSDP2 release the gathered parts early builds its weight apart from them.

    Why: torch 2.16 frees them as soon as the hook returns, and the layer then reads freed memory.
    Fix: return ``True`` from ``fsdp_should_release_all_gather_outputs_after_post_all_gather`` only
    if ``fsdp_post_all_gather`` copies every part, also into ``out``. Otherwise return ``False``.
    """
    from unittest import mock

    _require_an_early_release(subject)
    if not hasattr(subject.cls, _HOOKS[1]):
        message = "it asks for an early release but has no all-gather hooks, which FSDP2 refuses"
        raise Violation(message, Fault.GATHER_HOOKS)
    shape = steps.weight_shape(subject, "even")
    answer = getattr(subject.make_variant(shape, 0), _RELEASES)()
    if type(answer) is not bool:
        message = f"asked whether to release the parts, it answers {answer!r}, which is no bool"
        raise Violation(message, Fault.GATHER_HOOKS)
    layer, hook = _sharded(subject, shape, False), getattr(subject.cls, _HOOKS[1])
    gathered: list[Any] = []

    def noting(shard: Any, parts: Any, *args: Any, **kwargs: Any) -> Any:
        gathered.extend(part.untyped_storage() for part in parts)
        return hook(shard, parts, *args, **kwargs)

    for number in (1, 2):
        with mock.patch.object(subject.cls, _HOOKS[1], noting), refusable():
            layer.unshard()
        is_shared = any(own is one for own in _storages_of(layer.weight) for one in gathered)
        message = f"after gather {number}, the weight lies in a part that it lets FSDP2 free"
        expect(not (answer and is_shared), message, Fault.RELEASED_TOO_EARLY)
        layer.reshard()


@check(relies_on=SHARDING + steps.TRAINING, methods=_HOOKS, **_OPTIONS)
def fsdp_trains(subject: Subject, shards: str) -> None:
    """Steps under FSDP2 give the weights and the gradients that one process gets.

    Why: the optimizer writes to one view of a shard, and the next gather reads another.
    Fix: let views of a shard share its memory, and let a step land in it.
    """
    require_gathering(subject)
    shape, rank = steps.weight_shape(subject, shards), dist.get_rank()
    alone = steps.linear_layer(subject, subject.make_variant(shape, 0), subject.trains)
    batches = [steps.batch_for(subject, alone, rank).requires_grad_() for _ in range(2)]
    steps.step_alone(subject, alone)
    due = alone(batches[0])
    steps.loss_of(subject, due, rank).backward()
    layer, cause = _sharded(subject, shape, subject.trains), steps.collective_cause(subject)
    steps.step_together(subject, layer, _forward(subject, layer, batches[1].detach()))
    output = _forward(subject, layer, batches[1])
    steps.loss_of(subject, output, rank).backward()
    steps.expect_same(subject, output, due, "the output after a step, against one process", cause)
    steps.expect_same(subject, batches[1].grad, batches[0].grad, "the gradient of its input", cause)
