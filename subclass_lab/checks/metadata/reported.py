"""Shape, strides, dtype, device and bits agree with the value."""

import torch

from subclass_lab import snapshot
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip, expect, expect_none, refusable
from subclass_lab.oracle.programs import Twins, lines, supported_results
from subclass_lab.oracle.state import expect_on_meta, geometry_mismatch
from subclass_lab.subject.forms import FORM, RANKS, Form, maker_of
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check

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
    for program, _, _, result in supported_results(subject, _RESHAPED):
        if isinstance(result, subject.cls):
            expect_none(geometry_mismatch(result), f"`{program}`")


@check(level="optional")
def reports_its_value(subject: Subject) -> None:
    """Shape, dtype and device agree with the value, on an instance and on its results.

    Why: callers allocate, broadcast and cast by what the outer tensor says.
    Fix: build each result from the shape and dtype of what it holds, not from the input's.
    """
    if subject.misreports:
        x = subject.make()
        value = subject.read(x)
        message = (
            f"it reports {x.dtype} {tuple(x.shape)} but holds {value.dtype} {tuple(value.shape)}"
        )
        expect(
            (x.dtype, x.shape) == (value.dtype, value.shape),
            f"a new instance: {message}",
            Fault.MISREPORTS,
        )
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
    Fix: apply the ``device`` argument to every tensor that holds data.
    """
    x = subject.make()
    moved = x.to("meta")
    expect(moved.is_meta, f"after to('meta') it reports {moved.device}", Fault.LEFT_BEHIND)
    had = snapshot.tensors_with_memory(x, subject.info.ignore).keys()
    left = snapshot.tensors_with_memory(moved, subject.info.ignore)
    if left.keys() == had:
        expect_on_meta(left, Fault.LEFT_BEHIND)
    # Metadata may stay on the CPU, but another name for its own data may not.
    own = {path: part for path, part in left.items() if dispatch.share_storage(part, x)}
    expect_on_meta(own, Fault.LEFT_BEHIND)


@check(level="optional")
def memory_format(subject: Subject) -> None:
    """``contiguous`` and ``memory_format`` give the layout that was asked for.

    Why: kernels and ``view`` rely on it, and are otherwise slow or raise.
    Fix: pass ``memory_format`` on in ``clone``, ``contiguous`` and ``to``.
    """
    Twins(subject).expect("""
        r = x.transpose(0, -1).contiguous(); r.is_contiguous(), r.view(-1)
        r = x.transpose(0, -1).clone(memory_format=torch.contiguous_format); r.is_contiguous(), r
        r = x.reshape(1, 2, -1, 2).contiguous(memory_format=torch.channels_last); r
    """)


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
    Fix: resolve the conjugate and negative bits before you encode or export a value.
    Workaround: torch ignores an inner tensor's bits inside ``__torch_dispatch__``. Mirror them on
    the wrapper, with ``torch._C._set_conj`` and ``torch._C._set_neg``.
    """
    Twins(subject, maker_of(subject, torch.complex64), backward).expect(view)


@check(level="advisory")
def bits_agree(subject: Subject) -> None:
    """A wrapper's conjugate and negative bits are those of the tensor inside it.

    Why: torch ignores an inner tensor's bits, so ``x.conj() * y`` silently gives ``x * y``.
    Fix: mirror them in the constructor, with ``torch._C._set_conj`` and ``_set_neg``.
    """
    x = maker_of(subject, torch.complex64)(0)
    with refusable():
        view = x.conj()
    inner = [t for t in snapshot.tensors_with_memory(view).values() if t.shape == view.shape]
    if not inner:
        raise Skip("it wraps no tensor of its own shape")
    inside = any(tensor.is_conj() for tensor in inner)
    expect(view.is_conj() or not inside, "x.conj() wraps a conjugate view, but is_conj() is False")


_SHAPES = FORM.only("scalar", "empty", "transposed", "strided", "sliced", "resized", "large")


@check(params=(Param("form", {**_SHAPES.values, **RANKS}),), level="optional")
def unusual_input(subject: Subject, form: Form) -> None:
    """Operations are right on 0-d, empty, non-contiguous, sliced and large instances too.

    Why: code that flattens or reads raw storage works only on a fresh contiguous matrix.
    Fix: go by the data's own shape and strides, and do not assume a contiguous matrix.
    """
    Twins(subject, lambda variant: form(subject)).expect("""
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
