"""What CUDA's kernels refuse and the CPU's take, so that the simulated device refuses it too."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

aten = torch.ops.aten
# These take a CPU tensor of any size.
CROSSING = ("copy_", "_to_copy", "_ctc_loss", "_ctc_loss_backward", "is_set_to")
# These read a 0-d CPU tensor as a number, or are pointwise without the tag.
_TAKING_SCALARS = (
    *("fill", "masked_fill", "index_fill", "index_put", "_index_put_impl", "_unsafe_index_put"),
    *("copy", "linspace", "logspace", "randint_like", "bernoulli", "is_same_size"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"),
    *("floor_divide", "rsub", "complex", "polar", "dist", "allclose", "mse_loss", "smooth_l1_loss"),
    *("__irshift__", "__ilshift__", "_new_zeros_with_same_feature_meta", "_has_same_storage_numel"),
)
_TAKING_SCALARS_TOO = ("_foreach_", "_fused_", "_scaled_dot_product_")  # a rate, or a seed
_SCALED_PRODUCTS = ("_scaled_mm", "_scaled_mm_v2")
_ALIGNMENT = 16


@functools.cache
def takes_scalars(op: Any) -> bool:
    """Whether a 0-d CPU tensor may stand among its operands. Any other kernel needs the device."""
    if op.namespace != "aten":
        return True  # a custom kernel makes its own rules
    name = op.overloadpacket.__name__
    functional = name if name.endswith("__") else name.removesuffix("_")
    if functional in _TAKING_SCALARS or name.startswith(_TAKING_SCALARS_TOO):
        return True
    # Not every in-place or out= form has the tag.
    family = getattr(aten, functional, op.overloadpacket)
    is_pointwise = (torch.Tag.pointwise in getattr(family, one).tags for one in family.overloads())
    return torch.Tag.pointwise in op.tags or any(is_pointwise)


def require_its_layout(op: Any, args: Sequence[Any]) -> None:
    """cuBLAS multiplies float8 only as rows times columns, in tiles."""
    if op.overloadpacket.__name__ not in _SCALED_PRODUCTS or {args[0].dim(), args[1].dim()} != {2}:
        return
    left, right = args[:2]
    if any(size % _ALIGNMENT for size in right.shape):
        sizes = f"{tuple(left.shape)} and {tuple(right.shape)}"
        problem = f"both sizes of the second matrix to be multiples of {_ALIGNMENT}, not {sizes}"
    elif left.numel() and right.numel() and (left.stride(1), right.stride(0)) != (1, 1):
        strides = f"{left.stride()} and {right.stride()}"
        problem = f"a row-major and a column-major matrix, not the strides {strides}"
    elif left.dtype is right.dtype is torch.float8_e5m2:
        problem = "one matrix that is not float8_e5m2"
    else:
        return
    raise RuntimeError(f"{op} needs, as on CUDA, {problem}")
