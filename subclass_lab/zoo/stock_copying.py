"""For the specimens that show what torch itself does in a pickle or a copy."""

from typing import Any

from torch import Tensor

from subclass_lab.reducers._state import counts_as_inherited


class StockCopying:
    """Takes back the ``ReducibleMixin`` of the bases. Leave it out when you copy a specimen."""

    __slots__ = ()
    __reduce_ex__ = Tensor.__reduce_ex__  # type: ignore[assignment]
    __deepcopy__ = Tensor.__deepcopy__
    __copy__ = None

    @counts_as_inherited
    def __setstate__(self, state: Any) -> None:
        # Torch empties the state of a tensor in a cycle. The bases would raise, and hide that.
        if state:
            super().__setstate__(state)  # type: ignore[misc]
