"""Instances inside an ``nn.Module``: checkpoints, conversions and ``.data``."""

import contextlib
import io
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from subclass_lab._torch import modules, shell
from subclass_lab.cell.signals import Skip, expect, expect_none, refusable
from subclass_lab.cell.thrown import Thrown
from subclass_lab.oracle.programs import error_in, operands
from subclass_lab.oracle.state import expect_derived, expect_metadata_kept, unchanged
from subclass_lab.oracle.twins import expect_agreement
from subclass_lab.oracle.values import expect_close, expect_follows, mismatch
from subclass_lab.subject.forms import maker_of
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import detach_fault, lost_write_cause, require_dense_twin
from subclass_lab.subject.transports import AS_PARAM
from subclass_lab.subject.writes import (
    FUTURE,
    NOT_WRITABLE,
    conversion_fault,
    holder,
    overwrite,
    set_future,
)
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check

VIA = Param.of("via", "data", *FUTURE.values)
MODE = Param.of("mode", "copy", "assign", "swap", "assign_by_swap")
SOURCE = Param.of("source", "instance", "plain", "file")
DTYPE = Param("dtype", {"float64": torch.float64, "bfloat16": torch.bfloat16})


def _weight(module: nn.Module) -> Any:
    return module.w


@check(params=(AS_PARAM,), level="optional")
def state_dict(subject: Subject, as_param: bool) -> None:
    """``state_dict()`` holds the value and metadata, detached; ``keep_vars`` holds the tensor.

    Why: it is what every checkpoint is made of.
    Fix: make ``detach()`` keep the type, the value and the metadata.
    """
    x = subject.make(as_param=as_param)
    expect(holder(w=x).state_dict(keep_vars=True)["w"] is x, "keep_vars gave another tensor")
    entry = expect_derived(
        subject, x, lambda t: holder(w=t).state_dict()["w"], "the entry", detach_fault(subject)
    )
    expect(not entry.requires_grad, "the entry requires grad")


@check(level="optional")
def marked_as_a_buffer(subject: Subject) -> None:
    """``module.w = nn.Buffer(x)`` registers a buffer with the value of ``x``.

    Why: an attribute that is no buffer is left out of checkpoints and moves.
    Fix: let ``detach()`` keep the value, and let its result take attributes.
    """
    x, module = subject.make(), nn.Module()
    module.w, module.unsaved = nn.Buffer(x), nn.Buffer(x, persistent=False)
    names = list(dict(module.named_buffers())), list(module.state_dict())
    expect(names == (["w", "unsaved"], ["w"]), f"its buffers and saved entries are {names}")
    expect_agreement(subject, _weight(module), subject.read(x), "the buffer")


@check(params=(AS_PARAM, MODE, SOURCE), level="optional")
def load_state_dict(subject: Subject, as_param: bool, mode: str, source: str) -> None:
    """``load_state_dict`` gives the module the checkpoint's values, and leaves the checkpoint be.

    Why: a load that reports success and keeps the old weights ruins every resumed run.
    Fix: make ``copy_`` write all of the data, scales included, and never adopt the source's memory.
    """
    x, donor = subject.make(as_param=as_param), subject.make_other()
    before, wanted = subject.read(x), subject.read(donor)
    entry = wanted.clone() if source == "plain" else donor
    if source == "plain":
        require_dense_twin(subject)
    if source == "file":
        stream = io.BytesIO()
        torch.save(holder(w=donor).state_dict(), stream)
        entry = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)["w"]
    module = holder(w=x)
    kept = unchanged(subject, entry, "the checkpoint")
    set_future(mode.removeprefix("assign_by_"))
    assigns = mode.startswith("assign")
    with contextlib.nullcontext() if assigns else kept:
        module.load_state_dict({"w": entry}, assign=assigns)
    loaded = _weight(module)
    landed = not identical(subject.read(loaded), before)
    expect(landed, "the module kept its old values", lost_write_cause(subject))
    expect_agreement(subject, loaded, wanted, "the loaded value")
    expect(not as_param or isinstance(loaded, nn.Parameter), "the loaded weight is not a Parameter")
    if mode != "assign":
        expect(loaded is x, "the module holds another tensor, which its optimizer does not know")
    if not assigns:
        value = subject.read(loaded)
        with contextlib.suppress(*NOT_WRITABLE):
            overwrite(subject, entry)
        expect_close(subject.read(loaded), value, "the weight, after a write to the checkpoint")


@check(level="optional")
def plain_module_loads_instances(subject: Subject) -> None:
    """A plain module can load a checkpoint of instances.

    Why: that is how a trained model is exported.
    Fix: make ``plain.copy_(x)`` write into the plain tensor.
    """
    require_dense_twin(subject)
    x = subject.make()
    module = holder(w=nn.Parameter(subject.plain(), False))
    module.load_state_dict({"w": x})
    expect_agreement(subject, _weight(module), subject.read(x), "the loaded value")


@check(level="advisory")
def loads_its_own_checkpoint(subject: Subject) -> None:
    """A module can load the checkpoint that it saved, without raising.

    Why: a run that cannot be resumed is found out only when it has to be.
    Fix: implement ``copy_`` between two instances, also when one has been through a file.
    """
    _expect_resumes(subject, holder(w=subject.make(as_param=True)))


@check()
def checkpoint_loads_from_a_file_too(subject: Subject) -> None:
    """A module that loads its own ``state_dict`` also loads it after a trip through a file.

    Why: every test that stays in memory passes, and the real checkpoint is refused.
    Fix: compare what identifies an instance by value, since a loaded one has new objects.
    """
    with refusable():
        module = holder(w=subject.make(as_param=True))
        module.load_state_dict(module.state_dict())
        torch.save(module.state_dict(), io.BytesIO())
    _expect_resumes(subject, module)


def _expect_resumes(subject: Subject, module: nn.Module) -> None:
    stream = io.BytesIO()
    torch.save(module.state_dict(), stream)
    module.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=False))
    expect_agreement(subject, _weight(module), subject.read(subject.make()), "the loaded value")


def _hooked_tree(calls: list[Any]) -> tuple[nn.Module, list[Any]]:
    root = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1)))
    handles = [m.register_state_dict_pre_hook(lambda *a: calls.append(a)) for m in root.modules()]
    return root, handles


@check(params=(Param.of("keep_vars", False, True),), of_torch=True)
def pre_hook_arguments(subject: Subject, keep_vars: bool) -> None:
    """A ``state_dict`` pre-hook gets its module, prefix and ``keep_vars``, once per submodule.

    Why: sharded and quantized modules gather their weights in it.
    """
    calls: list[Any] = []
    root, _ = _hooked_tree(calls)
    root.state_dict(prefix="top.", keep_vars=keep_vars)
    wanted = [(module, f"{name}.", keep_vars) for name, module in root.named_modules(prefix="top")]
    expect(calls == wanted, f"expected {[c[1:] for c in wanted]}, got {[c[1:] for c in calls]}")


@check(of_torch=True)
def pre_hook_order(subject: Subject) -> None:
    """Pre-hooks run in the order of registration, before the module's tensors are read.

    Why: a hook that swaps in the gathered weight must be seen by the checkpoint.
    """
    module = holder(w=subject.plain())
    module.register_state_dict_pre_hook(lambda m, *_: setattr(m, "w", m.w + 1))
    module.register_state_dict_pre_hook(lambda m, *_: setattr(m, "w", m.w * 2))
    expect_close(module.state_dict()["w"], (subject.plain() + 1) * 2, "the saved weight")


@check(of_torch=True)
def pre_hook_removal(subject: Subject) -> None:
    """A removed pre-hook no longer runs, and the others still do.

    Why: wrappers remove their hooks when they are unwrapped.
    """
    calls: list[Any] = []
    root, handles = _hooked_tree(calls)
    handles[1].remove()
    root.state_dict()
    prefixes = [call[1] for call in calls]
    expect(prefixes == ["", "1.", "1.0."], f"expected '', '1.' and '1.0.', got {prefixes}")


@check(of_torch=True)
def pre_hook_on_old_pickle(subject: Subject) -> None:
    """A module pickled before modules had a pre-hook table takes pre-hooks all the same.

    Why: whole models saved by an old torch are still in use.
    """
    old = nn.Linear(1, 1)
    modules.forget_pre_hook_table(old)
    module, calls = pickle.loads(pickle.dumps(old)), []
    module.register_state_dict_pre_hook(lambda *args: calls.append(args))
    expect(list(module.state_dict()) == ["weight", "bias"], "the state_dict lost a key")
    expect(calls == [(module, "", False)], f"expected one call, got {len(calls)}")


def _require_floats(subject: Subject) -> None:
    if not subject.dtype.is_floating_point:
        raise Skip("modules convert only floating-point tensors")


@check(params=(AS_PARAM, DTYPE, FUTURE), level="optional")
def converts_dtype(subject: Subject, as_param: bool, dtype: torch.dtype, future: str) -> None:
    """``module.to(dtype)`` converts the value and the gradient, and keeps all else.

    Why: a half-converted tensor reports one dtype and computes in another.
    Fix: make ``to(dtype)`` convert the value, and keep the metadata.
    Wrappers: handle the ``dtype`` of ``aten._to_copy``. ``Module.to`` keeps the old inner tensors
    unless the result is an instance that can be flattened, or a ``data`` setter replaces them.
    """
    _require_floats(subject)
    module = holder(w=subject.make(as_param=as_param))
    x = _weight(module)
    value, state, trains = subject.read(x), subject.snapshot(x), x.requires_grad
    if trains:
        x.grad = subject.plain()
    del x  # swapping refuses a tensor that is referred to from elsewhere
    set_future(future)
    module.to(dtype)
    x = _weight(module)
    cause = conversion_fault(subject, dtype)
    expect_agreement(subject, x, value.to(dtype), f"after `module.to({dtype})`", cause)
    with contextlib.suppress(*NOT_WRITABLE), refusable():
        computed = (x * 1).dtype
        expect(computed is dtype, f"it reports {dtype}, but x * 1 is {computed}", cause)
    expect(not as_param or isinstance(x, nn.Parameter), "the converted weight is not a Parameter")
    expect(x.requires_grad == trains, f"requires_grad became {x.requires_grad}")
    if trains:
        expect(x.grad is not None, "the gradient was dropped")
        expect_close(subject.read(x.grad), subject.plain().to(dtype), "the converted gradient")
    expect_metadata_kept(subject, state, x, f"module.to({dtype})", Fault.OPERATION_DROPS)


@check(params=(FUTURE.only("default", "swap"),), level="advisory")
def conversion_keeps_hooks(subject: Subject, future: str) -> None:
    """After ``module.double()``, the Parameter is the same object and its gradient hooks fire.

    Why: optimizers and DDP hold on to both.
    Fix: let ``to(dtype)`` return a tensor that can be assigned to ``.data``, and leave the rest to
    the module.
    Workaround: convert the module first; then build optimizers and register hooks.
    """
    _require_floats(subject)
    module = holder(w=subject.make(as_param=True, requires_grad=True))
    fired: list[Tensor] = []
    identity = id(_weight(module))
    _weight(module).register_hook(fired.append)
    set_future(future)
    with refusable():
        module.double()
        _weight(module).sum().backward()
    expect(id(_weight(module)) == identity, "the module holds another Parameter")
    expect(len(fired) == 1, f"the hook fired {len(fired)} times")


@check(params=(FUTURE,), level="optional")
def meta_then_to_empty(subject: Subject, future: str) -> None:
    """A module moves to ``meta``, comes back with ``to_empty``, and loads a checkpoint.

    Why: that is how a model too large for one device is built.
    Fix: make ``empty_like`` and ``to(device)`` move all of the data.
    Wrappers: handle ``device`` in ``_to_copy`` and ``empty_like``, for every inner tensor.
    """
    module = holder(w=subject.make(as_param=True))
    set_future(future)
    module.to("meta")
    expect(
        _weight(module).is_meta,
        f"after to('meta') it reports {_weight(module).device}",
        Fault.LEFT_BEHIND,
    )
    module.to_empty(device=subject.device)
    set_future("default")
    x, donor = _weight(module), subject.make_other()
    got, wanted = (f"{t.dtype} {tuple(t.shape)} on {t.device}" for t in (x, donor))
    expect(got == wanted, f"after to_empty: expected {wanted}, got {got}")
    expect(isinstance(x, nn.Parameter), "after to_empty the weight is not a Parameter")
    module.load_state_dict({"w": donor})
    expect_agreement(subject, x, subject.read(donor), "the loaded value", lost_write_cause(subject))


@check(params=(Param.of("other", "instance", "plain"),), level="optional")
def swap_tensors(subject: Subject, other: str) -> None:
    """``torch.utils.swap_tensors`` exchanges two tensors whole.

    Why: modules convert and load subclasses with it.
    Fix: keep all state in ``__dict__`` or ``__slots__``, and none in a table keyed by ``id``.
    """
    first = subject.make()
    second = subject.make_other() if other == "instance" else subject.plain()
    values = [subject.read(second), subject.read(first)]
    torch.utils.swap_tensors(first, second)
    expect_close(subject.read_all([first, second]), values, "the swapped values")


@check(params=(AS_PARAM,), level="optional")
def data_is_a_fresh_alias(subject: Subject, as_param: bool) -> None:
    """``x.data`` shares the memory of ``x``, but neither its history nor its version counter.

    Why: older optimizers and EMA code update weights with ``p.data.add_``.
    Fix: let ``.data`` use the same memory, or raise on a write to it.
    Wrappers: handle ``aten.detach`` by wrapping the same inner tensors, not copies of them.
    """
    x = subject.make(as_param=as_param)
    data, version = x.data, modules.version_of(x)
    expect(not data.requires_grad and data.grad_fn is None, "x.data has a history")
    overwrite(subject, data)
    expect_follows(subject, x, data, "x, after a write to x.data")
    expect(modules.version_of(x) == version, "a write to x.data bumped the version of x")


def _plain_parameter(subject: Subject) -> Any:
    return nn.Parameter(subject.plain(), False)


def _reshaped(subject: Subject) -> Any:
    *rest, last = subject.recipe.shape
    return subject.make_shaped((*rest, 2 * last))


# The tensor that is assigned to, and what it is given.
_ASSIGNMENTS: dict[str, tuple[Callable[[Subject], Any] | None, Callable[[Subject], Any]]] = {
    "instance": (None, lambda subject: subject.make_other()),
    "reshaped": (None, _reshaped),
    "float64": (None, lambda subject: maker_of(subject, torch.float64)(1)),
    "plain": (None, lambda subject: subject.plain()),
    "sparse": (None, lambda subject: subject.plain().to_sparse()),
    "into_plain": (_plain_parameter, lambda subject: subject.make()),
}


@check(
    params=(Param("pair", _ASSIGNMENTS), VIA),
    level="optional",
    crashes=("*pair=into_plain*",),
    methods=("data",),
)
def data_assignment(subject: Subject, pair: Any, via: str) -> None:
    """``x.data = y``, directly or in ``Module._apply``, takes the values of ``y`` or refuses.

    Why: a tensor with the new shape and the old contents is corrupt, and nothing says so.
    Fix: write a ``data`` setter that takes over all of the other tensor's value, or raises.
    """
    make_target, make_source = pair
    module = holder(w=make_target(subject) if make_target else subject.make(as_param=True))
    source = make_source(subject)
    before, wanted = subject.read(_weight(module)), subject.read(source)
    has_storage = shell.kind_of(source) is shell.ShellKind.STORAGE
    if make_target and has_storage and mismatch(shell.plain_alias(source), wanted):
        raise Skip("its storage is encoded, and a plain tensor's setter never asks the class")
    if type(source) is Tensor:
        require_dense_twin(subject)
    try:
        if via == "data":
            _weight(module).data = source
        else:
            set_future(via)
            modules.convert_tensors(module, lambda _: source)
    except Exception:
        what = "the assignment raised, yet changed the tensor"
        expect_agreement(subject, _weight(module), before, what, Fault.DATA_SETTER)
        return
    expect_agreement(subject, _weight(module), wanted, "after the assignment", Fault.DATA_SETTER)


@check(params=(FUTURE.only("default", "swap"),), level="optional")
def weak_references_block_nothing(subject: Subject, future: str) -> None:
    """No weak reference of the class's own stops ``module.to`` after a forward pass.

    Why: a module swaps such a weight with its conversion, and torch swaps nothing that has one.
    Fix: keep caches on the instance, or key them by an inner tensor.
    """
    _require_floats(subject)
    module = holder(w=subject.make(as_param=True))
    for program in ("x * 2", "F.linear(p, x)"):
        error_in(program, operands(subject, program, lambda _: _weight(module)))
    set_future(future)
    try:
        module.double()
    except RuntimeError as error:
        if not weakref.getweakrefcount(_weight(module)):
            raise
        expect_none(Thrown.of(error), "it has a weak reference, and module.double() raises")
