"""What every wrapper needs."""

from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, shell

_READ_BY_CPP = ("size", "stride", "dtype", "layout", "device", "requires_grad")


class WrapperTensor(Tensor):
    """A tensor with no memory of its own. Subclasses write ``get_wrapper_properties``.

    It also fills the holes that torch leaves in every wrapper: ``.data =``, shared memory,
    ``tolist``, ``numpy`` and number formatting.
    """

    __torch_function__ = dispatch.disabled_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        require_no_python_geometry(cls)
        example, overrides = cls.get_wrapper_properties(*args, **kwargs)
        properties: dict[str, Any] = {n: getattr(example, n) for n in ("dtype", "layout", "device")}
        if "size" not in overrides:
            properties["size"], properties["strides"] = example.shape, example.stride()
            properties["storage_offset"] = example.storage_offset()
        properties |= overrides
        return dispatch.make_wrapper_subclass(cls, properties.pop("size"), **properties)

    @classmethod
    def get_wrapper_properties(cls, *args: Any, **kwargs: Any) -> tuple[Tensor, dict[str, Any]]:
        """An example tensor, and the ``_make_wrapper_subclass`` arguments that differ from it."""
        raise NotImplementedError(f"{cls.__name__} must implement get_wrapper_properties")

    def _state(self) -> dict[str, Any]:
        return shell.attributes_of(self) | shell.slot_values(self)

    def _inner_tensors(self) -> list[Tensor]:
        return [value for value in self._state().values() if isinstance(value, Tensor)]

    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: Any = None) -> Tensor:
        """The value as a plain tensor. Gradients flow through it."""
        return torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device).copy_(self)

    @property
    def data(self) -> Tensor:
        return shell.raw_property(self, "data")

    @data.setter
    def data(self, other: Tensor) -> None:
        # Torch would take the other's shape and dtype, and keep our values.
        if type(other) is not type(self):
            raise TypeError(f"{type(self).__name__}.data cannot be a {type(other).__name__}")
        alias: Any = other.detach()
        shell.set_raw_property(self, "data", alias)
        self._take_state_of(alias)

    def _take_state_of(self, other: Any) -> None:
        for name, value in other._state().items():
            setattr(self, name, value)

    def share_memory_(self) -> Self:
        for inner in self._inner_tensors():  # torch's would read our null storage, and segfault
            inner.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(inner.is_shared() for inner in self._inner_tensors())

    def tolist(self) -> Any:
        return self.to_dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.to_dense().numpy(force=force)
        if not force:
            array.flags.writeable = False  # it is a copy, so a write to it would be lost
        return array

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and self.dim() == 0 else super().__format__(spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        state = {k: v for k, v in self._state().items() if not k.startswith("_")}
        contents = ", ".join(f"{name}={value!r}" for name, value in state.items())
        return super().__repr__(tensor_contents=tensor_contents or contents)  # type: ignore[call-arg]


def require_no_python_geometry(cls: type[Tensor]) -> None:
    for name in _READ_BY_CPP:
        if getattr(cls, name) is not getattr(Tensor, name):
            raise RuntimeError(
                f"{cls.__name__} overrides {name} in Python, where C++ would not see it; "
                "return it from get_wrapper_properties, or use a dispatch policy"
            )


def like_base(view_of: Tensor) -> Any:
    """The mode to make a view in: it is an inference tensor exactly when its base is."""
    return torch.inference_mode(view_of.is_inference())
