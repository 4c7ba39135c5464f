"""Joining a process group, and the private side of ``torch.distributed``."""

import contextlib
import importlib
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from subclass_lab.vocabulary.areas import BACKENDS, LOOPBACKS, SIMULATED

_SLOW_IMPORTS = ("fsdp", "tensor", "tensor.parallel", "checkpoint", "_functional_collectives")


def most_ranks(device: str) -> tuple[float, str]:
    """How many ranks can run on this kind of device, and why no more can."""
    if not dist.is_available():
        return 0, "this torch was built without torch.distributed"
    if device in ("cpu", SIMULATED):
        return (float("inf"), "") if dist.is_gloo_available() else (0, "this torch has no gloo")
    if device == "cuda" and dist.is_nccl_available():
        return torch.cuda.device_count(), "it needs a GPU for each rank"
    return 0, f"this torch has no backend for ranks on {device}"


def fsdp_can_gather(device: str) -> bool:
    """It records events on a stream, which that of the CPU could not do in torch 2.6."""
    return device != "cpu" or hasattr(torch.cpu.Stream, "record_event")


def preload() -> None:
    for name in _SLOW_IMPORTS * dist.is_available():
        importlib.import_module(f"torch.distributed.{name}")


def is_in_a_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def meeting_nobody() -> contextlib.AbstractContextManager[Any]:
    """A group that is started inside is one of its own, which takes no port or file."""
    if not dist.is_available():
        return contextlib.nullcontext()
    from unittest import mock  # slow to import

    alone = [(dist.HashStore(), 0, 1)]  # type: ignore[attr-defined]
    return mock.patch.object(dist.distributed_c10d, "rendezvous", lambda *_, **__: iter(alone))


def join(rank: int, size: int, store: str, device: torch.device) -> torch.device:
    """In place of any group that the subject has started. Returns this rank's own device."""
    if dist.is_initialized():
        dist.destroy_process_group()
    if loopback := LOOPBACKS.get(sys.platform):
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank))
    meeting = dist.FileStore(store, size)  # type: ignore[attr-defined]
    dist.init_process_group(BACKENDS[device.type], store=meeting, rank=rank, world_size=size)
    return device


def collectives_begun() -> int:
    """On this rank, in the default group. Another thread may ask."""
    try:
        return dist.group.WORLD._get_sequence_number_for_group()  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):  # the group is gone, or its backend does not count
        return 0


def all_get_to(place: str, seconds: float = 5) -> bool:
    """Whether every rank calls this soon. It is no collective, so it can wait beside one."""
    store, deadline = dist.distributed_c10d._get_default_store(), time.monotonic() + seconds
    arrived = store.add(place, 1)
    while arrived < dist.get_world_size() and time.monotonic() < deadline:
        time.sleep(0.001)
        arrived = store.add(place, 0)
    return arrived >= dist.get_world_size()


def on_each_rank(value: Any, digest: int) -> list[Any]:
    """Every rank's value, or only this one's if their digests are equal, which is cheaper."""
    extremes = torch.tensor([digest, -digest], device="cpu")
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    if not extremes.sum():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def belongs_to_ranks(part: object) -> bool:
    """Whether it is a mesh or a process group."""
    mesh = getattr(sys.modules.get("torch.distributed.device_mesh"), "DeviceMesh", ())
    return dist.is_available() and isinstance(part, (mesh, dist.ProcessGroup))


def functional(name: str, tensor: Tensor, *args: Any) -> Tensor:
    """A collective that returns its result, as DTensor and compiled code use them."""
    from torch.distributed import _functional_collectives

    return arrived(getattr(_functional_collectives, name)(tensor, *args, dist.group.WORLD))


def arrived(value: Any) -> Any:
    """The result of a functional collective is a subclass of torch's, until it is waited for."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return value.wait() if module and isinstance(value, module.AsyncCollectiveTensor) else value
