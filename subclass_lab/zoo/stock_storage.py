"""Shows: a subclass with real storage, the default ``__torch_function__``, and its own state hooks.

Trade-off: results keep the class for free, but no attribute of an operand.
"""

from typing import Any, Self

from torch import Tensor


class StockStorageTensor(Tensor):
    """Its pickled state has a version, as a class keeps one that means to change."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Self:
        return cls._make_subclass(cls, data, requires_grad)

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:  # deepcopy's error asks for it
        return super().new_empty(*args, **kwargs).as_subclass(type(self))

    def __getstate__(self) -> dict[str, Any]:
        # Not a copy: torch gets out of a reference cycle only by meeting the same dict again.
        return {"version": 1, "attributes": vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        if state["version"] != 1:
            raise ValueError(f"cannot load a {type(self).__name__} of version {state['version']}")
        vars(self).update(state["attributes"])
