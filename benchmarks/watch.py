"""What `watch` costs a training loop: its time over the unwatched one's, and its memory.

python benchmarks/watch.py
"""

import contextlib
import gc
import sys
from collections.abc import Callable

import psutil
import torch
from timing import best_times, report
from torch import Tensor, nn

from subclass_lab import watch
from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor

STEPS, WIDTH, LAYERS, BATCH, LENGTH = 200, 64, 2, 8, 32


class Forwarded(ForwardingTensor):
    pass


class Annotated(AnnotatedTensor):
    pass


class Int8(EncodedTensor):
    independent_rows = True

    @staticmethod
    def encode(dense: Tensor) -> dict[str, Tensor]:
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return {"codes": (dense / scale).round().to(torch.int8), "scale": scale}

    @staticmethod
    def decode(codes: Tensor, scale: Tensor) -> Tensor:
        return codes * scale


def training(make: Callable[[Tensor], Tensor]) -> Callable[[int], None]:
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
    model = nn.TransformerEncoder(layer, LAYERS)
    for linear in (one for one in model.modules() if isinstance(one, nn.Linear)):
        linear.weight = nn.Parameter(make(linear.weight.detach()))
    optimizer = torch.optim.AdamW(model.parameters())

    def run(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(BATCH, LENGTH, WIDTH)).sin().mean().backward()
            optimizer.step()

    return run


def time_ratio(make: Callable[[Tensor], Tensor]) -> float:
    def under(context: Callable[[], contextlib.AbstractContextManager]) -> None:
        with context():
            training(make)(STEPS)

    plain, watched = best_times(
        lambda: under(contextlib.nullcontext), lambda: under(watch), rounds=3
    )
    return watched / plain


def memory_ratio(make: Callable[[Tensor], Tensor]) -> float:
    sizes = []
    with watch():
        run = training(make)
        for steps in (STEPS // 4, STEPS * 3 // 4):
            run(steps)
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] / sizes[0]


def main() -> bool:
    print(f"{STEPS} steps of {LAYERS} layers of width {WIDTH}, on torch {torch.__version__}")
    met = []
    for cls in (Forwarded, Annotated, Int8):
        met.append(report(f"{cls.__name__}: time", time_ratio(cls), at_most=1.5))
        met.append(
            report(f"{cls.__name__}: memory at 200 over 50", memory_ratio(cls), at_most=1.02)
        )
    return all(met)


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    sys.exit(not main())
