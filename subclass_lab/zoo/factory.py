"""A traceable wrapper that makes a tensor of its own inside dispatch."""

from typing import Any

import torch

from subclass_lab.zoo.forwarding import TraceableForwardingTensor


class SubclassWithTensorFactory(TraceableForwardingTensor):
    """Multiplies each pointwise result by a fresh one, which a tracer must also capture."""

    @classmethod
    def compute(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        is_pointwise = torch.Tag.pointwise in func.tags and isinstance(result, torch.Tensor)
        if is_pointwise and result.dtype in (torch.float32, torch.float64):
            # On the result: scaling an argument would send an in-place write to a temporary.
            result.mul_(torch.ones((), dtype=result.dtype, device=result.device))
        return result
