"""Whether a computation, at the size of a real weight, would exhaust memory on any tensor."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab.subject.instances import Subject

_LARGEST_RESULT = 2**22


@InScripts.LEFT_OUT
def outgrows_memory(subject: Subject, compute: Callable[[Any], Any], plain: Any) -> bool:
    """``compute`` is tried on shapes alone, as far as it gets without values."""
    elements = math.prod(subject.shape)
    if elements**2 <= _LARGEST_RESULT:
        return False
    sizes = [0]

    def note(_: Any, result: Any) -> None:
        sizes.extend(tensor.numel() for tensor in dispatch.tensors_in(result))

    # It ends where an operator needs values, each with an error of its own.
    with contextlib.suppress(Exception), dispatch.Recorder(note):
        compute(dispatch.map_tensors(lambda tensor: tensor.to("meta"), plain))
    return max(sizes) > max(_LARGEST_RESULT, 4 * elements)
