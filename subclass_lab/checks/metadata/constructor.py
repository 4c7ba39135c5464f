"""The constructor, given what libraries hand it besides a plain tensor."""

from typing import Any

import torch
from torch import nn

from subclass_lab import snapshot
from subclass_lab._torch.shell import has_dispatch
from subclass_lab.cell.signals import Skip, expect, expect_none, may_refuse, refusable
from subclass_lab.cell.thrown import Thrown
from subclass_lab.oracle.programs import error_in, run
from subclass_lab.oracle.tolerance import SEVERAL_STEPS
from subclass_lab.oracle.twins import expect_agreement
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.forms import FORM, Form
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import labels_of
from subclass_lab.subject.traits import require_dense_twin
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.checks import Param, check

_FROM_ITS_ATTRIBUTES = "type(x)(x.data, requires_grad=False, **vars(x))"


def _factory(subject: Subject) -> Any:
    subject.require_a_factory()
    if subject.shape != subject.recipe.shape:
        raise Skip("its factory does not take a tensor like its own value")
    return subject.recipe.factory


@check(
    params=(Param("given", {"usual": Subject.make, **FORM.only("sliced").values}),),
    level="optional",
)
def constructor_takes_an_instance(subject: Subject, given: Form) -> None:
    """Given an instance, the factory keeps its value and its metadata, or raises.

    Why: loaders and offloading hooks wrap what is wrapped already, and never look at the result.
    Fix: take the data and the metadata from an argument that is an instance.
    """
    factory = _factory(subject)
    require_dense_twin(subject)
    x = given(subject)
    value, labels = subject.read(x), labels_of(subject, x)
    again = factory(x)
    try:
        got = subject.read(again)
    except TypeError:  # its reader gives the inner instance
        raise Skip("its factory puts an instance inside another; see interop.nests") from None
    expect_agreement(subject, got, value, "the value, built again", None, SEVERAL_STEPS)
    expect_close(subject.read(x), value, "the instance that the factory was given")
    with may_refuse():  # what a clone changes too follows from the layout
        cloned = labels_of(subject, x.clone())
        labels = {n: old for n, old in labels.items() if repr(cloned.get(n, old)) == repr(old)}
    for name in labels_of(subject, again):
        if labels.get(name) is not None:
            old, new = repr(labels[name]), repr(getattr(again, name))
            message = f"built again, its {name} is {new:.60}, not {old:.60}"
            expect(new == old, message, Cause(Fault.RESETS, where=f".{name}"))


@check(level="advisory")
def constructor_lets_gradients_through(subject: Subject) -> None:
    """Built from a tensor that requires grad, it passes gradients on to that, or requires none.

    Why: a new leaf that requires grad looks trained, while all that came before it stands still.
    Fix: build with ``as_subclass``; or detach, and leave ``requires_grad`` False.
    """
    factory = _factory(subject)
    if (
        subject.autograd == "none"
        or issubclass(subject.cls, nn.Parameter)
        or has_dispatch(subject.cls)
    ):
        raise Skip("torch builds such a class as a leaf, or it takes no part in autograd")
    source = subject.recipe.dense().requires_grad_()
    with refusable():
        x = factory(source * 1)
        (x + torch.zeros((), device=x.device, requires_grad=True)).sum().backward()
    message = "it requires grad, but no gradient reaches the tensor that it was built from"
    expect((x.requires_grad, source.grad is None) != (True, True), message)


@check(level="advisory")
def constructor_takes_requires_grad(subject: Subject) -> None:
    """A subclass of Parameter can be built as a Parameter is, and heeds ``requires_grad``.

    Why: accelerate rebuilds a weight as ``type(p)(value, requires_grad=...)``.
    Fix: take ``requires_grad`` as the constructor's second argument, and pass it on.
    """
    if not issubclass(subject.cls, nn.Parameter):
        raise Skip("it is not a subclass of Parameter")
    for wanted in (False, True)[: 1 + subject.trains]:
        try:
            again = subject.cls(subject.make().data, requires_grad=wanted)
        except TypeError as error:
            expect_none(Thrown.of(error), "type(p)(p.data, requires_grad=...) raises")
            return
        expect(again.requires_grad == wanted, f"requires_grad={wanted} is ignored")


@check(level="advisory")
def constructor_takes_its_attributes(subject: Subject) -> None:
    """A Parameter that can be rebuilt from ``**vars(p)`` still can once a loader has marked it.

    Why: offloading hooks rebuild some Parameters so, with every attribute that others have set.
    Fix: take ``**others`` in the constructor, and set them as attributes.
    """
    x = subject.make()
    if not issubclass(subject.cls, nn.Parameter) or not snapshot.attributes(x):
        raise Skip("it is not a Parameter with attributes")
    if error_in(_FROM_ITS_ATTRIBUTES, {"x": x}):
        raise Skip("its constructor does not take its attributes as keywords")
    x.marked_by_a_loader = True
    error = error_in(_FROM_ITS_ATTRIBUTES, {"x": x})
    expect_none(error, "with an attribute that is not its own, rebuilding it raises")
    if not error:
        again = run(_FROM_ITS_ATTRIBUTES, {"x": x})
        expect_close(subject.read(again), subject.read(x), "the rebuilt value", Fault.ENCODES_AGAIN)
