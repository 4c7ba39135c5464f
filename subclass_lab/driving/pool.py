"""The instances that handlers are tried on: the factory's, and unlike ones that calls return."""

import contextlib
import enum
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import schemas, shell
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.driving import products
from subclass_lab.driving.attempts import Tried, as_a_step, attempt, instance_of, is_its_own
from subclass_lab.driving.batches import batching_steps
from subclass_lab.driving.composing import Form
from subclass_lab.driving.own_calls import OwnCalls, steps_to_results
from subclass_lab.driving.steering import Driver, Ground
from subclass_lab.oracle.operators import traits_by_name
from subclass_lab.snapshot import walking
from subclass_lab.subject import overrides
from subclass_lab.subject.configurations import covering
from subclass_lab.subject.handlers import handlers_of
from subclass_lab.subject.instances import Subject, is_ignored
from subclass_lab.subject.invariants import inconsistency_of
from subclass_lab.subject.own_methods import IGNORED, own_methods, why_never_called
from subclass_lab.subject.traits import (
    is_keyed,
    stands_for_another_tensor,
    trait,
    volatile_paths,
    why_no_dense_twin,
)
from subclass_lab.vocabulary.driven import DrivenCall, Member

# Wide enough for blocks of 32. A square one hides a mix-up from torch, and so shows it as values.
_SHAPES = ((32, 64), (64, 64), (4, 32, 64), (64,))
_OF_KERNELS = {4: (16, 32, 2, 2), 5: (16, 32, 2, 2, 2)}
_MOST_FORMS, _MOST_STATES, _MOST_HANDLERS = 18, 5, 40
_OF_GEOMETRY = ("rank", "is narrow", "one in front", "gaps", "turned", "square")
_CALLS, _FIRST_CALLS = 16, 4  # for each handler; and before it must have returned an instance
_USUAL_ELEMENTS = 2**15
THERE = object()  # in place of a part that is no flag
_FLAGS = (bool, enum.Enum, str, torch.dtype, type(None))
# They ask about a tensor, and still have one right answer.
_QUESTIONS = {"size", "dim", "numel", "len", "is_same_size", "is_pinned", "is_floating_point"}


def why_not_driven(subject: Subject, name: str) -> str | None:
    traits = traits_by_name(name)
    if name.startswith("Tensor.") and is_ignored(subject.info, name.removeprefix("Tensor.")):
        return IGNORED
    if name.startswith(("torch.ops.c10d", "torch.ops._c10d", "torch.distributed")):
        return "it is a collective, which the distributed area checks"
    if not traits.computes and traits.family not in _QUESTIONS:
        return "it computes nothing that a plain tensor could be compared with"
    if (traits.makes_sparse or is_a_product(name)) and stands_for_another_tensor(subject):
        return "it works on the tensor that an instance stands for, not on its own elements"
    if overrides.family_of(name.split(".")[1]) in subject.info.redefines:
        return "it is declared to have another meaning, so the methods area checks it"
    if traits.picks_rows and is_keyed(subject):
        return "it looks rows up by key, not by position"
    return None if traits.is_unwritten else traits.why_not


def is_a_product(name: str) -> bool:
    return any(products.is_a_product(one.family) for one in schemas.signatures_of(name))


def budget_for(subject: Subject, calls: int) -> int:
    """Fewer for a large live instance."""
    elements = max(math.prod(subject.shape), _USUAL_ELEMENTS)
    return max(min(calls, 4), calls * _USUAL_ELEMENTS // elements)


def settings_of(subject: Subject, instance: Tensor) -> dict[str, Any]:
    """By path: its flags, and which of its parts are there."""
    ignored = [*subject.info.ignore, "_is_param", *volatile_paths(subject)]
    return {
        f"{path}.{name}": value if isinstance(value, _FLAGS) else THERE
        for path, part in snapshot.walk(instance, ignored)
        for name, value in walking.attributes(part).items()
        if not snapshot.is_under(f"{path}.{name}", ignored)
    }


def _features(subject: Subject, instance: Tensor, member: Member) -> set[tuple[Any, ...]]:
    """One that has a feature which no other has joins the pool."""
    usual = _usual_settings(subject.configured(member.configuration))
    changed = settings_of(subject, instance).items() - usual.items()
    changed = {(path, value) for path, value in changed if not isinstance(value, torch.dtype)}
    parts = map(shell.plain_alias, snapshot.tensors_with_memory(instance).values())
    loose = [x for x in parts if x.layout is torch.strided and not x.is_contiguous()]
    is_turned = any(x.dim() > 1 and x.mT.is_contiguous() for x in loose)
    found: set[tuple[Any, ...]] = {
        ("rank", instance.dim()),
        ("is narrow", instance.dtype.itemsize < 4),
    }
    found |= {(change, member.shape) for change in [*changed, *["turned"] * is_turned]}
    if instance.dim() == 2 and instance.shape[0] == instance.shape[1] > 1:
        found.add(("square",))
    if instance.shape[:1] == (1,):
        found.add(("one in front", min(instance.dim(), 3)))
    return found | ({("gaps",)} if loose and not is_turned else set())


@trait
def _usual_settings(subject: Subject) -> dict[str, Any]:
    return settings_of(subject, subject.make())


class _Pool:
    def __init__(self, subject: Subject, names: list[str]) -> None:
        self._subject = subject
        self.forms: list[Form] = []
        self._features: set[object] = set()
        self._is_sound = functools.cache(self._is_sound_here)
        count = len(subject.configurations)
        leaders = 1 if subject.is_live else count
        self.ground = Ground(
            self.forms, count, leaders, covering(subject), str(subject.device), self._attempt
        )
        for shape in subject.info.shapes or _shapes_for(names):
            self._add_new_one(tuple(shape))
        if len(self.forms) < 2:  # it takes few shapes
            own = subject.recipe.shape
            for shape in (own, *[(*own[:-1], 2 * n) for n in own[-1:]]):
                self._add_new_one(shape)
        usual = subject.recipe.dtype
        others = subject.info.dtypes or [torch.bfloat16] * usual.is_floating_point
        for form, dtype in itertools.product(self.forms[:1], others):
            if dtype is not usual and subject.info.from_dense:
                self._add_new_one(form.member.shape, str(dtype).removeprefix("torch."))

    def _attempt(self, call: DrivenCall) -> Tried:
        if not all(self._is_sound(member._replace(variant=0)) for member in call.members):
            raise Skip("the steps to such an instance go wrong")
        return attempt(self._subject, call)

    def _is_sound_here(self, member: Member) -> bool:
        """What is wrong with a step is that step's finding, and not every later one's."""
        if not member.steps:
            return True
        before = member._replace(steps=member.steps[:-1])
        if is_its_own(member.steps[-1]):
            return self._is_sound(before)
        with contextlib.suppress(Skip):
            tried = self._attempt(DrivenCall(member.steps[-1], (("x", before),)))
            return not (tried.stop or tried.flaw)
        return False

    def _add_new_one(self, shape: tuple[int, ...], dtype: str = "") -> None:
        with may_refuse():
            instance = instance_of(self._subject, member := Member(0, shape, dtype=dtype))
            self._subject.read(instance)
            is_as_asked = not dtype or str(instance.dtype) == f"torch.{dtype}"
            if is_as_asked and all(form.member != member for form in self.forms):
                self._add(member, instance)

    def _add(self, member: Member, instance: Tensor, is_a_state: bool = False) -> None:
        self._features |= _features(self._subject, instance, member)
        shape, dtype = tuple(instance.shape), str(instance.dtype)
        self.forms.append(Form(member._replace(configuration=0), shape, dtype, is_a_state))

    def add_states(self) -> None:
        """Batches, and what its own methods give or make of it, if they differ in their flags."""
        subject, new = self._subject, self.forms[:1]
        found: list[tuple[Member, Tensor]] = []
        for form, step in itertools.product(new, batching_steps(subject)):
            with may_refuse():
                member = form.member._replace(steps=(step,))
                found.append((member, instance_of(subject, member)))
        for form, method in itertools.product(new, own_methods(subject).values()):
            if method.kind in ("method", "classmethod") and not why_never_called(
                subject, method.name, method.function
            ):
                calls = OwnCalls(subject, method)
                calls.try_on(form, 0)
                found += steps_to_results(calls)
        usable = []
        for member, instance in found:
            with may_refuse():
                subject.read(instance)
                if instance.numel() and not inconsistency_of(subject, instance):
                    features = _features(subject, instance, member)
                    flags = {one for one in features if one[0] not in _OF_GEOMETRY}
                    usable.append((flags, member, instance))
        for _ in range(_MOST_STATES if usable else 0):
            flags, member, instance = max(usable, key=lambda one: len(one[0] - self._features))
            if not flags <= self._features:
                self._add(member, instance, is_a_state=True)
        for form in [form for form in self.forms if form.is_a_state][:1]:
            self._add_an_empty_one(form.member._replace(steps=(*form.member.steps, "{x}[:0]")))

    def _add_an_empty_one(self, member: Member) -> None:
        with may_refuse():
            instance = instance_of(self._subject, member)
            if isinstance(instance, self._subject.cls) and self._is_sound(member):
                self.forms.append(Form(member, tuple(instance.shape), str(instance.dtype)))

    def add_results_of(self, name: str, forms: list[Form], calls: int) -> None:
        returns_one = False
        driven = Driver(name, self.ground._replace(forms=forms, covering=()), "pool").drive(calls)
        for count, (_, tried) in enumerate(driven):
            for member, instance in self._results(tried):
                returns_one = True
                with may_refuse():
                    is_unlike = not _features(self._subject, instance, member) <= self._features
                    if is_unlike and len(self.forms) < _MOST_FORMS:
                        self._add(member, instance)
            if count >= _FIRST_CALLS and not returns_one and tried.stop is None:
                break

    def _results(self, tried: Tried) -> Iterator[tuple[Member, Tensor]]:
        call = tried.call
        if (
            tried.stop
            or tried.flaw
            or call.condition
            or traits_by_name(call.handler).addresses_memory
            or len(set(call.members)) > 1
        ):
            return
        member, result = as_a_step(call, tried.got, -1)
        if isinstance(result, self._subject.cls) and result.numel() and 0 < result.dim() <= 5:
            yield member, result


def _shapes_for(names: list[str]) -> list[tuple[int, ...]]:
    families = {one.family for name in names for one in schemas.signatures_of(name)}
    ranks = {rank for family in families for rank in products.ranks_for(family)}
    return [*_SHAPES, *(shape for rank, shape in _OF_KERNELS.items() if rank in ranks)]


@trait
def driven_handlers(subject: Subject) -> list[str]:
    if why_no_dense_twin(subject):
        return []
    return [name for name in handlers_of(subject.cls) if not why_not_driven(subject, name)]


def of_the_factory(subject: Subject) -> Ground:
    """With no instance that a call has returned."""
    return _Pool(subject, driven_handlers(subject)).ground


@trait
def ground_of(subject: Subject) -> Ground:
    """Transposing comes first: the flag that it sets is what other handlers most often forget."""
    names = driven_handlers(subject)
    pool, calls = _Pool(subject, names), budget_for(subject, _CALLS)
    new, turning = (
        [form for form in pool.forms if not form.member.dtype],
        [name for name in names if _turns(name)],
    )
    for name, form in itertools.product(turning, new):
        pool.add_results_of(name, [form], min(calls, _FIRST_CALLS))
    pool.add_states()
    for name in sorted(names, key=lambda name: not _is_a_view(name))[:_MOST_HANDLERS]:
        pool.add_results_of(name, new, calls)
    return pool.ground


def _is_a_view(name: str) -> bool:
    return traits_by_name(name).may_alias


def _turns(name: str) -> bool:
    return traits_by_name(name).family in ("t", "transpose", "permute", "T", "mT")
