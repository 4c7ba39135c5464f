"""Facts about a class that decide which checks apply to it, each found out once."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import shell
from subclass_lab.cell.signals import Repeated, Skip, may_refuse
from subclass_lab.snapshot.sharing import tensors_with_memory
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.vocabulary.causes import Aspect, Fault

T = TypeVar("T")
_MOST_LISTED = 2**16


def trait(probe: Callable[[Subject], T]) -> Callable[[Subject], T]:
    """Whichever cell asks first, the answer is the same, and that cell goes on as it would."""

    @functools.lru_cache(maxsize=128)
    @functools.wraps(probe)
    def ask(subject: Subject) -> T:
        with probing():
            return probe(subject)

    ask.__wrapped__ = probe  # which a script follows
    return ask


@trait
def is_masked(subject: Subject) -> bool:
    """Whether it holds a mask that takes elements out of its value, so no dense twin exists."""
    if subject.info.masked is not None:
        return subject.info.masked
    instance = subject.make()
    value = subject.read(instance)
    for mask in tensors_with_memory(instance).values():
        if mask.dtype is torch.bool and mask.shape == value.shape and mask is not instance:
            with may_refuse():
                mean = subject.read(instance.mean())
                parts = (value[mask].mean(), value[~mask].mean())
                if not mean.allclose(value.mean()) and any(map(mean.allclose, parts)):
                    return True
    return False


@trait
def holds_two_values(subject: Subject) -> bool:
    """Whether it computes on two inner tensors alike, and they differ."""
    instance = subject.make()
    with may_refuse():
        before, after = (tensors_with_memory(x) for x in (instance, instance + 1))
        added = [(inner, after[path]) for path, inner in before.items() if path in after]
        values = [old for old, new in added if old.shape == subject.shape and new.equal(old + 1)]
        return any(not value.equal(values[0]) for value in values)
    return False


@trait
def is_keyed(subject: Subject) -> bool:
    """Whether ``x[i]`` looks a key up: it takes any number, and finds no row by position."""
    if subject.info.keyed is not None:
        return subject.info.keyed
    instance = subject.make()
    for look_up in (lambda key: instance[key], lambda key: instance.select(0, key)):
        with may_refuse():
            rows = subject.read(instance)
            subject.read(look_up(len(rows) + 1))
            return not any(subject.read(look_up(i)).equal(row) for i, row in enumerate(rows))
    return False


@trait
def stands_for_another_tensor(subject: Subject) -> bool:
    """Whether ``to_dense`` gives another shape, as an edge list gives its matrix."""
    with may_refuse():
        return tuple(subject.make().to_dense().shape) != subject.shape
    return False


@trait
def why_no_dense_twin(subject: Subject) -> str | None:
    if not subject.has_values:
        return "it holds no values"
    if subject.misreports:
        return f"{Fault.MISREPORTS.value}, so it cannot be compared with a plain tensor"
    if subject.info.has_dense_twin is not None:
        return None if subject.info.has_dense_twin else "its info says that it has no dense twin"
    if subject.is_ragged:
        kind = "is ragged"
    elif holds_two_values(subject):
        kind = "holds two different values"
    else:
        kind = "is masked" * is_masked(subject)
    return f"it {kind}, so it cannot be compared with a plain tensor" if kind else None


def require_dense_twin(subject: Subject) -> None:
    if reason := why_no_dense_twin(subject):
        raise Repeated(Fault.MISREPORTS) if subject.misreports else Skip(reason)


def require_values(subject: Subject) -> None:
    """For a check that holds a class to itself. A packed one can be read, though it has no twin."""
    if not subject.misreports:
        require_dense_twin(subject)


@trait
def takes_writes(subject: Subject) -> bool:
    """False if even ``mul_`` is silently ignored, which then explains every other lost write."""
    instance = subject.make()
    before = subject.read(instance)
    with may_refuse():
        instance.mul_(2)
        return subject.is_blank or not identical(subject.read(instance), before)
    return True


@InScripts.SETTLED
def require_writes(subject: Subject) -> None:
    if not (subject.misreports or takes_writes(subject)):
        raise Repeated(Fault.WRITES_ARE_LOST)


@InScripts.SETTLED
def require_a_linear_weight(subject: Subject) -> None:
    if len(subject.shape) != 2 or not subject.dtype.is_floating_point:
        raise Skip("it is not a matrix of floats, so it cannot be the weight of a linear layer")
    if not subject.can_be_a_parameter:
        raise Repeated(Fault.NO_PARAMETER)


@trait
def zeros_become_nan(subject: Subject) -> bool:
    """Whether its factory divides by a scale of zero."""
    with may_refuse():
        return bool(subject.read(subject.wrap(subject.recipe.dense() * 0)).isnan().any())
    return False


@trait
def drops_keywords(subject: Subject) -> bool:
    """Whether unrelated operators all ignore theirs, which no one handler can explain."""
    x, read = subject.make(), subject.read
    with may_refuse():
        pairs = [
            (torch.sub(x, x, alpha=3), torch.sub(x, x)),
            (torch.div(x, 3, rounding_mode="floor"), torch.div(x, 3)),
            (x.cumsum(0, dtype=torch.float64), x.cumsum(0)),
        ]
        return not subject.is_blank and all(identical(read(a), read(b)) for a, b in pairs)
    return False


@trait
def cuts_the_graph(subject: Subject) -> bool:
    """Whether unrelated operators all give results outside autograd."""
    with may_refuse(), torch.enable_grad():
        x = subject.make(requires_grad=True)
        return not any(result.requires_grad for result in (x * 2, x.sin(), x.sum()))
    return False


@trait
def clone_loses_the_type(subject: Subject) -> bool:
    with may_refuse():
        return shell.has_dispatch(subject.cls) and type(subject.make().clone()) is not subject.cls
    return False


def detach_fault(subject: Subject) -> Fault:
    """The cause for a ``detach`` that loses something. Losing the type rules out a Parameter."""
    return Fault.OPERATION_DROPS if subject.can_be_a_parameter else Fault.NO_PARAMETER


def lost_write_cause(subject: Subject) -> Fault | None:
    return None if takes_writes(subject) else Fault.WRITES_ARE_LOST


_READS: tuple[Callable[[Any], Any], ...] = (
    lambda x: (x.shape, x.stride(), x.dtype, x.requires_grad),
    lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x),
)
_SAME_VALUE: tuple[Callable[[Any], Any], ...] = (
    lambda x: x.detach(),
    lambda x: x.view_as(x),
    lambda x: x * 1,
    lambda x: x + 0,
)


@trait
def changed_by_reading(subject: Subject) -> frozenset[str]:
    """Paths that grow when an instance is merely read: call logs, counters, caches."""
    instance = subject.make()
    before = subject.snapshot(instance)
    sources = {p for p, part in snapshot.walk(instance) if callable(part) or torch.is_tensor(part)}
    for read in (*_READS, subject.read):
        with may_refuse(), torch.no_grad():
            read(instance)
    paths, changes = set(), snapshot.diff(before, subject.snapshot(instance))
    filled = {_owner(c.path) for c in changes if c.new_type.endswith("Tensor")}
    for change in changes:
        # A lazy tensor lets go of what it has filled its slot from.
        is_gone = change.became_none or change.aspect == Aspect.MISSING
        if is_gone and change.path in sources and _owner(change.path) in filled:
            paths.add(change.path)
        if change.aspect == Aspect.ADDED:
            # An entry stands for its container, whose other entries come from other calls.
            paths.add(change.container or change.path)
        elif change.aspect == Aspect.VALUE and not change.became_none:
            paths.add(change.path)
    return frozenset(paths)


def _owner(path: str) -> str:
    return path.rpartition(".")[0]


@trait
def set_by_each_operation(subject: Subject) -> frozenset[str]:
    """Paths where every operation leaves another value: its own name, or a serial number."""
    seen: dict[str, set[str]] = {}
    for operation in _SAME_VALUE:
        with may_refuse(), torch.no_grad():
            instance = subject.make()
            before = subject.snapshot(instance)
            for change in snapshot.diff(before, subject.snapshot(operation(instance))):
                if change.aspect == Aspect.VALUE:
                    seen.setdefault(change.path, set()).add(change.actual)
    return frozenset(path for path, values in seen.items() if len(values) >= 3)


def volatile_paths(subject: Subject) -> frozenset[str]:
    return changed_by_reading(subject) | set_by_each_operation(subject)


@InScripts.LEFT_OUT
def default_attributes(subject: Subject) -> list[str]:
    """Those that hold None, nothing, or what the class or its constructor has as a default."""
    with probing():
        held = snapshot.attributes(subject.make()).items()
    return [name for name, value in held if _is_default(subject.cls, name, value)]


def _is_default(cls: Any, name: str, value: Any) -> bool:
    defaults = [None, *([type(value)()] if type(value) in (dict, list, tuple, set) else [])]
    defaults.append(inspect.getattr_static(cls, name, None))
    for constructor in (cls.__new__, cls.__init__):
        defaults += _defaults_of(constructor)
    return any(type(one) is type(value) and (one == value) is True for one in defaults)


def _defaults_of(function: Callable[..., Any]) -> list[Any]:
    by_keyword = getattr(function, "__kwdefaults__", None) or {}
    return [*(getattr(function, "__defaults__", None) or ()), *by_keyword.values()]


def is_too_large_to_list(subject: Subject) -> bool:
    """Python lists of a real weight take minutes to compare, and gigabytes."""
    return math.prod(subject.shape) > _MOST_LISTED


def could_be_new(subject: Subject, shape: tuple[int, ...]) -> bool:
    """Whether its factory makes an instance of this shape."""
    with may_refuse(), probing():
        return shape == subject.shape or subject.recipe._replace(shape=shape).build().shape == shape
    return False
