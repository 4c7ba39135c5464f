"""A wrapper written by hand, with torch's own pickling and copying. The specimens start from it."""

import contextlib
from typing import Any, ClassVar

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, operators, shell
from subclass_lab.bases._wrapper import WrapperTensor, like_base


class HandWritten(WrapperTensor):
    dispatch_flags: ClassVar[dict[str, Any]] = {}

    @classmethod
    def get_wrapper_properties(
        cls, inner: Tensor, requires_grad: bool = False
    ) -> tuple[Tensor, dict[str, Any]]:
        return inner, {"requires_grad": requires_grad, **cls.dispatch_flags}

    def __init__(self, inner: Tensor, requires_grad: bool = False) -> None:
        # Autograd runs on the wrapper. An inner tensor that required grad would record it twice.
        self.wrapped = inner.detach() if inner.requires_grad else inner  # Tensor has an inner()
        shell.set_bits(self, {"conj": inner.is_conj(), "neg": inner.is_neg()})

    @classmethod
    def compute(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run the operator on unwrapped arguments."""
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if dispatch.is_query(func):
            return dispatch.answer_query(func, args[0].wrapped, *args[1:])
        if operators.has_composite_kernel(func):
            return operators.run_as_parts(func, args, kwargs)

        written = [t for t in dispatch.written_arguments(func, args, kwargs) if isinstance(t, cls)]
        if torch.Tag.inplace_view in func.tags and written and type(written[0].wrapped) is Tensor:
            with like_base(written[0]):  # a shallow copy holds the same inner tensor
                written[0].wrapped = written[0].wrapped.detach()
        shapes = [tensor.wrapped.shape for tensor in written]
        # Other subclasses stay wrapped, so this call reaches their handlers in turn.
        result = cls.compute(
            func, *dispatch.tree_map_only(cls, lambda t: t.wrapped, (args, kwargs))
        )
        with like_base(args[0]) if func.is_view else contextlib.nullcontext():
            result = dispatch.tree_map_only(Tensor, cls, result)

        if torch.Tag.inplace_view not in func.tags:
            for tensor, shape in zip(written, shapes, strict=True):
                if tensor.wrapped.shape != shape:  # out= resized it
                    tensor._follow_inner()
        elif written and cls.dispatch_flags:  # torch cannot reshape what answers in Python
            written[0]._follow_inner()
            return written[0]
        return dispatch.return_and_correct_aliasing(func, args, kwargs, result)

    def _follow_inner(self) -> None:
        with like_base(self):
            shell.set_raw_property(self, "data", type(self)(self.wrapped))

    def numpy(self, *, force: bool = False) -> Any:
        if self.requires_grad and not force:
            raise RuntimeError("call detach() before numpy() on a tensor that requires grad")
        return self.wrapped.numpy(force=force)
