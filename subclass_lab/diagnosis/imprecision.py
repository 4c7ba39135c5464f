"""A class that rounds its activations is a little off in each product, and far off after many.

That is one trait of the class, and no wrong result. The cell is run again with each such product
put right: whatever is still wrong then has another cause.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.cell.ledger import writing_to
from subclass_lab.cell.signals import may_refuse
from subclass_lab.diagnosis.auditor import reference_for
from subclass_lab.oracle.calls import flaw_in, of_an_operator
from subclass_lab.oracle.programs import error_in, operands
from subclass_lab.oracle.tolerance import is_declared
from subclass_lab.oracle.twins import Repeat
from subclass_lab.oracle.values import mismatch
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import trait, why_no_dense_twin
from subclass_lab.vocabulary.causes import Aspect
from subclass_lab.vocabulary.outcomes import Outcome

_PRODUCTS = ("F.linear(p, x)", "x @ m", "p.t() @ x", "x * p")
_AMPLIFIED = "; it is right once each product is exact, so this is their rounding, amplified"


class _Corrector:
    """Puts the dense result in the place of a plain one that is merely imprecise."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self.has_corrected = subject, False
        self.is_as_declared = True  # each product was within the tolerance of its info

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            for level in dispatch.handler_levels(self._subject.cls):
                modes.enter_context(level(self._on_call))
            yield

    def _on_call(self, func: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        reference = None
        if any(isinstance(t, self._subject.cls) for t in dispatch.tensors_in((args, kwargs))):
            with may_refuse():
                reference = reference_for(self._subject, func, args, kwargs)
        result = run(args, kwargs)
        if reference and type(result) is Tensor and type(reference[1]) is Tensor:
            with may_refuse(), writing_to(None):
                if self._is_imprecise(func, (args, kwargs), result.detach(), *reference):
                    result.data.copy_(reference[1])
                    self.has_corrected = True
        return result

    def _is_imprecise(self, func: Any, call: Any, got: Tensor, given: Any, due: Tensor) -> bool:
        def perform(tensors: list[Tensor]) -> list[Tensor]:
            by_id = dict(zip(given, tensors, strict=True))
            args, kwargs = dispatch.map_tensors(lambda t: by_id[id(t)], call)
            return [func(*args, **kwargs)]

        if not mismatch(got, due):
            return False
        repeat = Repeat(lambda: [operand.ours for operand in given.values()], perform)
        flaw = flaw_in(self._subject, of_an_operator(func, given, got, due)._replace(repeat=repeat))
        self.is_as_declared &= flaw is None
        return flaw is None or flaw.is_mild


@trait
def _rounds_its_products(subject: Subject) -> bool:
    corrector = _Corrector(subject)
    with may_refuse():
        may_round = is_declared(subject) or subject.rounding_error(subject.dtype)
        for program in _PRODUCTS if may_round and not why_no_dense_twin(subject) else ():
            variables = operands(subject, program)
            with corrector.entered():
                error_in(program, variables)
    return corrector.has_corrected


def _is_numeric(problem: Outcome) -> bool:
    is_of_values = problem.aspect in (Aspect.ELEMENTS, Aspect.NON_FINITE, Aspect.PRECISION)
    return problem.ending == "wrong" and is_of_values and not problem.path


def without_amplified_rounding(
    subject: Subject, outcome: Outcome, run_again: Callable[[Any], Outcome]
) -> Outcome:
    """Such a problem becomes one of precision. Within a declared tolerance, it is none."""
    if not (any(map(_is_numeric, outcome.problems)) and _rounds_its_products(subject)):
        return outcome
    corrector = _Corrector(subject)
    again = run_again([corrector.entered()])
    is_whole = again.ending != "skip" and set(again.refused) <= set(outcome.refused)
    is_whole &= all(any(map(one.is_like, outcome.problems)) for one in again.problems)
    if not (corrector.has_corrected and is_whole):
        return outcome
    left = []
    for problem in outcome.problems:
        if not _is_numeric(problem) or any(map(problem.is_like, again.problems)):
            left.append(problem)
        elif not (is_declared(subject) and corrector.is_as_declared):
            message = problem.message + ("" if problem.aspect is Aspect.PRECISION else _AMPLIFIED)
            left.append(problem._replace(aspect=Aspect.PRECISION, message=message))
    if not left:
        return again
    return left[0]._replace(others=tuple(left[1:]), refused=outcome.refused, lines=outcome.lines)
