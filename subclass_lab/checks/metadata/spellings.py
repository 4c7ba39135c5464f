"""What an operation keeps must not depend on how, where or how often it is called."""

import contextlib
from typing import Any

import torch

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip, Violation, expect, record
from subclass_lab.cell.thrown import summarize
from subclass_lab.oracle.programs import lines, run, supported_results
from subclass_lab.oracle.state import expect_same_behaviour, lost_metadata
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.labels import labels_of
from subclass_lab.subject.traits import could_be_new
from subclass_lab.vocabulary.causes import TYPE_LOST, Cause, Fault
from subclass_lab.vocabulary.checks import Param, check

_SPELLINGS = lines("""
    x.clone() | torch.clone(x) | torch.clone(input=x)
    x.detach() | torch.detach(x)
    x.chunk(2) | torch.chunk(x, 2) | torch.chunk(input=x, chunks=2) | x.chunk(chunks=2, dim=0)
    x.split(1) | torch.split(x, 1) | torch.split(x, split_size_or_sections=1, dim=0)
    x.narrow(0, 0, 1) | torch.narrow(x, 0, 0, 1) | x.narrow(dim=0, start=0, length=1)
    x.t() | torch.t(x)
    x.transpose(0, -1) | torch.transpose(x, 0, -1)
    x.reshape(x.shape) | torch.reshape(x, x.shape)
    x.unsqueeze(0) | torch.unsqueeze(x, 0)
    x.flip(-1) | torch.flip(x, [-1])
    x.double() | x.to(torch.float64) | x.to(dtype=torch.float64)
    torch.cat([x, x]) | torch.cat((x, x)) | torch.cat(tensors=[x, x]) | torch.concat([x, x])
    x * 2 | x.mul(2) | torch.mul(x, 2)
""")
_USUAL = tuple(line.split(" | ")[0] for line in _SPELLINGS)
_MODES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


@InScripts.LEFT_OUT
def _kept_by(subject: Subject, state: snapshot.Snapshot, result: Any) -> list[str]:
    """The attributes that the instance has, and that the result has not lost."""
    lost = [change.path for change in lost_metadata(subject, state, result)]
    held, labels = snapshot.attributes(subject.make()).items(), labels_of(subject, result)
    names = [name for name, value in held if value is not None and name in labels]
    return [name for name in names if f".{name}" not in lost and getattr(result, name) is not None]


@InScripts.LEFT_OUT
def _is_an_instance(subject: Subject, result: Any) -> bool:
    """A transposed quaternion may keep its class, and is no quaternion."""
    is_of_the_class = isinstance(result, subject.cls)
    return is_of_the_class and (subject.is_live or could_be_new(subject, tuple(result.shape)))


def _expect_as_much(subject: Subject, kept: list[str], result: Any, usual: str, other: str) -> None:
    message = f"{usual} keeps the type, but {other} is a {type(result).__name__}"
    expect(isinstance(result, subject.cls), message, TYPE_LOST)
    for name in kept if isinstance(result, subject.cls) else ():
        message = f"{usual} keeps x.{name}, but {other} does not"
        is_kept = getattr(result, name, None) is not None
        expect(is_kept, message, Cause(Fault.OPERATION_DROPS, where=f".{name}"))


@check(level="optional")
def spellings_keep_the_same(subject: Subject) -> None:
    """If one spelling of an operation keeps the type or an attribute, every other does too.

    Why: your tests call ``torch.chunk(x)``, and the library that shards the weight ``x.chunk()``.
    Fix: give the method, the function and the call by keywords one handler.
    """
    compared = 0
    for line in _SPELLINGS:
        found = []
        with contextlib.suppress(Skip):
            found = list(supported_results(subject, tuple(line.split(" | "))))
        instances = [one for one in found if _is_an_instance(subject, one[3])]
        if instances and found[1:] and subject.cls is not torch.Tensor:
            usual, _, state, result = max(
                instances, key=lambda one: len(_kept_by(subject, *one[2:]))
            )
            kept, compared = _kept_by(subject, state, result), compared + 1
            for program, _, _, other in found:
                _expect_as_much(subject, kept, other, f"`{usual}`", f"`{program}`")
    if not compared:
        raise Skip("none of these operations gives an instance")


@check(params=(Param("mode", _MODES),), level="optional")
def modes_keep_the_same(subject: Subject, mode: Any) -> None:
    """An operation that keeps the type or an attribute does so in every grad mode.

    Why: serving runs under ``inference_mode``, where a handler sees other operators.
    Fix: build results in one way, whether or not grad is enabled.
    """
    compared = 0
    for program, _, state, result in supported_results(subject, _USUAL):
        if isinstance(result, subject.cls) and subject.cls is not torch.Tensor:
            kept = _kept_by(subject, state, result)
            with mode():
                x = subject.make()
                try:
                    other = _first(run(program, {"x": x}))
                except Exception:  # autograd.runs-in-every-mode reports that
                    record(program, Skip(f"it raises under {mode.__name__}"))
                    continue
            compared += 1
            record(program, None)
            _expect_as_much(subject, kept, other, f"`{program}`", f"under {mode.__name__} it")
    if not compared:
        raise Skip("none of these operations gives an instance")


@check(level="optional")
def conversions_can_be_repeated(subject: Subject) -> None:
    """The result of a move or a copy can be moved or copied again, and keeps its value.

    Why: a flag that the first ``to`` forgets makes the second quantize the codes again.
    Fix: pass every attribute on to the result.
    """
    programs = ("x.to(x.device)", "x.to(x.device, copy=True)", "x.cpu()", "x.clone()", "x.detach()")
    compared = 0
    for program, variables, state, once in supported_results(subject, programs):
        value = subject.read(subject.make())
        if type(once) is not subject.cls or not identical(subject.read(once), value):
            continue
        changes = [str(one) for one in snapshot.diff(state, subject.snapshot(once)) if one.path]
        compared += 1
        what = ", where the first changes ".join([f"`{program}`, done twice", *changes[:1]])
        try:
            twice = run(program, variables | {"x": once})
        except Exception as error:  # no refusal: it has just taken an instance of the same value
            raise Violation(f"{what}: {summarize(error)}", Cause(Fault.ENCODES_AGAIN)) from error
        expect(twice.shape == once.shape, f"{what}: its shape changes", Fault.ENCODES_AGAIN)
        if twice.shape == once.shape:
            is_used = subject.can_use(subject.make())
            seen = subject.observe(subject.make(), is_used), subject.observe(twice, is_used)
            expect_same_behaviour(*seen, what, Fault.ENCODES_AGAIN)
    if not compared:
        raise Skip("none of these gives an instance of the same value")


@InScripts.LEFT_OUT
def _following_the_values(subject: Subject, program: str, x: Any, y: Any) -> dict[str, str]:
    """The attributes that a new instance of the joined value has alike in both orders.

    Each comes with what to say if the results of the join differ in it.
    """
    try:
        results = [run(program, {"x": x, "y": y}), run(program, {"x": y, "y": x})]
        with probing():  # the attribute that is wrong says more than a broken invariant
            new = [subject.recipe.build(subject.read(result)) for result in results]
    except Exception:  # it or its factory takes no such shape
        return {}
    found, of_y = {}, labels_of(subject, y)
    for name, label in labels_of(subject, x).items() if type(results[0]) is subject.cls else ():
        is_plain = all(isinstance(one, int | float | None) for one in dispatch.tree_leaves(label))
        first, second, due, other = (getattr(one, name, None) for one in (*results, *new))
        if is_plain and label != of_y.get(name) and due == other:
            found[name] = f"`{program}` has the {name} {first!r:.40}, or {second!r:.40} in the "
            found[name] += f"other order; a new instance of that value has {due!r:.40}"
    return found


@check(level="optional")
def joins_ignore_the_order(subject: Subject) -> None:
    """Metadata that follows from the values, such as a size, is that of all that was joined.

    Why: a ``cat`` that takes the last operand's size is wrong whenever an earlier one is larger.
    Fix: work it out from every operand, or from the result.
    """
    subject.require_a_factory()
    dense = subject.recipe.dense()
    small = dense / 4 if subject.recipe.dtype.is_floating_point else dense // 4
    x, y = subject.wrap(dense.clone()), subject.wrap(small.clone())
    compared = 0
    for program in ("torch.cat([x, y], -1)", "torch.cat([x, y])"):
        for name, message in _following_the_values(subject, program, x, y).items():
            first, second = run(program, {"x": x, "y": y}), run(program, {"x": y, "y": x})
            is_alike = getattr(first, name, None) == getattr(second, name, None)
            expect(is_alike, message, Cause(Fault.TAKES_ONE_FOR_BOTH, where=f".{name}"))
            compared += 1
    if not compared:
        raise Skip("it has no metadata that follows from the values, or joins give plain tensors")
