"""Subclasses that take their process down."""

import ctypes
import os
import time
from pathlib import Path

import torch

from sound import Measured
from subclass_lab import SubclassInfo
from subclass_lab._torch import dispatch


class Segfaults(Measured):
    def __copy__(self):
        ctypes.string_at(0)


class Exits(Measured):
    def __copy__(self):
        print("noise" * 100_000)
        os._exit(3)


class Hangs(Measured):
    def __copy__(self):
        if marker := os.environ.get("HANGING_MARKER"):
            Path(marker).write_text(str(os.getpid()))
        time.sleep(600)


SLOW_SETUP = SubclassInfo(
    "slow_setup", from_dense=lambda d: Measured(d), setup=lambda: time.sleep(3)
)


class AllocatesWithoutEnd(Measured):
    def __copy__(self):
        hoard = []
        while True:
            hoard.append(b"x" * 2**24)


class HangsEverywhere(Measured):
    """In a new place each time, so that the lab cannot recognize it."""

    def __reduce_ex__(self, protocol):
        exec(compile("time.sleep(600)", f"place-{os.getpid()}", "exec"))


class LeaksModes(Measured):
    def __copy__(self):
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        DoublesEverything().__enter__()
        raise KeyError


class DoublesEverything(dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return 2 * func(*args, **(kwargs or {}))


class Abort(BaseException):
    pass


class AbortsACopy(Measured):
    def __copy__(self):
        raise Abort("no copies")


class InterruptsACopy(Measured):
    def __copy__(self):
        raise KeyboardInterrupt


class AbortsWhenRead(Measured):
    def to_dense(self):
        raise Abort("no reading")
