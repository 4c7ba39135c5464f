"""Views, in-place operations and ``out=``."""

from typing import Any

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch, shell
from subclass_lab.cell.signals import Skip, expect, expect_none, refusable
from subclass_lab.checks.aliasing import declared_rows, quiet_writes  # noqa: F401
from subclass_lab.oracle.programs import Twins, lines, operands, run, supported
from subclass_lab.oracle.twins import difference, twin_of
from subclass_lab.oracle.values import expect_close
from subclass_lab.snapshot.geometry import is_packed
from subclass_lab.snapshot.sharing import is_a_copy
from subclass_lab.subject.forms import maker
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import is_keyed, takes_writes
from subclass_lab.subject.transports import AS_PARAM
from subclass_lab.subject.writes import NOT_WRITABLE, overwrite, require_views
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check

_VIEWS: dict[str, Any] = {
    "view": "x.view(-1)",
    "view_as": "x.view_as(x)",
    "reshape": "x.reshape(-1)",
    "flatten": "x.flatten()",
    "slice": "x[1:]",
    "step": "x[..., ::2]",
    "select": "x[1]",
    "narrow": "torch.narrow(x, -1, 1, 2)",
    "transpose": "x.transpose(0, -1)",
    "t": "x.t()",
    "permute": "x.permute(*reversed(range(x.dim())))",
    "unsqueeze": "x.unsqueeze(0)",
    "squeeze": "x[None].squeeze(0)",
    "expand": "x.expand(1, *x.shape)",
    "diagonal": "x.diagonal()",
    "split": "x.split(1)[1]",
    "chunk": "x.chunk(2)[1]",
    "unbind": "x.unbind()[1]",
    "unfold": "x.unfold(-1, 2, 2)",
    "as_strided": "x.as_strided((2,), (2,))",
    "alias": "x[...]",
    "contiguous": "x.contiguous()",
    "to": "x.to(x.dtype)",
    "nested": "x.transpose(0, -1)[1:][0]",
}
VIEW = Param("view", _VIEWS)


@InScripts.SETTLED
def _require_its_twins_strides(subject: Subject) -> None:
    if subject.is_live and not is_packed(subject.make()):
        raise Skip("it needs a factory: this instance is a view with gaps, unlike its plain twin")


def _view_of(subject: Subject, x: Any, view: str) -> Any:
    """Skips the cell unless the expression is a view for a plain tensor like this one."""
    _require_its_twins_strides(subject)
    twin = twin_of(subject, x)
    try:
        expected = run(view, {"x": twin})
    except Exception:
        expected = None
    if expected is None or not dispatch.share_storage(expected, twin):
        raise Skip("for a plain tensor of its shape this is not a view")
    alias = run(view, {"x": x})
    if (subject.is_ragged or is_keyed(subject)) and difference(subject, alias, expected):
        raise Skip("its indexes mean something else than those of a plain tensor")
    return alias


@check(params=(Param.of("written", "view", "base"), VIEW), level="optional")
def view_writes_through(subject: Subject, view: str, written: str) -> None:
    """A write to a view reaches its base, and a write to the base shows in the view.

    Why: ``x[i] = v``, fused weights and flat optimizer buffers are all writes through views.
    Fix: let a view use the memory of its base. If the format cannot, raise when such a view is made
    or written to.
    Wrappers: wrap a view of the inner tensor, not a copy.
    """
    if written == "base":
        require_views(subject)
    for as_param in (False, True) if subject.can_be_a_parameter else (False,):
        x = subject.make(as_param=as_param)
        with torch.no_grad():
            alias = _view_of(subject, x, view)
            before = subject.read(x)
            overwrite(subject, alias if written == "view" else x)
        base = twin_of(subject, x)
        what = f"after a write to the {written}, `{view}` and x disagree"
        problem = difference(subject, alias, run(view, {"x": base}))
        landed = not identical(base, before)
        expect(landed, f"a write to `{view}` never reached x", Fault.VIEWS_ARE_COPIES)
        expect_none(problem, what, Fault.VIEWS_ARE_COPIES)


@check(params=(VIEW,), level="optional")
def view_shares_outer_storage(subject: Subject, view: str) -> None:
    """A view that is an instance shares the outer storage of its base.

    Why: ``torch.compile`` finds aliased inputs by that storage, and otherwise reorders writes.
    Fix: return the view that torch made, not a new tensor around its data.
    Wrappers: if ``__torch_dispatch__`` serves the call, ``return_and_correct_aliasing`` does that.
    """
    require_views(subject)
    x = subject.make()
    alias = _view_of(subject, x, view)
    if not isinstance(alias, subject.cls) and type(alias) is not Tensor:
        raise Skip(f"its views are of type {type(alias).__name__}")
    if type(alias) is Tensor and shell.kind_of(x) is not shell.ShellKind.STORAGE:
        raise Skip("its views are plain tensors")
    cause = Fault.VIEWS_ARE_COPIES if is_a_copy(alias, x) else None
    expect(dispatch.share_storage(alias, x), f"`{view}` has a storage of its own", cause)


_IN_PLACE = {
    "arithmetic": """
        x.mul_(2)
        x.add_(y)
        x.sub_(p, alpha=2)
        x.div_(4)
        x.div_(2, rounding_mode="floor")
        x.neg_()
        x.add_(x)
        x.addcmul_(y, p, value=2)
        x.lerp_(y, 0.75)
        x.clamp_(0, 1)
        torch.relu_(x)
        F.relu(x, inplace=True)
    """,
    "operator": """
        x += y; x
        x -= 3; x
        x *= p; x
        x /= 4; x
        x **= 2; x
        x %= 2; x
    """,
    "fill": """
        x.zero_()
        x.fill_(3)
        x.copy_(y)
        x.copy_(p)
        x.copy_(v)
        x.copy_(p.double())
        x.masked_fill_(p > 0, 3)
        x.index_fill_(0, torch.tensor([1], device=x.device), 3)
        x.index_add_(0, torch.tensor([1], device=x.device), p[:1])
        x.index_put_((torch.tensor([1, 1], device=x.device),), p[:2], accumulate=True)
        x.scatter_add_(0, p.argsort(0), p)
        x.tril_()
    """,
}
IN_PLACE = Param("family", {name: lines(programs) for name, programs in _IN_PLACE.items()})


@check(params=(AS_PARAM, IN_PLACE), level="optional")
def in_place_lands(subject: Subject, as_param: bool, family: tuple[str, ...]) -> None:
    """An in-place operation changes the tensor as it would a plain one, and no other operand.

    Why: a write that goes to a decoded temporary is lost, and training stands still.
    Fix: store the result back into the instance, or raise.
    """
    if "x.mul_(2)" in family and not takes_writes(subject):  # even for a class with no dense twin
        x = subject.make()
        before = subject.read(x)
        x.mul_(2)
        expect(
            not identical(subject.read(x), before),
            "x.mul_(2) left x as it was",
            Fault.WRITES_ARE_LOST,
        )
    Twins(subject, maker(subject, as_param), context=torch.no_grad).expect(family)


@check(params=(IN_PLACE,), level="optional")
def in_place_returns_self(subject: Subject, family: tuple[str, ...]) -> None:
    """An in-place operation returns the very tensor that it wrote to, as does ``out=``.

    Why: ``x += y`` rebinds ``x`` to the result, and would cut it loose from its module.
    Fix: return the argument itself rather than wrapping the result again.
    """
    with_out = ("torch.add(y, p, out=x)",) * ("x.add_(y)" in family)
    for program in supported(subject, family + with_out):
        variables = operands(subject, program)
        is_same = run(program, variables) is variables["x"]
        expect(is_same, f"`{program}` gives another tensor than x")


@check(level="optional")
def earlier_aliases_see_writes(subject: Subject) -> None:
    """An alias taken before a write sees it, whichever operator makes the write.

    Why: an operator that replaces the inner tensor cuts off views, ``state_dict`` entries and
    optimizer buffers.
    Fix: write into the memory that the instance has; do not give it new memory.
    """
    require_views(subject)
    writes = [program for family in IN_PLACE.values.values() for program in family]
    writes += ["torch.add(y, p, out=x)", "torch._foreach_mul_([x], 2)"]
    programs = (f"alias = x.detach(); {program}; alias" for program in writes)
    Twins(subject, cause=Fault.VIEWS_ARE_COPIES).expect(programs)


@check(params=(AS_PARAM,), level="optional")
def item_assignment(subject: Subject, as_param: bool) -> None:
    """``x[index] = value`` lands, for every kind of index.

    Why: torch makes a view and writes into it, so a view that is a copy swallows the write.
    Fix: make views alias their base, or raise in ``__setitem__``.
    """
    Twins(subject, maker(subject, as_param), context=torch.no_grad).expect("""
        x[0] = 3
        x[0] = 0
        x[1:] = y[1:]
        x[..., 0] = p[..., 1]
        x[:] = p
        x[p > 0] = 3
        x[[1, 0]] = p[:2]
        x[(1,) * x.dim()] = 5
        x[0] *= 2
    """)


@check(level="optional")
def writes_into_plain_tensors(subject: Subject) -> None:
    """An in-place operation on a plain tensor can take an instance as its operand.

    Why: gradients and optimizer state are plain tensors that are updated from the weight.
    Fix: run the operator once, on the plain tensor itself, and return that tensor.
    """
    Twins(subject).expect("""
        p.add_(x)
        p.mul_(x)
        p.copy_(x)
        p.lerp_(x, 0.75)
        p[1:] = x[1:]
        torch.add(x, y, out=p)
        torch._foreach_add_([p], [x])
    """)


@check(level="optional")
def foreach(subject: Subject) -> None:
    """``torch._foreach`` operators work on every tensor of their lists.

    Why: optimizers and gradient clipping use them by default on a GPU.
    Fix: look for instances, and for written arguments, inside lists too.
    """
    Twins(subject).expect("""
        torch._foreach_mul_([x, y], 2); None
        torch._foreach_add_([x], [y], alpha=3); None
        torch._foreach_add_([p, x], [y, y]); None
        torch._foreach_zero_([x, y]); None
        torch._foreach_add([x, y], [p, p])
        torch._foreach_norm([x, y])
    """)


_RESHAPING = {
    "transpose_": "x.transpose_(0, -1)",
    "t_": "x.t_()",
    "unsqueeze_": "x.unsqueeze_(0)",
    "squeeze_": "x.unsqueeze_(0); x.squeeze_(0)",
    "as_strided_": "x.as_strided_((2,), (2,))",
    "resize_": "x.resize_(2)",
    "set_": "x.set_(y)",
}


@check(params=(Param("operation", _RESHAPING),), level="optional")
def in_place_view(subject: Subject, operation: str) -> None:
    """An in-place view operation reshapes the outer tensor and its contents together.

    Why: otherwise the tensor reports one shape and computes with another.
    Fix: reshape the tensor and its data together, or raise.
    Wrappers: end ``__torch_dispatch__`` with ``return_and_correct_aliasing``, and give ``detach``
    an inner tensor of its own.
    """
    _require_its_twins_strides(subject)
    twins = Twins(subject, cause=Fault.IN_PLACE_VIEW)
    twins.expect((f"{operation}; x.shape", f"{operation}; x * 1"))
    twins.expect(f"alias = x.detach(); {operation}; alias.shape, alias")


_OUT = {
    "instance": """
        torch.add(y, p, out=x)
        torch.mul(p, p, out=x)
        torch.sin(y, out=x)
        torch.add(x, y, alpha=2, out=x)
        torch.cumsum(y, 0, out=x)
        torch.cat([y[:1], p[1:]], out=x)
    """,
    "resized": """
        out = x.new_empty(0); torch.add(x, y, out=out); out.shape, out
        out = x.new_empty(0); torch.sum(x, 0, out=out); out.shape, out
    """,
    "tuple": """
        order = torch.empty_like(p, dtype=torch.int64); torch.sort(y + p, out=(x, order)); order
    """,
}


@check(params=(Param("target", _OUT),), level="optional")
def out_argument(subject: Subject, target: str) -> None:
    """``out=`` receives the result, and is resized to fit it.

    Why: ``out`` is a keyword, so a handler that looks only at ``args`` writes to a temporary.
    Fix: treat ``out`` as the tensor to write to, to resize and to return.
    Wrappers: unwrap ``kwargs`` too, write back to what the schema marks as written, and update the
    outer shape.
    """
    Twins(subject).expect(target)


_FRESH = lines("""
    x + 0
    x * 1
    x / 1
    x ** 1
    x.abs()
    x.clamp(-1e4, 1e4)
    x.to(x.dtype, copy=True)
    x.transpose(0, -1).contiguous()
    x.transpose(0, -1).reshape(-1)
    x[[0, 1]]
    x.flip(0)
    x.repeat(*[1] * x.dim())
    torch.cat([x])
    torch.stack([x])
    x.masked_fill(p > 1e4, 0)
    F.pad(x, (0, 0))
    torch.zeros_like(x).add_(x)
    torch.empty_like(x).copy_(x)
    torch.tensor(x)
""")


@check(level="optional")
def results_are_fresh(subject: Subject) -> None:
    """The result of an out-of-place operation shares nothing with its input.

    Why: a short cut that returns the input for ``x * 1`` lets a later write corrupt it.
    Fix: give every result that is not a view memory of its own, scales included.
    """
    tried = 0
    for program in _FRESH:
        variables = operands(subject, program)
        x, twin = variables["x"], twin_of(subject, variables["x"])
        try:
            with refusable():
                if dispatch.share_storage(run(program, variables | {"x": twin}), twin):
                    continue
                result = run(program, variables)
            overwrite(subject, result)
        except NOT_WRITABLE:
            continue
        tried += 1
        expect_close(subject.read(x), twin, f"x, after a write to `{program}`", Fault.RESULTS_SHARE)
    if not tried:
        raise Skip("it has no result that can be written to")
