"""What CUDA's kernels refuse and the CPU's take, so that the simulated device refuses it too."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from subclass_lab._torch import operators
from subclass_lab._torch.simulated.holes import NotSimulated

# These take a CPU tensor of any size.
CROSSING = ("copy_", "_to_copy", "_ctc_loss", "_ctc_loss_backward", "is_set_to")
# These take a 0-d CPU tensor as any operand, though they lack the tag "pointwise".
_LIKE_POINTWISE = (
    *("copy", "linspace", "logspace", "randint_like", "bernoulli", "is_same_size"),
    *("floor_divide", "rsub", "dist", "allclose", "mse_loss", "smooth_l1_loss"),
    *("__irshift__", "__ilshift__", "_new_zeros_with_same_feature_meta", "_has_same_storage_numel"),
)
# These take one only as these arguments. With none, they are pointwise and refuse all the same.
_ONLY_AS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("fill", "masked_fill", "index_fill"), ("value",)),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), ("values",)),
    **{f"{view}_scatter": ("src",) for view in ("slice", "select", "diagonal", "as_strided")},
    **{f"_fused_{name}": ("lr",) for name in ("adam", "adamw", "sgd", "adagrad")},
    "addcmul": ("tensor2", "scalars"),
    "addcdiv": ("scalars",),
    "lerp": ("weight", "weights"),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "gcd", "lcm", "nextafter", "equal"), ()),
    **dict.fromkeys(("logaddexp", "logaddexp2", "igamma", "igammac", "frexp"), ()),
}
_SCALED_PRODUCTS = ("_scaled_mm", "_scaled_mm_v2")
_ALIGNMENT, _BLOCK = 16, 128


@functools.cache
def takes_a_scalar(op: Any, argument: str) -> bool:
    """Whether that argument may be a 0-d CPU tensor."""
    if op.namespace != "aten":
        return True  # a custom kernel makes its own rules
    name = op.overloadpacket.__name__
    name = (name if name.endswith("__") else name.removesuffix("_")).removeprefix("_foreach_")
    if name in _ONLY_AS:
        return argument in _ONLY_AS[name]
    # Not every in-place or out= form has the tag.
    is_pointwise = torch.Tag.pointwise in op.tags or operators.is_pointwise(name)
    return name in _LIKE_POINTWISE or (is_pointwise and not name.endswith("_backward"))


def require_its_layout(op: Any, args: Sequence[Any]) -> None:
    """cuBLAS multiplies float8 only as rows times columns, in tiles."""
    if op.overloadpacket.__name__ not in _SCALED_PRODUCTS or {args[0].dim(), args[1].dim()} != {2}:
        return
    left, right = args[:2]
    if any(size % _ALIGNMENT for size in right.shape):
        sizes = f"{tuple(left.shape)} and {tuple(right.shape)}"
        problem = f"both sizes of the second matrix to be multiples of {_ALIGNMENT}, not {sizes}"
    elif left.numel() and right.numel() and not all(map(_is_row_major, (left, right.t()))):
        strides = f"{left.stride()} and {right.stride()}"
        problem = f"a row-major and a column-major matrix, not the strides {strides}"
    elif left.dtype is right.dtype is torch.float8_e5m2:
        problem = "one matrix that is not float8_e5m2"
    elif _has_a_scale_for_each_block(left, args[2]):
        raise NotSimulated("float8 product with a scale for each block")
    else:
        return
    raise RuntimeError(f"{op} needs, as on CUDA, {problem}")


def _is_row_major(matrix: Any) -> bool:
    return matrix.stride(1) == 1 and (len(matrix) == 1 or matrix.stride(0) > 0)


def _has_a_scale_for_each_block(left: Any, scales: Any) -> bool:
    """CUDA takes those, and the CPU does not."""
    scale = scales[0] if isinstance(scales, list) else scales
    blocks = -(-left.shape[1] // _BLOCK)
    return scale.dtype.itemsize == 1 or (blocks > 1 and scale.shape[1:] == (blocks,))
