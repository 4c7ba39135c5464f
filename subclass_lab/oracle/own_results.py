"""Whether two results of a class's own method agree. Scripts hold copies of these functions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch


def parts_of_a_result(result: Any, read: Callable[[Any], Any]) -> list[Any]:
    """Its tensors, numbers and text, in order, in memory of their own."""
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "biufc":
        return [torch.from_numpy(np.array(result))]
    if isinstance(result, torch.Tensor):
        return [read(result).to_dense()]
    if isinstance(result, list | tuple):
        return [part for one in result for part in parts_of_a_result(one, read)]
    if isinstance(result, float):
        return [torch.tensor(result, dtype=torch.float64)]
    is_simple = isinstance(result, bool | int | str | torch.dtype | None)
    return [result if is_simple else type(result).__name__]


def assert_alike(
    got: list[Any], expected: list[Any], off: float = 1e-4, any_dtype: bool = False
) -> None:
    assert len(got) == len(expected), f"expected {len(expected)} results, got {len(got)}"
    for one, due in zip(got, expected, strict=True):
        if not (isinstance(one, torch.Tensor) and isinstance(due, torch.Tensor)):
            is_equal = type(one) is type(due) and one == due
            assert is_equal or (any_dtype and isinstance(due, torch.dtype)), (
                f"expected {due!r:.60}, got {one!r:.60}"
            )
            continue
        assert one.shape == due.shape, f"expected shape {tuple(due.shape)}, got {tuple(one.shape)}"
        assert any_dtype or one.dtype == due.dtype, f"expected {due.dtype}, got {one.dtype}"
        ours, theirs = (x.cpu().to(torch.complex128).flatten() for x in (one, due))
        size = float(theirs[theirs.isfinite()].abs().max()) if theirs.isfinite().any() else 0.0
        share = max(off, 4 * torch.finfo(due.dtype).eps) if due.is_floating_point() else 0.0
        apart = ~torch.isclose(ours, theirs, 0, share * size, equal_nan=True)
        if apart.any():
            first = int(apart.nonzero()[0])
            seen = (
                f"expected {due.flatten()[first].item():.6g}, got {one.flatten()[first].item():.6g}"
            )
            raise AssertionError(f"{seen}; {int(apart.sum())} of {len(apart)} differ")
