"""Controls: the smallest subclass of each family.

Each does what torch's docs and error messages ask, and nothing more. A cell that a control fails
is torch's doing, whoever else fails it.
"""

from typing import Any, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, shell
from subclass_lab.info import SubclassInfo

FlagItems = tuple[tuple[str, Any], ...]
# Torch's docs do not ask a wrapper to carry its inner tensor's conjugate and negative bits. One
# that does meets other faults of torch than one that does not, so a control follows its subject.
MIRRORS_BITS = ("mirrors_bits", True)


class WrapperControl(Tensor):
    __torch_function__ = dispatch.disabled_torch_function

    def __new__(cls, inner: Tensor, flags: FlagItems = (), extras: Any = ()) -> Self:
        return dispatch.make_wrapper_subclass(
            cls,
            inner.shape,
            strides=inner.stride(),
            storage_offset=inner.storage_offset(),
            dtype=inner.dtype,
            device=inner.device,
            **dict(flag for flag in flags if flag != MIRRORS_BITS),
        )

    def __init__(self, inner: Tensor, flags: FlagItems = (), extras: Any = ()) -> None:
        self.wrapped = inner.detach() if inner.requires_grad else inner
        self.flags, self.extras = flags, extras
        if MIRRORS_BITS in flags:
            shell.set_bits(self, {"conj": inner.is_conj(), "neg": inner.is_neg()})

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__(tensor_contents=repr(self.wrapped))  # type: ignore[call-arg]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if dispatch.is_query(func):
            return dispatch.answer_query(func, args[0].wrapped, *args[1:])
        source = _first(cls, args, kwargs)
        bare_args, bare_kwargs = dispatch.tree_map_only(cls, lambda t: t.wrapped, (args, kwargs))
        is_clone = func is torch.ops.aten.clone.default
        extras = tuple(map(torch.clone, source.extras)) if is_clone else source.extras
        result = dispatch.tree_map_only(
            Tensor, lambda t: cls(t, source.flags, extras), func(*bare_args, **bare_kwargs)
        )
        return dispatch.return_and_correct_aliasing(func, args, kwargs, result)


class TraceableControl(WrapperControl):
    def __tensor_flatten__(self) -> tuple[list[str], FlagItems]:
        return ["wrapped"], self.flags

    @classmethod
    def __tensor_unflatten__(
        cls, parts: dict[str, Tensor], flags: FlagItems, size: Any, stride: Any
    ) -> Self:
        return cls(parts["wrapped"], flags)


class FunctionControl(Tensor):
    """Hands one attribute on to its results."""

    extras: Any = None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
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


class ParameterControl(torch.nn.Parameter):
    label = "control"  # a default, so that only an edited one can be lost


def _first(cls: type, *trees: Any) -> Any:
    return next(leaf for leaf in dispatch.tree_leaves(trees) if isinstance(leaf, cls))


def control_info(family: str, flags: FlagItems, unusual_dtypes: tuple[str, ...]) -> SubclassInfo:
    def build(dense: Tensor) -> Tensor:
        # Torch mishandles some dtypes wherever they sit, so the control carries the subject's.
        extras = tuple(
            torch.zeros(16, dtype=torch.uint8, device=dense.device).view(getattr(torch, name))
            for name in unusual_dtypes
        )
        cls: Any = _CLASSES[family]
        if cls is Tensor:
            return dense
        if issubclass(cls, WrapperControl):
            return cls(dense, flags, extras)
        control = shell.make_subclass(cls, dense, False, {})
        control.extras = extras
        if cls is ParameterControl:
            vars(control).update(label=cls.label)
        return control

    return SubclassInfo(f"{family} control", None, family != "Parameter", from_dense=build)


_CLASSES = {
    "plain": Tensor,
    "wrapper": WrapperControl,
    "traceable wrapper": TraceableControl,
    "__torch_function__": FunctionControl,
    "Parameter": ParameterControl,
}


def family_of(tensor: Tensor) -> str:
    if type(tensor) is Tensor:
        return "plain"
    if shell.has_dispatch(type(tensor)) and shell.kind_of(tensor) is not shell.Kind.STORAGE:
        return "traceable wrapper" if dispatch.is_traceable_wrapper_subclass(tensor) else "wrapper"
    return "Parameter" if issubclass(type(tensor), torch.nn.Parameter) else "__torch_function__"
