"""What results and child classes inherit from an instance, and what must leave it alone."""

import contextlib
import pickle
from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import accelerators
from subclass_lab.cell.signals import Skip, expect, expect_none, refusable
from subclass_lab.oracle.programs import error_in, lines, run, supported_results
from subclass_lab.oracle.state import unchanged
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.labels import labels_of
from subclass_lab.vocabulary.causes import TYPE_LOST, Cause, Fault
from subclass_lab.vocabulary.checks import check

_UNARY = [
    "abs",
    "clone",
    "cos",
    "detach",
    "double",
    "exp",
    "mean",
    "neg",
    "relu",
    "sigmoid",
    "sin",
    "sqrt",
    "sum",
    "t",
    "tanh",
]
_EVERYDAY = (
    *(f"x.{name}()" for name in _UNARY),
    *("x + x", "x * p", "x / 2", "x @ m", "x.softmax(-1)", "F.gelu(x)", "torch.cat([x, x])"),
    *("x[1:]", "x.view(-1)", "x.chunk(2)", "torch.empty_like(x)"),
)


@InScripts.COPIED
def _make_a_child(x: Any) -> None:
    x.__class__ = type(type(x))("Child", (type(x),), {"__slots__": ()})  # type: ignore[misc]


@check(level="advisory")
def child_classes_stay_instances(subject: Subject) -> None:
    """What gives an instance of the class gives an instance of a child class, when called on one.

    Why: users derive a mask from your image class, and one operation makes it an image again.
    Fix: build results with ``cls`` or ``type(self)``, never with the name of the class.
    """
    if subject.cls is torch.Tensor:
        raise Skip("it is no subclass")
    compared = 0
    for program, variables, _, result in supported_results(subject, _EVERYDAY):
        if type(result) is not subject.cls:
            continue
        child = subject.make()
        try:
            _make_a_child(child)
            got = run(program, variables | {"x": child})
        except Exception:  # a table of handlers or a constructor may be for this class alone
            continue
        compared += 1
        got = got[0] if isinstance(got, tuple | list) else got
        message = f"for a child class, `{program}` is a {type(got).__name__}"
        expect(type(got) is type(child), message)
    if not compared:
        raise Skip("it has no operation that keeps the type, and runs on a child class")


@check(level="advisory")
def blanks_stay_instances(subject: Subject) -> None:
    """If ``empty_like`` gives an instance, so does ``new_empty`` of the same shape.

    Why: an asynchronous checkpoint stages each weight in its ``new_empty``, and saves that.
    Fix: give ``new_empty`` the handler of ``empty_like``, at least for the instance's own shape.
    """
    for _, _, _, result in supported_results(subject, ("torch.empty_like(x)",)):
        if not isinstance(result, subject.cls):
            raise Skip(f"its empty_like is a {type(result).__name__}")
    for program, _, _, result in supported_results(subject, ("x.new_empty(x.shape)",)):
        message = f"`torch.empty_like(x)` keeps the type, but `{program}` does not"
        expect(isinstance(result, subject.cls), message, TYPE_LOST)


_WHOLE_VIEWS = lines("""
    x.view(x.shape)
    x.reshape(-1).view(x.shape)
    x[:]
    x.t().t()
    x.unsqueeze(0).squeeze(0)
    x.expand(x.shape)
    x.chunk(1)
""")


@check(level="advisory")
def views_keep_their_labels(subject: Subject) -> None:
    """A view of all of an instance, in its own shape, has the labels that its clone has.

    Why: a handler that rebuilds a view without one argument resets a setting to its default.
    Fix: build every view through one helper, which passes each attribute on.
    """
    x = subject.make()
    labels, cloned = labels_of(subject, x), labels_of(subject, x.clone())
    names = [n for n, old in labels.items() if type(old) in (str, float) and cloned.get(n) == old]
    compared = 0
    for program, _, _, view in supported_results(subject, _WHOLE_VIEWS):
        for name in names if type(view) is subject.cls else ():
            compared, got = compared + 1, getattr(view, name, None)
            message = f"`{program}` has the {name} {got!r:.40}, not {labels[name]!r:.40}"
            # One that is dropped is reported by kin-carry-state.
            expect(got in (None, labels[name]), message, Cause(Fault.RESETS, where=f".{name}"))
    if not compared:
        raise Skip("it has no text or number that a clone carries, or its views are plain")


_RESHAPING = ("x.reshape(2 * len(x), -1)", "x.view(2, -1)", "torch.cat([x, y])", "x.repeat(2, 1)")
_USES = ("x[-2:]", "x[1:, ...]", "x[-1]", "x.chunk(2)", "x.sum(0)", "x.clone()")


@InScripts.LEFT_OUT
def _runs_when_new(subject: Subject, use: str, shape: tuple[int, ...]) -> bool:
    with contextlib.suppress(Skip), probing():
        x = subject.make_shaped(shape)
        return x.shape == shape and not error_in(use, {"x": x})
    return False


@check(level="advisory")
def results_work_as_new_ones(subject: Subject) -> None:
    """What a new instance of some shape can do, a result of that shape can do too.

    Why: a count of rows that a reshape leaves as it was makes a later slice raise.
    Fix: work out again whatever follows from the shape, on every result.
    """
    tried = 0
    for program, _, _, result in supported_results(subject, _RESHAPING):
        for use in _USES if type(result) is subject.cls and not subject.is_lossy else ():
            if _runs_when_new(subject, use, tuple(result.shape)):
                tried += 1
                what = f"`{use}` works on a new instance, but on the result of `{program}`"
                expect_none(error_in(use, {"x": result}), what)
    if not tried:
        raise Skip("it is lossy, or has no result of another shape that is an instance")


@InScripts.LEFT_OUT
def _has_float64(subject: Subject) -> bool:
    return accelerators.has_float64(subject.device)


@check(level="optional")
def later_instances_leave_it_alone(subject: Subject) -> None:
    """Building and using other instances does not change an earlier one.

    Why: a scale or a shape that is kept on the class belongs to whichever instance came last.
    Fix: set such state on ``self``, and key a cache by all that its entries depend on.
    """
    x = subject.make()
    value = subject.read(x)
    with unchanged(subject, x, "the earlier instance"):
        subject.read(subject.make_other())
        with contextlib.suppress(Skip):
            subject.read(subject.make_shaped(tuple(2 * n for n in subject.recipe.shape)))
        with contextlib.suppress(Skip):
            other = torch.float64 if _has_float64(subject) else torch.float16
            subject.read(subject.wrap(subject.recipe.dense().to(other) * 3))
    expect_close(subject.read(x), value, "its value, after others were built", Fault.STALE)


@check(level="advisory")
def pickling_adds_no_attribute(subject: Subject) -> None:
    """Pickling leaves no attribute on the instance under a name that Tensor has.

    Why: code that reads ``vars(x)``, to rebuild or to save it, then finds stale data there.
    Fix: add entries to a copy of ``__dict__``, never to the instance's own.
    """
    x = subject.make()
    before = set(vars(x))
    with refusable():
        pickle.dumps(x)
    added = sorted((set(vars(x)) - before) & set(dir(torch.Tensor)))
    expect(not added, f"after pickling, vars(x) also has {added}", Fault.OWN_PICKLING)
