"""What a narrow instance gives to a wider dtype."""

import inspect
from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Skip, refusable
from subclass_lab.oracle.programs import operands, run, supported
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.forms import maker_of
from subclass_lab.subject.inference import READER_NAMES, identical
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.checks import check

_WIDENING = ("p.float().copy_(x)", "x.float()", "x.to(torch.float32, copy=True)")


@InScripts.LEFT_OUT
def _wide_reading(subject: Subject) -> str:
    for name in READER_NAMES:
        method = getattr(subject.cls, name, None)
        parameters = inspect.signature(method).parameters if inspect.isfunction(method) else {}
        if keyword := next((one for one in parameters if "dtype" in one), None):
            return f"x.{name}({keyword}=torch.float32)"
    raise Skip("it has no reader that takes a dtype")


@check(level="optional")
def wider_copies_lose_no_bits(subject: Subject) -> None:
    """A bfloat16 instance, copied into float32, has every bit that its reader gives in float32.

    Why: master weights are filled so, and would start from values that were rounded twice.
    Fix: decode straight to the dtype of the target.
    """
    reading, make = _wide_reading(subject), maker_of(subject, torch.bfloat16)
    x: Any = make(0)
    with refusable():
        wide = subject.read(run(reading, {"x": x}))
    if (
        wide.dtype is not torch.float32
        or wide.shape != x.shape
        or identical(wide, subject.read(x).float())
    ):
        raise Skip("its reader gives no more bits in float32")
    for program in supported(subject, _WIDENING):
        got = subject.read(run(program, operands(subject, program, make)))
        if got.dtype is torch.float32:  # a dtype that is ignored has checks of its own
            expect_close(got, wide, f"`{program}`, against `{reading}`")
