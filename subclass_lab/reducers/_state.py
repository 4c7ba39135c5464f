"""A tensor's Python state, and which protocol methods its class writes itself."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Parameter

from subclass_lab._torch import files, shell

F = TypeVar("F", bound=Callable[..., Any])

RECORD = "_stored_as"  # in a stored state, what a class on the bases says about the rest
_PROTOCOL = ("__reduce_ex__", "__deepcopy__", "__copy__", "__getstate__", "__setstate__")
_INHERITED: dict[str, list[Any]] = {
    name: [getattr(Tensor, name, None), getattr(Parameter, name, None)]
    for name in (*_PROTOCOL, files.CLEAR_CACHES_HOOK)
}


class Misfit(ValueError):
    """A stored state does not go with its class."""


def counts_as_inherited(method: F) -> F:
    """Mark a method of the layer itself, which is not an override to honour."""
    _INHERITED[method.__name__].append(method)
    return method


def overrides(cls: type, name: str) -> bool:
    return getattr(cls, name, None) not in _INHERITED[name]


def handles(handler_class: type, name: str) -> bool:
    """Whether its ``__torch_function__`` singles out this method: by name, or in a table."""
    words, tables = _mentions(handler_class)
    return name in words or any(getattr(Tensor, name) in table for table in tables)


def has_own_handler(cls: type) -> bool:
    return bool(_mentions(cls)[0])


@functools.lru_cache(maxsize=256)
def _mentions(cls: type) -> tuple[frozenset[object], tuple[Mapping[Any, Any], ...]]:
    words: set[object] = set()
    found = []
    for base in (base for base in cls.__mro__ if base is not Tensor):
        handler = inspect.unwrap(vars(base).get("__torch_function__", object))
        if code := getattr(handler, "__code__", None):
            words |= {*code.co_names, *(c for c in code.co_consts if isinstance(c, str))}
            found += [handler.__globals__.get(word) for word in code.co_names]
            found += [inspect.getattr_static(cls, word, None) for word in code.co_names]
    return frozenset(words), tuple(table for table in found if isinstance(table, dict))


def reduces_itself(cls: type) -> bool:
    return overrides(cls, "__reduce_ex__") or handles(cls, "__reduce_ex__")


def state_is_readable(cls: type) -> bool:
    """A ``__getstate__`` written for the class's own ``__reduce_ex__`` may need that to read it."""
    has_getstate = overrides(cls, "__getstate__") and not overrides(cls, "__reduce_ex__")
    return has_getstate or overrides(cls, "__setstate__")


def bare_alias(tensor: Tensor, kind: shell.ShellKind) -> Tensor:
    """A new instance on the same memory, with no Python state."""
    cls = type(tensor)
    if kind is shell.ShellKind.WRAPPER:
        return shell.make_wrapper(cls, shell.shell_of(tensor))
    flags = shell.shell_of(tensor).flags if kind is shell.ShellKind.STORAGE else {}
    requires_grad = shell.raw_property(tensor, "requires_grad")
    return shell.make_subclass(cls, shell.plain_alias(tensor), requires_grad, flags)


def default_state(tensor: Tensor) -> Any:
    """What ``object.__getstate__`` gives, but a copy, and without capsules."""
    attributes = shell.attributes_of(tensor) or None
    slots = shell.slot_values(tensor)
    return (attributes, slots) if slots else attributes


def get_state(tensor: Tensor, kind: shell.ShellKind, *, own_getstate: bool = True) -> Any:
    cls = type(tensor)
    clears_caches = overrides(cls, files.CLEAR_CACHES_HOOK)
    own_getstate = own_getstate and overrides(cls, "__getstate__")
    if clears_caches or (own_getstate and not shell.CAPSULE_KEYS.isdisjoint(tensor.__dict__)):
        # The class's code runs on a stand-in. Removing a capsule from the live tensor would free
        # an array that a running operator may still point at.
        stand_in = bare_alias(tensor, kind)
        set_default_state(stand_in, default_state(tensor))
        tensor = stand_in
        if clears_caches:
            getattr(tensor, files.CLEAR_CACHES_HOOK)()
    return _without_capsules(tensor.__getstate__()) if own_getstate else default_state(tensor)


def state_to_store(tensor: Tensor, kind: shell.ShellKind, *, own_getstate: bool = True) -> Any:
    state = get_state(tensor, kind, own_getstate=own_getstate)
    if not checks_its_state(type(tensor)):
        return state
    attributes, slots = split_state(state)
    attributes = attributes | {RECORD: tensor._record()}  # type: ignore[attr-defined]
    return (attributes, slots) if slots else attributes


def checks_its_state(cls: type) -> bool:
    """Whether it has the ``__setstate__`` of the bases, which a mere copy can do without."""
    is_torchs = getattr(cls, "__setstate__", None) in (Tensor.__setstate__, Parameter.__setstate__)
    return not (is_torchs or overrides(cls, "__setstate__"))


def _without_capsules(state: Any) -> Any:
    if type(state) is dict:
        return shell.without_capsules(state)
    if type(state) is tuple:
        return tuple(map(_without_capsules, state))
    return state


def split_state(state: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The ``__dict__`` and the slots of a state in the default format."""
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    if not all(part is None or isinstance(part, dict) for part in (attributes, slots)):
        raise TypeError(
            f"__getstate__ returned a {type(state).__name__}, which needs a __setstate__ to read it"
        )
    return attributes or {}, slots or {}


def set_default_state(tensor: Tensor, state: Any) -> None:
    attributes, slots = split_state(state)
    tensor.__dict__.update(attributes)
    for name, value in slots.items():
        object.__setattr__(tensor, name, value)


def set_state(tensor: Tensor, state: Any) -> None:
    if overrides(type(tensor), "__setstate__"):
        tensor.__setstate__(state)
    else:
        set_default_state(tensor, state)
