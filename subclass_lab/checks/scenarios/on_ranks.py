"""DDP, FSDP2, tensor parallelism and distributed checkpoints."""

import inspect
import pickle
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from subclass_lab._script_forms import InScripts
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import NotRun, Refused, Skip, expect, expect_none
from subclass_lab.cell.thrown import Thrown
from subclass_lab.checks.distributed import checkpoints, dtensor, fsdp, steps
from subclass_lab.checks.distributed.steps import PATIENCE, mesh_of
from subclass_lab.checks.scenarios import storing
from subclass_lab.checks.scenarios.declaring import scenario
from subclass_lab.checks.scenarios.learning import require_training
from subclass_lab.subject import toy_model
from subclass_lab.subject.acceptance import (
    allowed,
    allowed_drift,
    distance,
    expect_near,
    expect_same_progress,
    twin_of_model,
)
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.toy_model import (
    USUAL,
    batch_of,
    layers_in,
    loss_of,
    model_of,
    output_of,
    sgd_rate,
    trainable,
    weight_of,
)
from subclass_lab.vocabulary.causes import GATHER_HOOKS, Fault

_ON_TWO: Any = {"patience": PATIENCE, "ranks": 2}
_ROUNDS_AT_RANDOM = "its factory rounds at random, so seed every rank alike before you build it"
_FSDP_RANKS = {USUAL: 2, "uneven": 3, "mixed_precision": 2, "foreach": 2}


def _stepped(subject: Subject, model: Any, ranks: Any, foreach: bool = False) -> list[Any]:
    """The output before two steps on the batches of these ranks, and after them."""
    seed_torch(1000 + dist.get_rank())
    batch = batch_of(subject, USUAL, 0)
    optimizer = torch.optim.SGD(trainable(model), sgd_rate(subject), foreach=foreach)
    before = output_of(subject, model, batch)
    for _ in range(2):
        optimizer.zero_grad()
        for rank in ranks:
            (loss_of(subject, model(batch_of(subject, USUAL, rank)), rank) / len(ranks)).backward()
        optimizer.step()
    return [before, output_of(subject, model, batch)]


def _in_one_process(subject: Subject) -> list[Any]:
    return _stepped(subject, twin_of_model(subject, USUAL, 0), range(dist.get_world_size()))


@InScripts.SETTLED
def _require_building_apart(subject: Subject) -> None:
    subject.require_a_factory()
    if "init_sync" not in inspect.signature(DistributedDataParallel).parameters:
        raise NotRun("this torch's DDP has no init_sync")


def _starts_apart(subject: Subject, output: Any) -> bool:
    outputs = [output.clone() for _ in range(dist.get_world_size())]
    dist.all_gather(outputs, output.contiguous())
    return distance(outputs[1], outputs[0]) > allowed_drift(subject)


def _built_with_a_seed_of_its_own(subject: Subject) -> Any:
    """From the same values on every rank, as from one checkpoint."""
    model = toy_model.unconverted_model(subject, USUAL, 0)
    seed_torch(1000 + dist.get_rank())
    for layer in () if subject.info.convert else layers_in(model).values():
        dense = subject.plain(toy_model.factory_shape(subject)).to(subject.recipe.dtype)
        layer.weight = toy_model.as_parameter(subject.recipe.factory(dense))
    return toy_model.ready_to_run(subject, USUAL, model)


@scenario("distributed", "apart", "unsynced", relies_on=steps.TRAINING, **_ON_TWO)
def ddp_scenario(subject: Subject, variant: str) -> None:
    """Under DDP, a model trains as in one process, and its replicas stay equal.

    Why: replicas that drift give each rank another model, and no error says so.
    Fix: let DDP flatten, join and copy back the weights, and take a step in one way on every rank.
    """
    toy_model.require_a_model(subject, variant)
    rank = dist.get_rank()
    if variant == "unsynced":
        _require_building_apart(subject)
        model = DistributedDataParallel(_built_with_a_seed_of_its_own(subject), init_sync=False)
    else:
        model = DistributedDataParallel(model_of(subject, variant, rank * (variant == "apart")))
    got = _stepped(subject, model, [rank])
    of_rank_0 = got[1].clone()
    dist.broadcast(of_rank_0, 0)
    if variant != "unsynced":
        expect_same_progress(got, _in_one_process(subject), allowed(subject, variant, 1))
    elif _starts_apart(subject, got[0]):
        raise Refused.because(_ROUNDS_AT_RANDOM)
    expect_near(got[1], of_rank_0, allowed_drift(subject), "against rank 0's replica, the output")
    storing.expect_class_kept(subject, model, "under DDP")


def _sharded(subject: Subject, seed: int, dtype: Any = None) -> Any:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = torch.nn.Sequential(model_of(subject, USUAL, seed)), mesh_of(subject)
    for module in (model[0], model):  # each block, and then the root
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def _expect_shards_keep_the_class(subject: Subject, model: Any) -> None:
    """A packed weight's shards are its bytes, and its module may keep what unpacks them."""
    for layer in () if subject.misreports else layers_in(model).values():
        with torch.no_grad():
            held = [getattr(x, "to_local", lambda x=x: x)() for x in layer.parameters()]
        is_kept = any(isinstance(x, subject.cls) for x in (*held, weight_of(subject, layer)))
        expect(is_kept, "its shards are plain tensors of its values", Fault.SHARDS_ARE_PLAIN)


@InScripts.SETTLED
def _require_uneven_rows(subject: Subject) -> None:
    if not toy_model.weight_shape(subject, USUAL)[0] % _FSDP_RANKS["uneven"]:
        raise Skip("its rows can be shared out evenly")


@scenario(
    "distributed",
    *list(_FSDP_RANKS)[1:],
    patience=PATIENCE,
    ranks=_FSDP_RANKS,
    relies_on=fsdp.SHARDING + steps.TRAINING,
    methods=tuple(GATHER_HOOKS),
)
def fsdp2_scenario(subject: Subject, variant: str) -> None:
    """Under ``fully_shard``, a model trains as in one process, and its shards keep the class.

    Why: each forward pass gathers the shards again, and the optimizer writes to views of them.
    Fix: keep the type and the memory in ``chunk``, ``narrow`` and ``view``, or write the hooks.
    """
    toy_model.require_a_model(subject, variant)
    fsdp.require_gathering(subject)
    if variant == "foreach":
        require_training(subject, variant)
    if variant == "uneven":
        _require_uneven_rows(subject)
    model = _sharded(subject, 0, torch.bfloat16 if variant == "mixed_precision" else None)
    _expect_shards_keep_the_class(subject, model)
    if variant == "uneven":
        for weight in model.parameters():
            with torch.no_grad():
                fsdp.require_equal_parts(weight, model[0])
    got = _stepped(subject, model, [dist.get_rank()], variant == "foreach")
    if variant == "mixed_precision":
        expect_same_progress(got, _in_one_process(subject), allowed(subject, variant, 1, 16))
    else:
        expect_same_progress(got, _in_one_process(subject), allowed(subject, variant, 1))


@scenario("distributed", relies_on=(*dtensor.SPLITTING, "F.linear(p, x)"), **_ON_TWO)
def tensor_parallel_scenario(subject: Subject) -> None:
    """With one layer split by rows and one by columns, a model computes and trains as a whole one.

    Why: a scale that does not follow a split along its axis scales the wrong numbers.
    Fix: split scales along with the data, in either dimension, or raise.
    """
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    toy_model.require_a_model(subject, USUAL)
    model, twin = model_of(subject, USUAL, 0), twin_of_model(subject, USUAL, 0)
    layouts: Any = {"input_layouts": Replicate(), "output_layouts": Replicate()}
    plans = ColwiseParallel(**layouts), RowwiseParallel(**layouts)
    for dim, layer in enumerate(layers_in(model).values()):
        dtensor.require_a_buffer_of_its_class(subject, weight_of(subject, layer).detach(), dim)
        parallelize_module(layer, mesh_of(subject), plans[dim])
    _expect_shards_keep_the_class(subject, model)
    most, batch = allowed(subject, USUAL, 1), batch_of(subject, USUAL, 0)
    if toy_model.weights_train(subject, USUAL):
        expect_same_progress(_stepped(subject, model, [0]), _stepped(subject, twin, [0]), most)
    else:
        due = output_of(subject, twin, batch)
        expect_near(output_of(subject, model, batch), due, most, "the output")


def _state_of(model: Any) -> Any:
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    try:
        return get_model_state_dict(model)
    except AttributeError as error:  # it follows each key of the state dict as a path
        expect_none(Thrown.of(error), "get_model_state_dict cannot follow a key of its state dict")
        raise


@scenario("distributed", "no_allowlist", "sharded", relies_on=checkpoints.LOADING, **_ON_TWO)
def dcp_scenario(subject: Subject, variant: str) -> None:
    """A model that loads another's distributed checkpoint gives that model's output.

    Why: it loads in place, through ``get_model_state_dict`` and ``narrow`` views.
    Fix: let each key of the state dict be a path of attributes, and let ``copy_`` land.
    """
    from torch.distributed.checkpoint.state_dict import set_model_state_dict
    from torch.distributed.checkpoint.state_dict_loader import load
    from torch.distributed.checkpoint.state_dict_saver import save

    toy_model.require_a_model(subject, variant)
    whole = model_of(subject, variant, 0).state_dict()
    if variant == "sharded":
        fsdp.require_gathering(subject)
        source, model = _sharded(subject, 0), _sharded(subject, 1)
    else:
        source, model = storing.used_model(subject, 0), storing.used_model(subject, 1)
    state, folder = _state_of(model), [""]
    with tempfile.TemporaryDirectory() as folder[0]:
        dist.broadcast_object_list(folder)
        checkpoints.unwrapped(save, _state_of(source), checkpoint_id=folder[0])
        if variant == "no_allowlist":
            try:
                checkpoints.unwrapped(load, state, checkpoint_id=folder[0])
            except pickle.UnpicklingError as error:
                raise storing.for_want_of_an_allowlist(whole) from error
        else:
            with storing.allowing(storing.unlisted_in(whole)):
                checkpoints.unwrapped(load, state, checkpoint_id=folder[0])
    set_model_state_dict(model, state)
    batch = batch_of(subject, variant, 0)
    got, due = output_of(subject, model, batch), output_of(subject, source, batch)
    expect_near(got, due, allowed_drift(subject), "after loading, the output")
