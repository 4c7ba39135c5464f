"""``torch.distributed.checkpoint``."""

import os
import pkgutil
import tempfile
from typing import Any

import torch
import torch.distributed as dist

from subclass_lab.checks.distributed import steps
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_writes
from subclass_lab.vocabulary.checks import Param, check

LOADING = (
    "x.chunk(2)[1].clone()",
    "x.narrow(0, 1, 1).detach().copy_(p[:1])",
    "x.detach().copy_(y)",
)
# How it is held when two ranks save it, and when three load it.
_ROUTES = [("whole", "whole"), ("plain_shards", "whole"), ("shards", "shards"), ("shards", "plain")]
ROUTE = Param("route", {f"{saved}_to_{loaded}": (saved, loaded) for saved, loaded in _ROUTES})


def _held(x: Any, value: Any, how: str, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Shard

    whole = value if "plain" in how else x
    if "shards" not in how:
        return whole
    shards, rank = whole.chunk(mesh.size()), dist.get_rank()
    shard = shards[rank].clone() if rank < len(shards) else whole[:0].clone()
    return DTensor.from_local(shard, mesh, [Shard(0)], shape=value.shape, stride=value.stride())


def _allowing_the_classes_in(x: Any, path: str) -> Any:
    """Each piece is loaded with ``weights_only=True``."""
    torch.save(x, path)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return torch.serialization.safe_globals([pkgutil.resolve_name(name) for name in names])


def unwrapped(function: Any, *args: Any, **options: Any) -> None:
    """Torch gathers the errors of all ranks into one, which is no Exception."""
    from unittest import mock

    from torch.distributed.checkpoint.api import CheckpointException

    try:
        function(*args, **options)
    except CheckpointException as gathered:
        failures = gathered.failures
    else:
        return
    try:  # alone, for an error that still has its traceback; torch 2.6 has no no_dist
        with mock.patch.object(dist, "is_initialized", lambda: False):
            function(*args, checkpoint_id=options["checkpoint_id"])
    except CheckpointException as own:
        failures = own.failures
    raise failures[min(failures)][0]


@check(params=(ROUTE,), level="optional", patience=steps.PATIENCE, ranks=3, relies_on=LOADING)
def checkpoint_loads(subject: Subject, route: tuple[str, str]) -> None:
    """A distributed checkpoint that two ranks saved loads on three, whole or in shards.

    Why: it loads by writing into ``narrow`` views, so a view that is a copy loads nothing.
    Fix: let a write through ``narrow`` land, or raise; and let a shard be pickled.
    """
    from torch.distributed.checkpoint.state_dict_loader import load
    from torch.distributed.checkpoint.state_dict_saver import save
    from torch.distributed.device_mesh import DeviceMesh

    require_writes(subject)
    rank, (saved, loaded) = dist.get_rank(), route
    shape = steps.usual_shape(subject, may_be_packed=route == ("whole", "whole"))
    x, y = subject.make_variant(shape, 0), subject.make_variant(shape, 1)
    due, other = subject.read(x).contiguous(), subject.read(y).contiguous()
    two, three = DeviceMesh(subject.device.type, [0, 1]), steps.mesh_of(subject)
    # On every rank, so that all of them meet a refusal.
    state = {"w": _held(y, other, loaded, three)}
    _held(x, due, saved, three)
    with tempfile.TemporaryDirectory() as own:
        allowing = _allowing_the_classes_in(
            due if "plain" in saved else x, os.path.join(own, "sample.pt")
        )
        folder = [own]
        dist.broadcast_object_list(folder)
        if rank < 2:
            options = {"checkpoint_id": folder[0], "process_group": two.get_group()}
            unwrapped(save, {"w": _held(x, due, saved, two)}, **options)
        dist.barrier()
        with allowing:
            unwrapped(load, state, checkpoint_id=folder[0])
    got = state["w"].to_local() if loaded == "shards" else state["w"]
    rows = steps.own_rows(due) if loaded == "shards" else due
    if len(rows) or len(got):
        steps.expect_same(subject, got, rows, "what was loaded")
