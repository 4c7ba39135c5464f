"""The base of wrappers that store their value in another form.

The inner tensors encode one whole, contiguous array. An instance's own size, stride and offset
pick a window of that array. So a view shares its base's inner tensors, and a write through either
is encoded back into them, or raises if the format cannot hold it. No write is lost.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, distributed
from subclass_lab.reducers import ReducibleMixin
from subclass_lab.zoo.wrapper import WrapperTensor, like_base

aten = torch.ops.aten
Handler = Callable[..., Any]


class EncodedTensor(ReducibleMixin, WrapperTensor):
    # The attributes that hold the encoding. The first has the dtype of the value.
    part_names: ClassVar[tuple[str, ...]]
    # Its other attributes, which no write changes.
    constant_names: ClassVar[tuple[str, ...]] = ()
    # Faster ways than decoding. A handler returns NotImplemented to decline.
    handled_ops: ClassVar[dict[Any, Handler]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.handled_ops = {**cls.handled_ops, **vars(cls).get("handled_ops", {})}

    @classmethod
    def implements(cls, *ops: Any) -> Callable[[Handler], Handler]:
        """Enter a function into this class's ``handled_ops``."""

        def enter(handler: Handler) -> Handler:
            cls.handled_ops.update(dict.fromkeys(ops, handler))
            return handler

        return enter

    @property
    def whole_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def decode(self) -> Tensor:
        """The whole array, as a new contiguous tensor."""
        raise NotImplementedError

    @classmethod
    def encode(cls, whole: Tensor) -> tuple[Tensor, ...]:
        """The parts for ``whole``. Raises if the format cannot hold it."""
        raise NotImplementedError

    @classmethod
    def can_hold(cls, dtype: torch.dtype) -> bool:
        return not dtype.is_complex  # a conjugate view is not a window

    @classmethod
    def wrap_result(cls, dense: Tensor) -> Tensor:
        """What an operator returns, when it was computed on decoded arguments."""
        return dense

    @property
    def parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.part_names]

    def is_whole(self) -> bool:
        return self.shape == self.whole_shape and self.is_contiguous() and not self.storage_offset()

    def rebuilt(self, parts: list[Tensor], window: Tensor | None = None) -> Self:
        """An instance on ``parts``, with the geometry of ``window`` or of this one."""
        window = self if window is None else window
        twin = dispatch.make_wrapper_subclass(
            type(self),
            window.shape,
            strides=window.stride(),
            storage_offset=window.storage_offset(),
            dtype=parts[0].dtype,
            device=parts[0].device,
        )
        vars(twin).update(zip(self.part_names, parts, strict=True))
        vars(twin).update((name, getattr(self, name)) for name in self.constant_names)
        return twin

    def _window_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        handler = cls.handled_ops.get(func)
        result = handler(*args, **kwargs) if handler else NotImplemented
        if result is NotImplemented:
            result = dispatch.decompose_if_skipped(func, args, kwargs)
        if result is not NotImplemented:
            return result
        # _unsafe_view aliases its input, though its schema does not say so.
        if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
            result = cls._view(func, args, kwargs)
        else:
            result = cls._through_dense(func, args, kwargs)
        return dispatch.return_and_correct_aliasing(func, args, kwargs, result)

    @classmethod
    def _view(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base = args[0]
        refusal = NotImplementedError(f"{func} cannot be a window of a {cls.__name__}")
        replaces_memory = func.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_)
        if replaces_memory or not isinstance(base, cls):
            raise refusal

        def window(view: Tensor) -> Tensor:
            if view.dtype != base.dtype or view.is_conj() or view.is_neg():
                raise refusal
            with like_base(base):
                return base.rebuilt(base.parts, view)

        # A meta tensor works out the geometry, and checks the arguments, without any data.
        hollow = torch.empty(math.prod(base.whole_shape), dtype=base.dtype, device="meta")
        views = func(base._window_of(hollow), *args[1:], **kwargs)
        return dispatch.tree_map_only(Tensor, window, views)

    @classmethod
    def _through_dense(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        wholes: dict[int, Tensor] = {}  # aliases get windows of one array, as plain views would
        windows: dict[int, Tensor] = {}

        def unwrap(tensor: EncodedTensor) -> Tensor:
            key = id(tensor.parts[0])
            if key not in wholes:
                wholes[key] = tensor.decode()
            return windows.setdefault(id(tensor), tensor._window_of(wholes[key]))

        dense_args, dense_kwargs = dispatch.tree_map_only(cls, unwrap, (args, kwargs))
        result = distributed.finished(func, func(*dense_args, **dense_kwargs))
        written = dispatch.written_arguments(func, args, kwargs)
        for tensor in written:
            if isinstance(tensor, cls):
                if windows[id(tensor)].shape != tensor.shape:
                    raise NotImplementedError(f"{func} cannot resize a {cls.__name__}")
                tensor._store(wholes[id(tensor.parts[0])])
        if func.namespace == "c10d":  # it returns its own arguments, and its work
            given = {id(windows[id(t)]): t for t in written if isinstance(t, cls)}
            return dispatch.tree_map_only(Tensor, lambda t: given.get(id(t), t), result)
        return result if written else dispatch.tree_map_only(Tensor, cls.wrap_result, result)

    def _store(self, whole: Tensor) -> None:
        for part, new in zip(self.parts, self.encode(whole), strict=True):
            if part.shape == new.shape:
                part.copy_(new)
            else:
                part.set_(new)  # type: ignore[call-overload]  # in place, so that views see it


def _convert(
    tensor: EncodedTensor,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    layout: torch.layout | None = None,
    memory_format: torch.memory_format | None = None,
    **transfer_options: Any,
) -> Any:
    """``clone`` and ``to``, on the parts: encoding again could move a lossy value."""
    dtype = dtype or tensor.dtype
    keeps_order = memory_format in (None, torch.preserve_format, torch.contiguous_format)
    if not (tensor.is_whole() and tensor.can_hold(dtype) and keeps_order):
        return NotImplemented
    values, *others = tensor.parts
    parts = [values.to(device, dtype, copy=True), *(p.to(device, copy=True) for p in others)]
    return tensor.rebuilt(parts)


EncodedTensor.handled_ops = {
    aten.clone.default: _convert,
    aten._to_copy.default: _convert,
    aten._pin_memory.default: lambda x, *_: x.rebuilt([part.pin_memory() for part in x.parts]),
    aten.is_pinned.default: lambda x, *_: all(part.is_pinned() for part in x.parts),
}
