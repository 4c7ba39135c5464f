"""Imported by the fork server when the compile checks will run: the first compile takes seconds."""

import contextlib

import torch

from subclass_lab._torch import compiler

torch.set_num_threads(1)  # a fork after multi-threaded OpenMP work hangs
# Not with a GPU, which the compiler would initialize, and no forked worker could then use.
if not torch.cuda.device_count():
    with contextlib.suppress(Exception), compiler.fresh_compiler():
        torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))
