"""What a ``__torch_dispatch__`` handler needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    is_traceable_wrapper_subclass,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from subclass_lab._script_forms import script_form_of
from subclass_lab._torch.shell import has_dispatch

__all__ = [
    "TorchDispatchMode",
    "is_traceable_wrapper_subclass",
    "return_and_correct_aliasing",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]

disabled_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass = Tensor._make_wrapper_subclass

# What a dispatch flag routes to Python. The overloads vary between versions; the names do not.
_QUERIES = frozenset(
    {"size", "stride", "dim", "numel", "storage_offset", "device", "layout"}
    | {"is_contiguous", "is_strides_like_format", "is_non_overlapping_and_dense"}
)
# Batch norm updates these without saying so in its schema.
_SILENTLY_WRITTEN = ("running_mean", "running_var")


def _query_name(func: Any) -> str:
    return func.overloadpacket.__name__.removeprefix("sym_")


def is_query(func: Any) -> bool:
    return _query_name(func) in _QUERIES


def answer_query(func: Any, tensor: Tensor, *args: Any) -> Any:
    """What ``tensor`` says to a size, stride, device or layout query."""
    name = _query_name(func)
    if name in ("device", "layout"):
        return getattr(tensor, name)
    if name == "is_contiguous":
        return tensor.is_contiguous(memory_format=args[0] if args else torch.contiguous_format)
    return getattr(tensor, name)(*args) if hasattr(Tensor, name) else func(tensor, *args)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def written_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an ATen operator writes to."""
    specs = func._schema.arguments
    given = dict(zip((spec.name for spec in specs), args, strict=False)) | kwargs
    written = [spec.name for spec in specs if spec.alias_info and spec.alias_info.is_write]
    return tensors_in([given[name] for name in given if name in (*written, *_SILENTLY_WRITTEN)])


def decompose_if_skipped(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a composite operator as its parts, or return NotImplemented if it is not one.

    Autograd normally does this. Inference mode skips autograd, and then ``reshape`` or ``to``
    arrives whole, with a schema that says "view" even when it copies.
    """
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite):
        return func._op_dk(composite, *args, **kwargs)
    return NotImplemented


class Recorder(TorchDispatchMode):
    """Notes the ATen operators that run, and the first that raises."""

    def __init__(self, on_result: Callable[[Any, Any], object] | None = None) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self.raised_in: Any = None
        self._on_result = on_result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and the guard is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.append(func)
        try:
            if is_query(func) and isinstance(args[0], Tensor) and has_dispatch(type(args[0])):
                return type(args[0]).__torch_dispatch__(func, types, args, kwargs or {})
            result = func(*args, **(kwargs or {}))
        except Exception:
            self.raised_in = self.raised_in or func
            raise
        if self._on_result:
            self._on_result(func, result)
        return result


@script_form_of(Recorder)
class _Watcher(TorchDispatchMode):
    def __init__(self, on_result: Any = lambda func, result: None) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self.on_result = on_result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.append(func)
        result = func(*args, **(kwargs or {}))
        self.on_result(func, result)
        return result


def share_storage(first: Tensor, second: Tensor) -> bool:
    """What autograd and the compiler take for aliasing; a wrapper's storage holds no data."""
    with torch._C.DisableTorchFunction():
        return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


@script_form_of(share_storage)
def _share_storage(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]
