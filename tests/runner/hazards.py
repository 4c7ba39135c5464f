"""Subclasses that take their process down."""

import ctypes
import os
import time
from pathlib import Path

from sound import Measured
from subclass_lab import SubclassInfo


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
