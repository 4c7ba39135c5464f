"""Other subclasses, modes, transforms, and the way out to Python."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import BaseTorchFunctionMode

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch, shell
from subclass_lab.cell.location import definition_of
from subclass_lab.cell.signals import (
    Accepted,
    Attempt,
    Inconclusive,
    Refused,
    Skip,
    expect,
    expect_none,
    refusable,
    refusal,
    settle,
)
from subclass_lab.checks.interop import with_numpy  # noqa: F401
from subclass_lab.oracle.programs import Twins, error_in, lines, operands, run, supported
from subclass_lab.oracle.tolerance import SEVERAL_STEPS
from subclass_lab.oracle.twins import expect_agreement
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject import overrides
from subclass_lab.subject.inference import identical
from subclass_lab.subject.instances import Subject, default_dtype
from subclass_lab.subject.traits import (
    is_too_large_to_list,
    lost_write_cause,
    require_dense_twin,
)
from subclass_lab.vocabulary.checks import Param, check
from subclass_lab.vocabulary.outcomes import Stack
from subclass_lab.zoo.controls import WrapperControl


class _Reached(BaseException):
    """Ends the operation from inside a stranger's handler, past any ``except Exception``."""


class _FunctionStranger(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(dispatch.tensors_in((args, kwargs))) > 1:
            raise _Reached
        return super().__torch_function__(func, types, args, kwargs)


class _DispatchStranger(WrapperControl):
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if len(dispatch.tensors_in((args, kwargs))) > 1:
            raise _Reached
        return super().__torch_dispatch__(func, types, args, kwargs)


STRANGER = Param(
    "stranger",
    {"function": lambda p: p.as_subclass(_FunctionStranger), "dispatch": _DispatchStranger},
)


@InScripts.LEFT_OUT
def _dispatcher_of(subject: Subject) -> Stack:
    """The one that is asked first. No handler sees ``types``."""
    own = overrides.definitions(subject.cls, ["__torch_function__", "__torch_dispatch__"])
    return tuple(map(definition_of, own))[:1]


@check(params=(STRANGER,), level="optional")
def unknown_subclass_is_reached(subject: Subject, stranger: Any) -> None:
    """In an operation with an unknown subclass, that subclass's handler gets its turn.

    Why: a sharded or fake operand that is taken for a plain tensor gives wrong numbers.
    Fix: return ``NotImplemented`` when ``types`` holds a class that you do not know, or unwrap
    only your own instances and call the operator again.
    """
    programs = ("x + p", "torch.mul(x, p)", "p * x", "torch.cat([x, p])", "F.linear(p, x)")
    for program in supported(subject, programs):
        variables = operands(subject, program)
        variables["p"] = stranger(variables["p"])
        what = f"with p of an unknown subclass, `{program}`"
        try:
            expect_none(error_in(program, variables), f"{what} raised without asking it")
        except _Reached:
            continue
        raise Accepted(f"{what} returned without asking it", stack=_dispatcher_of(subject))


class _Ordinary(Tensor):
    pass


_WITH_A_SIBLING = lines("""
    x * p
    p + x
    torch.cat([x, p])
    F.linear(p, x)
    x.eq(p)
    x[p > 0]
    x.masked_fill(p > 0, 1)
""")


@check(level="optional")
def meets_a_sibling(subject: Subject) -> None:
    """An instance and an ordinary subclass of Tensor work in one call.

    Why: an image is sampled on a grid, or masked, and the two come from different libraries.
    Fix: in ``__torch_function__``, run the call with subclasses disabled if no other class in
    ``types`` has a handler of its own.
    """
    require_dense_twin(subject)
    for program in supported(subject, _WITH_A_SIBLING):
        variables = operands(subject, program)
        due = subject.read(run(program, variables))
        variables["p"] = variables["p"].as_subclass(_Ordinary)
        what = f"with p of an ordinary subclass, `{program}`"
        if error := error_in(program, variables):
            if error.is_declined and error.operator == "aten.alias.default":
                raise Refused(error)  # the sibling casts the result, which no wrapper allows
            expect_none(error, f"{what} raises")
        else:
            expect_agreement(subject, run(program, variables), due, what, None, SEVERAL_STEPS)


MODE = Param("mode", {"dispatch": dispatch.Recorder, "function": BaseTorchFunctionMode})
_COMMON = lines("""
    x * 2
    x + y
    x.sum(0)
    x.t()
    x @ m
    F.linear(p, x)
    x.clone()
    x.mul_(2)
""")


@check(params=(Param.of("position", "inside", "outside"),), level="optional")
def nests(subject: Subject, position: str) -> None:
    """An instance works inside another wrapper, and around one.

    Why: a sharded, quantized weight is one subclass inside another.
    Fix: reach inner tensors through operators alone, never through ``data_ptr`` or ``numpy``.
    """
    if not shell.has_dispatch(subject.cls):
        raise Skip("only a class with __torch_dispatch__ can nest")
    require_dense_twin(subject)

    def make() -> Any:
        if position == "inside":
            return WrapperControl(subject.make())
        subject.require_a_factory()
        with refusable():
            torch.manual_seed(subject.recipe.seed)  # as for the usual instance
            return subject.recipe.build(WrapperControl(subject.recipe.dense()))

    attempts: list[Attempt] = []
    for program in ("x * 2", "x + x", "x.sum(0)", "x.clone()", "x.mul_(2); x"):
        try:
            x = make()
            torch.manual_seed(0)  # a class may round at random
            result = run(program, {"x": x})
            got = torch.zeros(result.shape, dtype=result.dtype, device=result.device)
            got.copy_(result)
            x = subject.make()
            torch.manual_seed(0)
            reference = run(program, {"x": x})
            expected = torch.zeros_like(got)
            expected.copy_(reference)
        except Exception as error:
            attempts.append((program, refusal(error, program)))
            continue
        attempts.append((program, None))
        expect_close(got, expected, f"`{program}`, nested {position} a wrapper")
    settle(attempts)


@check(params=(MODE,), level="optional")
def under_a_mode(subject: Subject, mode: Any) -> None:
    """Results are the same under a dispatch mode or a function mode that only watches.

    Why: profilers, flop counters and ``torch.device`` contexts are such modes.
    Fix: do not let a handler depend on being the first, or the only one, to see a call.
    """
    Twins(subject, context=mode).expect(_COMMON)


@contextlib.contextmanager
def _other_defaults() -> Iterator[None]:
    with default_dtype(torch.float64), torch.device("meta"):
        yield


@check(level="optional")
def ignores_global_defaults(subject: Subject) -> None:
    """Results do not depend on the default dtype or device.

    Why: a factory call without ``dtype`` and ``device`` works until a user changes either.
    Fix: make tensors inside a handler with ``new_zeros`` or ``zeros_like``.
    """
    Twins(subject, context=_other_defaults).expect(_COMMON)


@check(level="optional")
def autocast(subject: Subject) -> None:
    """Under autocast, results have the dtype and the value that plain ones have.

    Why: mixed-precision training otherwise runs at another precision than it reports.
    Fix: leave a result in the dtype that torch gave it.
    Wrappers: handle the ``dtype`` of ``aten._to_copy``.
    """
    if subject.dtype is not torch.float32:
        raise Skip("autocast acts on float32")
    twins = Twins(subject, context=lambda: torch.autocast(subject.device.type, torch.bfloat16))
    twins.expect(("x @ m", "F.linear(p, x)", "x * 2", "F.mse_loss(x, p)"))


_RANDOM = {
    "dropout": "F.dropout(x)",
    "rand_like": "torch.rand_like(x)",
    "normal_": "x.normal_({})",
    "bernoulli": "torch.bernoulli(x.sigmoid(), {})",
}
RANDOM = Param("operator", _RANDOM)


def _draws(subject: Subject, program: str, **variables: Any) -> Tensor:
    """Several draws, since a few small ones can repeat by chance."""
    results = [run(program, {"x": subject.make(), **variables}) for _ in range(4)]
    return torch.stack([subject.read(result) for result in results])


@check(params=(RANDOM,), level="optional")
def random_follows_the_seed(subject: Subject, operator: str) -> None:
    """A random operator repeats under one seed, and does not repeat otherwise.

    Why: a private generator makes runs irreproducible, and a cached draw makes dropout constant.
    Fix: run the operator once, on torch's default generator.
    """
    program = operator.format("")
    torch.manual_seed(1)
    first, second = _draws(subject, program), _draws(subject, program)
    torch.manual_seed(1)
    cause = lost_write_cause(subject)
    expect(not identical(first, second), f"`{program}` draws the same every time", cause)
    expect_close(_draws(subject, program), first, f"`{program}` under the same seed")


@check(params=(RANDOM.only("normal_", "bernoulli"),), level="optional")
def random_uses_the_generator(subject: Subject, operator: str) -> None:
    """With ``generator=``, a random operator draws from that generator alone.

    Why: data augmentation and tensor parallelism keep their streams apart with it.
    Fix: pass keyword arguments on, and store what an in-place operator draws.
    """
    program = operator.format("generator=g")

    def draw(seed: int, default_seed: int = 1) -> Tensor:
        torch.manual_seed(default_seed)
        return _draws(subject, program, g=torch.Generator(subject.device).manual_seed(seed))

    first = draw(1)
    cause = lost_write_cause(subject)
    expect(not identical(first, draw(2)), f"`{program}` ignores the generator's seed", cause)
    # Stochastic rounding may draw from the default generator.
    again = draw(1, 1 if subject.is_lossy else 2)
    expect_close(again, first, f"`{program}` with an equal generator")


@check(level="optional")
def dropout_is_consistent(subject: Subject) -> None:
    """Dropout zeroes some elements, scales the rest, and its gradient has the same mask.

    Why: an operator that is run twice draws two masks.
    Fix: run a random operator once, and store what it wrote.
    """
    require_dense_twin(subject)
    x = subject.make(requires_grad=subject.trains)
    dropped = F.dropout(x, 0.5)
    value, got = subject.read(x), subject.read(dropped)
    kept = got.abs() > value.abs()
    cause = lost_write_cause(subject)
    what = "F.dropout(x, 0.5) is neither 0 nor 2x"
    expect_agreement(subject, dropped, 2 * value * kept, what, cause, SEVERAL_STEPS)
    if subject.trains and dropped.requires_grad:
        dropped.sum().backward()
        expect_agreement(
            subject, subject.read(x.grad) * value, got, "x.grad * x", None, SEVERAL_STEPS
        )


@check(level="optional")
def vmap(subject: Subject) -> None:
    """``torch.vmap`` over an instance, or past one, equals a loop.

    Why: per-sample gradients and ensembles use it.
    Fix: handle any number of leading dimensions, and do not read values in a handler.
    """
    Twins(subject).expect("""
        torch.vmap(lambda row: (row * v).sum())(x)
        torch.vmap(torch.sin, in_dims=-1)(x)
        torch.vmap(lambda row: F.linear(row, x))(p)
        torch.vmap(torch.mul)(x, y)
    """)


_EXPORTS = {
    "tolist": ("x.tolist()", "x.transpose(0, -1).tolist()", "x[1:].tolist()"),
    "numpy": (
        "torch.tensor(x.cpu().numpy())",
        "torch.tensor(x.transpose(0, -1)[1:].numpy(force=True))",
        "torch.tensor(x.cpu().__array__())",
    ),
    "item": ("x.sum().item()", "float(x.flatten()[2])", "int(x.max())", "bool(x.flatten()[1])"),
    "format": ("f'{x.flatten()[2]:.0e}'",),
    "sequence": ("len(x)", "list(x)", "list(reversed(x))", "x.max() in x"),
    "equality": (
        "torch.equal(x, x)",
        "torch.equal(x, y)",
        "torch.allclose(x, p)",
        "x.equal(x.clone())",
        "p.copy_(x); torch.equal(x, p), torch.equal(p, x), torch.allclose(x, p)",
    ),
    "construct": ("torch.tensor(x)", "torch.as_tensor(x, dtype=torch.float64)", "p.new_tensor(x)"),
}


@check(params=(Param("to", _EXPORTS),), level="optional")
def converts(subject: Subject, to: tuple[str, ...]) -> None:
    """``tolist``, ``numpy``, ``item``, formatting and iteration give the value.

    Why: metrics and logs otherwise show the raw storage, or stale numbers.
    Fix: override the method in that line to decode first; torch's own reads the storage, or
    refuses. That is ``tolist``, ``numpy``, ``item``, or ``__format__`` for a number in an f-string.
    """
    if to in (_EXPORTS["tolist"], _EXPORTS["sequence"]) and is_too_large_to_list(subject):
        raise Inconclusive("it is too large to compare as a Python list; give a smaller instance")
    Twins(subject).expect(to)
