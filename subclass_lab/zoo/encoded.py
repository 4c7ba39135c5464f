"""What the encoded specimens share."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from subclass_lab.bases import EncodedTensor


class _Decode(staticmethod):  # type: ignore[type-arg]
    """On an instance it needs no arguments, and gives the whole array as a new tensor."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self.__func__

        def decode(*args: Any, **parts: Any) -> Tensor:
            if args or parts:
                return self.__func__(*args, **parts)
            whole = torch.empty(instance.whole_shape, device="meta")
            return instance.rebuilt(instance.parts, whole).to_dense()

        return decode


class EncodedSpecimen(EncodedTensor):
    """It is exact or frozen, so it needs no residue, and its parts have the value's own dtype."""

    keeps_residue = False
    part_names: ClassVar[tuple[str, ...]]  # the first has the dtype of the value
    constant_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if isinstance(own := vars(cls).get("decode"), staticmethod):
            cls.decode = _Decode(own.__func__)
        super().__init_subclass__(**kwargs)

    def rebuilt(
        self, parts: Sequence[Tensor] | Mapping[str, Tensor], window: Tensor | None = None
    ) -> Self:
        """An instance on these parts, with the geometry of ``window`` or of this one."""
        if not isinstance(parts, Mapping):
            parts = dict(zip(self.part_names, parts, strict=True))
        held, window = (
            {name: parts[name] for name in self.parts},
            self if window is None else window,
        )
        geometry = window.shape, window.stride(), window.storage_offset()
        twin = self._new(held, self.whole_shape, parts[self.part_names[0]].dtype, *geometry)
        vars(twin).update({name: getattr(self, name) for name in self.constant_names})
        twin.frame = twin.frame.new_empty(0, *twin.shape_of_the_parts())
        return twin

    @classmethod
    def encodes_in(cls, dtype: torch.dtype) -> torch.dtype:
        return dtype

    @functools.cached_property
    def frame(self) -> Tensor:  # type: ignore[override]
        """An instance from a file of format v1 may have none."""
        return torch.empty(0, *self.shape_of_the_parts(), dtype=torch.uint8, device=self.device)

    def shape_of_the_parts(self) -> tuple[int, ...]:
        raise NotImplementedError
