"""Instances inside an ``nn.Module``: checkpoints, conversions and ``.data``."""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from subclass_lab._torch import shell
from subclass_lab.checks._compare import expect_derived, expect_metadata_kept, unchanged
from subclass_lab.checks._inference import identical
from subclass_lab.checks._params import AS_PARAM
from subclass_lab.checks._registry import Param, check
from subclass_lab.checks._signals import Skip, expect, refusable
from subclass_lab.checks._subject import Subject
from subclass_lab.checks._twins import LOST_WRITE, difference, of_dtype, takes_writes
from subclass_lab.checks._values import expect_close, mismatch
from subclass_lab.checks._writes import NOT_WRITABLE, holder, overwrite, require_views

FUTURE = Param.of("future", "default", "overwrite", "swap")


@contextlib.contextmanager
def _future(flag: str) -> Iterator[None]:
    future = torch.__future__
    was = (
        future.get_overwrite_module_params_on_conversion(),
        future.get_swap_module_params_on_conversion(),
    )
    future.set_overwrite_module_params_on_conversion(flag == "overwrite")
    future.set_swap_module_params_on_conversion(flag == "swap")
    try:
        yield
    finally:
        future.set_overwrite_module_params_on_conversion(was[0])
        future.set_swap_module_params_on_conversion(was[1])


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
    entry = expect_derived(subject, x, lambda t: holder(w=t).state_dict()["w"], "the entry")
    expect(not entry.requires_grad, "the entry requires grad")


@check(
    params=(
        AS_PARAM,
        Param.of("mode", "copy", "assign", "swap"),
        Param.of("source", "instance", "plain", "file"),
    ),
    level="optional",
)
def load_state_dict(subject: Subject, as_param: bool, mode: str, source: str) -> None:
    """``load_state_dict`` gives the module the checkpoint's values, and leaves the checkpoint be.

    Why: a load that reports success and keeps the old weights ruins every resumed run.
    Fix: make ``copy_`` write every inner tensor, scales included, and never adopt the source's.
    """
    x, donor = subject.make(as_param=as_param), subject.make(variant=1)
    before, wanted = subject.read(x), subject.read(donor)
    entry = wanted.clone() if source == "plain" else donor
    if source == "plain":
        subject.require_dense_twin()
    if source == "file":
        stream = io.BytesIO()
        torch.save(holder(w=donor).state_dict(), stream)
        entry = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)["w"]
    module = holder(w=x)
    with (
        _future(mode),
        unchanged(subject, entry, "the checkpoint")
        if mode != "assign"
        else contextlib.nullcontext(),
    ):
        module.load_state_dict({"w": entry}, assign=mode == "assign")
    loaded = _weight(module)
    landed = identical(before, wanted) or not identical(subject.read(loaded), before)
    expect(landed, "the module kept its old values", None if takes_writes(subject) else LOST_WRITE)
    problem = difference(subject, loaded, wanted)
    expect(not problem, f"the loaded value: {problem}")
    expect(not as_param or isinstance(loaded, nn.Parameter), "the loaded weight is no Parameter")
    if mode != "assign":
        expect(loaded is x, "the module holds another tensor, which its optimizer does not know")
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
    subject.require_dense_twin()
    x = subject.make()
    module = holder(w=nn.Parameter(subject.plain(), False))
    module.load_state_dict({"w": x})
    problem = difference(subject, _weight(module), subject.read(x))
    expect(not problem, f"the loaded value: {problem}")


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
    problem = difference(subject, _weight(module), subject.read(subject.make()))
    expect(not problem, f"the loaded value: {problem}")


def _hooked_tree(calls: list[Any]) -> tuple[nn.Module, list[Any]]:
    root = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1)))
    handles = [
        m.register_state_dict_pre_hook(lambda *args: calls.append(args)) for m in root.modules()
    ]
    return root, handles


@check(params=(Param.of("keep_vars", False, True),), of_torch=True)
def pre_hook_arguments(subject: Subject, keep_vars: bool) -> None:
    """A ``state_dict`` pre-hook gets its module, prefix and ``keep_vars``, once per submodule.

    Why: sharded and quantized modules gather their weights in it.
    Fix: this is a regression in torch; report it there.
    """
    calls: list[Any] = []
    root, _ = _hooked_tree(calls)
    root.state_dict(prefix="top.", keep_vars=keep_vars)
    wanted = [(module, f"{name}.", keep_vars) for name, module in root.named_modules(prefix="top")]
    expect(
        calls == wanted,
        f"expected calls with {[c[1:] for c in wanted]}, got {[c[1:] for c in calls]}",
    )


@check(of_torch=True)
def pre_hook_order(subject: Subject) -> None:
    """Pre-hooks run in the order of registration, before the module's tensors are read.

    Why: a hook that swaps in the gathered weight must be seen by the checkpoint.
    Fix: this is a regression in torch; report it there.
    """
    module = holder(w=subject.plain())
    module.register_state_dict_pre_hook(lambda m, *_: setattr(m, "w", m.w + 1))
    module.register_state_dict_pre_hook(lambda m, *_: setattr(m, "w", m.w * 2))
    expect_close(module.state_dict()["w"], (subject.plain() + 1) * 2, "the saved weight")


@check(of_torch=True)
def pre_hook_removal(subject: Subject) -> None:
    """A removed pre-hook no longer runs, and the others still do.

    Why: wrappers remove their hooks when they are unwrapped.
    Fix: this is a regression in torch; report it there.
    """
    calls: list[Any] = []
    root, handles = _hooked_tree(calls)
    handles[1].remove()
    root.state_dict()
    prefixes = [call[1] for call in calls]
    expect(
        prefixes == ["", "1.", "1.0."], f"expected calls for '', '1.' and '1.0.', got {prefixes}"
    )


@check(of_torch=True)
def pre_hook_on_old_pickle(subject: Subject) -> None:
    """A module pickled before modules had a pre-hook table takes pre-hooks all the same.

    Why: whole models saved by an old torch are still in use.
    Fix: this is a regression in torch; report it there.
    """
    old = nn.Linear(1, 1)
    del old._state_dict_pre_hooks
    module, calls = pickle.loads(pickle.dumps(old)), []
    module.register_state_dict_pre_hook(lambda *args: calls.append(args))
    expect(list(module.state_dict()) == ["weight", "bias"], "the state_dict lost a key")
    expect(calls == [(module, "", False)], f"expected one call, got {len(calls)}")


def _require_floats(subject: Subject) -> None:
    if not subject.dtype.is_floating_point:
        raise Skip("modules convert only floating-point tensors")


@check(
    params=(
        AS_PARAM,
        Param("dtype", {"float64": torch.float64, "bfloat16": torch.bfloat16}),
        FUTURE,
    ),
    level="optional",
)
def converts_dtype(subject: Subject, as_param: bool, dtype: torch.dtype, future: str) -> None:
    """``module.to(dtype)`` converts the value and the gradient, and keeps all else.

    Why: a half-converted tensor reports one dtype and computes in another.
    Fix: handle ``aten._to_copy``'s ``dtype``. A wrapper also needs ``__tensor_flatten__``, or a
    ``data`` setter that replaces its inner tensors.
    """
    _require_floats(subject)
    module = holder(w=subject.make(as_param=as_param))
    x = _weight(module)
    value, state, trains = subject.read(x), subject.snapshot(x), x.requires_grad
    if trains:
        x.grad = subject.plain()
    del x  # swapping refuses a tensor that is referred to from elsewhere
    with _future(future):
        module.to(dtype)
    x = _weight(module)
    problem = difference(subject, x, value.to(dtype))
    expect(not problem, f"after module.to({dtype}): {problem}", "dtype not converted")
    with contextlib.suppress(*NOT_WRITABLE), refusable():
        computed = (x * 1).dtype
        expect(
            computed is dtype, f"it reports {dtype}, but x * 1 is {computed}", "dtype not converted"
        )
    expect(not as_param or isinstance(x, nn.Parameter), "the converted weight is no Parameter")
    expect(x.requires_grad == trains, f"requires_grad became {x.requires_grad}")
    if trains:
        expect(x.grad is not None, "the gradient was dropped")
        expect_close(subject.read(x.grad), subject.plain().to(dtype), "the converted gradient")
    expect_metadata_kept(subject, state, x, f"module.to({dtype})")


@check(params=(FUTURE.only("default", "swap"),), level="advisory")
def conversion_keeps_hooks(subject: Subject, future: str) -> None:
    """After ``module.double()``, the Parameter is the same object and its gradient hooks fire.

    Why: optimizers and DDP hold on to both.
    Fix: convert through ``aten._to_copy``, and leave ``Module._apply`` to do the rest.
    Workaround: convert the module first; then build optimizers and register hooks.
    """
    _require_floats(subject)
    module = holder(w=subject.make(as_param=True, requires_grad=True))
    fired: list[Tensor] = []
    identity = id(_weight(module))
    _weight(module).register_hook(fired.append)
    with refusable():
        with _future(future):
            module.double()
        _weight(module).sum().backward()
    expect(id(_weight(module)) == identity, "the module holds another Parameter")
    expect(len(fired) == 1, f"the hook fired {len(fired)} times")


@check(params=(FUTURE,), level="optional")
def meta_then_to_empty(subject: Subject, future: str) -> None:
    """A module moves to ``meta``, comes back with ``to_empty``, and loads a checkpoint.

    Why: that is how a model too large for one device is built.
    Fix: handle ``device`` in ``_to_copy`` and ``empty_like``, for every inner tensor.
    """
    module = holder(w=subject.make(as_param=True))
    with _future(future):
        module.to("meta")
        expect(_weight(module).is_meta, f"after to('meta') it reports {_weight(module).device}")
        module.to_empty(device=subject.device)
    x, donor = _weight(module), subject.make(variant=1)
    got, wanted = (f"{t.dtype} {tuple(t.shape)} on {t.device}" for t in (x, donor))
    expect(got == wanted, f"after to_empty: expected {wanted}, got {got}")
    expect(isinstance(x, nn.Parameter), "after to_empty the weight is no Parameter")
    module.load_state_dict({"w": donor})
    problem = difference(subject, x, subject.read(donor))
    expect(
        not problem, f"the loaded value: {problem}", None if takes_writes(subject) else LOST_WRITE
    )


@check(params=(Param.of("other", "instance", "plain"),), level="optional")
def swap_tensors(subject: Subject, other: str) -> None:
    """``torch.utils.swap_tensors`` exchanges two tensors whole.

    Why: modules convert and load subclasses with it.
    Fix: keep all state in ``__dict__`` or ``__slots__``, and none in a table keyed by ``id``.
    """
    first = subject.make()
    second = subject.make(variant=1) if other == "instance" else subject.plain()
    values = [subject.read(second), subject.read(first)]
    torch.utils.swap_tensors(first, second)
    expect_close(subject.read_all([first, second]), values, "the swapped values")


@check(params=(AS_PARAM,), level="optional")
def data_is_a_fresh_alias(subject: Subject, as_param: bool) -> None:
    """``x.data`` shares the memory of ``x``, but neither its history nor its version counter.

    Why: older optimizers and EMA code update weights with ``p.data.add_``.
    Fix: handle ``aten.detach`` by wrapping the same inner tensors, not copies of them.
    """
    require_views(subject)
    x = subject.make(as_param=as_param)
    data, version = x.data, x._version
    expect(not data.requires_grad and data.grad_fn is None, "x.data has a history")
    overwrite(subject, data)
    expect_close(subject.read(x), subject.read(data), "x, after a write to x.data", "detach copies")
    expect(x._version == version, "a write to x.data bumped the version of x")


def _plain_parameter(subject: Subject) -> Any:
    return nn.Parameter(subject.plain(), False)


def _reshaped(subject: Subject) -> Any:
    *rest, last = subject.recipe.shape
    return subject.make_shaped((*rest, 2 * last))


# The tensor that is assigned to, and what it is given.
_ASSIGNMENTS: dict[str, tuple[Callable[[Subject], Any] | None, Callable[[Subject], Any]]] = {
    "instance": (None, lambda subject: subject.make(variant=1)),
    "reshaped": (None, _reshaped),
    "float64": (None, lambda subject: of_dtype(subject, torch.float64)(1)),
    "plain": (None, lambda subject: subject.plain()),
    "sparse": (None, lambda subject: subject.plain().to_sparse()),
    "into_plain": (_plain_parameter, lambda subject: subject.make()),
}


@check(
    params=(Param("pair", _ASSIGNMENTS), Param.of("via", "data", *FUTURE.values)),
    level="optional",
    crashes=("*pair=into_plain*",),
)
def data_assignment(subject: Subject, pair: Any, via: str) -> None:
    """``x.data = y``, directly or in ``Module._apply``, takes the values of ``y`` or refuses.

    Why: a tensor with the new shape and the old contents is corrupt, and nothing says so.
    Fix: give a wrapper a ``data`` setter that replaces its inner tensors, or raises.
    """
    make_target, make_source = pair
    module = holder(w=make_target(subject) if make_target else subject.make(as_param=True))
    source = make_source(subject)
    before, wanted = subject.read(_weight(module)), subject.read(source)
    if (
        make_target
        and shell.kind_of(source) is shell.Kind.STORAGE
        and mismatch(shell.plain_alias(source), wanted)
    ):
        raise Skip("its storage is encoded, and a plain tensor's setter never asks the class")
    if type(source) is Tensor:
        subject.require_dense_twin()
    try:
        if via == "data":
            _weight(module).data = source
        else:
            with _future(via):
                module._apply(lambda _: source)
    except Exception:
        problem = difference(subject, _weight(module), before)
        expect(
            not problem, f"the assignment raised, yet changed the tensor: {problem}", "data setter"
        )
        return
    problem = difference(subject, _weight(module), wanted)
    expect(not problem, f"the tensor after the assignment: {problem}", "data setter")
