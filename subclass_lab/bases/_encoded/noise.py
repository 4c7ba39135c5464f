"""A format that rounds at random must round alike on every rank, or the replicas drift apart."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from subclass_lab._torch import operators
from subclass_lab._torch.own_stream import OwnStream
from subclass_lab.bases._encoded.format import bits_of

# By array and band: the checksum at its latest write, and how many writes in a row have met it.
_stalls = WeakTensorKeyDictionary()


def alike_on_every_rank(owner: Any, band: range | None, before: Tensor) -> Any:
    """The context to encode a write in. Its seed is the old value, which replicas have in common.

    A write that changes nothing would meet the same noise for ever, so those are counted.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (is_distributed and before.is_floating_point() and operators.has_values(before)):
        return contextlib.nullcontext()
    checksum, stalls = int(bits_of(before).sum()), _stalls.setdefault(owner.frame, {})
    latest, count = stalls.get(band, (None, 0))
    stalls[band] = checksum, count + 1 if checksum == latest else 0
    stream = OwnStream()
    stream.seed = hash(stalls[band]) % 2**63
    return stream
