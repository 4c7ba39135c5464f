"""Run a line of torch code on instances and on their plain twins, and compare all that it leaves.

A program is Python source; its last statement, if an expression, is its result. It may use

    x, y   instances                  p   a plain tensor of their shape
    m      a plain matrix for x @ m   v   a plain vector of the length of a row

and ``torch``, ``F``, ``nn`` and ``holder``. As text, a program is also its own bug report.
"""

import ast
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.checks._compare import is_packed
from subclass_lab.checks._inference import identical, relative_error
from subclass_lab.checks._signals import LabBug, Raised, Signal, Skip, Violation, summarize
from subclass_lab.checks._subject import Subject, seed_torch
from subclass_lab.checks._values import magnitude, mismatch, tolerance
from subclass_lab.checks._writes import holder

Make = Callable[[int], Any]  # from a variant number to an instance

PROGRAM_GLOBALS = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "holder": holder}
LOST_WRITE = "a write is lost"
NAMELESS = "expected a result with ."  # a named tuple came back as a plain one


def lines(text: str) -> tuple[str, ...]:
    """One program a line."""
    return tuple(line.strip() for line in text.strip().splitlines())


def parsed(program: str) -> ast.Module:
    """With its last expression assigned to ``result``."""
    tree = ast.parse(program)
    if isinstance(last := tree.body[-1], ast.Expr):
        tree.body[-1] = ast.Assign([ast.Name("result", ast.Store())], last.value, lineno=1)
    return ast.fix_missing_locations(tree)


@functools.lru_cache(maxsize=8192)
def _compiled(program: str) -> tuple[Any, frozenset[str]]:
    tree = parsed(program)
    names = frozenset(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    return compile(tree, __file__, "exec"), names


def run(program: str, variables: dict[str, Any]) -> Any:
    namespace = {**PROGRAM_GLOBALS, **variables}
    try:
        exec(_compiled(program)[0], namespace)
        return namespace.get("result")
    finally:
        namespace.clear()  # a lambda in the program would keep it in a cycle


def plain_operands(subject: Subject, like: Tensor, program: str) -> dict[str, Tensor]:
    shape = subject.shape if like.is_nested else tuple(like.shape)
    columns = shape[-1] if shape else 1
    shapes = {"p": shape, "m": (columns, 3), "v": (columns,)}
    used = _compiled(program)[1]
    return {
        name: subject.plain(shape, 0, like.dtype) for name, shape in shapes.items() if name in used
    }


def twin_of(subject: Subject, instance: Tensor) -> Tensor:
    """A plain tensor with the instance's value, and its strides where those leave no gaps."""
    return strided_like(subject.read(instance), instance)


def strided_like(value: Tensor, instance: Tensor) -> Tensor:
    if value.shape != instance.shape or not is_packed(instance):
        return value.contiguous()
    return torch.empty_strided(
        value.shape, instance.stride(), dtype=value.dtype, device=value.device
    ).copy_(value)


def operands(subject: Subject, program: str, make: Make | None = None) -> dict[str, Any]:
    """The variables of a program, for a run on instances."""
    make = make or (lambda variant: subject.make(variant=variant))
    found = {"x": make(0)} | ({"y": make(1)} if "y" in _compiled(program)[1] else {})
    return found | plain_operands(subject, found["x"], program)


def supported_results(
    subject: Subject, programs: tuple[str, ...]
) -> Iterator[tuple[str, Any, Any, Any]]:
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


def difference(subject: Subject, got: Any, expected: Any, **limits: float) -> str | None:
    """How a result of the subject differs from that of the plain twins."""
    if type(expected).__module__ == "torch.return_types":
        for field in type(expected).__match_args__:
            if not hasattr(got, field):
                return f"{NAMELESS}{field}, got a {type(got).__name__}"
    values, wanted = subject.read_all(got), subject.read_all(expected)
    for tensor, value in zip(dispatch.tree_leaves(got), dispatch.tree_leaves(values), strict=True):
        if isinstance(tensor, Tensor) and not tensor.is_nested:
            reported, held = (f"{t.dtype} {tuple(t.shape)}" for t in (tensor, value))
            if reported != held:
                return f"it reports {reported} but holds {held}"
    if not (problem := mismatch(values, wanted, **limits)):
        return None
    allowed = tolerance(subject, wanted)
    if allowed and not all(t.isfinite().all() for t in dispatch.tensors_in(wanted)):
        return None  # a lossy format need not hold infinity or NaN
    limits = {name: limits.get(name, 0) + allowed.get(name, 0) for name in ("rtol", "atol")}
    return mismatch(values, wanted, **limits) if allowed else problem


def write_was_lost(subject: Subject, before: Tensor, after: Tensor, expected: Tensor) -> bool:
    """However lossy a class is, a write well above its resolution must change something."""
    if (
        not identical(after, before)
        or not mismatch(before, expected)
        or before.shape != expected.shape
    ):
        return False
    return not relative_error(before, expected) <= 2 * subject.rounding_error(before.dtype)


@dataclass(frozen=True)
class Twins:
    """Programs, and the situation to try them in.

    Attributes:
        make: builds the instances; by default, the subject's usual ones.
        backward: backpropagate from the result, and compare the gradients too.
        context: entered around each run.
        cause: joins the violations of several checks into one finding.
    """

    subject: Subject
    make: Make | None = None
    backward: bool = False
    context: Callable[[], Any] = contextlib.nullcontext
    cause: str | None = None

    def expect(self, programs: str | Iterable[str]) -> None:
        """Every program that the class accepts agrees with plain tensors, and it accepts one."""
        self.subject.require_dense_twin()
        if self.backward and self.subject.autograd == "none":
            raise Skip("it takes no part in autograd")
        endings = [self.attempt(p) for p in ([programs] if isinstance(programs, str) else programs)]
        if None not in endings:
            errors = [ending for ending in endings if isinstance(ending, Raised)]
            raise (
                errors[0]
                if errors
                else Skip("a plain tensor of its shape and dtype refuses this too")
            )

    def attempt(self, program: str) -> Signal | None:
        """None if the program agreed, or why it did not run. Raises if it disagreed."""
        subject = self.subject
        ours = operands(subject, program, self.make)
        plain = {name: twin_of(subject, tensor) for name, tensor in ours.items()}
        before = {name: tensor.clone() for name, tensor in plain.items()}
        try:
            expected = self._run(program, plain)
        except (NameError, SyntaxError) as error:
            raise LabBug(f"{program}: {error}") from error
        except Exception:
            return Skip()
        if self.backward and all(tensor.grad is None for tensor in plain.values()):
            return Skip()
        try:
            got = self._run(program, ours)
            problems = self._compare(program, ours, plain, before, got, expected)
        except Signal:
            raise
        except Exception as error:
            raised = Raised.of(error)
            return Raised(f"{raised.message} (in {program})", raised.stack)
        for what, problem, cause in problems:
            raise Violation(f"{what}: {problem}", cause or self.cause)
        return None

    def _run(self, program: str, variables: dict[str, Any]) -> Any:
        if self.backward:
            for name, tensor in variables.items():
                if self.subject.trains or name not in "xy":
                    tensor.requires_grad_()
        seed_torch(self.subject.recipe.seed % 2**63)
        with self.context():
            result = run(program, variables)
        if self.backward and result is not None:
            roots = [t.sum() for t in dispatch.tensors_in(result) if t.requires_grad]
            if roots:  # a cut graph then shows as a missing gradient
                torch.autograd.backward([r.abs() if r.is_complex() else r for r in roots])
        return result

    def _compare(
        self,
        program: str,
        ours: dict[str, Any],
        plain: dict[str, Tensor],
        before: dict[str, Tensor],
        got: Any,
        expected: Any,
    ) -> list[tuple[str, str, str | None]]:
        subject, problems = self.subject, []
        # Sums cancel, so their rounding goes with the size of the terms.
        floats = [
            t for t in (*before.values(), *dispatch.tensors_in(expected)) if t.is_floating_point()
        ]
        atol = max(
            (
                torch.finfo(t.dtype).eps * 4 * magnitude(t.detach().to_dense())
                for t in floats
                if not t.is_meta
            ),
            default=0.0,
        )
        for name, tensor in ours.items():
            try:
                value, twin = subject.read(tensor), plain[name].detach()
            except Exception as error:
                message = f"after `{program}`, {name} can no longer be read: {summarize(error)}"
                raise Violation(message, self.cause) from None
            if identical(value, twin) and tensor.shape == twin.shape:
                continue
            if write_was_lost(subject, before[name], value, twin):
                cause = LOST_WRITE if not takes_writes(subject) else None
                problems.append((f"{name} after `{program}`", "the write was silently lost", cause))
            elif problem := difference(subject, tensor, plain[name], atol=atol):
                problems.append((f"{name} after `{program}`", problem, None))
        if problem := difference(subject, got, expected, atol=atol):
            problems.append((f"`{program}`", problem, None))
        if self.backward:
            for name, tensor in ours.items():
                if problem := self._gradient_problem(tensor.grad, plain[name].grad):
                    cause = "the graph is cut" if tensor.grad is None else None
                    problems.append((f"{name}.grad of `{program}`", problem, cause))
        return problems

    def _gradient_problem(self, got: Tensor | None, expected: Tensor | None) -> str | None:
        if got is None or expected is None:
            only = expected if got is None else got
            if only is None or not self.subject.read(only).any():
                return None  # no gradient and a zero one train alike
            return (
                "expected a gradient, got None" if got is None else "expected None, got a gradient"
            )
        atol = torch.finfo(expected.dtype).eps * 16 * magnitude(expected.detach().to_dense())
        return difference(self.subject, got, expected, atol=atol)


@functools.lru_cache(maxsize=16)
def takes_writes(subject: Subject) -> bool:
    """False if even ``mul_`` is silently ignored, which then explains every other lost write."""
    instance = subject.make()
    before = subject.read(instance)
    with contextlib.suppress(Exception):
        instance.mul_(2)
        return not identical(subject.read(instance), before)
    return True


def of_dtype(subject: Subject, dtype: torch.dtype) -> Make:
    if dtype is subject.dtype:
        return lambda variant: subject.make(variant=variant)
    recipe = subject.recipe._replace(dtype=dtype)

    def make(variant: int) -> Any:
        instance = subject.wrap(recipe._replace(seed=recipe.seed + variant).dense())
        if instance.dtype is not dtype:
            raise Skip(f"its factory turns {dtype} into {instance.dtype}")
        return instance

    return make
