"""The attributes that an instance carries through operations."""

import contextlib
from collections.abc import Callable
from typing import Any

from subclass_lab import snapshot
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip, Violation, expect
from subclass_lab.cell.thrown import summarize
from subclass_lab.oracle import round_trips
from subclass_lab.oracle.programs import lines, operands, run, supported_results
from subclass_lab.oracle.state import (
    cause_of_change,
    keeps_type,
    lost_metadata,
    report_dropped,
    unchanged,
)
from subclass_lab.subject import traits
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import edit_labels
from subclass_lab.subject.transports import STOCK, TRANSPORT, flattened_and_rebuilt
from subclass_lab.vocabulary.causes import TYPE_LOST, Aspect, Fault
from subclass_lab.vocabulary.checks import Param, check

_KIN = {
    "pointwise": """
        x + x
        x * p
        p * x
        2 * x
        -x
        torch.add(p, x)
        torch.add(p, other=x)
        torch.mul(input=x, other=p)
        x.sin()
        torch.sin(x)
        F.relu(x)
        torch.where(p > 0, x, x)
        torch.where(p > 0, p, x)
        x.clamp(min=0)
    """,
    "join": """
        torch.cat([x, x])
        torch.cat((x, x), -1)
        torch.cat(tensors=[x, x])
        torch.cat([p, x])
        torch.stack([x, x])
    """,
    "view": """
        x.view(-1)
        x.reshape(-1)
        x.transpose(0, -1)
        x.T
        x.unsqueeze(0)
        x[1:]
        x[[0, 1]]
        x.data
        x.transpose(0, -1).contiguous()
    """,
    "several_results": """
        x.split(1)
        x.chunk(2)
        x.unbind()
        x.sort()
        x.max(0)
        torch._foreach_mul([x], 2)
    """,
    "cast": """
        x.double()
        x.to(torch.float64)
        x.to(x.device, copy=True)
        x.type(torch.float64)
    """,
    "reduce": """
        x.sum(0)
        torch.mean(x, -1, keepdim=True)
        x.cumsum(0)
        x @ m
    """,
}
KIN = Param("family", {name: lines(programs) for name, programs in _KIN.items()})


def _carried_state(subject: Subject) -> Callable[[snapshot.Difference], bool]:
    """Tells the paths that the class does carry through simple operations."""
    dropped_anyway: set[str] | None = None
    for _, _, state, result in supported_results(subject, ("x * 2", "x + x", "x.view_as(x)")):
        if type(result) is subject.cls:
            lost = {change.path for change in lost_metadata(subject, state, result)}
            dropped_anyway = lost if dropped_anyway is None else dropped_anyway | lost
    if dropped_anyway is None or not snapshot.attributes(subject.make()):
        raise Skip("it carries no state through operations")
    return lambda change: not snapshot.is_under(change.path, dropped_anyway)


def _expect_kin_carry(subject: Subject, family: tuple[str, ...], never_set: bool) -> None:
    is_carried, compared = _carried_state(subject), 0
    for program, _, state, result in supported_results(subject, family):
        compared += type(result) is subject.cls
        for change in filter(is_carried, lost_metadata(subject, state, result)):
            name = change.path[1:]
            if (name.isidentifier() and name not in snapshot.attributes(result)) == never_set:
                report_dropped(change, f"`x * 2` carries it, but in `{program}`")
    if not compared:
        raise Skip("these operations return plain tensors")


@check(params=(KIN,), level="optional")
def results_are_initialized(subject: Subject, family: tuple[str, ...]) -> None:
    """An attribute that one operation sets on its result is set by its kin too.

    Why: a result of your type that lacks its attributes fails, or misleads, much later.
    Fix: look for the source in lists and keywords too. Set the attribute on each new tensor of the
    result, but not on one that was an operand.
    """
    _expect_kin_carry(subject, family, never_set=True)


@check(params=(KIN,), level="advisory")
def kin_carry_state(subject: Subject, family: tuple[str, ...]) -> None:
    """State that one operation carries is not reset to None by its kin.

    Why: metadata that survives ``x * 2`` but not ``torch.cat`` vanishes somewhere in a pipeline.
    Fix: look for the source in lists and keywords too. If the reset is meant, ignore this.
    """
    _expect_kin_carry(subject, family, never_set=False)


@check(params=(KIN.only("pointwise", "join", "cast"),), level="advisory")
def kin_keep_the_type(subject: Subject, family: tuple[str, ...]) -> None:
    """If one spelling of an operation returns your type, the others do too.

    Why: a result that falls back to a plain tensor drops its metadata without a word.
    Fix: look for instances in every argument, or declare ``closed_under_ops=False``.
    """
    if not keeps_type(subject, subject.make()) or subject.is_lossy:
        raise Skip("its operations may return plain tensors")
    kept = {p: isinstance(r, subject.cls) for p, _, _, r in supported_results(subject, family)}
    if not any(kept.values()):
        raise Skip("these operations return plain tensors")
    example = next(program for program in kept if kept[program])
    for program in kept:
        expect(
            kept[program],
            f"`{example}` keeps the type, but `{program}` does not",
            TYPE_LOST,
        )


@check(level="optional")
def in_place_keeps_state(subject: Subject) -> None:
    """An in-place operation leaves the tensor's attributes in place.

    Why: a weight that loses its metadata in the first optimizer step saves without it.
    Fix: do not initialize a result that is one of the arguments again.
    """
    programs = ("x.mul_(1)", "x.add_(p * 0)", "x.copy_(x.clone())", "x.requires_grad_(False)")
    for program, variables, state, _ in supported_results(subject, programs):
        x = variables["x"]
        for change in lost_metadata(subject, state, x):
            # Setting a sorted flag or a cache to None is how a class invalidates it.
            if change.aspect == Aspect.MISSING or change.old_type in ("str", "dict"):
                raise Violation(f"after `{program}`: {change}", None, change.path, change)


_CARRIERS: dict[str, Callable[[Any], Any]] = {
    "pickle": lambda x: TRANSPORT.values["pickle"](STOCK, x),
    "deepcopy": STOCK.deepcopy,
    "clone": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
    "to": lambda x: x.to(x.device, copy=True),
    "flatten": flattened_and_rebuilt,
}


@check(params=(Param("through", _CARRIERS),), level="advisory")
def edited_state_survives(subject: Subject, through: Callable[[Any], Any]) -> None:
    """Metadata that differs from the constructor's default is carried, not reset to it.

    Why: rebuilding with ``cls(data)`` looks right in every test that uses the default.
    Fix: pass each attribute to the constructor wherever you build a new instance.
    """
    x, flattens = subject.make(), through is flattened_and_rebuilt
    if flattens and not dispatch.is_traceable_wrapper_subclass(x):
        raise Skip("it has no __tensor_flatten__")
    edit_labels(subject, x)
    edited = subject.snapshot(x)
    paths = [change.path for change in snapshot.diff(subject.fresh, edited)]
    try:
        result = through(x)
    except Exception as error:  # a label of the lab's making need not be a valid one
        raise Skip(f"it refuses the edited metadata ({summarize(error)[:80]})") from None
    if type(result) is not subject.cls:
        raise Skip("this returns a plain tensor")
    for change in snapshot.diff(edited, subject.snapshot(result)):
        if change.path in paths:
            cause = cause_of_change(Fault.FLATTENING if flattens else Fault.RESETS, change)
            raise Violation(f"in the result: {change}", cause, change.path, change)


_FOLLOW_A_CAST = ("torch.dtype", "torch.Size", "torch.layout", "torch.memory_format")
_CONVERSIONS = lines("""
    x.to(x.device, copy=True)
    x.double()
    x.to(torch.float64)
    x.transpose(0, -1).contiguous().transpose(0, -1)
    x.data
    torch.clone(x)
""")


@check(level="advisory")
def conversions_keep_state(subject: Subject) -> None:
    """An operation that keeps the value keeps the metadata too, tensors included.

    Why: an affine that a cast resets puts every later voxel in the wrong place.
    Fix: hand the metadata on unchanged in ``to``, ``double`` and ``contiguous``.
    """
    # What differs between two instances encodes the value, and may be encoded again.
    others = [subject.make(variant=1)]
    with contextlib.suppress(Skip):  # of another shape, and with its zeros in other places
        others.append(subject.wrap(subject.recipe.dense().transpose(0, -1).contiguous()))
    changes = [c for other in others for c in snapshot.diff(subject.fresh, subject.snapshot(other))]
    ignored = {change.path for change in changes if change.path} | traits.volatile_paths(subject)
    compared = 0
    for program, _, state, result in supported_results(subject, _CONVERSIONS):
        if type(result) is not subject.cls:
            continue
        compared += 1
        for change in snapshot.diff(state, subject.snapshot(result)):
            is_content = change.aspect in (Aspect.VALUE, Aspect.ELEMENTS)
            is_content = is_content and change.new_type not in _FOLLOW_A_CAST
            if change.path and is_content and not snapshot.is_under(change.path, ignored):
                report_dropped(change, f"in `{program}`")
    if not compared:
        raise Skip("these operations return plain tensors")


@check(level="advisory")
def instances_own_their_state(subject: Subject) -> None:
    """Two new instances do not share a list or a dict.

    Why: with a mutable default argument, editing one sample's metadata edits every sample's.
    Fix: copy the argument in the constructor. If the sharing is meant, ``ignore`` that path.
    """
    first, second = subject.make(), subject.make(variant=1)
    ignored = (*subject.info.ignore, *traits.volatile_paths(subject))
    for name, value in snapshot.attributes(first).items():
        is_shared = value is snapshot.attributes(second).get(name)
        is_mutable = type(value) in (dict, list, set)
        if is_mutable and is_shared and not snapshot.is_under(f".{name}", ignored):
            raise Violation(f"x.{name} is one object in both", None, f".{name}")


_WITH_TWO = ("x + y", "y * x", "torch.cat([y, x])")
_RETURNING_AN_OPERAND = ("torch.broadcast_tensors(x, y)", "torch.atleast_1d(x, y)", "y.type_as(x)")


def _run_unless_refused(program: str, variables: dict[str, Any]) -> None:
    try:
        run(program, variables)
    except Exception:  # a right answer to operands that differ, in a script too
        return


@check(params=(KIN,), level="optional")
def operands_are_untouched(subject: Subject, family: tuple[str, ...]) -> None:
    """An out-of-place operation leaves the state of its operands as it was.

    Why: merging metadata into an input corrupts the dataset that the input came from.
    Fix: build the result's metadata from copies.
    """
    for program, _, _, _ in supported_results(subject, family + _WITH_TWO + _RETURNING_AN_OPERAND):
        variables = operands(subject, program)
        x, y = variables["x"], variables.get("y", variables["x"])
        with contextlib.suppress(Skip):
            edit_labels(subject, y, with_numbers=y is not x)
        # A class that stamps each result with its operation stamps a returned operand too.
        stamps = traits.set_by_each_operation(subject) if program in _RETURNING_AN_OPERAND else ()
        of_y = (
            contextlib.nullcontext()
            if y is x
            else unchanged(subject, y, f"y, in `{program}`,", stamps)
        )
        with unchanged(subject, x, f"x, in `{program}`,", stamps), of_y:
            _run_unless_refused(program, variables)


@check(level="advisory")
def results_own_their_state(subject: Subject) -> None:
    """Editing the metadata of a computed result leaves its input's unchanged.

    Why: a transform that edits its output would corrupt the sample that it was given.
    Fix: copy lists, dicts and other mutable metadata onto each result.
    """
    programs = ("x * 2", "x + y", "torch.cat([x, y])")
    for _, variables, _, result in supported_results(subject, programs):
        round_trips.expect_no_shared_metadata(subject, variables["x"], result)
