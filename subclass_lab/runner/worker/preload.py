"""What a fork server does once, so that each worker starts in milliseconds. Only one imports it."""

import atexit
import contextlib
import gc
import importlib
import io
import os
from collections.abc import Callable

from subclass_lab.processes.starting import HIDE_THE_GPUS, NO_GPUS, PARTS_TO_PRELOAD
from subclass_lab.runner.worker import start

gc.disable()  # torch's import would spend much of its time collecting
# Runs last. Tearing torch down is slow, and some builds then print the frozen objects as leaks.
atexit.register(os._exit, 0)


def _preload(parts: list[str]) -> None:
    if HIDE_THE_GPUS in parts:
        parts.remove(HIDE_THE_GPUS)
        os.environ.update(NO_GPUS)
    start("planner:Planner")
    import torch

    from subclass_lab._torch import accelerators, compiler, distributed, opinfo
    from subclass_lab.runner.worker import subject_host  # noqa: F401

    def compile_once() -> None:
        with compiler.fresh_compiler():
            torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))

    steps: dict[str, Callable[[], object]] = {"compile": compile_once, "ops": opinfo.operators}
    steps["distributed"] = distributed.preload
    # Not with a GPU in sight: torch's larger modules touch it, and no fork could then use it.
    for part in [] if accelerators.may_be_present() else [*parts, "torch._dynamo"]:
        with (
            contextlib.suppress(Exception),  # an import may fail in any way; its cells say why
            contextlib.redirect_stderr(io.StringIO()),  # torch 2.6 prints that it found no GPU
            accelerators.known_to_be_absent(),
        ):
            steps[part]() if part in steps else importlib.import_module(part)


_preload(os.environ.pop(PARTS_TO_PRELOAD, "").split())
gc.freeze()  # collections in a worker then skip torch's objects, and leave their pages shared
gc.enable()
