"""Controls: the smallest subclass of each family.

Each does what torch's docs and error messages ask, and nothing more. A cell that a control fails
is blamed on torch, whoever else fails it.
"""

from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab._torch import compiler, dispatch, shell
from subclass_lab.info import SubclassInfo
from subclass_lab.vocabulary.profiles import (
    BREAKS_GRAPHS,
    CALLS_DIRECTLY,
    FORWARDS,
    IS_A_VIEW,
    MIRRORS_BITS,
)

FlagItems = tuple[tuple[str, Any], ...]


class WrapperControl(Tensor):
    __torch_function__ = dispatch.disabled_torch_function

    def __new__(cls, inner: Tensor) -> Self:
        geometry = inner.shape, inner.stride(), inner.storage_offset()
        return cls._make_wrapper_subclass(cls, *geometry, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner: Tensor) -> None:
        self.wrapped = inner.detach() if inner.requires_grad else inner

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__(tensor_contents=repr(self.wrapped))  # type: ignore[call-arg]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        bare = dispatch.tree_map_only(cls, lambda t: t.wrapped, (args, kwargs or {}))
        result = dispatch.tree_map_only(Tensor, cls, func(*bare[0], **bare[1]))
        return dispatch.return_and_correct_aliasing(func, args, kwargs or {}, result)


class TraceableControl(WrapperControl):
    def __tensor_flatten__(self) -> tuple[list[str], FlagItems]:
        return ["wrapped"], ()

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, flags: FlagItems, size: Any, stride: Any) -> Self:
        return cls(parts["wrapped"])


class FlaggedControl(WrapperControl):
    """With the subject's dispatch flags, and ``extras`` of its unusual dtypes."""

    def __new__(cls, inner: Tensor, flags: FlagItems, extras: Any = ()) -> Self:
        geometry = inner.shape, inner.stride(), inner.storage_offset()
        options = dict(flag for flag in flags if flag != MIRRORS_BITS)
        return cls._make_wrapper_subclass(
            cls, *geometry, dtype=inner.dtype, device=inner.device, **options
        )

    def __init__(self, inner: Tensor, flags: FlagItems, extras: Any = ()) -> None:
        super().__init__(inner)
        self.flags, self.extras = flags, extras
        if MIRRORS_BITS in flags:
            shell.set_bits(self, {"conj": inner.is_conj(), "neg": inner.is_neg()})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if dispatch.is_query(func):
            return dispatch.answer_query(func, args[0].wrapped, *args[1:])
        source = next(x for x in dispatch.tree_leaves((args, kwargs)) if isinstance(x, cls))
        is_clone = func is torch.ops.aten.clone.default
        extras = tuple(map(torch.clone, source.extras)) if is_clone else source.extras
        bare = dispatch.tree_map_only(cls, lambda t: t.wrapped, (args, kwargs or {}))
        result = func(*bare[0], **bare[1])
        result = dispatch.tree_map_only(Tensor, lambda t: cls(t, source.flags, extras), result)
        return dispatch.return_and_correct_aliasing(func, args, kwargs or {}, result)


class FlaggedTraceableControl(FlaggedControl):
    def __tensor_flatten__(self) -> tuple[list[str], FlagItems]:
        return ["wrapped"], self.flags

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, flags: FlagItems, size: Any, stride: Any) -> Self:
        return cls(parts["wrapped"], flags)


class FunctionControl(Tensor):
    """Hands one attribute on to its results."""

    extras: Any = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        sources = [x for x in dispatch.tree_leaves((args, kwargs)) if isinstance(x, cls)]
        for tensor in dispatch.tree_leaves(result):
            is_new = isinstance(tensor, cls) and not any(tensor is source for source in sources)
            if is_new and sources and func is not Tensor.__deepcopy__:
                tensor.extras = sources[0].extras
        return result

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:  # deepcopy's error asks for it
        empty: Any = super().new_empty(*args, **kwargs).as_subclass(type(self))
        empty.extras = self.extras
        return empty


class GraphBreakingControl(FunctionControl):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        compiler.break_the_graph()
        return result


class DirectControl(FunctionControl):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with dispatch.without_subclass_functions():
            result = func(*args, **(kwargs or {}))
            is_new = type(result) is Tensor and not any(result is given for given in args)
            is_wrapped = is_new and func not in torch.overrides.get_default_nowrap_functions()
            if is_wrapped:
                result = result.as_subclass(cls)
                result.extras = next((x.extras for x in args if isinstance(x, cls)), None)
            return result


class ProxyControl(FunctionControl):
    """Its own storage is only a shell, which is all that a call past the handler sees."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        bare = dispatch.tree_map_only(cls, lambda t: t.wrapped, (args, kwargs or {}))
        return dispatch.tree_map_only(Tensor, cls.around, func(*bare[0], **bare[1]))

    @classmethod
    def around(cls, inner: Tensor) -> Tensor:
        proxy: Any = inner.as_subclass(cls)
        proxy.wrapped = inner
        return proxy


class ParameterControl(torch.nn.Parameter):
    label = "control"  # a default, so that only an edited one can be lost


def _inner_of(control: Any) -> Tensor:
    return control.wrapped


def control_info(
    family: str, flags: FlagItems, unusual_dtypes: tuple[str, ...], reads_inner: bool
) -> SubclassInfo:
    cls: Any = (_FLAGGED if flags or unusual_dtypes else _BARE)[family]
    cls = GraphBreakingControl if BREAKS_GRAPHS in flags else cls
    cls = DirectControl if CALLS_DIRECTLY in flags else cls
    dtypes = tuple(getattr(torch, name) for name in unusual_dtypes)

    def extras(dense: Tensor) -> tuple[Tensor, ...]:
        # Torch mishandles some dtypes wherever they sit, so the control carries the subject's.
        return tuple(dense.new_zeros(16, dtype=torch.uint8).view(dtype) for dtype in dtypes)

    def build(dense: Tensor) -> Tensor:
        if cls is Tensor:
            return dense
        if FORWARDS in flags:
            return ProxyControl.around(dense)
        if cls is torch.nn.Parameter:
            return cls(dense, False)
        if issubclass(cls, FlaggedControl):
            return cls(dense, flags, extras(dense) if dtypes else ())
        is_view = IS_A_VIEW in flags
        control: Any = (
            dense.as_subclass(cls) if is_view else shell.make_subclass(cls, dense, False, {})
        )
        control.extras = extras(dense) if dtypes else ()
        if cls is ParameterControl:
            vars(control).update(label=cls.label)
        return control

    factory = cls if cls in (WrapperControl, TraceableControl) else build
    ways: Any = {"from_dense": factory, "to_dense": _inner_of if reads_inner else None}
    return SubclassInfo(f"{family} control", None, "Parameter" not in family, **ways)


_BARE = {
    "plain": Tensor,
    "plain Parameter": torch.nn.Parameter,
    "wrapper": WrapperControl,
    "traceable wrapper": TraceableControl,
    "__torch_function__": FunctionControl,
    "Parameter": ParameterControl,
}
_FLAGGED = _BARE | {"wrapper": FlaggedControl, "traceable wrapper": FlaggedTraceableControl}


def family_of(tensor: Tensor) -> str:
    if type(tensor) is Tensor:
        return "plain"
    if shell.has_dispatch(type(tensor)) and shell.kind_of(tensor) is not shell.ShellKind.STORAGE:
        return "traceable wrapper" if dispatch.is_traceable_wrapper_subclass(tensor) else "wrapper"
    return "Parameter" if issubclass(type(tensor), torch.nn.Parameter) else "__torch_function__"
