"""Imported by the fork server when the compile checks will run: the first compile takes seconds."""

import torch

from subclass_lab._torch import compiler
from subclass_lab.runner.worker.preloading import ahead_of_the_workers


def _compile_once() -> None:
    with compiler.fresh_compiler():
        torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))


torch.set_num_threads(1)  # a fork after multi-threaded OpenMP work hangs
ahead_of_the_workers(_compile_once)
