"""``torch.autocast`` on the simulated device casts what it would cast on the CPU."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from subclass_lab._torch import dispatch
from subclass_lab._torch.simulated import kernels, memory
from subclass_lab.vocabulary.areas import SIMULATED

_KEY: Any = DispatchKey.__members__.get("AutocastPrivateUse1")


def install(every: torch.library.Library, library: torch.library.Library) -> None:
    every.fallback(torch.library.fallthrough_kernel, _KEY.name)
    for op in kernels.operators_with("AutocastCPU"):
        library.impl(op, functools.partial(_casting, op), _KEY.name)


def _casting(op: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_KEY)):
        dtypes = iter(_dtypes_on_the_cpu(op, (args, kwargs)))

        def cast(tensor: Tensor) -> Tensor:
            dtype = next(dtypes)
            return tensor.to(dtype) if memory.is_simulated(tensor) else tensor

        args, kwargs = dispatch.tree_map_only(Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def _dtypes_on_the_cpu(op: Any, arguments: Any) -> list[torch.dtype]:
    """Torch keeps its rules in C++, so watch it apply them to empty stand-ins."""
    stand_ins: list[Tensor] = []
    cast: dict[int, torch.dtype] = {}

    def stand_in(tensor: Tensor) -> Tensor:
        stand_ins.append(torch.empty(0, dtype=tensor.dtype, device="cpu"))
        return stand_ins[-1]

    def on_call(func: Any, args: Any, kwargs: Any, run: Any) -> Any:
        if func is not torch.ops.aten._to_copy.default:
            raise StopIteration  # the casts come first
        cast[id(args[0])] = kwargs["dtype"]
        return run(args, kwargs)

    with dispatch.without_modes(), torch.inference_mode(False):
        args, kwargs = dispatch.tree_map_only(Tensor, stand_in, arguments)
        on_cpu = torch.autocast("cpu", torch.get_autocast_dtype(SIMULATED))
        # It ends in StopIteration, or in whatever the operator makes of the stand-ins.
        with contextlib.suppress(Exception), on_cpu, dispatch.Intercepting(on_call):
            op(*args, **kwargs)
    return [cast.get(id(tensor), tensor.dtype) for tensor in stand_ins]
