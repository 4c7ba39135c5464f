"""Pickles, checkpoints and other processes."""

import io
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import files, shell
from subclass_lab.cell.signals import (
    Inconclusive,
    Raised,
    Skip,
    Violation,
    expect,
    may_refuse,
    refusable,
)
from subclass_lab.cell.thrown import Thrown
from subclass_lab.oracle import round_trips, state
from subclass_lab.oracle.state import expect_on_meta, expect_preserved, unchanged
from subclass_lab.oracle.values import expect_close
from subclass_lab.processes import starting
from subclass_lab.processes.worker import call_in_fresh_process
from subclass_lab.reducers import rebuild_v1
from subclass_lab.subject.forms import FORM, OFFSET_SEGFAULT, USUAL_FORM, Form, fresh_then_copied
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.transports import AS_PARAM, REDUCER, WIRE, Reducer, Transport
from subclass_lab.vocabulary.causes import DEVICE_LOST, VALUE_LOST, Fault
from subclass_lab.vocabulary.checks import Param, check


def _moved(storage: torch.UntypedStorage, device: str) -> torch.UntypedStorage:
    return storage if device == "cpu" else torch.UntypedStorage(storage.nbytes(), device=device)


PROTOCOL = Param.of("protocol", *range(6))
OPTION = Param.of("option", "default", "mmap", "legacy")
_LOCATIONS: dict[str, Any] = {
    "name": lambda source, target: target,
    "dict": lambda source, target: {source: target},
    "callable": lambda source, target: lambda storage, _: _moved(storage, target),
}
LOCATION = Param("location", _LOCATIONS)


@check(params=(AS_PARAM, PROTOCOL, REDUCER))
def pickle_round_trip(subject: Subject, as_param: bool, protocol: int, reducer: Reducer) -> None:
    """A pickled instance comes back with its type, value, geometry, attributes and slots.

    Why: checkpoints, DataLoader workers and distributed collectives all pickle tensors.
    Fix: keep all of the state in attributes that can be pickled, or leave the others out in a
    ``__getstate__`` and rebuild them on loading.
    """
    original = subject.make(as_param=as_param)
    expect_preserved(subject, original, lambda x: reducer.loads(reducer.dumps(x, protocol)))


@check(params=(AS_PARAM, OPTION, REDUCER))
def save_round_trip(subject: Subject, as_param: bool, option: str, reducer: Reducer) -> None:
    """An instance survives ``torch.save`` and ``torch.load``, with mmap and in the legacy format.

    Why: a checkpoint that loads as something else corrupts every run resumed from it.
    Fix: keep all of the state in attributes, and do not read tensors while unpickling: the legacy
    format fills them afterwards.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "checkpoint.pt")

        def through_file(x: Any) -> Any:
            reducer.save(x, path, **files.LEGACY_FORMAT if option == "legacy" else {})
            return reducer.load(path, weights_only=False, mmap=option == "mmap")

        expect_preserved(subject, subject.make(as_param=as_param), through_file)


@InScripts.LEFT_OUT
def _types_in(obj: Any) -> set[Any]:
    parts = [part for _, part in snapshot.walk(obj)]
    arrays = [part for part in parts if isinstance(part, np.ndarray | np.generic)]
    return {type(part) for part in parts} | {type(array.dtype) for array in arrays}


@InScripts.LEFT_OUT
def _needed_globals(checkpoint: bytes) -> set[Any]:
    """The classes and functions that loading this file asks the user to allow."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        path.write_bytes(checkpoint)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    resolver = pickle.Unpickler(io.BytesIO())
    return {resolver.find_class(*name.rsplit(".", 1)) for name in names}


@InScripts.LEFT_OUT
def _not_yet_allowed(wanted: set[Any]) -> list[Any]:
    """On leaving ``safe_globals`` torch forgets what it was given, even if allowed before."""
    by_default = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple, list, dict}
    return sorted(wanted - by_default - set(torch.serialization.get_safe_globals()), key=repr)


def _load_allowing(reducer: Reducer, checkpoint: bytes, allowed: set[Any]) -> Any:
    with torch.serialization.safe_globals(_not_yet_allowed(allowed)):
        return reducer.load(io.BytesIO(checkpoint), weights_only=True)


@check(params=(AS_PARAM, REDUCER))
def weights_only(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """A checkpoint loads with ``weights_only=True`` once all that it names is allowlisted.

    Why: that is the default of ``torch.load``, and the only safe way to open a stranger's file.
    Fix: keep the state to tensors, numbers, strings, lists, dicts and plain objects.
    """

    def through_file(x: Any) -> Any:
        checkpoint = reducer.saved(x)
        return _load_allowing(reducer, checkpoint, _types_in(x) | _needed_globals(checkpoint))

    expect_preserved(subject, subject.make(as_param=as_param), through_file)


@check(params=(REDUCER,), level="advisory")
def allowlist_is_types_only(subject: Subject, reducer: Reducer) -> None:
    """Allowlisting the types in an instance is enough to load it with ``weights_only=True``.

    Why: users allowlist your class; they should not need your private functions as well.
    Fix: call ``torch.serialization.add_safe_globals`` on import for each function that your
    pickles name, or keep such values out of the state.
    """
    original = subject.make()
    checkpoint, types = reducer.saved(original), _types_in(original)
    if extra := _needed_globals(checkpoint) - types - {*rebuild_v1.ALLOWLISTED}:
        try:
            _load_allowing(reducer, checkpoint, types)
        except pickle.UnpicklingError as error:
            names = sorted(f"{item.__module__}.{item.__qualname__}" for item in extra)
            message = f"the checkpoint also needs {', '.join(names)}"
            raise Violation(message, evidence=Thrown.of(error)) from None


@check(params=(AS_PARAM, LOCATION, REDUCER))
def map_location(
    subject: Subject, as_param: bool, location: Callable[[str, str], Any], reducer: Reducer
) -> None:
    """``map_location`` moves an instance and its inner tensors together.

    Why: a wrapper that reports one device while its data is on another fails far from the load.
    Fix: do not store a device in the state; take it from the data.
    Workaround: pass ``map_location`` as a device or its name, or use ``reducers.load``.
    """
    original = subject.make(as_param=as_param)
    source = str(shell.raw_property(original, "device"))
    checkpoint = reducer.saved(original)

    def load(target: str) -> Any:
        return reducer.load(io.BytesIO(checkpoint), location(source, target), weights_only=False)

    on_cpu = load("cpu")
    if on_cpu.device.type != "cpu":
        raise Violation(f"mapped to cpu, it reports {on_cpu.device}", DEVICE_LOST)
    expect_close(subject.read(on_cpu), subject.read(original).cpu(), "the loaded value", VALUE_LOST)
    with refusable():  # the one other device that every machine has
        on_meta = load("meta")
    expect(
        on_meta.device.type == "meta", f"mapped to meta, it reports {on_meta.device}", DEVICE_LOST
    )
    left = snapshot.tensors_with_memory(on_meta, subject.info.ignore)
    if left.keys() == snapshot.tensors_with_memory(on_cpu, subject.info.ignore).keys():
        expect_on_meta(left, DEVICE_LOST)


def _receive(importer: Any, transport: Transport, reducer: str, packed: bytes) -> Any:
    """Runs in the other process."""
    build_subject = importer()
    try:
        # Before the factory has run here, so that nothing it leaves behind can help.
        received = transport.unpack(REDUCER.values[reducer], packed)
        subject = build_subject()
        return subject.snapshot(received), subject.observe(received)
    except Exception as error:
        return Raised.of(error)


@check(params=(AS_PARAM, REDUCER, WIRE))
def another_process(
    subject: Subject, as_param: bool, reducer: Reducer, transport: Transport
) -> None:
    """An instance arrives whole in a process that has never seen it.

    Why: state kept in a registry or behind an id survives a round trip in one process only.
    Fix: put everything that the value depends on into the pickled state.
    """
    if subject.info.ranks:
        raise Skip("another process would not be one of its ranks")
    if subject.importer is None:
        raise Inconclusive("it has no import address, so another process cannot load it")
    original = subject.make(as_param=as_param, variant=1)
    before = subject.snapshot(original)
    packed = transport.pack(reducer, original)
    arguments = subject.importer, transport, reducer.name, packed
    reply = call_in_fresh_process(_receive, subject.device.type == "cuda", *arguments)
    if isinstance(reply, Raised):
        raise reply
    if state.expect_same_state(subject, before, reply[0], "in the other process"):
        seen, what = subject.observe(original), "what the other process got"
        state.expect_same_behaviour(seen, reply[1], what, Fault.ROUND_TRIP_LOSES)


@check(params=(AS_PARAM, REDUCER))
def forking_pickler(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """An instance survives the pickler that multiprocessing queues and pipes use.

    Why: it has reducers of its own, so passing plain pickle proves nothing about it.
    Fix: a reducer registered with ``ForkingPickler`` must send the attributes as well as the data.
    """
    send = WIRE.values["forking"]
    expect_preserved(subject, subject.make(as_param=as_param), lambda x: send(reducer, x))


@check(params=(AS_PARAM, REDUCER))
def dataloader_worker(subject: Subject, as_param: bool, reducer: Reducer) -> None:
    """A sample comes back whole from a DataLoader worker.

    Why: otherwise the data is right with ``num_workers=0`` and wrong in real training.
    Fix: a reducer registered with ``ForkingPickler`` must send the attributes as well as the data.
    """
    if subject.device.type != "cpu" or not starting.CAN_FORK:
        raise Skip("it needs CPU tensors and a platform that forks")
    send = WIRE.values["forking"]

    def pack(sample: Any) -> Any:
        # The worker's queue would do this on a thread, where an error only hangs the loader.
        try:
            return send.pack(reducer, sample)
        except Exception as error:
            return Raised.of(error)

    def through_worker(x: Any) -> Any:
        samples: Any = [x]
        options: Any = {"num_workers": 1, "collate_fn": pack, "multiprocessing_context": "fork"}
        batches = iter(DataLoader(samples, None, **options))
        try:
            packed = next(batches)
            if isinstance(packed, Raised):
                raise packed
            return send.unpack(reducer, packed)
        finally:
            del batches  # ends the worker

    expect_preserved(subject, subject.make(as_param=as_param), through_worker)


@check(params=(REDUCER,), crashes=("*",), methods=("share_memory_",))
def share_memory(subject: Subject, reducer: Reducer) -> None:
    """``share_memory_()`` moves the data into shared memory, and keeps the value.

    Why: ``Module.share_memory()`` calls it, and workers then expect to see each other's writes.
    Fix: override ``share_memory_`` and ``is_shared`` to act on the tensors that hold the data, and
    leave their values alone.
    """
    if subject.device.type != "cpu":
        raise Skip("shared memory is for CPU tensors")
    for instance in fresh_then_copied(reducer, subject.make):
        value = subject.read(instance)
        instance.share_memory_()
        expect_close(subject.read(instance), value, "the value after share_memory_()")
        expect(instance.is_shared(), "is_shared() is False after share_memory_()")
        memory = snapshot.tensors_with_memory(instance, subject.info.ignore)
        storages = {path: shell.storage_of(tensor) for path, tensor in memory.items()}
        # Small tensors beside the data may be metadata, which no worker writes to.
        largest = max(storages, key=lambda path: storages[path].nbytes(), default="")
        path = "" if "" in storages else largest
        if storages and not storages[path].is_shared():
            raise Violation(f"x{path} is not in shared memory", None, path)


@check(params=(FORM, REDUCER, WIRE), crashes=OFFSET_SEGFAULT, easier=USUAL_FORM)
def unusual_input(subject: Subject, form: Form, reducer: Reducer, transport: Transport) -> None:
    """Transposed, sliced, empty and 0-d instances, and other dtypes, survive a round trip too.

    Why: code written for one contiguous float matrix loses strides, offsets or precision.
    Fix: carry the data as it is, with its strides, offset and dtype.
    Wrappers: rebuild the outer geometry from the inner tensors.
    """
    expect_preserved(subject, form(subject), transport.by(reducer))


@check(params=(AS_PARAM, REDUCER, WIRE))
def stays_leaf(subject: Subject, as_param: bool, reducer: Reducer, transport: Transport) -> None:
    """A leaf comes back as a leaf, and ``requires_grad`` keeps its value, True or False.

    Why: a non-leaf gets no ``.grad``, and a thawed Parameter trains when it should not.
    Fix: pass ``requires_grad`` to the constructor when rebuilding.
    """
    round_trips.expect_stays_leaf(subject, as_param, transport.by(reducer))


@check(params=(AS_PARAM, REDUCER, WIRE), level="advisory")
def added_attribute(
    subject: Subject, as_param: bool, reducer: Reducer, transport: Transport
) -> None:
    """An attribute that the user sets on an instance survives, as it does on a plain tensor.

    Why: training frameworks tag tensors with learning-rate scales and sharding marks.
    Fix: carry all of ``__dict__``, not only the attributes that you know.
    """
    round_trips.expect_note_survives(subject.make(as_param=as_param), transport.by(reducer))


@check(params=(REDUCER, WIRE), level="advisory")
def self_reference(subject: Subject, reducer: Reducer, transport: Transport) -> None:
    """An instance that refers to itself comes back referring to itself.

    Why: bound methods and optimizers kept as attributes make such cycles.
    Fix: return the state as the third item of ``__reduce_ex__``, not among the arguments.
    """
    round_trips.expect_cycle_survives(subject, transport.by(reducer))


@check(params=(REDUCER,), level="advisory")
def out_of_band(subject: Subject, reducer: Reducer) -> None:
    """With pickle protocol 5, the data can travel out of band.

    Why: Ray and Dask move large tensors this way, without a copy.
    Fix: leave the data in the state as tensors, not as bytes or lists.
    """
    buffers: list[Any] = []

    def through_buffers(x: Any) -> Any:
        data = reducer.dumps(x, 5, buffer_callback=buffers.append)
        return reducer.loads(data, buffers=[bytearray(buffer) for buffer in buffers])

    expect_preserved(subject, subject.make(), through_buffers)
    expect(buffers, "no buffer was offered, so all of the data was copied into the pickle")


@check(params=(round_trips.PAIR, REDUCER, WIRE))
def views_stay_shared(subject: Subject, pair: str, reducer: Reducer, transport: Transport) -> None:
    """A tensor and its view, serialized together, still share memory.

    Why: flat parameter buffers and fused weights rely on it, and the file doubles without it.
    Fix: serialize the data itself, not a clone of it.
    """
    round_trips.expect_views_stay_shared(subject, pair, transport.by(reducer))


@check(params=(AS_PARAM, REDUCER, WIRE.only("pickle", "save")))
def loaded_is_independent(
    subject: Subject, as_param: bool, reducer: Reducer, transport: Transport
) -> None:
    """What is loaded shares no memory with the instance that was saved.

    Why: restoring the best checkpoint must give the old weights, not the live ones.
    Fix: serialize the data itself, not a key into a table of live objects.
    """
    original = subject.make(as_param=as_param)
    round_trips.expect_no_shared_memory(subject, original, transport(reducer, original))


@check(params=(AS_PARAM, REDUCER, WIRE))
def hooks_are_not_saved(
    subject: Subject, as_param: bool, reducer: Reducer, transport: Transport
) -> None:
    """Gradient hooks and ``.grad`` neither block serialization nor travel with it.

    Why: hooks are closures, and belong to the run that registered them.
    Fix: keep hooks and their handles out of the state.
    """
    original = subject.make(as_param=as_param, requires_grad=True)
    with refusable():
        original.register_hook(lambda grad: grad)
    with may_refuse():
        original.grad = subject.make(variant=1)
    loaded = transport(reducer, original)
    expect(not shell.gradient_hooks(loaded), "the copy has a gradient hook")
    expect(shell.raw_property(loaded, "grad") is None, "the copy has a .grad")


@check(params=(AS_PARAM, REDUCER, WIRE))
def source_untouched(
    subject: Subject, as_param: bool, reducer: Reducer, transport: Transport
) -> None:
    """Serializing an instance does not change it.

    Why: training goes on with the live tensor after every checkpoint.
    Fix: while pickling, edit a copy of ``__dict__``, never the instance.
    """
    original = subject.make(as_param=as_param)
    with unchanged(subject, original):
        transport(reducer, original)
