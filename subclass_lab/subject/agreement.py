"""Keep the ranks of a distributed subject in step, even if they read different values.

What the lab does next depends on what it read, and a rank that goes on alone waits for ever.
"""

import zlib
from typing import TypeVar

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch, distributed
from subclass_lab.cell.ledger import current_ledger

T = TypeVar("T", Tensor, float)


@InScripts.LEFT_OUT
def as_on_rank_0(value: T) -> T:
    """A difference is noted in the ledger, so that a cell which rank 0 passes still fails."""
    with dispatch.without_modes():
        here = value.cpu() if isinstance(value, Tensor) else value
        first, *others = distributed.on_each_rank(here, _digest(here))
    if not others:
        return value
    if (ledger := current_ledger()) and not ledger.read_apart:
        ledger.read_apart = first, others, ledger.program
    return first.to(value.device) if isinstance(value, Tensor) else first


def _digest(value: Tensor | float) -> int:
    if not isinstance(value, Tensor):
        return zlib.crc32(repr(value).encode())
    memory = torch.empty(value.numel(), dtype=value.dtype).copy_(value.reshape(-1))
    return zlib.crc32(memory.view(torch.uint8).numpy().tobytes(), sum(value.shape))
