"""The factory of a lossy format, against its input."""

from typing import Any

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Skip, expect, settle
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.fidelity import (
    Fidelity,
    declared_error,
    error_on,
    fidelity_of,
    usual_input,
)
from subclass_lab.subject.instances import Subject, default_dtype
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check

_DTYPE = Param("dtype", {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")})
_OF_A_WEIGHT, _OUTLIER = 0.02, 50
_SMALL = "small values, as those of a real weight are"
_ZERO_ROW = "a row of zeros"
_AS_GOOD = 3  # the error on small values, over that on the usual ones


def _with_a_row_of_zeros(dense: Tensor) -> Tensor:
    dense[0] = 0
    return dense


_INPUTS: dict[str, Any] = {
    "values near 1": lambda dense: dense,
    _SMALL: lambda dense: dense * _OF_A_WEIGHT,
    "values around 3": lambda dense: dense / 2 + 3,
    "values around -3": lambda dense: dense / 2 - 3,
    _ZERO_ROW: _with_a_row_of_zeros,
}


@check(params=(_DTYPE,), level="optional")
def factory_uses_its_bits(subject: Subject, dtype: torch.dtype) -> None:
    """A format keeps its input as well as its bits allow: small, off-centre, zeros and outliers.

    Why: later results are compared with the decoded value, so a bad encoding shows nowhere else.
    Fix: keep the zero point, put the floor of a scale far below a real weight's, and clamp the
    codes. If the error is meant, declare `rtol`.
    """
    format = fidelity_of(subject, dtype)
    attempts = [(name, _expect_near(subject, format, dtype, name)) for name in _INPUTS]
    attempts.append(("zeros", _expect_zeros(subject, format, dtype)))
    attempts.append(("an outlier", _expect_the_outlier(subject, format, dtype)))
    settle(attempts)


@check(level="optional")
def factory_ignores_the_default_dtype(subject: Subject) -> None:
    """The same input gives the same instance, whatever the default dtype is.

    Why: models are built with bfloat16 as the default, which then rounds a table of codes.
    Fix: give each tensor that the factory makes a dtype.
    """
    subject.require_a_factory()
    dense = subject.recipe.dense()
    seed_torch(0)
    expected = subject.read(subject.wrap(dense.clone()))
    with default_dtype(torch.bfloat16):
        seed_torch(0)
        x = subject.wrap(dense.clone())
    value = subject.read(x)
    what = "an instance that is built with bfloat16 as the default"
    if x.dtype is not subject.dtype or value.dtype is not expected.dtype:
        raise Skip("its own dtype follows the default")
    expect_close(value, expected, what, Fault.DEFAULT_DTYPE)


def _expect_near(subject: Subject, format: Fidelity, dtype: torch.dtype, name: str) -> Skip | None:
    dense = _INPUTS[name](usual_input(subject, dtype))
    try:
        allowed = _allowed(subject, format, dense, name)
        error = error_on(subject, format, dense)
    except Skip as reason:
        return reason
    is_of_zeros = name == _ZERO_ROW and not error < float("inf")
    fault = Fault.ZERO_SCALE if is_of_zeros else Fault.FACTORY_IS_OFF
    expect(error <= allowed, _message(format, dtype, name, error, allowed), fault)
    return None


@InScripts.LEFT_OUT
def _allowed(subject: Subject, format: Fidelity, dense: Tensor, name: str) -> float:
    allowed = format.allowed
    if format.low == 0 and dense.mean() < -1:
        raise Skip("it has no sign")
    if name == _SMALL:
        if format.has_a_fixed_scale:
            raise Skip("its scale is fixed, so small values are not for it")
        allowed = min(
            allowed, _AS_GOOD * error_on(subject, format, usual_input(subject, dense.dtype))
        )
    return allowed + declared_error(subject, dense)


@InScripts.LEFT_OUT
def _message(format: Fidelity, dtype: torch.dtype, name: str, error: float, allowed: float) -> str:
    off = f"is off by {error:.1%}" if error < float("inf") else "holds NaN or infinity"
    bound = f"the {format.bits:.0f} bits that its codes use allow {allowed:.1%}"
    return f"built from {str(dtype).removeprefix('torch.')} with {name}, it {off}; {bound}"


def _expect_zeros(subject: Subject, format: Fidelity, dtype: torch.dtype) -> Skip | None:
    try:
        value = subject.read(subject.wrap(usual_input(subject, dtype) * 0))
    except Skip as reason:
        return reason
    allowed = format.allowed * (1 if format.has_a_fixed_scale else _OF_A_WEIGHT)
    message = "built from zeros, it holds other values, such as the NaN of a scale of zero"
    is_near = value.float().abs().max() <= allowed + (subject.info.atol or 0)
    expect(is_near, message, Fault.ZERO_SCALE if value.isnan().any() else Fault.FACTORY_IS_OFF)
    return None


def _expect_the_outlier(subject: Subject, format: Fidelity, dtype: torch.dtype) -> Skip | None:
    """It may be clipped, and may round the others away. Its code must not wrap around."""
    dense = usual_input(subject, dtype)
    least = min(float(dense.max()), format.high) / 2
    dense.view(-1)[-1] = _OUTLIER
    try:
        value = subject.read(subject.wrap(dense.clone())).float()
    except Skip as reason:
        return reason
    is_kept = value.isfinite().all() & (value.reshape(-1)[-1] >= least)
    message = f"built with one value of {_OUTLIER}, it holds a small one there, or NaN somewhere"
    expect(is_kept, message, Fault.FACTORY_IS_OFF)
    return None
