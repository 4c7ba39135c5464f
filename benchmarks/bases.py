"""The base classes beside what authors usually write, in one run. Exits 1 if a target is missed."""

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from timing import best_times, report
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor

CALLS = 2_000
OPERATIONS: dict[str, Callable[[Any], object]] = {
    "x + x": lambda x: x + x,
    "x.mul_(x)": lambda x: x.mul_(x),
    "x.t()": lambda x: x.t(),
}


class UsualWrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner: torch.Tensor) -> "UsualWrapper":
        geometry = inner.shape, inner.stride(), inner.storage_offset()
        return cls._make_wrapper_subclass(cls, *geometry, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner: torch.Tensor) -> None:
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        bare, bare_kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, func(*bare, **bare_kwargs))
        return return_and_correct_aliasing(func, args, kwargs or {}, result)


class OnlyAdds(UsualWrapper):
    """The limit: a handler that knows its one operator."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls(func(args[0].inner, args[1].inner))


class DefaultHandler(torch.Tensor):
    pass


class Measured(ForwardingTensor):
    unit: str = "m"


class Audio(AnnotatedTensor):
    rate: int = 16000


class Int8(EncodedTensor):
    independent_rows = True

    @staticmethod
    def encode(dense: torch.Tensor) -> dict[str, torch.Tensor]:
        scales = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return {"codes": (dense / scales).round().to(torch.int8), "scales": scales}

    @staticmethod
    def decode(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return codes * scales


def microseconds(operation: Callable[[Any], object], *tensors: torch.Tensor) -> list[float]:
    def repeated(x: torch.Tensor) -> Callable[[], None]:
        def run() -> None:
            for _ in range(CALLS):
                operation(x)

        return run

    return [seconds / CALLS * 1e6 for seconds in best_times(*map(repeated, tensors))]


def forwarding() -> list[bool]:
    print("The usual wrapper over ForwardingTensor, on 8 x 8")
    met, dense = [], torch.ones(8, 8)
    for name, operation in OPERATIONS.items():
        usual, ours = microseconds(operation, UsualWrapper(dense), Measured(dense))
        met.append(report(f"{name}: {usual:.1f} and {ours:.1f} µs", usual / ours, at_least=3))
    ours, limit = microseconds(OPERATIONS["x + x"], Measured(dense), OnlyAdds(dense))
    print(f"  x + x takes {ours / limit:.2f}x the {limit:.1f} µs of a handler that only adds")
    return met


def annotated() -> list[bool]:
    print("AnnotatedTensor over torch's default __torch_function__, on 8 x 8")
    met, dense = [], torch.ones(8, 8)
    for name, operation in OPERATIONS.items():
        ours, stock = microseconds(operation, Audio(dense), dense.as_subclass(DefaultHandler))
        met.append(report(f"{name}: {ours:.1f} and {stock:.1f} µs", ours / stock, at_most=1.5))
    return met


def encoded() -> list[bool]:
    print("Decoding all of a 4096 x 4096 EncodedTensor, over reading a part")
    weight = Int8(torch.randn(4096, 4096))
    whole, view, row = best_times(weight.to_dense, weight.t, lambda: weight[7].to_dense())
    return [
        report("a view", whole / view, at_least=20),
        report("one row", whole / row, at_least=20),
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    sys.exit(not all([*forwarding(), *annotated(), *encoded()]))
