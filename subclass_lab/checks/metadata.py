"""What an instance reports about itself, and the state that it carries through operations."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab.checks import _round_trips as round_trips
from subclass_lab.checks import _volatile as volatile
from subclass_lab.checks._compare import (
    geometry_mismatch,
    keeps_type,
    lost_metadata,
    unchanged,
)
from subclass_lab.checks._inference import identical
from subclass_lab.checks._inputs import FORM, Form
from subclass_lab.checks._params import STOCK, TRANSPORT
from subclass_lab.checks._registry import Param, check
from subclass_lab.checks._signals import Skip, Violation, expect, refusable
from subclass_lab.checks._subject import Subject
from subclass_lab.checks._twins import Twins, lines, of_dtype, operands, run


def _results(subject: Subject, programs: tuple[str, ...]) -> Iterator[tuple[str, Any, Any, Any]]:
    """For each program that the class supports: it, its variables, the state of x, a result."""
    supported = False
    for program in programs:
        variables = operands(subject, program)
        state = subject.snapshot(variables["x"])
        try:
            result = run(program, variables)
        except Exception:
            continue
        supported = True
        yield program, variables, state, result[0] if isinstance(result, tuple | list) else result
    if not supported:
        raise Skip("it supports none of the operations")


_RESHAPED = lines("""
    x
    x.transpose(0, -1)
    x[1:]
    x[..., 1::2]
    x[1]
    x.expand(2, *x.shape)
    x.transpose(0, -1).clone()
    x.transpose(0, -1) * 2
    x.transpose(0, -1).contiguous()
    x.transpose(0, -1).detach()
    x[1:].detach()
""")


@check(level="optional")
def geometry_agrees(subject: Subject) -> None:
    """A wrapper reports the strides and offset of the tensor inside it.

    Why: ``contiguous``, ``reshape`` and the compiler decide from the outer strides alone.
    Fix: pass ``strides`` and ``storage_offset`` to ``_make_wrapper_subclass``.
    """
    geometry_mismatch(subject.make(), required=True)
    for program, _, _, result in _results(subject, _RESHAPED):
        if isinstance(result, subject.cls):
            problem = geometry_mismatch(result)
            expect(not problem, f"`{program}`: {problem}")


@check(level="optional")
def reports_its_value(subject: Subject) -> None:
    """Shape, dtype and device agree with the value, on an instance and on its results.

    Why: callers allocate, broadcast and cast by what the outer tensor says.
    Fix: build each wrapper from the result that it holds, not from the input.
    """
    queries = "r.shape, r.size(), r.dim(), r.numel(), r.dtype, r.device, r.element_size(), r"
    expressions = lines("""
        x
        x.sum(0)
        x.sum()
        x.unsqueeze(0)
        x + v.expand(2, *x.shape)
        x > 0
        x.argmax(-1)
        x.double()
        x.to(torch.bfloat16)
        x.long()
        x * p.double()
        torch.zeros_like(x, dtype=torch.int32)
        x.new_zeros(2, 3)
        x.double().new_ones(2)
        x.new_full((2,), 3, dtype=torch.int64)
    """)
    Twins(subject).expect(f"r = {expression}; {queries}" for expression in expressions)


@check(level="optional")
def moves_between_devices(subject: Subject) -> None:
    """``to(device)`` moves the outer tensor and the data inside it.

    Why: a tensor that reports a GPU while its data stays behind fails far from the cause.
    Fix: apply the ``device`` argument to the inner tensors, and build the wrapper from them.
    """
    x = subject.make()
    moved = x.to("meta")
    expect(moved.is_meta, f"after to('meta') it reports {moved.device}")
    had = snapshot.tensors_with_memory(x, subject.info.ignore).keys()
    left = snapshot.tensors_with_memory(moved, subject.info.ignore).keys()
    expect(not left or left != had, f"it reports meta, but x{next(iter(left), '')} did not move")


@check(level="optional")
def memory_format(subject: Subject) -> None:
    """``contiguous`` and ``memory_format`` give the layout that was asked for.

    Why: kernels and ``view`` rely on it, and are otherwise slow or raise.
    Fix: pass ``memory_format`` on in ``clone`` and ``_to_copy``.
    """
    Twins(subject).expect(
        lines("""
        r = x.transpose(0, -1).contiguous(); r.is_contiguous(), r.view(-1)
        r = x.transpose(0, -1).clone(memory_format=torch.contiguous_format); r.is_contiguous(), r
        r = x.reshape(1, 2, -1, 2).contiguous(memory_format=torch.channels_last); r
        """)
    )


_LAZY = {
    "conjugate": ("x.conj()", "x.conj().conj()", "x.conj().resolve_conj()", "x.mH"),
    "copied": ("x.conj().clone()", "p.clone().copy_(x.conj())", "x.conj().to(torch.complex128)"),
    "combined": ("x.conj() * y", "x.conj().conj() + p", "x.mH @ y", "x * p"),
    "written": ("z = x.clone(); z.conj().add_(p); z",),
    "negative": ("x.conj().imag", "x.conj().imag * 2", "x.conj().imag.resolve_neg()"),
    "exported": ("torch.view_as_real(x.conj().resolve_conj())", "x.conj().tolist()"),
}


@check(params=(Param.of("backward", False, True), Param("view", _LAZY)), level="optional")
def conjugate_and_negative(subject: Subject, backward: bool, view: tuple[str, ...]) -> None:
    """Lazily conjugated and negated views have the right values, and so have their gradients.

    Why: ``conj()`` only sets a bit. A class that drops it, or applies it twice, flips a sign.
    Fix: keep the bits of the inner tensor, and resolve them before you encode or export it.
    Workaround: torch ignores an inner tensor's bits inside ``__torch_dispatch__``. Mirror them on
    the wrapper, with ``torch._C._set_conj`` and ``torch._C._set_neg``.
    """
    Twins(subject, of_dtype(subject, torch.complex64), backward).expect(view)


@check(level="advisory")
def bits_agree(subject: Subject) -> None:
    """A wrapper's conjugate and negative bits are those of the tensor inside it.

    Why: torch ignores an inner tensor's bits, so ``x.conj() * y`` silently gives ``x * y``.
    Fix: mirror them in the constructor, with ``torch._C._set_conj`` and ``_set_neg``.
    """
    x = of_dtype(subject, torch.complex64)(0)
    with refusable():
        view = x.conj()
    inner = [t for t in snapshot.tensors_with_memory(view).values() if t.shape == view.shape]
    if not inner:
        raise Skip("it wraps no tensor of its own shape")
    inside = any(tensor.is_conj() for tensor in inner)
    expect(view.is_conj() or not inside, "x.conj() wraps a conjugate view, but is_conj() is False")


_KIN = {
    "pointwise": """
        x + x
        x * p
        p * x
        2 * x
        -x
        torch.add(p, x)
        torch.add(p, other=x)
        torch.mul(input=x, other=p)
        x.sin()
        torch.sin(x)
        F.relu(x)
        torch.where(p > 0, x, x)
        torch.where(p > 0, p, x)
        x.clamp(min=0)
    """,
    "join": """
        torch.cat([x, x])
        torch.cat((x, x), -1)
        torch.cat(tensors=[x, x])
        torch.cat([p, x])
        torch.stack([x, x])
    """,
    "view": """
        x.view(-1)
        x.reshape(-1)
        x.transpose(0, -1)
        x.T
        x.unsqueeze(0)
        x[1:]
        x[[0, 1]]
        x.data
        x.transpose(0, -1).contiguous()
    """,
    "several_results": """
        x.split(1)
        x.chunk(2)
        x.unbind()
        x.sort()
        x.max(0)
        torch._foreach_mul([x], 2)
    """,
    "cast": """
        x.double()
        x.to(torch.float64)
        x.to(x.device, copy=True)
        x.type(torch.float64)
    """,
    "reduce": """
        x.sum(0)
        torch.mean(x, -1, keepdim=True)
        x.cumsum(0)
        x @ m
    """,
}
KIN = Param("family", {name: lines(programs) for name, programs in _KIN.items()})


def _carried_state(subject: Subject) -> Callable[[snapshot.Difference], bool]:
    """Tells the paths that the class does carry through simple operations."""
    dropped_anyway: set[str] | None = None
    for _, _, state, result in _results(subject, ("x * 2", "x + x", "x.view_as(x)")):
        if type(result) is subject.cls:
            lost = {change.path for change in lost_metadata(subject, state, result)}
            dropped_anyway = lost if dropped_anyway is None else dropped_anyway | lost
    if dropped_anyway is None or not snapshot.attributes(subject.make()):
        raise Skip("it carries no state through operations")
    return lambda change: not snapshot.is_under(change.path, dropped_anyway)


def _expect_kin_carry(subject: Subject, family: tuple[str, ...], never_set: bool) -> None:
    is_carried, compared = _carried_state(subject), 0
    for program, _, state, result in _results(subject, family):
        compared += type(result) is subject.cls
        for change in filter(is_carried, lost_metadata(subject, state, result)):
            name = change.path[1:]
            if (name.isidentifier() and name not in snapshot.attributes(result)) == never_set:
                message = f"`x * 2` carries it, but in `{program}`: {change}"
                raise Violation(
                    message, f"dropped by an operation {change.path} value", change.path
                )
    if not compared:
        raise Skip("these operations return plain tensors")


@check(params=(KIN,), level="optional")
def results_are_initialized(subject: Subject, family: tuple[str, ...]) -> None:
    """An attribute that one operation sets on its result is set by its kin too.

    Why: a result of your type that lacks its attributes fails, or misleads, much later.
    Fix: look for the source in lists and keywords too, and visit every tensor of the result.
    """
    _expect_kin_carry(subject, family, never_set=True)


@check(params=(KIN,), level="advisory")
def kin_carry_state(subject: Subject, family: tuple[str, ...]) -> None:
    """State that one operation carries is not reset to None by its kin.

    Why: metadata that survives ``x * 2`` but not ``torch.cat`` vanishes somewhere in a pipeline.
    Fix: look for the source in lists and keywords too. If the reset is meant, ignore this.
    """
    _expect_kin_carry(subject, family, never_set=False)


@check(params=(KIN.only("pointwise", "join", "cast"),), level="advisory")
def kin_keep_the_type(subject: Subject, family: tuple[str, ...]) -> None:
    """If one spelling of an operation returns your type, the others do too.

    Why: a result that falls back to a plain tensor drops its metadata without a word.
    Fix: look for instances in every argument, or declare ``closed_under_ops=False``.
    """
    if not keeps_type(subject, subject.make()) or subject.is_lossy:
        raise Skip("its operations may return plain tensors")
    kept = {
        program: isinstance(result, subject.cls)
        for program, _, _, result in _results(subject, family)
    }
    if not any(kept.values()):
        raise Skip("these operations return plain tensors")
    example = next(program for program in kept if kept[program])
    for program in kept:
        expect(kept[program], f"`{example}` keeps the type, but `{program}` does not")


@check(level="optional")
def in_place_keeps_state(subject: Subject) -> None:
    """An in-place operation leaves the tensor's attributes in place.

    Why: a weight that loses its metadata in the first optimizer step saves without it.
    Fix: do not initialize a result that is one of the arguments again.
    """
    programs = ("x.mul_(1)", "x.add_(p * 0)", "x.copy_(x.clone())", "x.requires_grad_(False)")
    for program, variables, state, _ in _results(subject, programs):
        x = variables["x"]
        for change in lost_metadata(subject, state, x):
            # Setting a sorted flag or a cache to None is how a class invalidates it.
            if change.aspect == "missing" or _is_label(change):
                raise Violation(f"after `{program}`: {change}", None, change.path)


def _is_label(change: snapshot.Difference) -> bool:
    return change.expected.startswith(("'", "a dict"))


def _edit_labels(subject: Subject, x: Tensor) -> None:
    """Give ``x`` metadata that no constructor would, where that leaves its value alone."""
    value, edited = subject.read(x), False
    ignored = (*subject.info.ignore, *volatile.paths(subject))
    for name, old in snapshot.attributes(x).items():
        new = f"{old}'" if type(old) is str else {**old, "lab": 1} if type(old) is dict else None
        if (
            new is None
            or any(snapshot.is_under(path, [name]) for path in ignored)
            or name in ignored
        ):
            continue
        with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
            setattr(x, name, new)
            undo.callback(setattr, x, name, old)
            if identical(subject.read(x), value):
                undo.pop_all()
                edited = True
    if not edited:
        raise Skip("it has no text or dict attribute to edit")


_CARRIERS: dict[str, Callable[[Any], Any]] = {
    "pickle": lambda x: TRANSPORT.values["pickle"](STOCK, x),
    "deepcopy": STOCK.deepcopy,
    "clone": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
    "to": lambda x: x.to(x.device, copy=True),
}


@check(params=(Param("through", _CARRIERS),), level="advisory")
def edited_state_survives(subject: Subject, through: Callable[[Any], Any]) -> None:
    """Metadata that differs from the constructor's default is carried, not reset to it.

    Why: rebuilding with ``cls(data)`` looks right in every test that uses the default.
    Fix: pass each attribute to the constructor wherever you build a new instance.
    """
    x = subject.make()
    _edit_labels(subject, x)
    edited = subject.snapshot(x)
    paths = [change.path for change in snapshot.diff(subject.fresh, edited)]
    with refusable():
        result = through(x)
    if type(result) is not subject.cls:
        raise Skip("this returns a plain tensor")
    for change in snapshot.diff(edited, subject.snapshot(result)):
        if change.path in paths:
            raise Violation(f"in the result: {change}", f"reset {change.path}", change.path)


@check(params=(KIN,), level="optional")
def operands_are_untouched(subject: Subject, family: tuple[str, ...]) -> None:
    """An out-of-place operation leaves the state of its operands as it was.

    Why: merging metadata into an input corrupts the dataset that the input came from.
    Fix: build the result's metadata from copies.
    """
    extra = ("x + y", "y * x", "torch.cat([y, x])")
    for program, _, _, _ in _results(subject, family + extra):
        variables = operands(subject, program)
        with contextlib.suppress(Skip):
            _edit_labels(subject, variables.get("y", variables["x"]))
        with (
            unchanged(subject, variables["x"], f"x, in `{program}`,", "an operand"),
            contextlib.suppress(Exception),
        ):
            run(program, variables)


@check(level="advisory")
def results_own_their_state(subject: Subject) -> None:
    """Editing the metadata of a computed result leaves its input's unchanged.

    Why: a transform that edits its output would corrupt the sample that it was given.
    Fix: copy lists, dicts and other mutable metadata onto each result.
    """
    for _, variables, _, result in _results(subject, ("x * 2", "x + y", "torch.cat([x, y])")):
        round_trips.expect_no_shared_metadata(subject, variables["x"], result)


@check(
    params=(FORM.only("scalar", "empty", "transposed", "strided", "sliced", "resized"),),
    level="optional",
)
def unusual_input(subject: Subject, form: Form) -> None:
    """Operations are right on 0-d, empty, non-contiguous and sliced instances too.

    Why: code that flattens or reads raw storage works only on a fresh contiguous matrix.
    Fix: go through the inner tensor's own shape and strides.
    """
    Twins(subject, lambda variant: form(subject)).expect(
        lines("""
        x.shape, x.dim(), x.numel(), x
        x * 2 + p
        x + y
        x.sum()
        x.sum(0)
        x.clone()
        x.contiguous().view(-1)
        x.reshape(-1)
        x.double()
        x @ m
        torch.cat([x, y])
        torch.stack([x, y])
        x.tolist()
        x.mul_(2)
        x.copy_(p)
        """)
    )
