"""Run a line of torch code on instances and on their plain twins, and compare all that it leaves.

A program is Python source; its last statement, if an expression, is its result. It may use

    x, y   instances                  p   a plain tensor of their shape
    m      a plain matrix for x @ m   v   a plain vector of the length of a row

and ``torch``, ``F``, ``nn``, ``np``, ``copy``, ``pickle`` and ``holder``.
 As text, a program is also its own bug report.
"""

import ast
import contextlib
import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.signals import (
    Attempt,
    Inconclusive,
    LabBug,
    NotRun,
    Raised,
    Refused,
    Signal,
    Skip,
    expect_none,
    may_refuse,
    no_dense_result,
    pass_over,
    record,
    settle,
)
from subclass_lab.cell.thrown import Thrown, after_its_twin
from subclass_lab.oracle.calls import flaw_in
from subclass_lab.oracle.growth import outgrows_memory
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import Comparable, Operand, Repeat, cause_of, twin_of
from subclass_lab.subject.forms import Make, maker
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_dense_twin, why_no_dense_twin
from subclass_lab.subject.writes import holder
from subclass_lab.vocabulary.causes import Fault

PROGRAM_GLOBALS = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "holder": holder}
PROGRAM_GLOBALS |= {"np": np, "copy": copy, "pickle": pickle}
_OTHER_VALUES = (10, 20)  # added to the variant of each instance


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
    if ledger := current_ledger():
        ledger.program = program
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
        name: _beside(like, subject.plain(shapes[name], 0, like.dtype))
        for name in shapes
        if name in used
    }


def _beside(like: Tensor, plain: Tensor) -> Tensor:
    return plain if like.device.type in (plain.device.type, "meta") else plain.to(like.device)


def operands(subject: Subject, program: str, make: Make | None = None) -> dict[str, Any]:
    """The variables of a program, for a run on instances."""
    make = make or maker(subject)
    found = {"x": make(0)} | ({"y": make(1)} if "y" in _compiled(program)[1] else {})
    return found | plain_operands(subject, found["x"], program)


def supported(subject: Subject, programs: Iterable[str]) -> Iterator[str]:
    """The programs that the class can run. It is a refusal if there is none."""
    attempts: list[Attempt] = []
    for program in programs:
        ending = ending_of(subject, program)
        attempts.append((program, ending))
        if not ending:
            yield program
    settle(attempts)


def ending_of(subject: Subject, program: str) -> Signal | None:
    """None if the class runs the program. Otherwise its refusal, unless plain tensors raise too."""
    error = error_in(program, operands(subject, program))
    return _refusal(subject, program, error) if error else None


@InScripts.LEFT_OUT
def _refusal(subject: Subject, program: str, error: Thrown, make: Make | None = None) -> Signal:
    if not _runs_on_plain(subject, program, make):
        return Skip(f"a plain tensor refuses this too ({error.summary[:80]})")
    error = dataclasses.replace(error, twin_runs=not why_no_dense_twin(subject))
    pass_over(error, program)
    return Refused(error, program)


@InScripts.LEFT_OUT
def _runs_on_plain(subject: Subject, program: str, make: Make | None = None) -> bool:
    with may_refuse():
        variables = operands(subject, program, make)
        run(program, {name: twin_of(subject, tensor) for name, tensor in variables.items()})
        return True
    return False


def error_in(program: str, variables: dict[str, Any]) -> Thrown | None:
    try:
        run(program, variables)
    except Exception as error:
        return Thrown.of(error)
    return None


def supported_results(
    subject: Subject, programs: tuple[str, ...], make: Make | None = None
) -> Iterator[tuple[str, Any, Any, Any]]:
    """For each program that the class supports: it, its variables, the state of x, a result."""
    is_any = False
    for program in programs:
        variables = operands(subject, program, make)
        state = subject.snapshot(variables["x"])
        try:
            result = run(program, variables)
        except Exception as error:
            record(program, _refusal(subject, program, Thrown.of(error), make))
            continue
        is_any = True
        record(program, None)
        yield program, variables, state, result[0] if isinstance(result, tuple | list) else result
    if not is_any:
        raise Skip("it supports none of the operations")


@InScripts.LEFT_OUT
def _is_too_large(subject: Subject, program: str, plain: dict[str, Tensor]) -> bool:
    return outgrows_memory(subject, functools.partial(run, program), plain)


def _shifted(make: Make, shift: int) -> Make:
    return lambda variant: make(variant + shift)


@dataclasses.dataclass(frozen=True)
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
    cause: Fault | None = None

    def expect(self, programs: str | Iterable[str]) -> None:
        """Every program that the class accepts agrees with plain tensors, and it accepts one."""
        require_dense_twin(self.subject)
        if self.backward and self.subject.autograd == "none":
            raise Skip("it takes no part in autograd")
        given = lines(programs) if isinstance(programs, str) else programs
        attempts = [(program, self._attempts(program)) for program in given]
        if not attempts:
            raise LabBug("Twins.expect needs at least one line of code")
        settle(attempts)

    def _attempts(self, program: str) -> Signal | None:
        """Where the usual values cannot tell, others may."""
        make = self.make or maker(self.subject)
        ending = self._attempt(program, make)
        for shift in _OTHER_VALUES:
            if type(ending) is Inconclusive:
                ending = self._attempt(program, _shifted(make, shift))
        return ending

    def _attempt(self, program: str, make: Make) -> Signal | None:
        """None if the program was compared, or why it was not."""
        subject = self.subject
        ours = operands(subject, program, make)
        plain = {name: twin_of(subject, tensor) for name, tensor in ours.items()}
        after = {name: Operand(ours[name], plain[name], plain[name].clone()) for name in ours}
        if _is_too_large(subject, program, plain):
            return NotRun("at this size, its result would not fit in memory")
        try:
            expected = self._run(program, plain)
        except (NameError, SyntaxError) as error:
            raise LabBug(f"{program}: {error}") from error
        except Exception as error:
            return no_dense_result(error)
        if self.backward and all(tensor.grad is None for tensor in plain.values()):
            return Skip("a plain tensor gets no gradient here")
        try:
            with after_its_twin():
                got = self._run(program, ours)
            flaw = flaw_in(subject, self._comparable(program, make, after, got, expected))
        except Skip as reason:
            return reason
        except Exception as error:
            raised = Raised.of(error, program)
            pass_over(raised.thrown, program, error)
            return raised
        if flaw:
            problem, name, is_gradient = flaw
            part = f"{name}.grad of " if is_gradient else f"{name} after " if name else ""
            expect_none(problem, f"{part}`{program}`", cause_of(subject, problem) or self.cause)
        has_instance = not _compiled(program)[1].isdisjoint("xy")
        return None if has_instance else Skip("no line involves an instance, x or y")

    @InScripts.LEFT_OUT
    def _comparable(
        self, program: str, make: Make, after: dict[str, Operand], got: Any, due: Any
    ) -> Comparable:
        repeat = Repeat(
            lambda: list(operands(self.subject, program, make).values()),
            lambda tensors: self._run(program, dict(zip(after, tensors, strict=True))),
        )
        terms = [operand.before for operand in after.values()] + dispatch.tensors_in(due)
        trained = list(after) if self.backward else []
        return Comparable(after, got, due, Computation(terms), trained, repeat=repeat)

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
