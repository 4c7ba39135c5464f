"""An instance as an ``nn.Parameter``."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch import compiler, shell
from subclass_lab.cell.signals import (
    Inconclusive,
    NotRun,
    Skip,
    Violation,
    expect,
    expect_none,
    refusable,
)
from subclass_lab.oracle import round_trips
from subclass_lab.oracle.programs import Twins, error_in, lines, supported_results
from subclass_lab.oracle.state import expect_derived, unchanged
from subclass_lab.oracle.tolerance import SEVERAL_STEPS, tolerance
from subclass_lab.oracle.twins import difference, expect_agreement, twin_of
from subclass_lab.oracle.values import expect_close, expect_follows
from subclass_lab.subject.forms import maker
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import lost_write_cause, require_dense_twin
from subclass_lab.subject.transports import REDUCER, TRANSPORT, Reducer, Transport
from subclass_lab.subject.workloads import workload
from subclass_lab.subject.writes import holder, overwrite, require_views
from subclass_lab.vocabulary.causes import VALUE_LOST, Fault
from subclass_lab.vocabulary.checks import Param, check

_OPTIMIZERS: dict[str, Any] = {
    "sgd": lambda ps: torch.optim.SGD(ps, lr=0.5, foreach=False),
    "momentum": lambda ps: torch.optim.SGD(ps, 0.5, 0.9, weight_decay=0.1, nesterov=True),
    "sgd_foreach": lambda ps: torch.optim.SGD(ps, lr=0.5, momentum=0.9, foreach=True),
    "adam": lambda ps: torch.optim.Adam(ps, lr=0.5, eps=0.01, foreach=False),
    "adamw_foreach": lambda ps: torch.optim.AdamW(ps, lr=0.5, eps=0.01, foreach=True),
    "rmsprop": lambda ps: torch.optim.RMSprop(ps, lr=0.05, eps=0.01),
}
OPTIMIZER = Param("optimizer", _OPTIMIZERS)


def _require_tensor_subclass(subject: Subject) -> None:
    if issubclass(subject.cls, nn.Parameter):
        raise Skip("it is a Parameter already")


@check(params=(Param.of("requires_grad", False, True),))
def wraps_an_instance(subject: Subject, requires_grad: bool) -> None:
    """``nn.Parameter(x)`` is a leaf and a Parameter, with the type, value and metadata of ``x``.

    Why: it is the only way into ``module.parameters()``, and so into an optimizer.
    Fix: make ``detach()`` return your type, with the same data and metadata.
    """
    _require_tensor_subclass(subject)
    if requires_grad:
        subject.require_leaf()
    x = subject.make()
    if subject.cls is Tensor:
        parameter = nn.Parameter(x, requires_grad)
        expect_close(subject.read(parameter), subject.read(x), "the value of the Parameter")
    else:
        wrap = functools.partial(nn.Parameter, requires_grad=requires_grad)
        parameter = expect_derived(subject, x, wrap, "the Parameter")
    expect(isinstance(parameter, nn.Parameter), "nn.Parameter(x) is not an nn.Parameter")
    expect(parameter.is_leaf, "the Parameter is not a leaf")
    expect(parameter.requires_grad == requires_grad, f"requires_grad is not {requires_grad}")
    expect(not isinstance(x, nn.Parameter), "x itself became a Parameter")
    expect(not x.requires_grad, "x itself now requires grad")


@check(level="optional")
def shares_data(subject: Subject) -> None:
    """``nn.Parameter(x)`` uses the memory of ``x``.

    Why: flat buffers and tied weights are set up by wrapping views in Parameters.
    Fix: let ``detach`` use the same memory.
    Wrappers: handle ``aten.detach`` by wrapping the same inner tensors, not copies of them.
    """
    _require_tensor_subclass(subject)
    require_views(subject)
    x = subject.make()
    parameter = subject.parameter(x, subject.trains)
    overwrite(subject, parameter)
    expect_follows(subject, x, parameter, "x, after a write to its Parameter")


@check(params=(REDUCER, TRANSPORT), level="advisory")
def attributes_survive(subject: Subject, reducer: Reducer, transport: Transport) -> None:
    """An attribute set on a module's Parameter survives every round trip of the module.

    Why: optimizers are configured by tags such as ``_no_weight_decay``.
    Fix: carry all of ``__dict__``, not only the attributes that you know.
    """

    def inside_a_module(parameter: Any) -> Any:
        return transport(reducer, holder(weight=parameter)).weight

    round_trips.expect_note_survives(subject.make(as_param=True), inside_a_module)


_DERIVED = lines("""
    x * 2
    x + x
    x.clone()
    x.detach()
    x.data
    x.view_as(x)
    x[:1]
    x.t()
    x.to(torch.float64, copy=True)
    torch.zeros_like(x)
    torch.cat([x, x])
    x.new_empty(x.shape)
    holder(w=x).state_dict()["w"]
    (x * x).sum().backward(); x.grad
""")


@check(level="optional")
def does_not_spread(subject: Subject) -> None:
    """What is computed from a Parameter is not a Parameter.

    Why: assigning such a result to a module would register it, to be saved and trained.
    Fix: do not copy ``__dict__`` whole onto results; leave out ``_is_param``.
    """
    for program, variables, _, result in supported_results(subject, _DERIVED, maker(subject, True)):
        is_spread = result is not variables["x"] and isinstance(result, nn.Parameter)
        expect(not is_spread, f"`{program}` is a Parameter")


_WITHOUT_A_GRADIENT = lines("""
    x.view_as(x)
    x.view(x.shape)
    x.reshape(x.shape)
    x.expand_as(x)
    x.t()
    x[:]
    x.contiguous()
    x.clone()
    x.to(x.device)
""")


@check(level="optional")
def requiring_grad_breaks_nothing(subject: Subject) -> None:
    """A view or a copy that works also works once the instance requires grad.

    Why: ``nn.Parameter(x)`` requires grad by default, also for a weight that is never trained.
    Fix: build each result without ``requires_grad``, and let autograd set it.
    """
    if not (subject.make().is_floating_point() and subject.autograd != "none"):
        raise Skip("it takes no part in autograd")
    for program, _, _, _ in supported_results(subject, _WITHOUT_A_GRADIENT):
        with refusable():
            x = subject.parameter(subject.make(), True)
        error = error_in(program, {"x": x})
        is_torchs = error and not (error.is_stated or error.is_declined)
        expect_none(is_torchs and error, f"`{program}` raises once x requires grad")


@check(params=(Param.of("as_param", False, True),), level="advisory")
def prints(subject: Subject, as_param: bool) -> None:
    """``repr`` and ``str`` work, and change nothing.

    Why: debuggers, loggers and error messages all print tensors.
    Fix: write a ``__repr__`` that prints the decoded value or the stored parts, and changes
    nothing.
    """
    x = subject.make(as_param=as_param)
    with unchanged(subject, x, "the printed tensor"):
        expect(repr(x) and str(x) and f"{x}", "it prints as nothing")


_CONTAINERS = {
    "attribute": lambda x: holder(w=x),
    "list": lambda x: nn.ParameterList([x]),
    "dict": lambda x: nn.ParameterDict({"w": x}),
}


@check(params=(Param("container", _CONTAINERS),))
def joins_a_module(subject: Subject, container: Any) -> None:
    """Modules, ParameterLists and ParameterDicts register the Parameter itself, once.

    Why: what ``parameters()`` leaves out is never trained or saved.
    Fix: keep ``_is_param`` on the instance, and hash by identity.
    """
    first, equal = subject.make(as_param=True), subject.make(as_param=True)
    model = nn.ModuleList([container(first), container(equal), container(first)])
    found = list(model.parameters())
    expect(len(found) == 2, f"expected 2 distinct parameters, got {len(found)}")
    expect(found[0] is first and found[1] is equal, "the module holds other objects")


@check(level="optional")
def serves_as_a_buffer(subject: Subject) -> None:
    """As a buffer, an instance keeps its type and value, and is not a Parameter.

    Why: frozen and quantized weights are often buffers.
    Fix: make ``detach()`` return your type, and set ``_is_param`` nowhere yourself.
    """
    _require_tensor_subclass(subject)
    module, x = nn.Module(), subject.make()
    module.w = nn.Buffer(x)
    expect(not list(module.parameters()), "the buffer is listed among the parameters")
    [buffer] = module.buffers()
    cause = None if subject.can_be_a_parameter else Fault.NO_PARAMETER  # both go through detach
    expect(type(buffer) is type(x), f"the buffer is a {type(buffer).__name__}", cause)
    expect_close(subject.read(buffer), subject.read(x), "the value of the buffer")


@check(level="optional")
def constant_init(subject: Subject) -> None:
    """``nn.init`` sets the values of a Parameter.

    Why: a model whose initializer does nothing trains from whatever it was built with.
    Fix: write ``fill_``, ``zero_`` and ``out=`` results back into the stored form, or raise.
    """
    Twins(subject, maker(subject, as_param=True)).expect("""
        nn.init.constant_(x, 2)
        nn.init.zeros_(x)
        nn.init.ones_(x)
        nn.init.eye_(x)
    """)


@check(level="optional")
def random_init(subject: Subject) -> None:
    """Random initializers draw from the distribution that was asked for.

    Why: a model whose initializer does nothing, or ignores its bounds, trains badly.
    Fix: pass the arguments of ``uniform_`` and ``normal_`` on, and store what they draw.
    """
    require_dense_twin(subject)
    for init, low, high in ((nn.init.uniform_, 20, 30), (nn.init.normal_, 25, 0.5)):
        x = subject.make(as_param=True)
        before = subject.read(x)
        init(x, low, high)
        value = subject.read(x)
        cause = lost_write_cause(subject)
        expect(not identical(value, before), f"{init.__name__} was silently lost", cause)
        step = 2 * 30 * subject.rounding_error(value.dtype) + tolerance(subject).atol
        is_near = (value - 25).abs().max() <= 5 + step
        expect(is_near, f"{init.__name__}(x, {low}, {high}) drew a value outside 20 to 30")


class _Double(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight * 2


@check(params=(Param.of("leave_parametrized", False, True),), level="optional")
def parametrization(subject: Subject, leave_parametrized: bool) -> None:
    """A parametrization can be registered, used and removed.

    Why: weight norm, spectral norm and LoRA are built on them.
    Fix: support ``set_`` or ``copy_``; removal writes the computed weight back with them.
    """
    require_dense_twin(subject)
    module = holder(w=subject.make(as_param=True))
    value = subject.read(module.get_parameter("w"))
    parametrize.register_parametrization(module, "w", _Double())
    expect_agreement(subject, module.w, value * 2, "the parametrized weight")
    parametrize.remove_parametrizations(module, "w", leave_parametrized)
    left = value * 2 if leave_parametrized else value
    expect_agreement(subject, module.w, left, "the weight after removal")


@check(level="optional")
def lazy_module(subject: Subject) -> None:
    """A lazy module takes its shape from an instance, as input and in a checkpoint.

    Why: it reads the outer shape, then copies the value into a plain Parameter.
    Fix: report the true shape, and make ``plain.copy_(x)`` write into the plain tensor.
    """
    Twins(subject).expect("""
        lazy = nn.LazyLinear(3, device=x.device, dtype=x.dtype); lazy(x), lazy.in_features
        z = nn.LazyLinear(len(x), False, x.device); z.load_state_dict({"weight": x}); z.weight.data
    """)


@check(params=(OPTIMIZER,), level="optional")
def optimizer_moves_the_value(subject: Subject, optimizer: Any) -> None:
    """Optimizer steps move the value as they move a plain Parameter's.

    Why: otherwise the loss stalls, or falls along another path, with no error.
    Fix: write in-place and ``_foreach`` results back into the stored form, keywords such as
    ``alpha`` and ``value`` included, or raise.
    """
    subject.require_leaf()
    require_dense_twin(subject)
    work = workload(subject)
    ours = subject.make(as_param=True)
    before, plain = subject.read(ours), nn.Parameter(twin_of(subject, ours))
    stepping = [(ours, optimizer([ours])), (plain, optimizer([plain]))]
    for _ in range(2):
        for _, one in stepping:
            one.zero_grad()
        work.forward(ours, work.inputs()[1]).sum().backward()
        if ours.grad is None:
            raise Inconclusive("it gets no gradient; see autograd.gradients")
        plain.grad = subject.read(ours.grad)  # autograd.gradients checks the gradient
        for _, one in stepping:
            one.step()
    cause = lost_write_cause(subject)
    expect(not identical(subject.read(ours), before), "two steps left the value as it was", cause)
    problem = difference(subject, ours, plain, SEVERAL_STEPS)
    expect_none(problem, "the value after two steps")


@InScripts.COPIED
def _hook_handles(tensor: Tensor, ignore: Any) -> list[str]:
    return [path for path, part in snapshot.walk(tensor, ignore) if type(part) is RemovableHandle]


@script_form_of(_hook_handles)
def _handles_in(tensor: Tensor, ignore: Any) -> list[str]:
    return [name for name, value in vars(tensor).items() if "RemovableHandle" in repr(value)]


@InScripts.LEFT_OUT
def _parts_of_a_wrapper(subject: Subject) -> list[str]:
    held = snapshot.attributes(subject.make()) if shell.has_dispatch(subject.cls) else {}
    return [name for name in held if isinstance(held[name], torch.Tensor)] or list(held)


@check(params=(REDUCER,), level="advisory")
def optimizer_in_backward(subject: Subject, reducer: Reducer) -> None:
    """A Parameter whose optimizer runs in backward still pickles, and carries no hook handle.

    Why: memory-saving training steps each Parameter from a hook, and must still checkpoint.
    Fix: keep hooks and their handles out of the state, and let the state refer back to the tensor.
    """
    subject.require_leaf()
    work = workload(subject)
    parameter = subject.make(as_param=True)
    with refusable():
        try:
            compiler.run_optimizer_in_backward(parameter)
        except ImportError:
            raise NotRun("this torch cannot run an optimizer in backward") from None
        work.forward(parameter, work.inputs()[1]).sum().backward()
    handles = _hook_handles(parameter, subject.info.ignore)
    expect(not handles, f"x{', x'.join(handles)} holds a hook handle")
    loaded = reducer.loads(reducer.dumps(parameter))
    if (parts := _parts_of_a_wrapper(subject)) and not any(hasattr(loaded, n) for n in parts):
        raise Violation("the loaded Parameter has none of its parts")
    expect_close(subject.read(loaded), subject.read(parameter), "the loaded value", VALUE_LOST)


@check(level="optional")
def shards_keep_their_state(subject: Subject) -> None:
    """If a Parameter's value depends on its attributes, its ``chunk`` keeps them, or raises.

    Why: FSDP2 shards with them, and the bare bytes of a quantized weight mean nothing.
    Fix: handle them in ``__torch_function__``, and give each shard the class and its state.
    """
    x = subject.make()
    if not isinstance(x, nn.Parameter) or shell.kind_of(x) is not shell.ShellKind.STORAGE:
        raise Skip("it is no subclass of Parameter with storage of its own")
    if identical(shell.plain_alias(x), subject.read(x)):
        raise Skip("its storage is its value")
    for program, _, _, shard in supported_results(
        subject, ("torch.chunk(x, 2)", "torch.split(x, 1)")
    ):
        message = f"`{program}` gives its storage as a {type(shard).__name__}, without its state"
        expect(isinstance(shard, subject.cls), message, Fault.SHARDS_ARE_PLAIN)
