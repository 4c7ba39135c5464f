"""Getting an instance to another device."""

import io
from typing import Any

import torch
from torch import Tensor, nn

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import accelerators
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Skip, Violation, expect, refusable
from subclass_lab.checks.devices import places
from subclass_lab.checks.devices.places import CPU, DIRECTION, expect_on, made_on
from subclass_lab.oracle.programs import run
from subclass_lab.oracle.state import (
    expect_derived,
    expect_metadata_kept,
    lost_metadata,
)
from subclass_lab.oracle.values import expect_close, mismatch
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import trait
from subclass_lab.subject.transports import AS_PARAM, REDUCER, TRANSPORT, Reducer, Transport
from subclass_lab.subject.writes import FUTURE, holder, set_future
from subclass_lab.vocabulary.causes import DEVICE_LOST, TYPE_LOST, VALUE_LOST, Fault
from subclass_lab.vocabulary.checks import Param, check

_SPELLINGS = {
    "device": "x.to(there)",
    "name": "x.to(str(there))",
    "keyword": "x.to(device=there)",
    "same_dtype": "x.to(there, x.dtype)",
    "non_blocking": "x.to(there, non_blocking=True)",
    "copy": "x.to(there, copy=True)",
    "all_keywords": "x.to(device=there, dtype=x.dtype, non_blocking=True, copy=True)",
    "like": "x.to(p)",
    "type_as": "x.type_as(p)",
    "method": "x.{}()",
}


@trait
def _clone_keeps_the_type(subject: Subject) -> bool:
    try:
        return type(subject.make().clone()) is subject.cls
    except Exception:
        return False


def _expect_the_same_value(subject: Subject, x: Tensor, value: Tensor, what: str) -> None:
    accelerators.synchronize()
    if not x.is_meta:
        expect_close(subject.read(x).cpu(), value.cpu(), f"the value {what}", Fault.MOVE_CHANGES)


@check(params=(DIRECTION, Param("spelling", _SPELLINGS)), level="optional")
def move_takes_everything(subject: Subject, direction: str, spelling: str) -> None:
    """Every spelling of a move takes all of the state along, and changes none of it.

    Why: a scale that stays behind fails far from the move, or holds on to the GPU's memory.
    Fix: move every tensor that an instance holds, and hand the rest of its state on.
    """
    start, there = places.ends(subject, direction, needs_values=False)
    program = spelling.format(there.type)
    if spelling != program and not hasattr(Tensor, there.type):
        raise Skip(f"a tensor has no method {there.type}")
    x = made_on(subject, start)
    value, state = subject.read(x), subject.snapshot(x)
    variables = {"x": x, "there": there, "p": torch.empty(0, dtype=x.dtype, device=there)}
    result = run(program, variables)
    expect_on(subject, x, start, f"after `{program}`, x itself", Fault.MOVES_THE_ORIGINAL)
    expect_on(subject, result, there, f"`{program}`", Fault.LEFT_BEHIND)
    if _clone_keeps_the_type(subject):
        expect(type(result) is subject.cls, f"`{program}` is a {type(result).__name__}", TYPE_LOST)
    _expect_the_same_value(subject, result, value, f"of `{program}`")
    expect_metadata_kept(subject, state, result, f"`{program}`", Fault.OPERATION_DROPS)


_WITH_A_CAST = {
    "positional": "x.to(there, p.dtype)",
    "keywords": "x.to(dtype=p.dtype, device=there)",
    "like": "x.to(p)",
}


@check(params=(DIRECTION, Param("spelling", _WITH_A_CAST)), level="optional")
def move_with_a_cast(subject: Subject, direction: str, spelling: str) -> None:
    """A move that also casts gives what a cast and then a move give.

    Why: a model is loaded with ``to(device, dtype)``, which often takes a path of its own.
    Fix: apply the device to every tensor that it holds, and the dtype only to those of the value.
    """
    start, there = places.ends(subject, direction)
    places.require_moves(subject)
    dtype = torch.float16 if subject.dtype is torch.float32 else torch.float32
    seed_torch(0)  # a class may round at random
    with refusable():
        due = made_on(subject, start).to(dtype).to(there)
    p = torch.empty(0, dtype=dtype, device=there)
    seed_torch(0)
    got = run(spelling, {"x": made_on(subject, start), "there": there, "p": p})
    expect_on(subject, got, there, f"`{spelling}`", Fault.LEFT_BEHIND)
    if type(due) is type(got):
        what = f"`{spelling}`, against `x.to(p.dtype).to(there)`"
        expect_derived(subject, due, lambda _: got, what, Fault.MOVE_CHANGES)
    else:
        message = f"`{spelling}` is a {type(got).__name__}, but in two steps a {type(due).__name__}"
        raise Violation(message, TYPE_LOST)


@check(params=(AS_PARAM, DIRECTION, FUTURE), level="optional")
def module_moves(subject: Subject, as_param: bool, direction: str, future: str) -> None:
    """``module.to(device)`` moves a weight or a buffer with its gradient, and keeps all else.

    Why: torch assigns the moved tensor to ``.data``, which swaps a shell and none of its contents.
    Fix: make ``to(device)`` move all of the state, and keep it in what a module swaps.
    Wrappers: add ``__tensor_flatten__``, or a ``data`` setter that replaces the inner tensors.
    Workaround: write a ``data`` setter that takes over the other tensor's attributes, or call
    ``torch.__future__.set_swap_module_params_on_conversion(True)``.
    """
    start, there = places.ends(subject, direction, needs_values=False)
    x = made_on(subject, start)
    module: Any = holder(w=subject.parameter(x, subject.trains) if as_param else x)
    del x  # swapping refuses a tensor that is referred to from elsewhere
    value, state, trains = (
        subject.read(module.w),
        subject.snapshot(module.w),
        module.w.requires_grad,
    )
    if trains:
        module.w.grad = subject.plain().to(start)
    set_future(future)
    module.to(there)
    x, what = module.w, "after module.to(device), the weight"
    expect_on(subject, x, there, what, places.left_by_a_module(subject))
    _expect_the_same_value(subject, x, value, "after module.to(device)")
    expect(not as_param or isinstance(x, nn.Parameter), f"{what} is not a Parameter")
    expect(x.requires_grad == trains, f"requires_grad became {x.requires_grad}")
    if trains:
        expect(x.grad is not None and x.grad.device == x.device, "its gradient did not follow")
    expect_metadata_kept(subject, state, x, "module.to(device)", Fault.OPERATION_DROPS)


@check(params=(Param.of("via", "tensor", "module"),), level="optional")
def there_and_back(subject: Subject, via: str) -> None:
    """Going to another device and back, twice, changes nothing.

    Why: an offloaded weight makes that trip in every forward pass, so any drift adds up.
    Fix: move the stored tensors as they are.
    """
    here, there = subject.device, places.second_device(subject)
    x = subject.make()
    value, state = subject.read(x), subject.snapshot(x)
    module: Any = holder(w=subject.make(as_param=True)) if via == "module" else None
    if places.fault_of_a_move(subject) is Fault.MOVES_THE_ORIGINAL:
        places.require_moves(subject)
    result, left_behind = x, places.left_by_a_module(subject) if module else Fault.LEFT_BEHIND
    for trip in (1, 2):
        for device in (there, here):
            result = module.to(device).w if module else result.to(device)
            expect_on(subject, result, device, f"on trip {trip}, it", left_behind)
        if problem := mismatch(subject.read(result), value):
            message = f"the value after trip {trip}: {problem}"
            raise Violation(message, Fault.MOVE_CHANGES, evidence=problem)
    if lost_metadata(subject, state, result):
        expect_metadata_kept(subject, state, result, "two trips", Fault.OPERATION_DROPS)
    elif via == "tensor" and type(result) is subject.cls:
        expect_derived(subject, x, lambda _: result, "what came back", Fault.MOVE_CHANGES)


@check(level="advisory")
def nothing_stays_on_the_cpu(subject: Subject) -> None:
    """An instance that is built on an accelerator has all of its tensors there.

    Why: the other checks let such a part stay behind. A kernel that is handed it will not.
    Fix: make it on the device of the data. If it belongs on the CPU, ``ignore`` that path.
    """
    _, accelerator = places.ends(subject, "out", needs_values=False)
    with refusable():
        x = places.as_it_comes_on(subject, accelerator)
    for path, part in snapshot.tensors_with_memory(x, subject.info.ignore).items():
        if path in places.kept_on_the_cpu(subject) and part.is_cpu:
            raise Violation(f"on {accelerator}, its {path} is on the CPU", None, path)


_LOCATIONS = {
    "name": lambda start, there: str(there),
    "device": lambda start, there: there,
    "dict": lambda start, there: {str(start): str(there)},
}


@check(params=(DIRECTION, Param("location", _LOCATIONS), REDUCER), level="optional")
def map_location(subject: Subject, direction: str, location: Any, reducer: Reducer) -> None:
    """A checkpoint from one device loads onto another, whole and with its value.

    Why: a model that was trained on a GPU is evaluated on a machine that has none.
    Fix: do not store a device in the state; take it from the data.
    Workaround: pass ``map_location`` as a device or its name, or use ``reducers.load``.
    """
    start, there = places.ends(subject, direction)
    x = made_on(subject, start)
    loaded = reducer.load(
        io.BytesIO(reducer.saved(x)), location(x.device, there), weights_only=False
    )
    expect_on(subject, loaded, there, "the loaded tensor", DEVICE_LOST)
    expect_close(subject.read(loaded).cpu(), subject.read(x).cpu(), "the loaded value", VALUE_LOST)


@check(params=(REDUCER, TRANSPORT.only("pickle", "save", "copy", "deepcopy")))
def copies_stay_there(subject: Subject, reducer: Reducer, transport: Transport) -> None:
    """A copy of an instance on an accelerator is on that device, with its value.

    Why: state that goes through numpy or bytes comes back on the CPU, or cannot be saved at all.
    Fix: carry the data as the very tensors.
    """
    _, accelerator = places.ends(subject, "out")
    with refusable():  # the copy and serialization areas report what fails on any device
        transport(reducer, made_on(subject, CPU))
    x = made_on(subject, accelerator)
    result = transport(reducer, x)
    expect_on(subject, result, accelerator, "the copy", DEVICE_LOST)
    expect_close(subject.read(result), subject.read(x), "the value of the copy", VALUE_LOST)


@InScripts.LEFT_OUT
def _require_pinning() -> None:
    try:
        torch.ones(1, device=CPU).pin_memory()
    except RuntimeError:
        raise Skip("this device has no pinned memory") from None


@check(level="optional", methods=("pin_memory", "is_pinned"))
def pins(subject: Subject) -> None:
    """``pin_memory()`` keeps the type, the value and the metadata.

    Why: a DataLoader pins each sample, and an offloading hook each weight.
    Fix: pin the tensors that hold the data, and hand the rest of the state on.
    Wrappers: handle ``aten._pin_memory`` and ``aten.is_pinned`` on every inner tensor.
    """
    places.ends(subject, "out")
    _require_pinning()
    x = made_on(subject, CPU)
    pinned = x.pin_memory()
    if _clone_keeps_the_type(subject):
        expect(
            type(pinned) is subject.cls, f"x.pin_memory() is a {type(pinned).__name__}", TYPE_LOST
        )
    expect_close(subject.read(pinned), subject.read(x), "the value of x.pin_memory()")
    expect_metadata_kept(subject, subject.snapshot(x), pinned, "pinning", Fault.OPERATION_DROPS)


@check(level="advisory", methods=("pin_memory", "is_pinned"))
def pins_every_part(subject: Subject) -> None:
    """After ``pin_memory()``, every tensor that it holds is pinned, and it says so.

    Why: a copy from memory that is not pinned blocks, whatever ``non_blocking`` says.
    Fix: pin each tensor that it holds, and answer ``is_pinned`` from those.
    """
    places.ends(subject, "out")
    _require_pinning()
    with refusable():
        pinned = made_on(subject, CPU).pin_memory()
    expect(pinned.is_pinned(), "is_pinned() is False after pin_memory()", Fault.NOT_PINNED)
    exempt = places.kept_on_the_cpu(subject)
    cause = places.unless_left_behind(subject, Fault.NOT_PINNED)
    for path, part in snapshot.tensors_with_memory(pinned, subject.info.ignore).items():
        if path not in exempt and not part.is_pinned():
            raise Violation(f"after pin_memory(), its {path or 'data'} is not pinned", cause, path)
