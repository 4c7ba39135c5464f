"""Fields: how a class declares them, and how they get from operands to results."""

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from subclass_lab._torch import operators, shell
from subclass_lab.bases import _axes, _stored
from subclass_lab.bases._equality import are_equal
from subclass_lab.reducers import ReducibleMixin
from subclass_lab.reducers._state import counts_as_inherited, split_state

IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.Size})
_REQUIRED: Any = dataclasses.MISSING
_NO_FIELDS = ("frame", "residue")
_CLASS_VARIABLE = re.compile(r"(\w+\.)*ClassVar\b")
# Their other operands only lend a shape, a dtype or a device, or are asked a question.
_OF_THE_FIRST_ALONE = frozenset(
    [
        "to",
        "type_as",
        "view_as",
        "reshape_as",
        "expand_as",
        "resize_as_",
        "new_tensor",
        "equal",
        "allclose",
        "is_set_to",
        "is_same_size",
        "_has_compatible_shallow_copy_type",
        "result_type",
        "backward",
        "grad",
        "set_",
        "data",
    ]
)


@dataclasses.dataclass(frozen=True)
class Field:
    default: Any = dataclasses.field(default_factory=lambda: _REQUIRED)
    axis: int | None = None
    combine: Callable[[list[Any]], Any] | None = None


def field(
    default: Any = _REQUIRED,
    *,
    axis: int | None = None,
    combine: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """A field with options, as in ``names: list[str] | None = field(None, axis=0)``.

    Args:
        default: each instance gets a copy. Without one, the constructor needs the field.
        axis: it has an entry for each position along this axis.
        combine: gives a result's value from those of its operands, when they differ.
    """
    if not isinstance(axis, int | None):
        raise TypeError(f"the axis of a field must be an int, got {axis!r}")
    if not (combine is None or callable(combine)):
        raise TypeError(f"combine must be a function of a list of values, got {combine!r}")
    return Field(default, axis, combine)


class HasFields(ReducibleMixin):
    """Collects the annotated attributes of a class."""

    __slots__ = ()
    _fields: ClassVar[dict[str, Field]] = {}
    _field_names: ClassVar[tuple[str, ...]] = ()
    _has_axes: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith(f"{__package__}."):
            return
        fields: dict[str, Field] = {}
        for base in reversed(cls.__bases__):
            fields |= getattr(base, "_fields", {})
        own = vars(cls)
        for name in _declared(cls) + [name for name in fields if name in own]:
            given = own.get(name, fields.get(name, Field()))
            is_whole = isinstance(given, Field)
            inherited = fields.get(name, Field())
            fields[name] = given if is_whole else dataclasses.replace(inherited, default=given)
        for name in fields.keys() & own.keys():
            if fields[name].default is _REQUIRED:
                delattr(cls, name)
            else:
                setattr(cls, name, fields[name].default)
        cls._fields, cls._field_names = fields, tuple(fields)
        cls._has_axes = any(one.axis is not None for one in fields.values())
        if "<locals>" not in cls.__qualname__:  # no file can name such a class
            torch.serialization.add_safe_globals([cls])

    @classmethod
    def upgrade_state(cls, state: dict[str, Any]) -> dict[str, Any]:
        """Each stored instance passes through here, as a dict of its attributes, to be loaded."""
        return state

    def _record(self) -> tuple[Any, ...]:
        """What the reducer layer stores beside the attributes."""
        return _stored.record_of(self._stored_parts(), self._field_names)

    def _stored_parts(self) -> list[str]:
        """The attributes that hold the value."""
        return []

    @classmethod
    def _parts_in(cls, state: dict[str, Any]) -> list[str]:
        """The same, of a state that has no record."""
        return []

    def _take_parts(self, state: dict[str, Any], stored: list[str]) -> tuple[list[str], list[str]]:
        """The parts that the class finds in the state, and those that it misses."""
        needed = self._stored_parts()
        held = [name for name in needed if isinstance(state.get(name), Tensor)]
        return held, [name for name in needed if name not in held]

    @counts_as_inherited
    def __setstate__(self: Any, stored: Any) -> None:
        if not stored and type(self).__reduce_ex__ is Tensor.__reduce_ex__:
            return  # torch's own pickling empties a tensor in a cycle; no part is missing by name
        cls, (attributes, slots) = type(self), map(dict, split_state(stored))
        state = attributes | slots.pop("__dict__", {})
        own_slots = shell.slot_names(cls)
        state |= {name: slots.pop(name) for name in own_slots if name in slots}
        record = _stored.take_record(cls, state)
        parts, fields = record or (cls._parts_in(state), [])
        if not isinstance(state := cls.upgrade_state(state), dict):
            raise TypeError(f"{cls.__name__}.upgrade_state must return a dict, got {state!r:.80}")
        held, lacking = self._take_parts(state, parts)
        added = [name for name in cls._fields if name not in state]
        lacking += [name for name in added if cls._fields[name].default is _REQUIRED]
        if added and not record:  # any other attribute may then be that field, by its old name
            fields = [name for name in state if name[:1] != "_" and name not in _NO_FIELDS]
        known = (*held, *lacking, *cls._fields)
        unknown = [n for n in dict.fromkeys(parts + fields) if n in state and n not in known]
        _stored.require_fit(cls, lacking, unknown)
        slots |= {name: state.pop(name) for name in own_slots if name in state}
        vars(self).update(state)
        for name, value in slots.items():
            setattr(self, name, value)
        device = shell.raw_property(self, "device")
        give(self, {name: copied(cls._fields[name].default, device) for name in added}, True)


def _declared(cls: type) -> list[str]:
    names = [
        name
        for name, hint in inspect.get_annotations(cls).items()
        if not name.startswith("_") and not _CLASS_VARIABLE.match(str(hint))
    ]
    for name, value in vars(cls).items():
        if isinstance(value, Field) and name not in names:
            raise TypeError(f"the field {cls.__name__}.{name} needs a public name and a type hint")
    ours = [base for base in cls.__mro__ if base.__module__.startswith(f"{__package__}.")]
    for name in names:
        owners = [b for b in (Tensor, *ours) if hasattr(b, name) or name in _annotations_of(b)]
        if owners:
            raise TypeError(
                f"the field {cls.__name__}.{name} would shadow {owners[0].__name__}.{name}; "
                "give it another name, or annotate it as a ClassVar if it is no field"
            )
    return names


def _annotations_of(cls: type) -> Mapping[str, Any]:
    return {} if cls is Tensor else inspect.get_annotations(cls)


def given_to(cls: type[HasFields], source: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a new instance: as given, or else as ``source`` has them, or by default."""
    for name in given.keys() - cls._fields.keys():
        known = ", ".join(cls._fields) or "none"
        raise TypeError(f"{cls.__name__} has no field {name!r}; its fields are: {known}")
    values = {}
    for name, one in cls._fields.items():
        held = getattr(source, name, one.default) if isinstance(source, HasFields) else one.default
        if (value := given.get(name, held)) is _REQUIRED:
            raise TypeError(f"{cls.__name__} needs a value for its field {name!r}")
        if one.axis is not None and value is not None:
            _axes.require_fit(f"{cls.__name__}.{name}", value, source, one.axis)
        values[name] = copied(value, source.device)
    return values


def held_by(tensor: Any) -> dict[str, Any]:
    return {name: getattr(tensor, name) for name in tensor._field_names}


def copied(value: Any, device: torch.device) -> Any:
    if type(value) in IMMUTABLE:
        return value
    if isinstance(value, Tensor):  # on meta it would be lost for good
        return value.detach().to(value.device if device.type == "meta" else device, copy=True)
    # deepcopy asks for an id, which would tie a compiled graph to this one object.
    if type(value) in (list, tuple, dict) and torch.compiler.is_compiling():
        if type(value) is dict:
            return {key: copied(one, device) for key, one in value.items()}
        return type(value)([copied(one, device) for one in value])
    return copy.deepcopy(value)


def agreed(
    cls: Any, operation: str, operands: Sequence[Any], but: Sequence[str] = ()
) -> dict[str, Any]:
    """The fields of a result, but for those that ``_axes`` moves. Raises on a conflict."""
    values = {}
    if operation in _OF_THE_FIRST_ALONE:
        operands = operands[:1]
    for name, one in cls._fields.items():
        owners = [x for x in operands if name in type(x)._field_names and name not in but]
        if one.axis is not None:
            owners = _axes.aligned(operation, owners, name, one.axis)
        held = [getattr(x, name) for x in owners] or [None if one.axis is not None else one.default]
        other = next((n for n in range(1, len(held)) if not are_equal(held[0], held[n])), 0)
        if other and one.combine:
            held = [one.combine(held)]
        # A gradient has the fields of whatever it was computed from.
        elif other and not operators.is_in_backward():
            raise ValueError(
                f"the operands of {operation} differ in {cls.__name__}.{name}: {held[0]!r:.80} "
                f"and {held[other]!r:.80}. Convert one, or give the field a combine function"
            )
        values[name] = held[0]
    return values


def give(result: Any, values: Mapping[str, Any], is_view: bool = False) -> None:
    """A view shares what is mutable with its base, as it does its memory."""
    for name, value in values.items():
        is_shared = is_view or type(value) in IMMUTABLE
        setattr(result, name, value if is_shared else copied(value, result.device))


def for_each_position(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run a ``_foreach`` operator on one tensor of each list at a time: they are unrelated."""
    return [x for one in by_position(args) for x in func(*one, **kwargs) or ()] or None


def by_position(args: Sequence[Any]) -> list[list[Any]]:
    """The arguments of a ``_foreach`` operator, for one tensor of each list."""
    count = len(args[0])
    if any(isinstance(arg, list | tuple) and len(arg) not in (0, count) for arg in args):
        raise RuntimeError("the lists of a _foreach operator must have the same length")

    def is_listed(arg: Any) -> bool:  # a vector outside the lists holds a scalar for each position
        return isinstance(arg, list | tuple) or (type(arg) is Tensor and arg.shape == (count,))

    return [[a[at : at + 1] if is_listed(a) else a for a in args] for at in range(count)]


def is_for_each(operation: str, args: Sequence[Any]) -> bool:
    is_listwise = operation.startswith(("_foreach_", "_amp_foreach_", "_fused_"))
    return is_listwise and bool(args) and isinstance(args[0], list | tuple) and len(args[0]) > 1
