"""Why a call may differ from its twin's, and still not be wrong. docs/results.md has the bounds.

Each takes the differences, the worst first, and returns those that are left. It raises
``Inconclusive`` where right cannot be told from wrong.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Inconclusive, Skip, may_refuse
from subclass_lab.oracle.encodings import is_like_noise, is_within_a_step
from subclass_lab.oracle.following import beyond_rounding
from subclass_lab.oracle.operators import traits_of
from subclass_lab.oracle.tolerance import (
    NOISE_SEED,
    Computation,
    Tolerance,
    magnitude,
    rounding_of_a_sum,
    sensitivity,
    tolerance,
)
from subclass_lab.oracle.twins import Comparable, Flaw, Source, differences
from subclass_lab.oracle.values import mismatch
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.specimen import error_of_its_codes
from subclass_lab.vocabulary.causes import Aspect

Flaws = list[Flaw]
_OF_SHAPE = (Aspect.SHAPE, Aspect.DTYPE, Aspect.MISREPORTED, Aspect.UNREADABLE, Aspect.LOST_WRITE)


def _depends_on_memory(subject: Subject, call: Comparable, flaws: Flaws) -> Flaws:
    """A twin has memory of its own, so only the shape of ``as_strided`` or ``resize_`` is due."""
    if call.operator is None or not traits_of(call.operator).addresses_memory:
        return flaws
    if left := [flaw for flaw in flaws if flaw.problem.aspect in _OF_SHAPE]:
        return left
    raise Skip("it is about memory, and not values")


def _is_an_alias(subject: Subject, call: Comparable, flaws: Flaws) -> Flaws:
    """Twins share no memory, so they cannot tell what an alias of a written operand should hold."""
    originals = _originals(call)
    written = {n for n, one in call.operands.items() if not identical(one.before, one.twin)}
    aliases = {
        flaw.operand
        for flaw in flaws
        for target in (written if flaw.operand is not None else ())
        if originals[flaw.operand] is not originals[target]
        and snapshot.shared_memory(originals[flaw.operand], originals[target])
    }
    if aliases & written:
        raise Inconclusive("it writes to operands that share memory")
    return [flaw for flaw in flaws if flaw.operand not in aliases]


def _is_carried_over(subject: Subject, call: Comparable, flaws: Flaws) -> Flaws:
    """A format may keep what earlier writes left over, and add it to this one.

    The write is then within a step, and right on an instance that was given the same value afresh.
    """

    def is_right_afresh(name: Any) -> bool:
        written, originals = call.operands[name], _originals(call)
        with may_refuse():
            if call.repeat and is_within_a_step(subject, subject.read(written.ours), written.twin):
                originals[name].copy_(torch.zeros_like(written.before)).copy_(written.before)
                call.repeat.perform(list(originals.values()))
                again = {name: written._replace(ours=originals[name])}
                computation = Computation([written.before])
                return not differences(subject, Comparable(again, computation=computation))
        return False

    return [f for f in flaws if not (_is_lossy(subject, call, f) and is_right_afresh(f.operand))]


def _shares_its_scale(subject: Subject, call: Comparable, flaws: Flaws) -> Flaws:
    """A part of a lossy tensor is rounded by a scale that larger values outside it may set."""
    for flaw in (flaw for flaw in flaws if _is_lossy(subject, call, flaw)):
        written, original = call.operands[flaw.operand], _originals(call)[flaw.operand]
        sizes = [part.numel() for part in snapshot.tensors_with_memory(original).values()]
        is_as_copied = False
        with may_refuse():
            if max(sizes, default=0) > original.numel():
                original.copy_(written.twin)
                is_as_copied = identical(subject.read(original), subject.read(written.ours))
        if is_as_copied:
            raise Inconclusive("it wrote to a part of a lossy tensor, whose scale is not known")
    return flaws


def _is_not_reproducible(subject: Subject, call: Comparable, flaws: Flaws) -> Flaws:
    """Plain tensors give something else when they are contiguous, or under no mode."""
    twins = [
        one.before.clone(memory_format=torch.contiguous_format) for one in call.operands.values()
    ]
    due = [call.expected, [operand.twin for operand in call.operands.values()]]
    with may_refuse():
        again = [_performed(call, twins), twins]
        if not mismatch(*map(subject.read_all, (again, due))):
            return flaws
    raise Skip("its result is not reproducible on plain tensors")


def _is_rounded_on_the_way(subject: Subject, call: Comparable, flaws: Flaws) -> Flaws:
    """A lossy class may encode between the operators of a call, so each is compared by itself."""
    return beyond_rounding(subject, call, flaws) if call.repeat and not call.operator else flaws


def _is_within_noise(subject: Subject, call: Comparable, flaws: Flaws) -> Flaws:
    """Plain tensors differ as much, after a change in the last bits of their inputs."""
    while flaws and call.repeat and _is_only_noise(subject, call, flaws[0]):
        flaws = flaws[1:]
    return flaws


def _is_only_noise(subject: Subject, call: Comparable, flaw: Flaw) -> bool:
    if flaw.problem.aspect not in (Aspect.ELEMENTS, Aspect.PRECISION):
        return False

    def part_of(result: Any, operands: list[Any]) -> list[Tensor]:
        part = result if flaw.operand is None else operands[list(call.operands).index(flaw.operand)]
        leaves = dispatch.leaves_of(subject.read_all(part.grad if flaw.is_gradient else part))
        return [torch.as_tensor(x) for x in leaves if isinstance(x, Tensor | float | complex)]

    ours, twins, inputs = map(list, zip(*call.operands.values(), strict=True))
    got, due = part_of(call.got, ours), part_of(call.expected, twins)
    if len(got) != len(due):
        return False
    spreads = sensitivity(lambda shaken: part_of(_performed(call, shaken), shaken), inputs, due)
    of_a_sum, (rtol, atol) = rounding_of_a_sum(inputs), tolerance(subject, call.computation)

    def is_within(allowed: Callable[[float, float], float]) -> bool:
        limits = (
            Tolerance(rtol, atol + allowed(s, magnitude(d)))
            for s, d in zip(spreads, due, strict=True)
        )
        return not any(map(mismatch, got, due, limits))

    # Where terms cancel, the noise is small beside them. Where it is large, it says nothing.
    if is_within(lambda s, peak: min(s / 2, max(of_a_sum, peak / 8)) if peak else of_a_sum):
        return True
    if call.source is not Source.LAB and is_within(lambda spread, _: 4 * spread):
        raise Inconclusive("rounding decides its result")
    return False


def _rounds_its_inputs(subject: Subject, call: Comparable, flaws: Flaws) -> Flaws:
    """Dynamic quantization does so by design, and outliers in real activations make that coarse."""
    worst, results = flaws[0], dispatch.leaves_of(call.got)
    is_plain = len(results) == 1 and type(results[0]) is Tensor and results[0].is_floating_point()
    if worst.operand is not None or worst.problem.aspect is not Aspect.ELEMENTS or not is_plain:
        return flaws
    if not (call.repeat and (error := subject.rounding_error(subject.dtype))):
        return flaws
    generator = torch.Generator().manual_seed(NOISE_SEED)

    def rounded(ours: Tensor, _: Tensor, value: Tensor) -> Tensor:
        if isinstance(ours, subject.cls) or not value.is_floating_point() or value.dim() < 2:
            return value.clone()
        noise = 2 * torch.rand(value.shape, generator=generator, device="cpu").to(value) - 1
        return value + noise * error * magnitude(value)

    is_alike = False
    with may_refuse():
        noisy = _performed(call, [rounded(*operand) for operand in call.operands.values()])
        is_alike = is_like_noise(
            *(x.detach() for x in dispatch.tensors_in([call.got, call.expected, noisy]))
        )
    if not is_alike:
        return flaws
    text = f"{worst.problem}, as if it had rounded its plain operands too"
    mild = Flaw(dataclasses.replace(worst.problem, aspect=Aspect.PRECISION, text=text))
    return sorted([mild, *flaws[1:]], key=lambda flaw: flaw.is_mild)


_ANY, _FOREIGN, _LIVE = tuple(Source), (Source.SAMPLE, Source.PROGRAM), (Source.PROGRAM,)
# In order, each with the operands that it can hold for.
ALLOWANCES = (
    (_depends_on_memory, _ANY),
    (_is_an_alias, _LIVE),
    (_is_carried_over, _LIVE),
    (_shares_its_scale, _LIVE),
    (_is_not_reproducible, _FOREIGN),
    (_is_rounded_on_the_way, _ANY),
    (_is_within_noise, _ANY),
    (_rounds_its_inputs, _ANY),
)


@InScripts.LEFT_OUT
def after_allowances(subject: Subject, call: Comparable, flaws: Flaws) -> Flaw | None:
    flaws = sorted(flaws, key=lambda flaw: flaw.is_mild)
    for allowance, sources in ALLOWANCES:
        if flaws and call.source in sources:
            flaws = allowance(subject, call, flaws)
    return flaws[0] if flaws else None


def _originals(call: Comparable) -> dict[Any, Any]:
    assert call.repeat
    return dict(zip(call.operands, call.repeat.operands(), strict=True))


def _performed(call: Comparable, operands: list[Any]) -> Any:
    """An operand that the call had twice is made one tensor again, in the given list too."""
    assert call.repeat
    first: dict[int, Any] = {}
    pairs = zip(call.operands.values(), operands, strict=True)
    operands[:] = [first.setdefault(id(original.twin), x) for original, x in pairs]
    return call.repeat.perform(operands)


def _is_lossy(subject: Subject, call: Comparable, flaw: Flaw) -> bool:
    """Whether the flaw is in an operand that is a lossy instance."""
    operand = call.operands.get(flaw.operand)
    is_an_instance = operand and isinstance(operand.ours, subject.cls)
    if not (operand and is_an_instance):
        return False
    # A view of a few elements may hold any value that is tried on it, by taking over their scale.
    return bool(subject.rounding_error(subject.dtype) or error_of_its_codes(operand.ours))
