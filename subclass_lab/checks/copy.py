"""``copy``, ``deepcopy``, ``clone`` and ``detach``."""

import threading
from typing import Any

import torch

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch import dispatch, shell
from subclass_lab.cell.signals import Inconclusive, Skip, expect, expect_none, refusable
from subclass_lab.oracle import round_trips, state
from subclass_lab.oracle.state import expect_derived, expect_preserved, unchanged
from subclass_lab.oracle.values import expect_close, expect_follows
from subclass_lab.reducers._state import overrides
from subclass_lab.snapshot.sharing import inner_tensors
from subclass_lab.subject.forms import FORM, OFFSET_SEGFAULT, USUAL_FORM, Form, fresh_then_copied
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import detach_fault
from subclass_lab.subject.transports import AS_PARAM, COPIES, REDUCER, TRANSPORT, Reducer, Transport
from subclass_lab.subject.writes import NOT_WRITABLE, holder, overwrite
from subclass_lab.vocabulary.causes import VALUE_LOST, Aspect, Cause, Fault
from subclass_lab.vocabulary.checks import check


@check(params=(AS_PARAM, REDUCER))
def deepcopy_equal(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """A deep copy has the original's type, value, geometry, attributes and Parameter status.

    Why: ``copy.deepcopy(model)`` is how EMA, teacher and target networks are made.
    Fix: give the class a ``new_empty`` that keeps its type, or a ``__deepcopy__`` that copies the
    data and all of ``__dict__``.
    Wrappers: torch copies a wrapper with ``clone``, which must keep the type.
    """
    original = subject.make(as_param=as_param)
    copy = expect_preserved(subject, original, reducer.deepcopy)
    expect(copy is not original, "deepcopy returned the original itself", Fault.COPY_IS_ORIGINAL)


@check(params=(AS_PARAM, REDUCER))
def deepcopy_independent(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """Writing to a deep copy leaves the original unchanged.

    Why: EMA and best-checkpoint copies of a model otherwise follow the live weights.
    Fix: let nothing put the original's data or metadata back onto the copy.
    """
    original = subject.make(as_param=as_param)
    copy = reducer.deepcopy(original)
    expect(copy is not original, "deepcopy returned the original itself", Fault.COPY_IS_ORIGINAL)
    round_trips.expect_no_shared_memory(subject, original, copy)
    round_trips.expect_no_shared_metadata(subject, original, copy)
    # The data may also live outside the state, where only the class's own writes reach it.
    value = subject.read(original)
    try:
        overwrite(subject, copy)
    except NOT_WRITABLE:
        return
    expect_close(subject.read(original), value, "the original, after a write to the copy")


@check(params=(AS_PARAM, REDUCER))
def shallow_copy_equal(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """``copy.copy`` gives a new instance with the same type, value and attributes.

    Why: libraries use it to tag or re-wrap a tensor without moving its data.
    Fix: ``copy.copy`` goes the way of pickling; keep all of the state in attributes, or write
    ``__copy__``.
    """
    original = subject.make(as_param=as_param)
    copy = expect_preserved(subject, original, reducer.copy)
    expect(copy is not original, "copy.copy returned the original itself")
    expect(vars(copy) is not vars(original), "the copy and the original have one __dict__")


@check(params=(AS_PARAM, COPIES, REDUCER))
def source_untouched(
    subject: Subject, as_param: bool, reducer: Reducer, transport: Transport
) -> None:
    """Copying an instance does not change it.

    Why: the original stays in the live model.
    Fix: while copying, edit a copy of ``__dict__``, never the instance.
    """
    original = subject.make(as_param=as_param)
    with unchanged(subject, original):
        transport(reducer, original)


@check(params=(COPIES, FORM, REDUCER), easier=USUAL_FORM)
def unusual_input(subject: Subject, form: Form, reducer: Reducer, transport: Transport) -> None:
    """Transposed, sliced, empty and 0-d instances, and other dtypes, are copied faithfully too.

    Why: code written for one contiguous float matrix loses strides, offsets or precision.
    Fix: copy the data as it is, with its strides, offset and dtype. Torch copies an empty or meta
    tensor with ``clone``, which must keep the type.
    Wrappers: rebuild the outer geometry from the copied inner tensors.
    """
    expect_preserved(subject, form(subject), transport.by(reducer))


@check(params=(AS_PARAM, COPIES, REDUCER))
def stays_leaf(subject: Subject, as_param: bool, reducer: Reducer, transport: Transport) -> None:
    """The copy of a leaf is a leaf, and ``requires_grad`` keeps its value, True or False.

    Why: a non-leaf gets no ``.grad``, and its gradients flow into the original.
    Fix: copy under ``torch.no_grad()``, then set ``requires_grad`` from the original.
    """
    round_trips.expect_stays_leaf(subject, as_param, transport.by(reducer))


@check(params=(AS_PARAM, COPIES, REDUCER), level="advisory")
def added_attribute(
    subject: Subject, as_param: bool, reducer: Reducer, transport: Transport
) -> None:
    """An attribute that the user sets on an instance is copied, as it is on a plain tensor.

    Why: training frameworks tag tensors with learning-rate scales and sharding marks.
    Fix: copy all of ``__dict__``, not only the attributes that you know.
    """
    round_trips.expect_note_survives(subject.make(as_param=as_param), transport.by(reducer))


@check(params=(AS_PARAM, REDUCER))
def deepcopy_memo(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """An instance that occurs twice is copied once, and two instances stay two.

    Why: an optimizer copied along with its model must point at the copied weights.
    Fix: pass ``memo`` on to every nested ``deepcopy``, and key it by ``id(self)`` alone.
    """
    first, second = subject.make(as_param=as_param), subject.make(as_param=as_param, variant=1)
    copies = reducer.deepcopy([first, second, {"again": first}])
    expect(copies[2]["again"] is copies[0], "one instance became two", Fault.IDENTITY_LOST)
    expect(copies[1] is not copies[0], "two instances became one")
    expect_close(subject.read(copies[1]), subject.read(second), "the second copy", VALUE_LOST)


@check(params=(REDUCER,))
def deepcopy_cycle(subject: Subject, reducer: Reducer) -> None:
    """An instance that refers to its owner is copied along with that owner.

    Why: otherwise the copy points at the old model, or at a third one, or recursion never ends.
    Fix: pass ``memo`` on to every nested ``deepcopy``.
    """
    owner: list[Any] = [subject.make()]
    with refusable():
        owner[0].lab_owner = owner
    copy = reducer.deepcopy(owner)
    if not hasattr(copy[0], "lab_owner"):
        raise Inconclusive("its deep copies drop added attributes; see copy.added-attribute")
    expect(copy[0].lab_owner is copy, "the copy's owner is not the copied owner")


@check(params=(REDUCER,))
def deepcopy_self_reference(subject: Subject, reducer: Reducer) -> None:
    """An instance that refers to itself has a copy that refers to itself.

    Why: bound methods and views kept as attributes make such cycles.
    Fix: enter the new instance into ``memo`` before copying its attributes.
    """
    round_trips.expect_cycle_survives(subject, reducer.deepcopy)


@InScripts.COPIED
def _uses_all(tensor: Any, clones: list[list[Any]]) -> bool:
    return all(snapshot.shared_memory(tensor, memory) for memory in clones if memory)


@script_form_of(_uses_all)
def _uses_all_pointers(tensor: Any, clones: list[list[Any]]) -> bool:
    used = {part.data_ptr() for part in inner_tensors(tensor).values()}
    return all(used & {part.data_ptr() for part in parts} for parts in clones if parts)


@check(params=(REDUCER,), level="advisory")
def deepcopy_copies_once(subject: Subject, reducer: Reducer) -> None:
    """A deep copy does not clone the data and then throw the clone away.

    Why: that doubles the time and the peak memory of copying a model.
    Fix: in ``__deepcopy__``, build the new instance around deep copies of the inner tensors.
    """
    original = subject.make()
    clones: list[list[Any]] = []

    def note_clone(operator: Any, result: Any) -> None:
        # The memory, not the instance: stock torch keeps the clone and replaces what is inside.
        if operator is torch.ops.aten.clone.default and isinstance(result, subject.cls):
            clones.append(list(snapshot.tensors_with_memory(result).values()))

    with dispatch.Recorder(note_clone):
        copy = reducer.deepcopy(original)
    expect(_uses_all(copy, clones), "a clone of the data was made and dropped")


@check(params=(REDUCER,), level="advisory")
def deepcopy_honours_getstate(subject: Subject, reducer: Reducer) -> None:
    """A subclass can keep a lock or a handle out of its deep copies with ``__getstate__``.

    Why: that is how every other Python object does it.
    Fix: in a ``__deepcopy__``, build the copy from ``__getstate__``.
    """
    if any(overrides(subject.cls, name) for name in ("__reduce_ex__", "__setstate__")):
        raise Skip("it has a pickle format of its own")
    original = subject.make()
    with refusable():

        class WithLock(subject.cls):  # type: ignore[name-defined]
            __slots__ = ()

            def __getstate__(self) -> Any:
                attributes = shell.attributes_of(self)
                del attributes["lab_lock"]
                return attributes, shell.slot_values(self)

        original.__class__ = WithLock
        original.lab_lock = threading.Lock()
    expect(not hasattr(reducer.deepcopy(original), "lab_lock"), "the copy has the lock")


@check(params=(FORM.only("strided", "sliced"), REDUCER, TRANSPORT), crashes=OFFSET_SEGFAULT)
def inner_geometry_agrees(
    subject: Subject, form: Form, reducer: Reducer, transport: Transport
) -> None:
    """In a copy, a wrapper's strides and offset are still those of the tensor inside it.

    Why: ``view`` and ``contiguous`` trust the outer strides, and then fail on the inner tensor.
    Fix: rebuild the outer geometry from the copied inner tensor.
    """
    original = form(subject)
    if state.geometry_mismatch(original, required=True):
        raise Inconclusive(
            "its geometry disagrees before the copy too; see metadata.geometry-agrees"
        )
    expect_none(state.geometry_mismatch(transport(reducer, original)), "in the copy")


@check(params=(AS_PARAM, REDUCER))
def deepcopy_grad(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """A deep copy has its own copy of ``.grad``.

    Why: a snapshot taken between ``backward`` and ``step`` must be able to take that step.
    Fix: in a ``__deepcopy__``, deep-copy ``self.grad`` too.
    """
    original = subject.make(as_param=as_param, requires_grad=True)
    with refusable():
        original.grad = subject.plain()
    grad = shell.raw_property(reducer.deepcopy(original), "grad")
    expect(grad is not None, "the copy has no .grad")
    shell.raw_property(original, "grad").zero_()
    expect_close(subject.read(grad), subject.plain(), "the copy's .grad, after zeroing x.grad")


@check(params=(round_trips.PAIR, REDUCER), level="advisory")
def deepcopy_keeps_views(subject: Subject, pair: str, reducer: Reducer) -> None:
    """A tensor and its view, deep-copied together, still share memory.

    Why: flat parameter buffers and fused weights rely on it.
    Fix: copy the data with ``copy.deepcopy(data, memo)``, not with ``clone``.
    """
    round_trips.expect_views_stay_shared(subject, pair, reducer.deepcopy)


@check(params=(REDUCER,))
def module_keeps_tied_weights(subject: Subject, reducer: Reducer) -> None:
    """In a copy of a module, tied weights are still one Parameter, and no longer the original.

    Why: an embedding untied from its output layer trains into another model, with no error.
    Fix: return a new instance from ``__deepcopy__``, with the ``_is_param`` attribute intact.
    """
    weight = subject.make(as_param=True)
    model = torch.nn.Sequential(holder(weight=weight), holder(weight=weight))
    copy = reducer.deepcopy(model)
    tied = copy[0].weight
    expect(tied is copy[1].weight, "the tied weights became two tensors", Fault.IDENTITY_LOST)
    expect(tied is not weight, "deepcopy returned the original itself", Fault.COPY_IS_ORIGINAL)
    cause = Cause(Fault.ROUND_TRIP_LOSES, Aspect.PARAMETER)
    expect(isinstance(tied, torch.nn.Parameter), "the weight is not a Parameter", cause)
    expect_close(subject.read(tied), subject.read(weight), "the copied weight", VALUE_LOST)


@check(params=(AS_PARAM, REDUCER))
def clone_equal(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """``clone()`` has the same value and metadata.

    Why: autograd, optimizers and ``deepcopy`` all clone, and assume an exact copy.
    Fix: clone the data as it is stored, and pass the metadata on; do not encode the value again.
    """
    for original in fresh_then_copied(reducer, lambda: subject.make(as_param=as_param)):
        expect_derived(subject, original, lambda x: x.clone(), "the clone")


@check(params=(AS_PARAM, REDUCER))
def clone_independent(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """Writing to a clone leaves the original unchanged, and the other way round.

    Why: ``clone()`` is the usual way to keep a value from before an update.
    Fix: clone all of the memory that a write can change.
    """
    cause = Fault.RESULTS_SHARE
    for original in fresh_then_copied(reducer, lambda: subject.make(as_param=as_param)):
        clone, value = original.clone(), subject.read(original)
        overwrite(subject, clone)
        expect_close(
            subject.read(original), value, "the original, after a write to its clone", cause
        )
        clone = original.clone()
        value = subject.read(clone)
        overwrite(subject, original)
        expect_close(subject.read(clone), value, "the clone, after a write to the original", cause)


@check(params=(REDUCER,), level="advisory")
def clone_owns_metadata(subject: Subject, reducer: Reducer) -> None:
    """Editing a clone's metadata leaves the original's unchanged.

    Why: a transform that clones an image and edits its metadata would corrupt the dataset.
    Fix: copy lists, dicts and other mutable metadata into the clone.
    """
    for original in fresh_then_copied(reducer, subject.make):
        clone = original.clone()
        round_trips.expect_no_shared_metadata(subject, original, clone)
        # A wrapper's own parts are data, which copy.clone-independent writes to.
        parts = [f".{n}" for n in snapshot.attributes(original) if shell.has_dispatch(subject.cls)]
        round_trips.expect_no_shared_memory(subject, original, clone, except_for=["", *parts])


@check(params=(AS_PARAM, REDUCER))
def detach_equal(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """``detach()`` has the same value and metadata, and does not require grad.

    Why: ``nn.Parameter`` and ``state_dict`` are both built on it.
    Fix: make ``detach`` keep the type, the data and the metadata.
    Wrappers: handle ``aten.detach`` by wrapping the same inner tensors, not copies of them.
    """
    for original in fresh_then_copied(reducer, lambda: subject.make(as_param=as_param)):
        what, fault = "the detached tensor", detach_fault(subject)
        detached = expect_derived(subject, original, lambda x: x.detach(), what, fault)
        expect(not detached.requires_grad, "the detached tensor requires grad")


@check(params=(AS_PARAM, REDUCER))
def detach_shares_data(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """A write to ``x.detach()`` lands in ``x``.

    Why: initializers and ``state_dict()`` users write to weights this way.
    Fix: let ``detach`` use the same memory, or raise on a write to its result.
    Wrappers: handle ``aten.detach`` by wrapping the same inner tensors, not copies of them.
    """
    for original in fresh_then_copied(reducer, lambda: subject.make(as_param=as_param)):
        detached = original.detach()
        overwrite(subject, detached)
        expect_follows(subject, original, detached, "the original, after a write to x.detach()")
