"""Shows: a Parameter subclass that marks a weight, as optimizers and sharding libraries use one.

Trade-off: it computes as a plain tensor does, but torch rebuilds it as a plain Parameter.
"""

from typing import Any, Self

from torch import Tensor, nn


class StockParameter(nn.Parameter):
    """``group`` says which of an optimizer's groups it belongs to."""

    group: str

    def __new__(cls, data: Tensor, requires_grad: bool = False, **marks: Any) -> Self:
        parameter = super().__new__(cls, data, requires_grad)
        vars(parameter).update({"group": "decay"} | marks)
        return parameter
