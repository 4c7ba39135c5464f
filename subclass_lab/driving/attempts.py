"""One call that was made up, against its dense twin."""

import contextlib
import functools
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from subclass_lab._torch import dispatch, schemas, shell
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.folder import in_an_empty_folder
from subclass_lab.cell.paths import Arc, add_to_coverage, noting_arcs
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.cell.thrown import after_its_twin, summarize
from subclass_lab.driving.choices import Scene
from subclass_lab.oracle import programs
from subclass_lab.oracle.calls import flaw_in, on_twins
from subclass_lab.oracle.operators import traits_by_name
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import Comparable, Flaw, Operand, Repeat, Source, twin_of
from subclass_lab.subject import overrides
from subclass_lab.subject.inference import LOSSY_LIMIT, relative_error
from subclass_lab.subject.instances import Recipe, Subject, default_dtype
from subclass_lab.subject.specimen import VARIANT_SEED
from subclass_lab.subject.traits import trait
from subclass_lab.vocabulary.driven import DrivenCall, Member


def values(
    *shape: int, seed: int = 0, dtype: torch.dtype = torch.float32, shift: float = 0
) -> Tensor:
    """Rows and columns differ in size, so that a scale which is used for the wrong ones shows."""
    generator = torch.Generator().manual_seed(seed)
    dense = 2 * torch.rand(shape, generator=generator, dtype=torch.float32) - 1 + shift
    dense *= 3 if seed % 2 else 1
    for dim, size in enumerate(shape):
        factors = 2 ** (2 * torch.rand(size, generator=generator, dtype=torch.float32) - 1)
        dense = (dense.movedim(dim, -1) * factors).movedim(-1, dim).contiguous()
    is_whole = not (dtype.is_floating_point or dtype.is_complex)
    return ((3 * dense).abs().floor() % 9 if is_whole else dense).to(dtype)


_OFF_CENTRE = 0.25  # of an instance's values, so that a lost zero point shows
_kept_values = functools.lru_cache(maxsize=64)(values)
NAMES = schemas.NAMES | {
    "default_dtype": default_dtype,
    "np": np,
    "resolve_name": pkgutil.resolve_name,
}
NAMES["values"] = lambda *shape, **options: _kept_values(*shape, **options).clone()
_compiled = functools.lru_cache(maxsize=4096)(compile)
_listeners: list[Callable[[DrivenCall], object]] = []


class Tried(NamedTuple):
    """A call that plain tensors take. It was compared unless it has a ``stop``.

    Attributes:
        stop: what the class raised, or why the result says nothing.
        judge: the configuration whose rounding the comparison allowed for.
    """

    call: DrivenCall
    judge: Subject
    operands: dict[str, Operand]
    expected: Any
    arcs: frozenset[Arc]
    got: Any = None
    flaw: Flaw | None = None
    stop: Exception | Skip | None = None


def is_its_own(step: str) -> bool:
    """Whether it calls the class's own method or its library's function, and so has no twin."""
    method = re.match(r"\{x}\.(\w+)", step)
    return step.startswith(("type(", "resolve_name(")) or bool(
        method and not hasattr(Tensor, method[1])
    )


def as_a_step(call: DrivenCall, result: Any, position: int) -> tuple[Member, Any]:
    """The result as a member of the pool. Of several results, the one at that position."""
    written = {name: "{x}" if isinstance(one, Member) else one for name, one in call.operands}
    step, first = call.template.format(**written), call.members[0]
    if isinstance(result, tuple | list) and result:
        step, result = f"{step}[{position}]", result[position]
    return first._replace(steps=(*first.steps, step)), result


def evaluated(code: str, **variables: Any) -> Any:
    return eval(_compiled(code, __file__, "eval"), NAMES | variables)


@trait
def takes_uneven_values(subject: Subject) -> bool:
    """A class for unit vectors or images may refuse them, or hold other values."""
    with may_refuse():
        if subject.info.from_dense and subject.recipe.dtype.is_floating_point:
            dense = values(*subject.recipe.shape, dtype=subject.recipe.dtype).to(subject.device)
            value = subject.read(subject.recipe.build(dense.clone()))
            return relative_error(value, dense) < LOSSY_LIMIT
    return False


def recipe_of(subject: Subject, member: Member) -> tuple[Recipe, str]:
    """And the expression of its input, unless that is the recipe's own."""
    configured = subject.configured(member.configuration)
    seed = configured.recipe.seed + VARIANT_SEED * member.variant
    recipe = configured.recipe._replace(shape=member.shape, seed=seed)
    recipe = recipe._replace(dtype=getattr(torch, member.dtype)) if member.dtype else recipe
    if not takes_uneven_values(configured):
        return recipe, ""
    scene = Scene(member.shape, str(recipe.dtype), str(recipe.device))
    return recipe, scene.values(
        member.shape, (2 * configured.recipe.seed + 10 + member.variant) % 2**63, shift=_OFF_CENTRE
    )


def instance_of(subject: Subject, member: Member) -> Any:
    """Raises Skip if there is no such instance."""
    recipe, dense = recipe_of(subject, member)
    if recipe.info.shapes and member.shape not in recipe.info.shapes:
        raise subject.unlisted_input()
    try:
        instance = recipe.build(evaluated(dense) if dense else None)
        for step in member.steps:
            with in_an_empty_folder() if is_its_own(step) else contextlib.nullcontext():
                instance = evaluated(step.format(x="x"), x=instance)
    except Exception as error:
        raise Skip(f"it has no such instance ({summarize(error)[:80]})") from None
    if not isinstance(instance, subject.cls):
        raise Skip(f"it has no such instance, but a {type(instance).__name__}")
    return instance


def operands_of(subject: Subject, call: DrivenCall) -> list[Any]:
    for listener in _listeners:
        listener(call)
    with torch.inference_mode() if call.is_all_inference else contextlib.nullcontext():
        return [
            instance_of(subject, one) if isinstance(one, Member) else evaluated(one)
            for _, one in call.operands
        ]


def perform(call: DrivenCall, operands: list[Any], owner: Subject | None = None) -> Any:
    """With ``owner``, the call is of that subject's own method."""
    variables = {name: x for (name, _), x in zip(call.operands, operands, strict=True)}
    seed_torch(0)
    if owner:
        with in_an_empty_folder():
            return programs.run(call.code, NAMES | variables | {"use": owner.info.use})
    with evaluated(call.condition) if call.condition else contextlib.nullcontext():
        return programs.run(call.code, NAMES | variables)


@trait
def _files(subject: Subject) -> tuple[str, ...]:
    return overrides.class_files(subject.cls)


@contextlib.contextmanager
def announcing(listener: Callable[[DrivenCall], object]) -> Iterator[None]:
    """It hears of each call before that is tried, which is how one that crashes is found."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def attempt(subject: Subject, call: DrivenCall, traces: bool = True) -> Tried:
    """Raises Skip if plain tensors do not take the call."""
    judges = [subject.configured(member.configuration) for member in call.members]
    judge = max(judges, key=lambda one: one.rounding_error(one.dtype))
    try:
        ours = operands_of(subject, call)
        twins = [_twin(judge, x) for x in ours]
    except Exception as error:
        raise Skip(f"its operands cannot be made ({summarize(error)[:80]})") from None
    pairs = zip(call.operands, ours, twins, strict=True)
    operands = {name: Operand(x, twin, twin.clone()) for (name, _), x, twin in pairs}
    run = functools.partial(perform, call)
    if judge.device.type == "cuda":  # which asserts where the CPU raises, and never recovers
        on_twins(functools.partial(perform, _on_the_cpu(call)), [x.cpu() for x in twins])
    expected, arcs = on_twins(run, twins), set[Arc]()
    got = flaw = stop = None
    try:
        tracing = noting_arcs(_files(subject), arcs) if traces else contextlib.nullcontext()
        with tracing, after_its_twin():
            got = run(ours)
        terms = [one.before for one in operands.values()] + dispatch.tensors_in(expected)
        repeat = Repeat(functools.partial(operands_of, subject, call), run)
        source = Source.PROGRAM if any(one.steps for one in call.members) else Source.SAMPLE
        func = (
            schemas.named(call.handler) if traits_by_name(call.handler).addresses_memory else None
        )
        how = Computation(terms), (), source, repeat, func
        flaw = flaw_in(judge, Comparable(operands, got, expected, *how))
    except (Exception, Skip) as error:
        stop = error
    add_to_coverage(arcs)
    return Tried(call, judge, operands, expected, frozenset(arcs), got, flaw, stop)


def _twin(subject: Subject, ours: Tensor) -> Tensor:
    """Torch refuses some calls on a view, or on a tensor with gaps, so the twin is one too."""
    if isinstance(ours, subject.cls):
        twin = twin_of(subject, ours)
        return twin[...] if shell.is_view(ours) else twin
    plain = ours
    return torch.empty_strided(
        plain.shape, plain.stride(), dtype=plain.dtype, device=plain.device
    ).copy_(plain)


def _on_the_cpu(call: DrivenCall) -> DrivenCall:
    return call._replace(template=re.sub(r"'cuda(:\d+)?'", "'cpu'", call.template))
