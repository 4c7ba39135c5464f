"""A wrapper that hands every operator to one inner tensor."""

import contextlib
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, operators, shell
from subclass_lab._torch.operators import FACTS, SchemaFacts
from subclass_lab.bases import _axes, _fields
from subclass_lab.bases._fields import IMMUTABLE
from subclass_lab.bases._traceable import FieldedWrapper
from subclass_lab.bases._wrapper import like_base

_make_wrapper, _STRIDED = dispatch.make_wrapper_subclass, torch.strided


class ForwardingTensor(FieldedWrapper):
    """``Cls(dense, requires_grad=None, **fields)`` holds ``dense`` as ``wrapped``, without a copy.

    Every result is an instance, with the fields of its operands.
    """

    wrapped: Tensor
    dispatch_flags: ClassVar[dict[str, Any]] = {}
    _mirrored: ClassVar[str] = "wrapped"  # it has the geometry of this attribute

    @classmethod
    def compute(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run an ATen operator on unwrapped arguments. Override it to watch or to change that."""
        return func(*args, **kwargs)

    @classmethod
    def _from_dense(cls, dense: Tensor, fields: dict[str, Any]) -> Self:
        result = cls._around(dense.wrapped if cls._is_kin(dense) else dense)  # type: ignore[attr-defined]
        _fields.give(result, fields, True)
        return result

    @classmethod
    def _around(cls, inner: Tensor) -> Self:
        shape, stride, offset = inner.shape, inner.stride(), inner.storage_offset()
        dtype, device, flags = inner.dtype, inner.device, cls.dispatch_flags
        result = _make_wrapper(cls, shape, stride, offset, None, dtype, _STRIDED, device, **flags)
        result.wrapped = inner
        if inner.is_conj() or inner.is_neg():  # torch ignores the bits of an inner tensor
            shell.set_bits(result, {"conj": inner.is_conj(), "neg": inner.is_neg()})
        return result

    def _stored_parts(self) -> list[str]:
        return ["wrapped"]

    def _flattened(self) -> tuple[list[str], None]:
        return ["wrapped"], None

    @classmethod
    def _unflattened(cls, tensors: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Self:
        return cls._around(tensors["wrapped"])

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """The commonest calls, in as few steps as can be. ``_dispatch`` does the same for any."""
        facts = FACTS.get(id(func)) or operators.schema_facts(func)
        if not facts.is_ordinary or len(types) != 1 or cls._has_axes:
            return cls._dispatch(facts, args, kwargs or {})
        lead, bare = None, []
        for arg in args:
            if type(arg) is cls:
                if lead is None:
                    lead = arg
                elif arg is not lead:
                    for name in cls._field_names:
                        if getattr(arg, name) is not getattr(lead, name):
                            return cls._dispatch(facts, args, kwargs or {})
                arg = arg.wrapped
            elif type(arg) is list and arg and type(arg[0]) is not int:
                return cls._dispatch(facts, args, kwargs or {})
            bare.append(arg)
        if lead is None or (kwargs and not IMMUTABLE.issuperset(map(type, kwargs.values()))):
            return cls._dispatch(facts, args, kwargs or {})

        inner = cls.compute(func, bare, kwargs or {})
        if facts.is_in_place:
            if lead is args[0] and lead.wrapped.shape != lead.shape:
                lead._follow_inner()  # addbmm_ resizes its target
            return args[0]
        is_view = facts.is_view
        is_simple = type(inner) is Tensor and inner.layout is _STRIDED
        if is_simple and is_view:
            is_simple = lead is args[0] and lead.is_inference() == torch.is_inference_mode_enabled()
        if not is_simple:
            return cls._wrapped(facts, inner, args, _fields.held_by(lead))
        result = cls._around(inner)
        for name in cls._field_names:
            value = getattr(lead, name)
            if not (is_view or type(value) in IMMUTABLE):
                value = _fields.copied(value, inner.device)
            setattr(result, name, value)
        if is_view:
            operators.share_outer_storage(result, lead)
        return result

    @classmethod
    def _dispatch(cls, facts: SchemaFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        func = facts.func
        if facts.is_query:
            return dispatch.answer_query(func, args[0].wrapped, *args[1:])
        if facts.is_composite:
            return operators.run_as_parts(func, args, kwargs)
        if cls._fields and _fields.is_for_each(facts.name, args):
            return _fields.for_each_position(func, args, kwargs)
        operands: list[Any] = []
        if facts.reshapes and cls._is_kin(args[0]) and type(args[0].wrapped) is Tensor:
            with like_base(args[0]):  # a shallow copy holds the same inner tensor
                args[0].wrapped = args[0].wrapped.detach()
        bare = cls._unwrapped(args, operands)
        bare_kwargs = {name: cls._unwrapped(value, operands) for name, value in kwargs.items()}
        fields = _fields.agreed(cls, facts.name, operands)
        shapes = [operand.wrapped.shape for operand in operands]
        inner = cls.compute(func, bare, bare_kwargs)

        for operand, shape in zip(operands, shapes, strict=True):
            if operand.wrapped.shape != shape or (facts.reshapes and operand is args[0]):
                operand._follow_inner()  # out= may have resized it
        if facts.is_in_place or facts.reshapes:
            return args[0]
        result = cls._wrapped(facts, inner, args, fields)
        if not facts.is_ordinary:  # what it wrote to, it returns itself
            return dispatch.return_and_correct_aliasing(func, args, kwargs, result)
        if cls._has_axes:
            results = [x for x in dispatch.tensors_in(result) if type(x) is cls]
            call = func, (*args[:1], *bare[1:]), bare_kwargs
            _axes.follow(cls, facts.name, call, operands, results)
        return result

    @classmethod
    def _unwrapped(cls, value: Any, operands: list[Any]) -> Any:
        if isinstance(value, list | tuple):
            return [cls._unwrapped(one, operands) for one in value]
        if not cls._is_kin(value):
            return value
        operands.append(value)
        return value.wrapped

    @classmethod
    def _wrapped(cls, facts: SchemaFacts, inner: Any, args: Any, fields: dict[str, Any]) -> Any:
        is_view = facts.is_view and cls._is_kin(args[0])

        def wrap(tensor: Tensor) -> Tensor:
            if tensor.layout is not _STRIDED:
                return tensor
            result = cls._around(tensor)
            _fields.give(result, fields, is_view)
            if is_view:
                operators.share_outer_storage(result, args[0])
            return result

        with like_base(args[0]) if is_view else contextlib.nullcontext():
            return dispatch.tree_map_only(Tensor, wrap, inner)

    def _follow_inner(self) -> None:
        with like_base(self):
            self._become(self._around(self.wrapped))
        _axes.drop(self)

    def numpy(self, *, force: bool = False) -> Any:
        if self.requires_grad and not force:
            raise RuntimeError("call detach() before numpy() on a tensor that requires grad")
        return self.wrapped.numpy(force=force)
