"""EncodedTensor and `watch` at the size of a real weight. Exits 1 if a target is missed.

Each measure runs in a process of its own, so that its peak of memory is its own. It needs Linux.
"""

import contextlib
import multiprocessing
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import best_times, report
from torch import Tensor
from torch.nn import functional as F
from watch import Forwarded, Int8

from subclass_lab import watch
from subclass_lab.bases import EncodedTensor

ROWS, COLUMNS, SIDE = 4096, 14336, 4096
READS: dict[str, Callable[[Any, Tensor], object]] = {
    "linear": lambda weight, dense: F.linear(dense[:8], weight),
    "linear, backward": lambda w, d: F.linear(d[:8].clone().requires_grad_(), w).sum().backward(),
    "copy_": lambda weight, dense: weight.copy_(dense),
    "weight[[1, 2]]": lambda weight, _: weight[[1, 2]],
    "weight[:, [1, 2]]": lambda weight, _: weight[:, [1, 2]],
}


class Int4(EncodedTensor):
    """That of the tutorial."""

    independent_rows = True
    block: int = 16

    @staticmethod
    def encode(dense: Tensor, block: int) -> dict[str, Tensor]:
        blocks = dense.unflatten(-1, (dense.shape[-1] // block, block))
        scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 7
        codes = ((blocks / scales).round() + 8).to(torch.uint8)
        return {"packed": codes[..., 0::2] * 16 + codes[..., 1::2], "scales": scales}

    @staticmethod
    def decode(packed: Tensor, scales: Tensor) -> Tensor:
        codes = torch.stack([packed // 16, packed % 16], -1).flatten(-2)
        return ((codes.to(scales.dtype) - 8) * scales).flatten(-2)


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def forget_the_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def extra_memory(name: str) -> float:
    dense = torch.randn(ROWS, COLUMNS)
    weight = Int4(dense)
    dense.mul_(2)
    READS[name](weight[:8].clone(), dense[:8])  # torch's own first use
    before = forget_the_peak()
    READS[name](weight, dense)
    return (memory("VmHWM") - before) / dense.nbytes


def step_time() -> float:
    def stepping(weight: Tensor) -> Callable[[], object]:
        weight = torch.nn.Parameter(weight)
        weight.grad = torch.randn(ROWS, COLUMNS)
        optimizer = torch.optim.AdamW([weight], lr=1e-4)
        optimizer.step()
        return optimizer.step

    dense = torch.randn(ROWS, COLUMNS) * 0.02
    ours, plain = best_times(stepping(Int4(dense)), stepping(dense), rounds=2)
    return ours / plain


def four_calls(cls: type, is_watched: bool) -> tuple[float, int]:
    weight, step, batch = (
        cls(torch.randn(SIDE, SIDE)),
        torch.randn(SIDE, SIDE),
        torch.ones(64, SIDE),
    )
    F.linear(batch[:, :16], cls(step[:8, :16].clone())).sum()  # torch's own first use
    forget_the_peak()
    start = time.perf_counter()
    with watch() if is_watched else contextlib.nullcontext() as run:
        F.linear(batch, weight)
        weight.add_(step, alpha=0.5)
        weight.mul_(0.5)
        weight.sum()
    seconds = time.perf_counter() - start
    assert not is_watched or {result.status for result in run.report.results} == {"pass"}
    return seconds, memory("VmHWM")


def alone(measure: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1, torch.set_num_threads, [1]) as pool:
        return pool.apply(measure, args)


def main() -> bool:
    print(f"A {ROWS} x {COLUMNS} Int4 weight, over the dense one")
    met = [report(f"{name}: memory", alone(extra_memory, name), at_most=0.5) for name in READS]
    met.append(report("an AdamW step: time", alone(step_time), at_most=8))
    print(f"Four calls at {SIDE} x {SIDE}, watched over unwatched")
    for cls in (Int4, Int8, Forwarded):
        (seconds, peak), (usual, its_peak) = (alone(four_calls, cls, on) for on in (True, False))
        name = f"{cls.__name__}: {seconds:.2f} and {usual:.2f} s"
        if cls is Forwarded:  # whose calls are quicker than one copy of their operands
            print(f"  {name:34}{seconds / usual:7.2f}x")
        else:
            met.append(report(name, seconds / usual, at_most=5))
        met.append(report(f"{cls.__name__}: memory", peak / its_peak, at_most=2))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
