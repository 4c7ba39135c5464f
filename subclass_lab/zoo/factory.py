"""Shows: a traceable wrapper that makes a tensor of its own inside dispatch.

Trade-off: that tensor must be made on the result's device, and a tracer must capture it too.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab.bases import ForwardingTensor
from subclass_lab.zoo.stock_copying import StockCopying


class SubclassWithTensorFactory(StockCopying, ForwardingTensor):  # type: ignore[misc]
    """Multiplies each pointwise result by a fresh one."""

    def __new__(cls, inner: Tensor, requires_grad: bool = False) -> Self:
        return super().__new__(cls, inner, requires_grad)

    @classmethod
    def compute(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        is_pointwise = torch.Tag.pointwise in func.tags and isinstance(result, torch.Tensor)
        if is_pointwise and result.dtype in (torch.float32, torch.float64):
            # On the result: scaling an argument would send an in-place write to a temporary.
            result.mul_(torch.ones((), dtype=result.dtype, device=result.device))
        return result
