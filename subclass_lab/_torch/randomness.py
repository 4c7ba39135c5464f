"""The default generators of the CPU and of each accelerator in use, treated as one."""

import contextlib
from collections.abc import Iterator

import torch

from subclass_lab._script_forms import script_form_of
from subclass_lab._torch import accelerators, own_stream, shell


def seed_torch(seed: int) -> None:
    """``torch.manual_seed`` formats the stack for each kind of device that is not in use."""
    if own := own_stream.current():
        own.seed, own.generators = seed, {}
        return
    torch.default_generator.manual_seed(seed)
    for module in accelerators.in_use():
        module.manual_seed(seed)


@script_form_of(seed_torch)
def _manual_seed(seed: int) -> None:
    torch.manual_seed(seed)


def state() -> list[bytes]:
    """Equal before and after whatever draws nothing."""
    states = (module.get_rng_state() for module in (torch, *accelerators.in_use()))
    return [bytes(shell.storage_bytes(shell.storage_of(one))) for one in states]


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """For a process of the lab's own. Beside a user's threads, enter an ``OwnStream`` first."""
    modules = () if own_stream.current() else (torch, *accelerators.in_use())
    kept = [(module, module.get_rng_state()) for module in modules]
    try:
        yield
    finally:
        for module, one in kept:
            module.set_rng_state(one)
