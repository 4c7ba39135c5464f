"""The kinds of subclass that an instance, a module or a state dict holds."""

import dataclasses
import enum
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from subclass_lab import snapshot
from subclass_lab._torch import dispatch, shell
from subclass_lab.cell.signals import may_refuse
from subclass_lab.results import LabError
from subclass_lab.snapshot import walking
from subclass_lab.snapshot.geometry import is_packed
from subclass_lab.subject.live_modules import own_layer, quantizers_config
from subclass_lab.subject.replicas import CannotCopy, replica, tensors_of
from subclass_lab.subject.specimen import Specimen

_PLAIN = (Tensor, nn.Parameter, nn.UninitializedParameter, nn.UninitializedBuffer)
_MOST_KINDS = 8  # of one class; beyond that its attributes name each instance, and no configuration
_SAMPLES = 3
_FEWEST_ELEMENTS = 4
_SETTINGS = (bool, enum.Enum, torch.dtype, type(None))

Named = tuple[str, Tensor]


def is_live(obj: Any) -> bool:
    """A module with no parameter and no instance may be a transform, and so a ``from_dense``."""
    if isinstance(obj, nn.Module):
        return any(True for _ in obj.parameters()) or bool(_instances_in(obj))
    if isinstance(obj, Mapping):
        lists_subjects = any(callable(one) or hasattr(one, "create_fn") for one in obj.values())
        return not lists_subjects and any(True for _ in _tensors_in(obj, ""))
    return isinstance(obj, Tensor)


def specimens_in(obj: Any, label: str = "the subject") -> list[Specimen]:
    """One for each class and configuration, in the order in which they first occur."""
    by_class: dict[type, list[Named]] = {}
    for name, instance in _instances_in(obj):
        by_class.setdefault(type(instance), []).append((name, instance))
    if not by_class:
        what = "is a plain tensor" if isinstance(obj, Tensor) else "holds only plain tensors"
        raise LabError(f"{label} {what}, and no torch.Tensor subclass to check")
    try:
        with dispatch.without_subclass_functions(), torch.inference_mode(False):
            kinds = [kind for members in by_class.values() for kind in _kinds(members)]
            specimens = [
                _specimen(*kind, obj if isinstance(obj, nn.Module) else None) for kind in kinds
            ]
            return [_with_siblings(one, [members for members, _ in kinds]) for one in specimens]
    except CannotCopy as error:
        raise LabError(f"{label} holds a tensor that cannot be copied: {error}") from None


def _with_siblings(specimen: Specimen, kinds: list[list[Named]]) -> Specimen:
    """So that ``cat`` and ``copy_`` meet two of a model's configurations."""
    own, siblings = specimen.samples[0], []
    for members in kinds:
        alike = [
            (n, x) for n, x in members if type(x) is type(own) and _sizes_of(x) == _sizes_of(own)
        ]
        if alike and not Configuration(own, True).is_like(Configuration(alike[0][1], True)):
            siblings.append((alike[0][0], replica(alike[0][1])))
    return dataclasses.replace(specimen, siblings=tuple(siblings))


def _tensors_in(obj: Any, path: str) -> Iterator[Named]:
    if isinstance(obj, Tensor):
        yield path, obj
    elif isinstance(obj, nn.Module):
        for name, module in obj.named_modules(prefix=path):
            held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            held += [item for item in vars(module).items() if isinstance(item[1], Tensor)]
            yield from ((f"{name}.{key}".lstrip("."), tensor) for key, tensor in held)
    elif isinstance(obj, Mapping | list | tuple):
        for key, value in obj.items() if isinstance(obj, Mapping) else enumerate(obj):
            yield from _tensors_in(value, f"{path}.{key}".lstrip("."))


def _instances_in(obj: Any) -> list[Named]:
    found: dict[int, Named] = {}
    for name, tensor in _tensors_in(obj, ""):
        if type(tensor) not in _PLAIN:
            found.setdefault(id(tensor), (name, tensor))
    return list(found.values())


def _kinds(members: list[Named]) -> list[tuple[list[Named], bool]]:
    """Each kind's members, and whether numbers and text were heeded."""
    for is_strict in (True, False):
        kinds: list[tuple[Configuration, list[Named]]] = []
        for member in members:
            its = Configuration(member[1], is_strict)
            kind = next((kind for other, kind in kinds if other.is_like(its)), None)
            if kind is None:
                kinds.append((its, kind := []))
            kind.append(member)
            if is_strict and len(kinds) > _MOST_KINDS:
                break
        else:
            break
    return [(kind, is_strict) for _, kind in kinds]


class Configuration:
    """What an instance holds, apart from its values and its size."""

    def __init__(self, instance: Tensor, is_strict: bool) -> None:
        tensors_of(instance)  # which says why it cannot be walked
        self._sizes = _sizes_of(instance)
        self._facts: dict[str, Any] = {"dimensions": len(self._sizes)}
        for path, part in snapshot.walk(instance, ["_is_param"]):
            if isinstance(part, Tensor):
                self._facts[path] = type(part), shell.raw_property(part, "dtype")
            # From its holder, since the walk meets each object once, and equal numbers are one.
            for step, value in walking.parts(part).items():
                if isinstance(value, _SETTINGS) or (is_strict and isinstance(value, int | str)):
                    self._facts[path + step] = value
        self._facts.pop("._is_param", None)

    def is_like(self, other: "Configuration") -> bool:
        return self._facts.keys() == other._facts.keys() and all(
            fact == other._facts[path] or self._follows_the_size(fact, other._facts[path], other)
            for path, fact in self._facts.items()
        )

    def _follows_the_size(self, ours: Any, theirs: Any, other: "Configuration") -> bool:
        """As a stride, a number of blocks or the length of a row does."""
        if type(ours) is not int or type(theirs) is not int:
            return False
        measures: list[Callable[[Any], int]] = [math.prod, lambda sizes: math.prod(sizes[1:])]
        pairs = [(measure(self._sizes), measure(other._sizes)) for measure in measures]
        pairs += zip(self._sizes, other._sizes, strict=False)
        return any(ours * their_size == theirs * our_size for our_size, their_size in pairs)


def _sizes_of(instance: Tensor) -> tuple[int, ...]:
    if shell.kind_of(instance) in (shell.ShellKind.STORAGE, shell.ShellKind.WRAPPER):
        return shell.shell_of(instance).size  # asking the class would leave a capsule in it
    return () if instance.is_nested else tuple(instance.shape)


def _packed(copy: Tensor) -> Tensor:
    """The checks make views of their own. With gaps or overlaps, plain tensors fail them too."""
    if shell.kind_of(copy) is shell.ShellKind.INTERNAL or is_packed(copy):
        return copy
    with may_refuse(), dispatch.with_subclass_functions():
        if type(packed := copy.contiguous()) is type(copy):
            return packed
    return copy


def _specimen(members: list[Named], is_strict: bool, model: nn.Module | None) -> Specimen:
    def size(member: Named) -> tuple[bool, int]:
        count = math.prod(_sizes_of(member[1]))
        return count < _FEWEST_ELEMENTS, count

    name, smallest = min(members, key=size)
    alike = [x for _, x in members if x is not smallest and _sizes_of(x) == _sizes_of(smallest)]
    samples = tuple(map(replica, [smallest, *alike][:_SAMPLES]))
    origin = f"a copy of {name or 'the instance'}, of the shape {_sizes_of(smallest)}"
    origin += f", the smallest of {len(members)} of its kind" * (len(members) > 1)
    if (packed := tuple(map(_packed, samples))) and packed[0] is not samples[0]:
        origin += ", made contiguous"
    origin += ", which differ in numbers or text" * (not is_strict)
    weights = [x for _, x in members if model is not None and isinstance(x, nn.Parameter)]
    is_frozen = bool(weights) and not any(shell.raw_property(x, "requires_grad") for x in weights)
    specimen = Specimen(type(smallest).__name__, packed, origin, is_frozen)
    if model is None or not weights:
        return specimen
    layer, config = own_layer(model, name), quantizers_config(model)
    floats = (x.dtype for x in model.parameters() if type(x) in _PLAIN and x.is_floating_point())
    brought: Any = {"layer": layer, "config": config, "model_dtype": next(floats, torch.float32)}
    return dataclasses.replace(specimen, is_a_weight=True, **brought)
