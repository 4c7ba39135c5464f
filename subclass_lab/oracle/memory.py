"""Whether a loop holds on to more with each step."""

import gc
from collections.abc import Callable
from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import expect
from subclass_lab.vocabulary.causes import Fault

_STEPS = 8


@InScripts.COPIED
def _kept_in(steps: int, step: Callable[[Any], Any], state: Any) -> int:
    """How many more tensors there are after these steps. Earlier ones have filled any cache."""
    alive = []
    for _ in range(2):
        for _ in range(steps):
            state = step(state)
        gc.collect()
        alive.append(sum(issubclass(type(obj), torch.Tensor) for obj in gc.get_objects()))
    return alive[1] - alive[0]


def expect_flat(step: Callable[[Any], Any], state: Any, what: str) -> None:
    """``step`` takes what the one before it returned."""
    kept = _kept_in(_STEPS, step, state)
    expect(kept < _STEPS, f"{_STEPS} more steps of {what} leave {kept} more tensors", Fault.LEAK)
