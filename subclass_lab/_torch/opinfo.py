"""Torch's own operator database, which lives in its test suite."""

import contextlib
import functools
import importlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from subclass_lab._torch import accelerators, randomness
from subclass_lab.vocabulary.areas import SIMULATED

HOME = "torch.testing._internal.common_methods_invocations"


@functools.cache
def operators() -> dict[str, Any]:
    """Every OpInfo by name. Raises ImportError if this torch ships without them."""
    # The import reads the command line, seeds the generator and freezes torch.backends.
    arguments, sys.argv = sys.argv, sys.argv[:1]
    accelerators.keep_quiet_about_the_runtime()
    unfrozen = not torch.backends.flags_frozen()
    try:
        with warnings.catch_warnings(action="ignore"), randomness.restoring(), _no_hypothesis():
            op_db = importlib.import_module(HOME).op_db
    finally:
        sys.argv = arguments
        torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = unfrozen
    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}


@contextlib.contextmanager
def _no_hypothesis() -> Iterator[None]:
    """Torch's tests would import it, which is slow, and the sweep has no use for it."""
    if "hypothesis" in sys.modules:
        yield
        return
    sys.modules["hypothesis"] = None  # type: ignore[assignment]
    try:
        with contextlib.redirect_stdout(None):  # where torch says that it is missing
            yield
    finally:
        del sys.modules["hypothesis"]


def dtypes_of(op: Any, device: torch.device) -> set[torch.dtype]:
    """The simulated device runs the CPU's kernels."""
    return op.supported_dtypes("cpu" if device.type == SIMULATED else device.type)


def samples(op: Any, device: torch.device, dtype: torch.dtype) -> Any:
    # The public sample_inputs wraps this in an iterator that walks the stack for each sample.
    return op.sample_inputs_func(op, str(device), dtype, False)


def has_a_domain(op: Any) -> bool:
    """Whether it is a function of one number, such as ``log``, that some numbers lie outside."""
    return any(limit is not None for limit in getattr(op, "domain", ()))
