"""Gradients, grad modes and tensor hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from subclass_lab import snapshot
from subclass_lab._torch import shell
from subclass_lab.cell.signals import (
    Accepted,
    Inconclusive,
    Skip,
    Violation,
    expect,
    expect_none,
    refusable,
    undoubted,
)
from subclass_lab.cell.thrown import Thrown
from subclass_lab.oracle.programs import Twins, error_in, lines, operands, supported
from subclass_lab.oracle.tangents import where_tangents_stop
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.forms import maker, maker_of
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_dense_twin
from subclass_lab.subject.workloads import workload
from subclass_lab.subject.writes import WRITE, WRITES
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.checks import Param, check

_GRADIENTS = {
    "pointwise": """
        x * p
        p * x
        x * y
        x.sin() * y.exp()
        (x + p) * (y - 2)
        torch.add(x, p, alpha=3) * p
        x / (p * p + 1)
        x ** 2
        x.relu() * p
        torch.where(p > 0, x, y) * p
        x * v
        x.clamp(-1, 1) * p
    """,
    "reduction": """
        x.sum() * p
        x.mean(0) * v
        (x * p).sum(-1, keepdim=True) ** 2
        (x * p).norm()
        x.softmax(-1) * p
        x.cumsum(0) * p
        (x + p).max(0).values * v
        F.mse_loss(x, p)
    """,
    "matmul": """
        x @ m
        F.linear(p, x)
        F.linear(x, p)
        F.linear(m.t(), x, x @ v)
        x @ y.t()
        torch.einsum("ij,jk->ik", x, m)
        torch.addmm(x @ m, p, m, beta=2, alpha=3)
    """,
    "view": """
        x.view(-1) * p.view(-1)
        x.reshape(-1) * p.view(-1)
        torch.reshape(x, (-1,)) * p.view(-1)
        x.flatten() * p.view(-1)
        x.t() * p.t()
        x.transpose(0, -1).contiguous() * p.transpose(0, -1)
        x.unsqueeze(0).expand(2, *x.shape) * p
        x.unsqueeze(0).squeeze(0) * p
        x[1:] * p[1:]
        x[0] * p[1]
        x[[1, 0, 1]] * p[0]
        x.split(1)[1] * p[0]
        x.unbind()[1] * p[0]
    """,
    "copy": """
        x.clone() * p
        x.double() * p
        x.to(torch.float64).float() * p
        x.contiguous() * p
        torch.cat([x, y * 2]) * torch.cat([p, p])
        torch.stack([p, x]) * p
        x.detach() * x * p
        p.clone().copy_(x) * p
    """,
    "in_place": """
        z = x * 1; z.mul_(p); z
        z = x * 1; z += y; z * p
        z = p * 1; z.mul_(x); z
        z = x * p; z[0] = 0; z * p
        z = x * p; z[1:].mul_(2); z
        z = x * p; z.relu_()
    """,
}
FAMILY = Param("family", _GRADIENTS)
COUNTED_WRITE = WRITE.only("copy_", "mul_", "add_", "setitem", "out", "foreach", "view", "detached")


@check(params=(Param.of("as_param", False, True), FAMILY), level="optional")
def gradients(subject: Subject, as_param: bool, family: str) -> None:
    """Gradients equal those of plain tensors, for the instance and for what it is combined with.

    Why: a cut or scaled gradient trains another model, with no error.
    Fix: wrap results with ``as_subclass``, never with a constructor that detaches, and return views
    as views.
    Wrappers: below autograd, compute exactly the operator that was asked for.
    """
    Twins(subject, maker(subject, as_param), backward=True).expect(family)


@check(level="optional")
def accumulates(subject: Subject) -> None:
    """Gradients add up over uses and over backward passes, and ``zero_`` resets them.

    Why: with gradient accumulation, a lost sum silently shrinks the batch.
    Fix: make ``add_`` between two instances write into the first, and ``clone`` really copy.
    """
    Twins(subject, backward=True).expect("""
        (x * p).sum().backward(); x * p * p
        x.sin().sum().backward(); x.cos()
        (x * y).sum().backward(); (x * y).sum().backward(); x * x
        F.linear(p, x).sum().backward(); F.linear(p, x)
        x.sin() + x.cos() + x * y
        (x + y).sum().backward(); x.sin()
        loss = (x * y).sum(); loss.backward(retain_graph=True); loss
        x.sin().sum().backward(); x.grad.zero_(); x.cos()
    """)


@check(level="optional")
def dense_onto_sparse_grad(subject: Subject) -> None:
    """A dense gradient accumulates onto a sparse ``.grad``.

    Why: a tied embedding gets a sparse gradient from the lookup and a dense one from the output.
    Fix: pass a sparse operand through your ``add`` as it is.
    """
    subject.require_leaf()
    Twins(subject, backward=True).expect("""
        x.grad = p.detach().to_sparse(); x * p
        x.grad = p.detach().to_sparse(); x.sin()
    """)


# Unscaled, the sum over a long row is so large that its last bits decide the sine.
_LAYER = "(F.linear({}, x) / p.shape[-1] ** 0.5).sin()"


@check(level="optional")
def double_backward(subject: Subject) -> None:
    """Gradients of gradients equal those of plain tensors.

    Why: gradient penalties and meta-learning differentiate twice.
    Fix: write the ``backward`` of a custom Function with differentiable operations.
    """
    Twins(subject, backward=True).expect(f"""
        torch.autograd.grad((x * p).sin().sum(), x, create_graph=True)[0] ** 2
        torch.autograd.grad((x * x * x).sum(), x, create_graph=True)
        torch.autograd.grad({_LAYER.format("p")}.sum(), p, create_graph=True)[0] ** 2
    """)


@check(level="optional")
def gradcheck(subject: Subject) -> None:
    """``torch.autograd.gradcheck`` passes in float64.

    Why: it compares backward with the forward pass itself, and needs no reference.
    Fix: make the backward of each operator the derivative of its forward, at full precision.
    """
    require_dense_twin(subject)
    work = workload(subject)
    x = maker_of(subject, torch.float64)(0)
    if subject.rounding_error(torch.float64) > 1e-12 and subject.trains:
        raise Inconclusive("its encoding is too coarse for finite differences")
    if subject.trains and subject.info.views:
        with refusable():  # gradcheck perturbs its input this way
            probe = maker_of(subject, torch.float64)(0)
            probe.data.mul_(2)
        if identical(subject.read(probe), subject.read(x)):
            raise Inconclusive("a write to its .data does not land")
        x.requires_grad_()
    w = subject.plain(work.plain_shape, 0, torch.float64).requires_grad_()
    try:
        torch.autograd.gradcheck(work.forward, (x, w), fast_mode=True, check_undefined_grad=False)
    except GradcheckError as error:
        message = f"{work.name}: {str(error).splitlines()[0]}"
        raise Violation(
            message, Cause(Fault.CHECK, "autograd.gradcheck"), evidence=Thrown.of(error)
        ) from None


@check(level="optional")
def forward_mode(subject: Subject) -> None:
    """Forward-mode derivatives equal those of plain tensors.

    Why: Jacobian-vector products use another path through autograd than ``backward``.
    Fix: give a custom Function a ``jvp``, and do not detach above autograd.
    """
    if subject.autograd == "none":
        raise Skip("it takes no part in autograd")
    programs = [f"torch.func.jvp(lambda w: {_LAYER.format('w')}, (p,), (p * 2,))"]
    programs += ["torch.func.jvp(lambda t: (t * p).sin(), (x,), (y,))"] * subject.trains
    stops = {program: where_tangents_stop(subject, program) for program in programs}
    Twins(subject).expect(undoubted(stops))


@check(params=(COUNTED_WRITE,), level="optional")
def version_counter(subject: Subject, write: str) -> None:
    """Writing to a tensor that backward needs makes backward raise, not use the new value.

    Why: the version counter is all that stands between such a write and a wrong gradient.
    Fix: after a write that autograd does not see, call ``torch.autograd.graph.increment_version``.
    Wrappers: torch does that for every write in ``__torch_dispatch__`` but those of ``_foreach``
    operators.
    """
    work = workload(subject)
    expected, inputs = work.gradients(), work.inputs()
    loss, before = work.forward(*inputs).sum(), subject.read(inputs[0])
    with refusable(), torch.no_grad():
        WRITES[write](inputs[0], subject.make(variant=1))
    if identical(subject.read(inputs[0]), before):
        raise Inconclusive("this kind of write does not change it")
    try:
        loss.backward()
    except RuntimeError:
        return
    what = f"after {write}, backward did not raise, and the gradients of {work.name}"
    expect_close(work.read_gradients(inputs), expected, what)


@check(level="optional")
def leaf_refuses_in_place(subject: Subject) -> None:
    """With grad enabled, an in-place operation on a leaf that requires grad raises.

    Why: autograd cannot record it, so the gradient would be silently wrong.
    Fix: let the write reach torch on the instance itself, not on ``.data`` or a detached alias.
    """
    with refusable(), torch.no_grad():
        subject.make(requires_grad=True).mul_(2)
    for program in ("x.mul_(2)", "x += 1", "x[0] = 0"):
        if not error_in(program, {"x": subject.make(requires_grad=True)}):
            raise Accepted(f"`{program}` was accepted")


_ORIGINS: dict[str, Callable[[Subject], Any]] = {
    "requires_grad": lambda subject: subject.make(requires_grad=True),
    "result": lambda subject: workload(subject).forward(*workload(subject).inputs()),
    "factory": lambda subject: subject.wrap(subject.recipe.dense().requires_grad_()),
}


@check(params=(Param("origin", _ORIGINS),), level="advisory")
def inner_tensors_are_detached(subject: Subject, origin: Callable[[Subject], Any]) -> None:
    """No tensor inside a dispatch wrapper requires grad.

    Why: autograd runs on the wrapper. A second graph inside it leaks memory, and breaks
    ``deepcopy`` and ``torch.compile``.
    Fix: detach inner tensors in the constructor, and give ``requires_grad`` to the wrapper alone.
    """
    if not shell.has_dispatch(subject.cls):
        raise Skip("it has no __torch_dispatch__")
    if subject.autograd == "none":
        raise Skip("it takes no part in autograd")
    with refusable():
        instance = origin(subject)
    for path, part in snapshot.walk(instance, subject.info.ignore):
        if path and isinstance(part, Tensor) and shell.raw_property(part, "requires_grad"):
            raise Violation(f"x{path} requires grad", None, path)


_EVERYDAY = lines("""
    x * 2
    x + y
    x * p
    x.sum()
    x @ m
    F.linear(p, x)
    x.clone()
    x.detach()
    x.t()
    x[1:]
    x.view(-1)
    x.t().reshape(-1)
    x.t().contiguous()
    x.to(torch.float64)
    torch.cat([x, y])
    x.softmax(-1)
""")
_WRITING = lines("""
    x.mul_(2)
    x.copy_(y)
    z = x.clone(); z.add_(p)
""")
MODE = Param("mode", {"no_grad": torch.no_grad, "inference": torch.inference_mode})
MADE = Param.of("made", "outside", "inside")


@check(params=(Param.of("grad_enabled", False, True),), level="optional")
def requires_grad_propagates(subject: Subject, grad_enabled: bool) -> None:
    """A result requires grad exactly when a plain one would, and grad mode is left as it was.

    Why: a graph built under ``no_grad`` leaks memory, and a leaked mode stops training.
    Fix: do not copy ``requires_grad`` onto results, and switch modes only with ``with``.
    """
    subject.require_leaf()
    template = "x.requires_grad_(); r = {}; r.requires_grad, r.is_leaf, torch.is_grad_enabled()"
    twins = Twins(subject, context=lambda: torch.set_grad_enabled(grad_enabled))
    # A view made under no_grad reports requires_grad, for reasons of autograd's own.
    views = ("x.t()", "x[1:]", "x.view(-1)", "x.t().reshape(-1)", "x.t().contiguous()")
    twins.expect(template.format(p) for p in _EVERYDAY if grad_enabled or p not in views)


@check(params=(MODE, MADE), level="optional")
def values_in_every_mode(subject: Subject, mode: Any, made: str) -> None:
    """Operations give the same values under ``no_grad`` and ``inference_mode``.

    Why: inference mode skips autograd, so ``linear``, ``reshape`` and ``to`` reach a handler whole.
    Fix: take the same path whether or not grad is enabled.
    Wrappers: decompose what you do not handle, with ``func.decompose``.
    """

    def make(variant: int) -> Any:
        with mode() if made == "inside" else torch.no_grad():
            return subject.make(variant=variant)

    Twins(subject, make, context=mode).expect(_EVERYDAY + _WRITING)


@check(params=(Param.of("kind", "compute", "view"), MODE, MADE), level="advisory")
def runs_in_every_mode(subject: Subject, kind: str, mode: Any, made: str) -> None:
    """An operation that works normally also works under ``no_grad`` and ``inference_mode``.

    Why: a model that trains and then cannot be served is found out late.
    Fix: do not rely on autograd's state, such as the version counter, which inference tensors lack.
    Wrappers: decompose composite operators with ``func.decompose``, and make a view under
    ``torch.inference_mode(base.is_inference())``.
    """
    views = ("x.detach()", "x.t()", "x[1:]", "x.view(-1)")
    through_views = [*views, "F.linear(p, x)", "x.t().reshape(-1)", "x.t().contiguous()"]
    through_views.append("x.to(torch.float64)")
    programs = [p for p in _EVERYDAY + _WRITING if (p in through_views) == (kind == "view")]
    for program in supported(subject, programs):
        with mode() if made == "inside" else torch.no_grad():
            variables = operands(subject, program)
        with mode():
            name = "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"
            expect_none(error_in(program, variables), f"`{program}` raises only under {name}")


_HOOKS = {
    "observe": "seen = []; x.register_hook(seen.append); (x * p).sum().backward(); len(seen), seen",
    "replace": "x.register_hook(lambda g: g * 3); x * p",
    "remove": "x.register_hook(lambda g: g * 3).remove(); x * p",
    "non_leaf": "z = x * p; z.register_hook(lambda g: g * 3); z.sin()",
    "retain_grad": "z = x * p; z.retain_grad(); z.sin().sum().backward(); z.grad",
    "post_accumulate": (
        "seen = []; x.register_post_accumulate_grad_hook(lambda t: seen.append(t is x)); "
        "(x * p).sum().backward(); seen"
    ),
    "module": (
        "layer = nn.Identity(); layer.register_full_backward_hook(lambda _, g, h: (g[0] * 3,)); "
        "layer(x) * p"
    ),
}


@check(params=(Param("hook", _HOOKS),), level="optional")
def tensor_hooks(subject: Subject, hook: str) -> None:
    """Gradient hooks fire once, see the gradient, can replace it, and can be removed.

    Why: DDP, gradient clipping and logging all hang on them.
    Fix: register on the instance itself, not on an alias made with ``as_subclass`` or ``detach``.
    """
    subject.require_leaf()
    Twins(subject, backward=True).expect([hook, hook.replace("x * p", "x * y")])


@check(level="advisory")
def grad_is_one_object(subject: Subject) -> None:
    """``x.grad`` is the same tensor each time that it is read.

    Why: ``zero_grad`` detaches it in place, and what a library notes on it must be there later.
    Fix: do not wrap the results of ``torch.overrides.get_default_nowrap_functions()``.
    """
    subject.require_leaf()
    x, w = workload(subject).inputs()
    with refusable():
        workload(subject).forward(x, w).sum().backward()
    if x.grad is None:
        raise Skip("it gets no gradient")
    expect(x.grad is x.grad, "`x.grad is x.grad` is False: each read wraps it anew")
