"""What the encoded specimens share."""

import functools

import torch
from torch import Tensor

from subclass_lab.bases import EncodedTensor


class EncodedSpecimen(EncodedTensor):
    """It is exact or frozen, so it needs no residue, and its parts have the value's own dtype."""

    keeps_residue = False

    @classmethod
    def encodes_in(cls, dtype: torch.dtype) -> torch.dtype:
        return dtype

    @functools.cached_property
    def frame(self) -> Tensor:  # type: ignore[override]
        """An instance from a file of format v1 may have none."""
        return torch.empty(0, *self.shape_of_the_parts(), dtype=torch.uint8, device=self.device)

    def shape_of_the_parts(self) -> tuple[int, ...]:
        raise NotImplementedError
