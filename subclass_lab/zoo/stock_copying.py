"""For the specimens that show what torch itself does in a pickle or a copy."""

from torch import Tensor


class StockCopying:
    """Takes back the ``ReducibleMixin`` of the bases. Leave it out when you copy a specimen."""

    __slots__ = ()
    __reduce_ex__ = Tensor.__reduce_ex__  # type: ignore[assignment]
    __deepcopy__ = Tensor.__deepcopy__
    __copy__ = None
