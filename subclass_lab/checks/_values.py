"""Compare decoded values."""

from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import dispatch
from subclass_lab.checks._signals import Violation
from subclass_lab.checks._subject import Subject


def tolerance(subject: Subject, expected: Any) -> dict[str, Any]:
    """How far a result that the class encodes again may be from the dense one."""
    info = subject.info
    if info.rtol is not None or info.atol is not None:
        return {"rtol": info.rtol or 0.0, "atol": info.atol or 0.0}
    floats = [
        t
        for t in dispatch.tree_leaves(expected)
        if isinstance(t, Tensor) and t.numel() and (t.is_floating_point() or t.is_complex())
    ]
    error = max((subject.rounding_error(t.dtype) for t in floats), default=0.0)
    return {"atol": 3 * error * max(1.0, *map(magnitude, floats))} if error else {}


def magnitude(tensor: Tensor) -> float:
    """The largest finite element."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.cpu().to(wide).abs().nan_to_num(0, 0, 0).max().item() if tensor.numel() else 0.0


def rounding_of(dtype: torch.dtype) -> float:
    """A few bits, at each dtype's precision."""
    return torch.finfo(dtype).eps ** 0.7 if dtype.is_floating_point or dtype.is_complex else 0.0


def mismatch(actual: Any, expected: Any, rtol: float = 0, atol: float = 0) -> str | None:
    """How two results differ, beyond rounding and the tolerance. They hold plain tensors only."""
    got, wanted = dispatch.tree_leaves(actual), dispatch.tree_leaves(expected)
    if len(got) != len(wanted):
        return f"expected {len(wanted)} results, got {len(got)}"
    for one, other in zip(got, wanted, strict=True):
        if isinstance(one, float | complex) and type(one) is type(other):
            one, other = torch.tensor(one), torch.tensor(other)  # at float32's precision
        if isinstance(one, Tensor) and isinstance(other, Tensor):
            problem = _tensor_mismatch(one, other, rtol, atol)
        elif isinstance(one, Tensor) or isinstance(other, Tensor):
            problem = f"expected a {type(other).__name__}, got a {type(one).__name__}"
        else:
            changes = snapshot.diff(snapshot.take(other), snapshot.take(one))
            problem = f"expected {other!r:.80}, got {one!r:.80}" if changes else None
        if problem:
            return problem
    return None


def _tensor_mismatch(actual: Tensor, expected: Tensor, rtol: float, atol: float) -> str | None:
    if actual.shape != expected.shape:
        return f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}"
    if actual.dtype != expected.dtype:
        return f"expected {expected.dtype}, got {actual.dtype}"
    if actual.device.type != expected.device.type and "meta" in (
        actual.device.type,
        expected.device.type,
    ):
        return f"expected a tensor on {expected.device}, got one on {actual.device}"
    if expected.is_meta or torch.equal(actual := actual.cpu(), expected := expected.cpu()):
        return None
    if expected.is_floating_point() or expected.is_complex():
        rounding = rounding_of(expected.dtype)
        wide = torch.complex128 if expected.is_complex() else torch.float64
        close = torch.isclose(
            actual.to(wide), expected.to(wide), rtol + rounding, atol + rounding, equal_nan=True
        )
    else:
        close = actual == expected
    if close.all():
        return None
    index = tuple((~close).nonzero()[0].tolist())
    wanted, got = (_number(tensor[index].item()) for tensor in (expected, actual))
    where = f" at {list(index)}; {int((~close).sum())} of {close.numel()} differ" if index else ""
    return f"expected {wanted}, got {got}{where}"


def _number(value: Any) -> str:
    return f"{value:.8g}" if isinstance(value, float | complex) else str(value)


def expect_close(
    actual: Any, expected: Any, what: str, cause: str | None = None, **tolerances: float
) -> None:
    if problem := mismatch(actual, expected, **tolerances):
        raise Violation(f"{what}: {problem}", cause)
