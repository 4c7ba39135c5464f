"""Saved-tensor hooks, and activation checkpointing, which is built on them."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks, save_on_cpu, saved_tensors_hooks
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from subclass_lab._script_forms import InScripts
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Inconclusive, Skip, expect
from subclass_lab.oracle.tolerance import SEVERAL_STEPS
from subclass_lab.oracle.twins import expect_agreement
from subclass_lab.oracle.values import expect_close, mismatch
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_dense_twin
from subclass_lab.subject.transports import REDUCER, TRANSPORT, Reducer, Transport
from subclass_lab.subject.workloads import Forward, workload
from subclass_lab.vocabulary.causes import VALUE_LOST, Fault
from subclass_lab.vocabulary.checks import Param, check

REENTRANT = Param.of("reentrant", False, True)


def _under(context: Callable[[], Any], forward: Forward) -> Forward:
    def run(x: Any, w: Tensor) -> Any:
        with context():
            return forward(x, w)

    return run


def _same(value: Any) -> Any:
    return value


@check(level="optional")
def pack_and_unpack_counts(subject: Subject) -> None:
    """The forward pass packs, and each backward pass unpacks the same tensors and packs none.

    Why: offloading and checkpointing see only the tensors that reach these hooks.
    Fix: save tensors with ``ctx.save_for_backward``, and do not install hooks of your own.
    """
    work = workload(subject)
    packed: list[Tensor] = []
    unpacked: list[int] = []

    def pack(tensor: Tensor) -> int:
        packed.append(tensor.detach())
        return len(packed) - 1

    def unpack(index: int) -> Tensor:
        unpacked.append(index)
        return packed[index]

    with saved_tensors_hooks(pack, unpack):
        loss = work.forward(*work.inputs()).sum()
    packs = len(packed)
    expect(packs, f"{work.name} packed nothing", Fault.HOOKS_BYPASSED)
    unpacked.clear()
    loss.backward(retain_graph=True)
    first = sorted(unpacked)
    expect(first, f"backward unpacked none of the {packs} packed tensors", Fault.HOOKS_BYPASSED)
    unpacked.clear()
    loss.backward()
    second = sorted(unpacked)
    expect(second == first, f"two backward passes unpacked {first} and {second}")
    expect(len(packed) == packs, f"backward packed {len(packed) - packs} more tensors")


@check(level="optional")
def backward_uses_unpacked(subject: Subject) -> None:
    """Backward computes with what the unpack hook returns, and with nothing else.

    Why: a tensor kept on ``ctx`` is never offloaded, and its in-place changes go unnoticed.
    Fix: save every tensor that backward needs with ``ctx.save_for_backward``.
    """
    work = workload(subject)
    recorded: list[Tensor] = []

    def record(tensor: Tensor) -> Tensor:
        recorded.append(tensor.detach())
        return recorded[-1]

    expected = work.gradients(_under(lambda: saved_tensors_hooks(record, _same), work.forward), 1)
    if not mismatch(work.gradients(), expected):
        raise Inconclusive("its factory gives the same values every time")
    replay = iter(recorded)
    swap = _under(lambda: saved_tensors_hooks(lambda t: next(replay, t), _same), work.forward)
    what = f"the gradients of {work.name}, with another input's saved tensors swapped in"
    expect_close(work.gradients(swap), expected, what, Fault.HOOKS_BYPASSED)


@check(level="optional")
def backward_receives_the_subclass(subject: Subject) -> None:
    """An instance saved under hooks reaches backward with its type and value.

    Why: a custom backward that reads the instance's metadata breaks only once offloading is on.
    Fix: make ``detach`` keep the type and the value.
    Workaround: keep what backward needs from the metadata on ``ctx``.
    """
    if subject.autograd == "none":
        raise Skip("it takes no part in autograd")
    received = []

    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, w: Tensor, x: Tensor) -> Tensor:
            ctx.save_for_backward(x)
            return w.clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
            received.extend(ctx.saved_tensors)
            return grad, None

    x = subject.make()
    with saved_tensors_hooks(lambda tensor: tensor.detach(), _same):
        loss = Keep.apply(torch.ones((), requires_grad=True), x)
    loss.backward()
    [got] = received
    if not issubclass(subject.cls, torch.nn.Parameter):
        cause = None if subject.can_be_a_parameter else Fault.NO_PARAMETER  # both go through detach
        types = f"expected a {type(x).__name__}, got a {type(got).__name__}"
        expect(type(got) is type(x), types, cause)
    expect_close(subject.read(got), subject.read(x), "the tensor that backward received")


@check(params=(REDUCER, TRANSPORT.only("pickle", "save", "deepcopy")))
def pack_through_reducer(subject: Subject, reducer: Reducer, transport: Transport) -> None:
    """Gradients are the same when saved tensors are serialized or copied on the way.

    Why: offloading activations to disk packs each one with ``torch.save``.
    Fix: make the results of operations, not only fresh instances, survive a round trip.
    """
    work = workload(subject)

    def pack(tensor: Tensor) -> Any:
        return transport.pack(reducer, tensor.detach() if transport.name == "deepcopy" else tensor)

    def hooks() -> Any:
        return saved_tensors_hooks(pack, lambda packed: transport.unpack(reducer, packed))

    got = work.gradients(_under(hooks, work.forward))
    expect_close(got, work.gradients(), f"the gradients of {work.name}", VALUE_LOST)


@check(params=(Param.of("pin_memory", False, True),), level="optional")
def offload_to_cpu(subject: Subject, pin_memory: bool) -> None:
    """Gradients are the same under ``save_on_cpu``.

    Why: it is the usual way to trade time for device memory.
    Fix: make ``to(device)`` keep the value, and ``plain.copy_(x)`` write into the plain tensor.
    """
    if pin_memory:  # it then saves a plain copy
        require_dense_twin(subject)
    work = workload(subject)
    expected = work.gradients()
    got = work.gradients(_under(lambda: save_on_cpu(pin_memory), work.forward))
    expect_agreement(subject, got, expected, f"the gradients of {work.name}", None, SEVERAL_STEPS)


@check(params=(REENTRANT,), level="optional")
def checkpoint_gradients(subject: Subject, reentrant: bool) -> None:
    """Gradients are the same under activation checkpointing.

    Why: checkpointing runs the forward pass twice, and trusts the two runs to agree.
    Fix: do not let an operation change its inputs, or depend on how often it has run.
    """
    work = workload(subject)
    got = work.gradients(lambda x, w: checkpoint(work.forward, x, w, use_reentrant=reentrant))
    expect_close(got, work.gradients(), f"the gradients of {work.name}")


@check(params=(REENTRANT,), level="optional")
def checkpoint_replays_randomness(subject: Subject, reentrant: bool) -> None:
    """A checkpointed dropout draws the same mask when it is recomputed.

    Why: otherwise the gradients belong to another network than the loss did.
    Fix: draw from torch's default generator, the only one that checkpointing rewinds.
    """
    work = workload(subject)
    masked: list[Tensor] = []

    def forward(x: Any, w: Tensor) -> Any:
        dropped = [F.dropout(x) for _ in range(4)]  # four masks do not repeat by chance
        masked.append(torch.stack([subject.read(one) for one in dropped]))
        return work.forward(dropped[0], w)

    work.gradients(lambda x, w: checkpoint(forward, x, w, use_reentrant=reentrant))
    if masked[0].isnan().any():
        raise Inconclusive("its dropout reads memory that it never wrote")
    if len(masked) < 2:
        raise Inconclusive("nothing was recomputed")
    expect_close(masked[1], masked[0], "the recomputed dropout")


@InScripts.COPIED
def _refusal() -> str | None:
    """The message with which hooks are refused now, or None if they are allowed."""
    try:
        with saved_tensors_hooks(_same, _same):
            return None
    except RuntimeError as error:
        return str(error)


def _expect_refusal(message: str | None, when: str) -> None:
    got = _refusal()
    expect(got == message, f"{when}: expected the refusal {message!r}, got {got!r}")


@check(level="optional")
def stay_disabled(subject: Subject) -> None:
    """Computing with an instance leaves disabled hooks disabled.

    Why: code that cannot support hooks relies on the error to stop a wrong gradient.
    Fix: do not enable or disable saved-tensor hooks by hand inside an operation.
    """
    work = workload(subject)
    with disable_saved_tensors_hooks("not here"):
        work.gradients()
        _expect_refusal("not here", f"after {work.name}")
    _expect_refusal(None, "afterwards")


@check(params=(Param.of("first", "disable", "hooks"),), of_torch=True)
def disabling_raises_the_message(subject: Subject, first: str) -> None:
    """Hooks and ``disable_saved_tensors_hooks`` refuse each other, in either order of entry.

    Why: the message tells the user which feature cannot run with hooks.
    """
    contexts: Any = disable_saved_tensors_hooks("not here"), saved_tensors_hooks(_same, _same)
    outer, inner = contexts if first == "disable" else reversed(contexts)
    message = None
    try:
        with outer, inner:
            _refusal()
    except RuntimeError as error:
        message = str(error)
    expect(message == "not here", f"expected the error 'not here', got {message!r}")


@check(of_torch=True)
def disabling_nests(subject: Subject) -> None:
    """The innermost message applies, and leaving it brings back the outer one.

    Why: libraries that disable hooks call each other.
    """
    with disable_saved_tensors_hooks("outer"):
        with disable_saved_tensors_hooks("inner"):
            _expect_refusal("inner", "inside both")
        _expect_refusal("outer", "inside the outer one")
    _expect_refusal(None, "afterwards")


@check(of_torch=True)
def disabling_ends_after_an_exception(subject: Subject) -> None:
    """Hooks work again when the block that disabled them raises.

    Why: one caught error must not turn checkpointing off for the rest of the run.
    """
    with contextlib.suppress(KeyError), disable_saved_tensors_hooks("not here"):
        _expect_refusal("not here", "inside")
        raise KeyError
    _expect_refusal(None, "after the exception")


@check(of_torch=True)
def disabling_is_thread_local(subject: Subject) -> None:
    """Disabling hooks in one thread leaves them working in the others.

    Why: data-parallel replicas run in threads.
    """
    with disable_saved_tensors_hooks("not here"), ThreadPoolExecutor(1) as pool:
        _expect_refusal("not here", "in this thread")
        pool.submit(_expect_refusal, None, "in another thread").result()


@check(of_torch=True)
def func_transforms_refuse_hooks(subject: Subject) -> None:
    """``torch.func.grad`` refuses saved-tensor hooks, and they work again afterwards.

    Why: its gradients would silently bypass them.
    """
    inside = []

    def loss(x: Tensor) -> Tensor:
        inside.append(_refusal())
        return x.sum()

    torch.func.grad(loss)(subject.plain())
    expect(inside != [None], "hooks were accepted inside torch.func.grad")
    _expect_refusal(None, "afterwards")


@check(level="optional")
def func_grad(subject: Subject) -> None:
    """``torch.func.grad``, which runs with hooks disabled, agrees with ``backward``.

    Why: per-sample gradients and meta-learning use it.
    Fix: do not detach or re-wrap tensors above autograd, where ``torch.func`` cannot follow.
    """
    work = workload(subject)
    expected = work.gradients()
    which = tuple(index for index, gradient in enumerate(expected) if gradient is not None)
    inputs = subject.make(), work.inputs()[1].detach()
    seed_torch(0)
    got = torch.func.grad(lambda x, w: work.forward(x, w).sum(), argnums=which)(*inputs)
    what = f"torch.func.grad of {work.name}"
    expect_close(subject.read_all(list(got)), [expected[index] for index in which], what)
