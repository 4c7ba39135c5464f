"""Live instances in the place of a factory."""

import contextlib
import math
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab.cell.signals import Skip
from subclass_lab.subject.live_modules import weight_behind
from subclass_lab.subject.replicas import replica

NEEDS_A_FACTORY = "it needs a factory: a live instance has one shape and dtype; give a from_dense"
VARIANT_SEED = 7919
# Half the widest step, over the largest value: of int8, and of fp4, the coarsest format of 4 bits.
_ERROR_OF_BYTES, _ERROR_OF_LESS = 1 / 254, 1 / 6


@dataclass(frozen=True, eq=False)
class Specimen:
    """Copies of some instances of one kind and shape. Its two factories are as in an info.

    Attributes:
        origin: where they were found, in words.
        is_frozen: they are weights of a module, and none of their kind needs a gradient.
        siblings: by name, an instance of each other kind of their class that has their shape.
        is_a_weight: they are parameters of a module.
        layer: a copy of the first one's linear layer, unless that is a stock one.
        config: the pickled config of their model's quantizer. Loading it imports transformers.
    """

    name: str
    samples: tuple[Tensor, ...]
    origin: str = ""
    is_frozen: bool = False
    siblings: tuple[tuple[str, Tensor], ...] = ()
    is_a_weight: bool = False
    layer: torch.nn.Module | None = None
    config: bytes | None = None
    model_dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(n if type(n) is int else 1 for n in self.samples[0].shape)  # it may be ragged

    @property
    def options(self) -> dict[str, list[str | None]]:
        return {"like": [None, *dict(self.siblings)]} if self.siblings else {}

    def from_dense(self, dense: Tensor, like: str | None = None) -> Tensor:
        """A copy, with these values written into it."""
        is_alike = (tuple(dense.shape), dense.dtype) == (self.shape, self.samples[0].dtype)
        is_usual = type(dense) is Tensor and dense.is_contiguous() and not dense.is_meta
        if not (is_alike and is_usual) or dense.requires_grad or dense.is_conj():
            raise Skip(NEEDS_A_FACTORY)
        instance = self._copy(0, dense.device, like)
        with torch.no_grad():
            instance.copy_(dense)
        return instance

    def create_fn(self, shape: tuple[int, ...], like: str | None = None) -> Tensor:
        """A copy as it is. The seeds of successive variants pick successive samples."""
        if tuple(shape) != self.shape:
            raise Skip(NEEDS_A_FACTORY)
        index = torch.initial_seed() // VARIANT_SEED % len(self.samples)
        return self._copy(index, torch.get_default_device(), like)

    def new_layer(self) -> Any:
        return replica(self.layer)

    @property
    def is_packed(self) -> bool:
        """Whether it reports fewer elements than its layer multiplies by, or no floats."""
        layer: Any = self.layer
        if layer is None:
            return False
        is_whole = math.prod(self.shape) == layer.in_features * layer.out_features
        return not (is_whole and self.samples[0].is_floating_point())

    def to_dense(self, instance: Tensor) -> Tensor:
        """Through its layer, which alone knows how a packed weight is decoded."""
        layer = self.new_layer()
        layer.bias = None
        vars(layer)["weight"] = replica(instance)
        return weight_behind(layer, self.model_dtype, instance.device)

    def quantization_config(self) -> Any:
        return pickle.loads(self.config or b"")

    def _copy(self, index: int, device: torch.device, like: str | None) -> Tensor:
        instance = replica(self.samples[index] if like is None else dict(self.siblings)[like])
        return instance if instance.device.type == device.type else instance.to(device)


def error_of_its_bytes(instance: Tensor, elements: int) -> float:
    return _ERROR_OF_LESS if instance.nbytes < elements else _ERROR_OF_BYTES


def error_of_its_codes(instance: Tensor) -> float:
    """What rounding to expect of a format that cannot be tried out, from its bits per element."""
    with contextlib.suppress(ValueError, ZeroDivisionError):  # it holds nothing
        parts = [part for path, part in snapshot.tensors_with_memory(instance).items() if path]
        codes = max(parts, key=lambda part: part.nbytes)
        bits = 8 * codes.nbytes / instance.numel()
        if instance.is_floating_point() and codes.dtype not in (torch.int64, torch.bool):
            if not codes.is_floating_point() and codes.itemsize <= 4:
                return _ERROR_OF_LESS if bits < 8 else _ERROR_OF_BYTES
            if codes.itemsize == 1:
                return _ERROR_OF_LESS if bits < 8 else torch.finfo(codes.dtype).eps / 2
    return 0.0
