"""Shows: a traceable wrapper with ``__slots__``, written on torch's own helpers.

Trade-off: it needs nothing of this package, and so it meets each of torch's traps.
"""

from typing import Any, Self

from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only


class StockWrapper(Tensor):
    """Hands its ``label`` on to each result. Operands must agree on it."""

    __slots__ = ("label",)

    def __new__(cls, inner: Tensor, label: str = "stock", requires_grad: bool = False) -> Self:
        geometry = inner.shape, inner.stride(), inner.storage_offset()
        return cls._make_wrapper_subclass(
            cls, *geometry, dtype=inner.dtype, device=inner.device, requires_grad=requires_grad
        )

    def __init__(self, inner: Tensor, label: str = "stock", requires_grad: bool = False) -> None:
        self.wrapped = inner.detach() if inner.requires_grad else inner
        self.label = label

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__(tensor_contents=repr(self.wrapped))  # type: ignore[call-arg]

    def _take_over(self, other: Tensor) -> None:
        """Torch's own setter swaps the outer tensor alone, and keeps the old contents."""
        other = other if isinstance(other, StockWrapper) else type(self)(other, self.label)
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.wrapped, self.label = other.wrapped, other.label

    data = property(Tensor.data.__get__, _take_over)  # type: ignore[assignment, attr-defined]

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        return ["wrapped"], self.label

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, label: str, size: Any, stride: Any) -> Self:
        return cls(parts["wrapped"], label)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = args, kwargs or {}
        label, *others = {x.label for x in tree_leaves(given) if isinstance(x, cls)}
        if others:
            raise ValueError(f"{func} got several labels: {sorted([label, *others])}")
        inner_args, inner_kwargs = tree_map_only(cls, lambda x: x.wrapped, given)
        result = tree_map_only(Tensor, lambda x: cls(x, label), func(*inner_args, **inner_kwargs))
        return return_and_correct_aliasing(func, *given, result)
