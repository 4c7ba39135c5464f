"""What the fork server does once, so that no worker has to."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable

from subclass_lab._torch import accelerators


def ahead_of_the_workers(work: Callable[[], object]) -> None:
    """Not beside a GPU: most of torch's larger modules touch it, and no fork could then use it."""
    if not accelerators.may_be_present():
        with (
            contextlib.suppress(Exception),  # the cells say why
            contextlib.redirect_stderr(io.StringIO()),  # torch 2.6 prints that it found no GPU
            accelerators.known_to_be_absent(),
        ):
            work()
