"""What a ``__torch_dispatch__`` handler needs."""

import contextlib
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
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
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
with_subclass_functions = torch._C._EnableTorchFunction  # type: ignore[attr-defined]
without_dispatch_modes = _disable_current_modes
make_wrapper_subclass = Tensor._make_wrapper_subclass

# What a dispatch flag routes to Python. The overloads vary between versions; the names do not.
_QUERIES = frozenset(
    {"size", "stride", "dim", "numel", "storage_offset", "device", "layout"}
    | {"is_contiguous", "is_strides_like_format", "is_non_overlapping_and_dense"}
)
_SIMPLE = frozenset({type(None), bool, int, float, str, torch.dtype})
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


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """For the lab's own work, which no mode is to see."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def makes_fake_tensors() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def leaves_of(tree: Any) -> list[Any]:
    """As ``tree_leaves``. This and ``map_tensors`` are far quicker on the usual containers."""
    cls = type(tree)
    if cls is tuple or cls is list or cls is dict:
        return [leaf for one in (tree.values() if cls is dict else tree) for leaf in leaves_of(one)]
    return [tree] if cls in _SIMPLE or isinstance(tree, Tensor) else tree_leaves(tree)


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    cls = type(tree)
    if cls is tuple or cls is list:
        return cls([map_tensors(function, one) for one in tree])
    if cls is dict:
        return {key: map_tensors(function, one) for key, one in tree.items()}
    if isinstance(tree, Tensor):
        return function(tree)
    return tree if cls in _SIMPLE else tree_map_only(Tensor, function, tree)


@script_form_of(map_tensors)
def _map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map_only(Tensor, function, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


@script_form_of(tensors_in)
def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def written_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that an ATen operator writes to."""
    specs = func._schema.arguments
    given = dict(zip((spec.name for spec in specs), args, strict=False)) | kwargs
    written = [spec.name for spec in specs if spec.alias_info and spec.alias_info.is_write]
    if func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_"):
        written = [specs[0].name]  # the schema of a collective does not say so
    return tensors_in([given[name] for name in given if name in (*written, *_SILENTLY_WRITTEN)])


class OfOneThread(TorchDispatchMode):
    """Torch's own way of entering a mode also sets flags that every thread reads."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and the guard is slow

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)


class Recorder(TorchDispatchMode):
    """Notes the ATen operators that run."""

    def __init__(self, on_result: Callable[[Any, Any], object] | None = None) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self._on_result = on_result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and the guard is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.append(func)
        if is_query(func) and isinstance(args[0], Tensor) and has_dispatch(type(args[0])):
            return type(args[0]).__torch_dispatch__(func, types, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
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


OnCall = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[..., Any]], Any]


class Intercepting(Recorder):
    """Hands each ATen call to ``on_call(func, args, kwargs, run)``, which calls ``run``."""

    def __init__(self, on_call: OnCall) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = functools.partial(super().__torch_dispatch__, func, types)
        return run(args, kwargs) if is_query(func) else self._on_call(func, args, kwargs or {}, run)


class InterceptingInThisThread(OfOneThread, Intercepting):
    pass


class InterceptingFunctions(TorchFunctionMode):
    """The same above autograd, for a class that computes in ``__torch_function__``."""

    def __init__(self, on_call: OnCall) -> None:
        super().__init__()
        self._on_call = on_call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._on_call(func, args, kwargs or {}, lambda args, kwargs: func(*args, **kwargs))


def handler_levels(cls: type[Tensor]) -> list[type[Intercepting | InterceptingFunctions]]:
    """A mode for each of the two handlers that the class has."""
    handler = getattr(cls.__torch_function__, "__func__", disabled_torch_function)
    inherited = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    has_function = handler not in (disabled_torch_function, inherited)
    return [Intercepting] * has_dispatch(cls) + [InterceptingFunctions] * has_function


def name_of_operator(func: Any) -> str:
    is_aten = isinstance(func, torch._ops.OpOverload)
    return str(func) if is_aten else resolve_name(func) or getattr(func, "__name__", str(func))


def operator_that_raised(error: BaseException) -> str | None:
    """What the innermost handler on the traceback was called for."""
    found: Any = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code, variables = frame.f_code, frame.f_locals
        given = [variables.get(name) for name in code.co_varnames[: min(code.co_argcount, 2)]]
        operators = [one for one in given if isinstance(one, torch._ops.OpOverload)]
        is_mode = bool(given) and isinstance(given[0], TorchDispatchMode | TorchFunctionMode)
        if operators and not is_mode and (found is None or "__torch_dispatch__" in code.co_name):
            found = operators[0]
        elif "__torch_function__" in code.co_name and given[1:] and not is_mode:
            found = given[1] if callable(given[1]) else found
    return operator_declined_in(error) or (found and name_of_operator(found))


def operator_declined_in(error: BaseException) -> str | None:
    """Torch raises this TypeError when every handler has returned NotImplemented."""
    form = r"(?:no implementation found|Multiple dispatch failed) for '(?:torch\._?ops\.)?([\w.]+)'"
    found = type(error) is TypeError and re.match(form, str((*error.args, "")[0]))
    return found[1] if found else None


def is_an_assertion(file: str, function: str) -> bool:
    """Whether this is ``torch._check``, ``torch._assert`` or one of their kin."""
    return file == torch.__file__ and function.startswith(("_check", "_assert"))


def function_handler_of(cls: type[Tensor]) -> Any:
    """The function itself, also while a watch stands in for it."""
    return inspect.unwrap(getattr(cls.__torch_function__, "__func__", cls.__torch_function__))
