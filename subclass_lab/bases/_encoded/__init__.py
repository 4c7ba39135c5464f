"""The base of wrappers that store their value in another form.

The parts encode one whole, contiguous array. An instance's own size, stride and offset pick a
window of that array. So a view shares the parts of its base, and a write through either is encoded
back into them, or raises. No write is lost.

Nothing is assumed of a format. Parts are cut by rows only where the class declares that they can be
(``rows``), or where the result has been decoded and found right (``guessing``).
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, operators
from subclass_lab._torch.operators import SchemaFacts
from subclass_lab.bases import _axes, _fields
from subclass_lab.bases._encoded import fast_paths, format, reading, residue, windows, writing
from subclass_lab.bases._encoded.copies import ON_THE_PARTS
from subclass_lab.bases._encoded.format import Format, Parts, attribute_for
from subclass_lab.bases._equality import are_equal
from subclass_lab.bases._traceable import FieldedWrapper
from subclass_lab.bases._wrapper import like_base

Handler = Callable[..., Any]
_OF_THE_SHAPE_ALONE = frozenset(
    [f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn")]
    + [f"new_{name}" for name in ("empty", "empty_strided", "zeros", "ones", "full")]
)


class EncodedTensor(FieldedWrapper):
    """``Cls(dense, requires_grad=None, **fields)`` stores what ``encode`` returns.

    Views and copies are instances. Other operators decode, and return plain tensors.
    """

    encode: ClassVar[Callable[..., Parts]]
    decode: ClassVar[Callable[..., Tensor]]
    independent_rows: ClassVar[int] = False
    shared_parts: ClassVar[tuple[str, ...]] = ()
    keeps_residue: ClassVar[bool] = True
    holds_any_value: ClassVar[bool] = True
    handled_ops: ClassVar[dict[Any, Handler]] = {}
    residue: Tensor | None = None
    _part_names: tuple[str, ...] = ()
    _setting_names: ClassVar[tuple[str, ...]] = ()
    frame: Tensor  # of the shape (0, *whole_shape), which can then be symbolic in a graph

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A handler knows what the parts mean, so it is of no use to a child that decodes anew.
        decoder = next((base for base in cls.__mro__ if "decode" in vars(base)), object)
        alike = [b for b in cls.__mro__ if issubclass(b, decoder) or not hasattr(b, "decode")]
        inherited = (vars(base).get("handled_ops", {}) for base in reversed(alike))
        cls.handled_ops = {op: handler for table in inherited for op, handler in table.items()}
        if hasattr(cls, "encode") and hasattr(cls, "decode"):
            cls._part_names = format.usual_part_names(cls)
            cls._setting_names = format.setting_names(cls)
        _settle_its_rows(cls)

    @classmethod
    def implements(cls, *ops: Any) -> Callable[[Handler], Handler]:
        """Compute these operators without decoding. Return ``NotImplemented`` to decline."""

        def enter(handler: Handler) -> Handler:
            for op in ops:
                fast_paths.register(cls, op, handler)
            return handler

        return enter

    @classmethod
    def can_hold(cls, dtype: torch.dtype) -> bool:
        """A cast to any other dtype gives a plain tensor."""
        return dtype.is_floating_point and dtype.itemsize > 1

    @classmethod
    def encodes_in(cls, dtype: torch.dtype) -> torch.dtype:
        """What ``encode`` is given. In bfloat16, a quotient of 127 may round to 128."""
        return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype

    @classmethod
    def wrap_result(cls, dense: Tensor) -> Tensor:
        """What an operator returns, when it was computed on decoded arguments."""
        return dense

    @classmethod
    def from_parts(
        cls,
        parts: Parts,
        shape: Sequence[int],
        dtype: torch.dtype,
        requires_grad: bool = False,
        **fields: Any,
    ) -> Self:
        """An instance on parts that are encoded already."""
        format.require_decodable(cls, list(parts))
        result = cls._on({name: part.detach() for name, part in parts.items()}, shape, dtype)
        _fields.give(result, _fields.given_to(cls, result, fields), True)
        if requires_grad:
            result.requires_grad_()
        return result

    @property
    def parts(self) -> Parts:
        """Those of the whole array, of which a view shows a window."""
        return {name: getattr(self, attribute_for(name)) for name in self._part_names}

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.frame.shape[1:])

    def is_whole(self) -> bool:
        """Whether the parts encode just this tensor. A fast path must ask."""
        return windows.is_whole(self)

    def drop_residue(self) -> Self:
        """Free what training has left beside the parts. The value stays."""
        if self.residue is not None:
            self.residue.set_(self.residue.new_empty(0))  # type: ignore[call-overload]
        return self

    @classmethod
    def _from_dense(cls, dense: Tensor, fields: dict[str, Any]) -> Self:
        for name in ("encode", "decode"):
            if not hasattr(cls, name):
                raise TypeError(f"{cls.__name__} needs a static method {name}")
        if not cls.can_hold(dense.dtype):
            raise TypeError(f"a {cls.__name__} cannot hold {dense.dtype}; see can_hold")
        ours = Format.of(cls, fields)
        if type(dense) is cls and are_equal(dense._settings(), ours.settings):
            result = dense._window(dense)
        else:
            dense = dense.to_dense() if isinstance(dense, EncodedTensor) else dense
            parts = ours.encode_or_refuse(dense)
            result = cls._on(parts, dense.shape, dense.dtype)
        _fields.give(result, fields, True)
        return result

    @classmethod
    def _on(cls, parts: Parts, whole: Sequence[int], dtype: Any, *window: Any) -> Self:
        """A new array, without fields. ``window`` is a size, a stride and an offset."""
        first = next(iter(parts.values()))
        geometry: Sequence[Any] = (*(window or (whole,)), None, None)
        size, stride, offset = geometry[:3]
        result = dispatch.make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype, device=first.device
        )
        result._hold(parts)
        result.frame = torch.empty((0, *whole), dtype=torch.uint8, device=first.device)
        if cls.keeps_residue:
            result.residue = torch.empty(0, dtype=residue.DTYPE, device=first.device)
        return result

    def _hold(self, parts: Parts) -> None:
        vars(self).update({attribute_for(name): part for name, part in parts.items()})
        if parts.keys() != set(self._part_names):
            self._part_names = tuple(parts)

    def _take_state_of(self, other: Any) -> None:
        for name in self._stored_parts():  # the other may lack an optional part
            delattr(self, name)
        vars(self).pop("_part_names", None)
        super()._take_state_of(other)

    def _new(self, parts: Parts, whole: Sequence[int], dtype: Any, *window: Any) -> Self:
        result = self._on(parts, whole, dtype, *window)
        _fields.give(result, _fields.held_by(self))
        return result

    def _window(self, geometry: Tensor) -> Self:
        """Another instance on the same array."""
        size, stride, offset = geometry.shape, geometry.stride(), geometry.storage_offset()
        names, context = self._flattened()
        result = self._unflattened(
            {n: getattr(self, n) for n in names}, (offset, *context[1:]), size, stride
        )
        _fields.give(result, _fields.held_by(self), True)
        return result

    def _flattened(self) -> tuple[list[str], Any]:
        names = [attribute_for(name) for name in self._part_names]
        names += ["frame"] + ["residue"] * (self.residue is not None)
        return names, (self.storage_offset(), self.dtype, self._part_names)

    @classmethod
    def _unflattened(cls, tensors: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Self:
        offset, dtype, names = context
        parts = {name: tensors[attribute_for(name)] for name in names}
        device = parts[names[0]].device
        result = dispatch.make_wrapper_subclass(
            cls, size, stride, offset, dtype=dtype, device=device
        )
        vars(result).update(tensors)
        result._hold(parts)
        return result

    def _settings(self) -> dict[str, Any]:
        return self._format().settings

    def _format(self) -> Format:
        return Format.of(type(self), _fields.held_by(self))

    def _stored_parts(self) -> list[str]:
        return [attribute_for(name) for name in self._part_names]

    @classmethod
    def _parts_in(cls, state: dict[str, Any]) -> list[str]:
        """They have always been stored ahead of the frame."""
        names = [name for name in state if isinstance(state[name], Tensor)]
        return names[: names.index("frame")] if "frame" in names else []

    def _take_parts(self, state: dict[str, Any], stored: list[str]) -> tuple[list[str], list[str]]:
        cls = type(self)
        earlier = (*state.pop("_part_names", ()), *stored) if format.takes_any_part(cls) else ()
        state.pop("_part_names", None)
        names = {attribute_for(name): name for name in reversed((*cls._part_names, *earlier))}
        held = [name for name in reversed(names) if isinstance(state.get(name), Tensor)]
        if {names[name] for name in held} != set(cls._part_names):
            state["_part_names"] = tuple(names[name] for name in held)
        needed = [attribute_for(name) for name in format.required_part_names(cls)]
        if not (hasattr(cls, "frame") or isinstance(state.get("frame"), Tensor)):
            needed.append("frame")
        kept = state.get("residue")
        if isinstance(kept, Tensor) and kept.dtype is not residue.DTYPE:
            kept.data = kept.to(residue.DTYPE)  # in place, since views hold the same tensor
        elif kept is None and cls.keeps_residue and held:
            state["residue"] = state[held[0]].new_empty(0, dtype=residue.DTYPE)
        return held, [name for name in needed if name not in held]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        facts, kwargs = operators.schema_facts(func), kwargs or {}
        operands = [x for x in dispatch.tensors_in((args, kwargs)) if cls._is_kin(x)]
        if len(operands) > 1 and cls._fields and not facts.is_composite:
            if not _fields.is_for_each(facts.name, args):
                _fields.agreed(cls, facts.name, operands, cls._setting_names)
            else:
                for one in _fields.by_position(args):
                    kin = [x for x in dispatch.tensors_in(one) if cls._is_kin(x)]
                    _fields.agreed(cls, facts.name, kin, cls._setting_names)
        handler = cls.handled_ops.get(func)
        result = handler(*args, **kwargs) if handler else NotImplemented
        if result is not NotImplemented:
            return result
        if facts.is_composite:
            return operators.run_as_parts(func, args, kwargs)
        is_first = bool(args) and operands[0] is args[0]
        if is_first and func in ON_THE_PARTS:
            result = ON_THE_PARTS[func](*args, **kwargs)
        # _unsafe_view aliases its input, though its schema does not say so.
        elif facts.is_view or facts.reshapes or facts.name == "_unsafe_view":
            result = cls._view(facts, args, kwargs)
        if result is NotImplemented:
            return cls._through_dense(facts, args, kwargs)
        if cls._has_axes:
            results = [
                x for x in dispatch.tensors_in(result) if type(x) is cls and x is not args[0]
            ]
            _axes.follow(cls, facts.name, (func, args, kwargs), operands, results)
        return result

    @classmethod
    def _view(cls, facts: SchemaFacts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base, func = args[0], facts.func
        refusal = NotImplementedError(f"{func} cannot be a window of a {cls.__name__}")
        if not cls._is_kin(base) or facts.name in ("resize_", "resize_as_"):
            raise refusal
        if facts.name == "set_":
            if len(args) != 2 or not isinstance(args[1], Tensor):
                raise refusal
            other = base._in_its_place(args[1])
            with like_base(base):
                base._become(other._window(other))
            return base

        def window(view: Tensor) -> Tensor:
            if view.dtype != base.dtype or view.is_conj() or view.is_neg():
                raise refusal
            with like_base(base):
                result = base._window(view)
            operators.share_outer_storage(result, base)
            return result

        views = dispatch.map_tensors(window, func(windows.hollow(base), *args[1:], **kwargs))
        if not facts.reshapes:
            return views
        base._become(views)
        _axes.drop(base)
        return base

    @classmethod
    def _through_dense(cls, facts: SchemaFacts, args: tuple[Any, ...], kwargs: Any) -> Any:
        func = facts.func
        written = dispatch.written_arguments(func, args, kwargs)
        if any(map(cls._is_kin, written)):
            return writing.run(cls, facts, (args, kwargs))
        position, in_bands = reading.IN_BANDS.get(func, (0, None))
        result = NotImplemented
        if in_bands and cls._is_kin(args[position]) and args[position].independent_rows:
            result = in_bands(*args, **kwargs)
        if result is NotImplemented:
            dense: dict[int, Tensor] = {}
            if (
                facts.name in _OF_THE_SHAPE_ALONE
                and cls._is_kin(x := args[0])
                and x.is_contiguous()
            ):
                dense[id(x)] = torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)
            for x in filter(cls._is_kin, dispatch.tensors_in((args, kwargs))):
                if id(x) not in dense:
                    dense[id(x)] = reading.value_of(x)
            args, kwargs = dispatch.map_tensors(lambda x: dense.get(id(x), x), (args, kwargs))
            result = operators.finished(func, func(*args, **kwargs))
        return dispatch.map_tensors(
            lambda x: x if any(x is one for one in written) else cls.wrap_result(x), result
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        shown = self.parts | _fields.held_by(self)
        contents = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return super().__repr__(tensor_contents=f"{contents}, shape={tuple(self.shape)}")  # type: ignore[call-arg]


def _settle_its_rows(cls: type[EncodedTensor]) -> None:
    """What a class declares is true of its own two functions, and not of those of a child."""
    names = "independent_rows", "encode", "decode"
    latest = next(base for base in cls.__mro__ if any(name in vars(base) for name in names))
    if "independent_rows" not in vars(latest):
        cls.independent_rows = False
    declared, shared = cls.independent_rows, cls.shared_parts
    if not isinstance(declared, property) and not (isinstance(declared, int) and declared >= 0):
        raise TypeError(f"{cls.__name__}.independent_rows must be True or a number of rows")
    if isinstance(shared, str):
        raise TypeError(f"{cls.__name__}.shared_parts must be a tuple of names, got {shared!r}")
