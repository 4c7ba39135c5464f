"""The reducer layer beside stock torch, in one run. Exits 1 when a target is missed.

Each time is the best of several rounds in which the two take turns. Each memory figure is the
growth of the peak resident size in a process of its own.
"""

import copy
import functools
import gc
import io
import multiprocessing
import os
import pickle
import platform
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import safetensors.torch
import torch
from timing import best_times, report
from torch.utils._pytree import tree_map_only

from subclass_lab import reducers

LARGE_BYTES = 256 * 2**20
SMALL_COUNT = 2_000


class PassThrough(torch.Tensor):
    def __new__(cls, inner: torch.Tensor) -> "PassThrough":
        return cls._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype
        )

    def __init__(self, inner: torch.Tensor) -> None:
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def large() -> PassThrough:
    return PassThrough(torch.ones(LARGE_BYTES // 4))


def small(count: int) -> list[PassThrough]:
    return [PassThrough(torch.ones(4, 4)) for _ in range(count)]


def out_of_band(obj: object) -> object:
    buffers: list[pickle.PickleBuffer] = []
    return reducers.dumps(obj, 5, buffer_callback=buffers.append), buffers


def save_in_memory(obj: object) -> None:
    reducers.save(obj, io.BytesIO())


def resident_bytes() -> int:
    if os.path.exists("/proc/self/status"):  # getrusage keeps the parent's peak across exec
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_growth(work: Callable[[Any], object], count: int | None) -> int:
    work(small(1))
    obj = large() if count is None else small(count)
    before = resident_bytes()
    work(obj)
    return resident_bytes() - before


def peak_growth(work: Callable[[Any], object], count: int | None = None) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_growth, work, count).result()


def speedups() -> list[bool]:
    big, many = large(), small(SMALL_COUNT)
    stock_pickle, lab_pickle = pickle.dumps(many), reducers.dumps(many)
    cases = [
        ("deepcopy, 256 MB", 2, lambda: copy.deepcopy(big), lambda: reducers.deepcopy(big)),
        (
            "dumps, protocol 5, 256 MB",
            2,
            lambda: pickle.dumps(big, 5),
            lambda: reducers.dumps(big, 5),
        ),
        (
            "deepcopy, 2,000 small",
            1.2,
            lambda: copy.deepcopy(many),
            lambda: reducers.deepcopy(many),
        ),
        (
            "loads, 2,000 small",
            4,
            lambda: pickle.loads(stock_pickle),
            lambda: reducers.loads(lab_pickle),
        ),
        (
            "save, 2,000 small",
            0.9,
            lambda: torch.save(many, io.BytesIO()),
            lambda: save_in_memory(many),
        ),
    ]
    print("Speed, as stock torch's time over the layer's")
    met = []
    for name, target, stock, lab in cases:
        stock_time, lab_time = best_times(stock, lab)
        met.append(report(name, stock_time / lab_time, at_least=target))
    return met


def extra_memory() -> list[bool]:
    print("Extra memory, over the size of the 256 MB tensor")
    return [
        report("deepcopy", peak_growth(reducers.deepcopy) / LARGE_BYTES, at_most=1.1),
        report("dumps, out of band", peak_growth(out_of_band) / LARGE_BYTES, at_most=0.01),
    ]


def plain_state(count: int | None) -> dict[str, torch.Tensor]:
    sizes = [LARGE_BYTES // 64] * 16 if count is None else [16] * count
    return {f"layers.{index}.weight": torch.ones(size) for index, size in enumerate(sizes)}


def save_as_safetensors(obj: object) -> None:
    with tempfile.TemporaryDirectory() as folder:
        reducers.save_safetensors({"weight": obj}, os.path.join(folder, "model"))


def against_safetensors() -> list[bool]:
    print("save_safetensors: its time over that of safetensors, and its extra memory")
    met = []
    for name, count in (("256 MB in 16 tensors", None), ("2,000 small", SMALL_COUNT)):
        state = plain_state(count)
        with tempfile.TemporaryDirectory() as folder:
            theirs, ours = best_times(
                functools.partial(safetensors.torch.save_file, state, os.path.join(folder, "a")),
                functools.partial(reducers.save_safetensors, state, os.path.join(folder, "b")),
            )
        met.append(report(name, ours / theirs, at_most=1.2))
    growth = peak_growth(save_as_safetensors) / LARGE_BYTES
    return [*met, report("memory, over the 256 MB", growth, at_most=0.01)]


class Annotated(reducers.ReducibleMixin, torch.Tensor):
    table: list[list[int]]


def sharing_a_table(count: int) -> list[Annotated]:
    table = [[number] for number in range(20 * count)]
    tensors = [torch.ones(4).as_subclass(Annotated) for _ in range(count)]
    for tensor in tensors:
        tensor.table = table
    return tensors


def shared_attribute() -> list[bool]:
    print("The mixin, on 1,000 tensors that share a table over 100; linear is 10x")
    met = []
    for name, work in (("deepcopy", copy.deepcopy), ("dumps", pickle.dumps)):
        few, many = best_times(*(functools.partial(work, sharing_a_table(n)) for n in (100, 1000)))
        met.append(report(name, many / few, at_most=15))
    return met


def scaling() -> list[bool]:
    print("Cost of 20,000 small tensors over that of 2,000; linear is 10x, quadratic 100x")
    few, many = small(SMALL_COUNT), small(10 * SMALL_COUNT)
    cases = {
        "deepcopy": (reducers.deepcopy, few, many),
        "dumps": (reducers.dumps, few, many),
        "loads": (reducers.loads, reducers.dumps(few), reducers.dumps(many)),
        "save": (save_in_memory, few, many),
    }
    met = []
    for name, (work, less, more) in cases.items():
        # Ten small runs, so that both sides last as long and meet the same noise.
        ten_short, long = best_times(
            lambda w=work, x=less: [w(x) for _ in range(10)], lambda w=work, x=more: w(x), rounds=5
        )
        met.append(report(f"{name}, time", 10 * long / ten_short, at_most=15))
        if name != "loads":
            growth = peak_growth(work, 10 * SMALL_COUNT) / peak_growth(work, SMALL_COUNT)
            met.append(report(f"{name}, memory", growth, at_most=15))
    return met


if __name__ == "__main__":
    print(f"torch {torch.__version__}, {platform.machine()}, {os.cpu_count()} cores")
    gc.freeze()  # torch's own objects would otherwise be most of every full collection
    parts = speedups, extra_memory, against_safetensors, shared_attribute, scaling
    results = [met for part in parts for met in part()]
    sys.exit(not all(results))
