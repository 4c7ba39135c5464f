"""Operators, against the dense result."""

from typing import Any

import torch

from subclass_lab.cell.signals import (
    Accepted,
    Attempt,
    Inconclusive,
    Skip,
    expect,
    expect_none,
    gathered,
    settle,
)
from subclass_lab.checks.ops import costs, methods, shapes, sweep, widening  # noqa: F401
from subclass_lab.checks.ops.trials import OPERATORS
from subclass_lab.oracle.encodings import lean_of
from subclass_lab.oracle.programs import Twins, error_in, lines, operands, supported
from subclass_lab.oracle.twins import twin_of
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.forms import for_a_thousand_values, maker_of
from subclass_lab.subject.inference import LOSSY_LIMIT, relative_error
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_dense_twin
from subclass_lab.vocabulary.causes import WRONG_WRITES
from subclass_lab.vocabulary.checks import Param, check

_NAMES = ("float32", "float64", "float16", "bfloat16", "int64", "int8", "uint8", "bool")
DTYPE = Param("dtype", {name: getattr(torch, name) for name in _NAMES})
OP = Param("op", OPERATORS, lazy="every OpInfo of the installed torch")
MAIN_DTYPE = DTYPE.only("float32", "float64", "int64", "bool")


@check(params=(OP,), level="optional", patience=30)
def opinfo(subject: Subject, op: Any) -> None:
    """An operator gives the dense result, and changes what it would change, in each of its forms.

    Why: one wrong kernel or dropped argument corrupts every model that happens to use it.
    Fix: compute the operator on decoded values with all of its arguments, or raise.
    """
    sweep.expect_dense_results(subject, op)


@check(params=(DTYPE,), level="optional")
def python_scalars(subject: Subject, dtype: torch.dtype) -> None:
    """Python numbers combine with an instance as with a plain tensor, in value and in dtype.

    Why: a short cut for scalars, such as scaling the scale, is wrong for zero or a negative.
    Fix: try your fast path with 0, 1, negatives, floats and bools, or fall back for them.
    """
    templates = [f"x {symbol} {{}}" for symbol in ("+", "-", "*", "/", ">", "==")]
    templates += [f"{{}} {symbol} x" for symbol in "+-*"]
    programs = [template.format(n) for template in templates for n in (0, 1, -2, 0.3, True)]
    programs += lines("""
        (x * -2).relu()
        (x * -2).max()
        (x * -2).abs()
        (x + 2) * 3
        (x * 2) + (y * 3)
        -x + 1
        x * torch.tensor(2.5, dtype=torch.float64)
        x * 1j
        x.pow(3)
        x.clamp(0, 0.5)
        torch.where(p > 0, x, 0.5)
        x.masked_fill(p > 0, -1)
        torch.full_like(x, 3)
    """)
    Twins(subject, maker_of(subject, dtype)).expect(programs)


@check(params=(MAIN_DTYPE,), level="optional")
def keyword_arguments(subject: Subject, dtype: torch.dtype) -> None:
    """Every keyword has its effect, and tensors can be passed by keyword.

    Why: a handler that drops ``alpha`` or ``dim`` is right only for the defaults.
    Fix: pass ``kwargs`` on, and unwrap the tensors in them.
    """
    Twins(subject, maker_of(subject, dtype)).expect("""
        torch.add(x, y, alpha=3)
        torch.add(x, p, alpha=3)
        torch.add(p, x, alpha=-2)
        x.sub(other=y, alpha=2)
        torch.rsub(x, y, alpha=2)
        torch.mul(input=x, other=y)
        torch.mul(p, other=x)
        torch.div(x, 3, rounding_mode="floor")
        torch.div(x, -3, rounding_mode="trunc")
        x.sum(dim=-1, keepdim=True)
        x.sum(dim=(0, -1))
        x.sum(dtype=torch.float64)
        torch.mean(input=x, dim=0, dtype=torch.float64)
        x.var(dim=0, correction=0)
        x.std(unbiased=False)
        x.cumsum(dim=-1, dtype=torch.float64)
        x.softmax(dim=0)
        x.norm(p=1, dim=-1)
        x.argmax(dim=0, keepdim=True)
        x.clamp(max=p)
        p.clamp(min=x)
        x.round(decimals=1)
        x.sort(dim=0, descending=True, stable=True)
        x.topk(2, largest=False).values
        x.tril(diagonal=1)
        torch.cat(tensors=[x, y], dim=-1)
        torch.stack([x, y], dim=-1)
        torch.addcmul(x, y, p, value=3)
        torch.addmm(p @ m, x, m, beta=2, alpha=3)
        torch.addmm(p @ m, x, m, beta=2)
        torch.addmm(p @ m, x, m, alpha=3)
        F.linear(p, x, bias=p @ v)
        F.linear(p, weight=x)
        F.linear(input=p, weight=x, bias=p @ v)
        F.gelu(x, approximate="tanh")
        F.leaky_relu(x, negative_slope=0.5)
        F.layer_norm(x, x.shape[-1:], weight=v, bias=v, eps=0.5)
        F.mse_loss(x, p, reduction="sum")
        F.pad(x, (1, 2), value=3)
        x.to(dtype=torch.float64)
        torch.ones_like(x, dtype=torch.int32)
    """)


@check(params=(MAIN_DTYPE,), level="optional")
def operators(subject: Subject, dtype: torch.dtype) -> None:
    """Python's operators are right with the instance on the left, on the right and on both sides.

    Why: ``__rsub__ = __sub__`` and its kin are right for every commutative operator only.
    Fix: keep the order of the operands.
    """
    symbols = (*"+-*/%<>&|^", "//", "**", "<=", ">=", "==", "!=", "<<")
    pairs = (("x", "y"), ("x", "p"), ("p", "x"), ("3", "x"), ("x", "3"), ("x", "v"), ("x", "x"))
    programs = [f"{left} {symbol} {right}" for symbol in symbols for left, right in pairs]
    Twins(subject, maker_of(subject, dtype)).expect([*programs, "-x", "+x", "abs(x)", "~x"])


@check(params=(DTYPE.only("float32", "float64", "int64"),), level="optional")
def transposed_operands(subject: Subject, dtype: torch.dtype) -> None:
    """Products and reductions are right when an operand is transposed, sliced or expanded.

    Why: a row scale or a packed layout that does not follow a transpose scales the wrong axis.
    Fix: apply a view to the scales too, or decode before you compute.
    """
    # With a square operand, the wrong axis gives no shape error.
    square = "n = min(x.shape); s = x[:n, :n]; q = p[:n, :n]; "
    Twins(subject, maker_of(subject, dtype)).expect(
        lines("""
        x @ m
        m.t() @ x.t()
        x.t() @ p
        p @ x.t()
        x @ y.t()
        x.t() @ y
        x @ v
        v @ x.t()
        x.t().t() @ m
        F.linear(p, x)
        F.linear(p.t(), x.t())
        F.linear(torch.stack([p, p]), x)
        torch.bmm(x[None], m[None])
        x.t() + p.t()
        x.t().sum(0)
        x.t().reshape(-1)
        x.t()[1]
        x[1:] @ m
        x[:, 1:] @ m[1:]
        x.expand(2, *x.shape) @ m
        """)
        + tuple(
            square + p for p in ("s.t() @ q", "q @ s.t()", "s + s.t()", "s.t() * q", "s.t().sum(0)")
        )
    )


@check(params=(DTYPE,), level="optional")
def own_precision(subject: Subject, dtype: torch.dtype) -> None:
    """Each dtype computes at its own precision, and promotes as it does for a plain tensor.

    Why: a detour through float32 loses digits of doubles and of large integers; a cast back to
    the input's dtype turns a count into a bool.
    Fix: let torch choose the dtype of a result, and do not cast on the way.
    """
    Twins(subject, maker_of(subject, dtype)).expect("""
        x.sum()
        x.sum(0)
        x.prod(0)
        x.cumsum(0)
        x.mean()
        (x > 0).sum()
        (x > 0).sum(-1)
        (x > 0).float().mean()
        (x > 0).any(), (x > 0).all()
        x.count_nonzero()
        x.max(), x.argmax()
        x + y
        x * y
        x / (y + 9)
        x.sqrt()
        x.exp()
        x @ m
        x * 100
        x + 16777217
        (x.long() + 2**53 + 1) * 1
        (x.double() + 1e-10).sub(x.double()) > 5e-11
        x + p.double()
        x * p.half()
        x + p.long()
        torch.cat([x, p.double()])
        x.double()
        x.half()
        x.int()
        x.bool()
        x.type_as(p.double())
        p.double().type_as(x)
    """)


_MOST_LEAN = 0.5  # on a thousand values, chance gives 0.03


@check(level="optional")
def writes_round_without_bias(subject: Subject) -> None:
    """Over many values, what a write stores is too high as often as too low.

    Why: half a step is invisible in one write, and adds up over a training run.
    Fix: round to the nearest step, or add uniform noise and take the floor; never truncate.
    """
    require_dense_twin(subject)
    if not subject.dtype.is_floating_point:
        raise Skip("it holds no floats")
    stored, due = [], []
    shape, count = for_a_thousand_values(subject)
    for variant in range(count):
        x = subject.make_shaped(shape)
        value = subject.plain(tuple(x.shape), variant)
        with torch.no_grad():
            x.copy_(value)
        stored.append(subject.read(x))
        due.append(value)
    got, wanted = torch.stack(stored), torch.stack(due)
    if relative_error(got, wanted) >= LOSSY_LIMIT:
        raise Inconclusive("its writes are off by more than rounding; see aliasing.in-place-lands")
    message = "after `x.copy_(p)`, the errors lean one way by half of their size or more"
    expect(lean_of(got, wanted) < _MOST_LEAN, message, WRONG_WRITES)


@check(level="optional")
def named_results(subject: Subject) -> None:
    """Operators with several results return all of them, under their names.

    Why: ``.values`` and ``.indices`` are how most code reads ``max``, ``sort`` and ``topk``.
    Fix: rebuild a result with ``type(result)(items)``, or map over it with pytree.
    """
    Twins(subject).expect("""
        (x + p).max(0)
        torch.min(x + p, -1, keepdim=True)
        x.sort(stable=True)
        (x + p).topk(2)
        (x + p).median(0)
        (x + p).cummax(0)
        x.aminmax()
        torch.var_mean(x, 0)
        x.frexp()
        x.unique(return_counts=True)
        x.split(1)
        x.chunk(2, -1)
    """)


@check(params=(MAIN_DTYPE.only("float32", "int64"),), level="optional")
def indexing(subject: Subject, dtype: torch.dtype) -> None:
    """Every kind of index picks the right elements.

    Why: per-row state that is not sliced along with the data belongs to other rows.
    Fix: index scales and offsets too, and mind negative indices, dims and steps.
    """
    Twins(subject, maker_of(subject, dtype)).expect("""
        x[0], x[-1]
        x[1:], x[:-1], x[-2:], x[1:99]
        x[2:1]
        x[::2], x[1::2]
        x[..., 1], x[..., -2:], x[..., ::2]
        x[None, ..., None]
        x[1:][1:]
        x[1, 2]
        x[[2, 0, 2]]
        x[..., [1, 0]]
        x[p > 0]
        p[x > 0]
        x.select(-1, -1)
        x.narrow(-1, 1, 2)
        x.flip(0), x.flip(-1)
        x.roll(1, 0)
        x.gather(0, p.argsort(0))
        x.index_select(-1, torch.tensor([1, 0], device=x.device))
        F.embedding(torch.tensor([1, 0, 1], device=x.device), x)
    """)


_MISTAKES = lines("""
    x + p[..., 1:]
    x.add_(p[..., 1:])
    x.add_(torch.stack([y, y]))
    x.copy_(p.reshape(-1)[None].t())
    x.copy_(p.transpose(0, -1))
    x.mul_(1j)
    x[len(x)]
    x[len(x)] = 0
    x @ m[1:]
    x.view(x.numel() + 1)
    x.sum(x.dim())
    torch.cat([x, y[..., 1:]])
    float(x)
""")


@check(level="optional")
def refuses_mistakes(subject: Subject) -> None:
    """What a plain tensor refuses, the class refuses too, and stays as it was.

    Why: a wrong shape that is reshaped or cut to fit turns a caller's bug into wrong numbers.
    Fix: let torch check the arguments, and store a result only once it has been computed.
    """
    attempts: list[Attempt] = []
    for program in _MISTAKES:
        ours = operands(subject, program)
        plain = {name: twin_of(subject, tensor) for name, tensor in ours.items()}
        before = plain["x"].clone()
        if error_in(program, plain) is None:
            attempts.append((program, Skip("it is no mistake at this shape")))
            continue
        attempts.append((program, None))
        with gathered():
            if error_in(program, ours) is None:
                raise Accepted(f"`{program}` was accepted; a plain tensor raises")
            expect_close(subject.read(ours["x"]), before, f"x, after `{program}` raised")
    settle(attempts)


_SPELLINGS = lines("""
    x + p | torch.add(x, p) | x.add(p) | torch.add(input=x, other=p) | p.add(other=x)
    x * 2 | 2 * x | torch.mul(x, 2) | x.mul(other=2)
    x.sum(0) | torch.sum(x, 0) | x.sum(dim=0) | torch.sum(input=x, dim=[0]) | x.sum(-x.dim())
    torch.cat([x, y]) | torch.cat((x, y)) | torch.cat(tensors=[x, y], dim=0) | torch.concat([x, y])
    x @ m | torch.matmul(x, m) | x.matmul(other=m)
    F.linear(p, x) | F.linear(p, x, None) | F.linear(p, weight=x) | F.linear(input=p, weight=x)
    x.reshape(-1) | x.reshape([-1]) | torch.reshape(x, shape=(-1,))
    x.double() | x.to(torch.float64) | x.to(dtype=torch.float64) | x.to(x.device, torch.float64)
    x.clone() | torch.clone(x) | x.clone(memory_format=torch.preserve_format)
    x.transpose(0, 1) | x.transpose(1, 0) | torch.transpose(x, dim0=0, dim1=1 - x.dim())
""")


@check(level="advisory")
def every_spelling_runs(subject: Subject) -> None:
    """An operation that works in one spelling works as a method, a function and with keywords.

    Why: library code spells calls in ways that your tests do not.
    Fix: do not assume that the instance is ``args[0]``, or that ``kwargs`` is empty or a dict.
    """
    spellings = {usual: others for usual, *others in (line.split(" | ") for line in _SPELLINGS)}
    for usual in supported(subject, spellings):
        for program in spellings[usual]:
            error = error_in(program, operands(subject, program))
            if error and not error.is_declined:
                expect_none(error, f"`{usual}` works, but `{program}` raises")
