"""The code that the class's author wrote: each handler, in each configuration."""

import contextlib
from typing import Any

import torch

from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.location import first_line_of, function_of
from subclass_lab.cell.paths import for_coverage
from subclass_lab.cell.signals import (
    Inconclusive,
    Raised,
    Skip,
    Violation,
    gathered,
    pass_over,
    record,
    settle,
)
from subclass_lab.cell.thrown import Thrown, summarize
from subclass_lab.driving import custom_operators, judging, witnesses
from subclass_lab.driving.attempts import attempt
from subclass_lab.driving.pool import ground_of, is_a_product, of_the_factory, why_not_driven
from subclass_lab.subject.handlers import Handler, handlers_of
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_dense_twin, trait
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.checks import Param, check
from subclass_lab.vocabulary.driven import DrivenCall
from subclass_lab.vocabulary.outcomes import Frame
from subclass_lab.vocabulary.words import first_of

_PATIENCE = 30  # seconds, for the first cell, which fills the pool


@trait
def _handlers(subject: Subject) -> dict[str, Handler]:
    return handlers_of(subject.cls)


def _require_calls(subject: Subject) -> None:
    if not _handlers(subject):
        raise Skip("it names no operator or function, and overrides no method of Tensor")
    if subject.info.ranks:
        raise Skip("it has ranks of its own, which would each be steered to other calls")
    require_dense_twin(subject)


@check(params=(Param("handler", {}, of_subject=_handlers),), level="optional", patience=_PATIENCE)
def agrees_with_plain(
    subject: Subject, handler: str = "", calls: tuple[DrivenCall, ...] = (), **options: Any
) -> None:
    """Each call that a handler of the class takes gives what it gives on plain tensors.

    Why: a handler is written for the calls that its author had in mind. The others, such as a
    negative dimension or a weight that was transposed, run through it all the same.
    Fix: handle the arguments in this call, or raise NotImplementedError for them.
    """
    for call in calls or _search(subject, handler, **options):
        _expect_right(subject, _handlers(subject).get(handler, Handler(handler)), call)


def _search(
    subject: Subject, name: str, turn: int = 0, feeds_back: bool = True
) -> list[DrivenCall]:
    if name and name not in _handlers(subject):
        raise Skip(f"it has no such handler, but {first_of(list(_handlers(subject)), 8) or 'none'}")
    with for_coverage():  # every call makes and reads an instance, and that is not traced
        for configured in subject.configurations:
            configured.read_all(configured.make() if subject.has_values else ())
    _require_calls(subject)
    if reason := why_not_driven(subject, name):
        raise Skip(reason)
    ground = ground_of(subject) if feeds_back else of_the_factory(subject)
    hunt = witnesses.Hunt(
        subject, _handlers(subject)[name], ground, f"{subject.recipe.seed} {turn}"
    )
    found = hunt.witnesses()
    stops = hunt.stops
    if found or hunt.compared:  # a few calls that tell nothing take nothing from the rest
        stops = {
            code: Skip(str(s)) if isinstance(s, Inconclusive) else s for code, s in stops.items()
        }
        for number in range(hunt.compared):
            record(f"call {number}", None)
        for code, stop in stops.items():
            record(code, stop)
        return found
    if not stops:
        raise Inconclusive(
            f"no call could be made for it: {hunt.misfit or 'none fits an instance'}"
        )
    settle(stops.items())
    return []


def _begin(call: DrivenCall) -> None:
    if ledger := current_ledger():
        ledger.call = call


def _expect_right(subject: Subject, handler: Handler, call: DrivenCall) -> None:
    _begin(call)
    with contextlib.suppress(Skip):  # a control may not take it
        tried = attempt(subject, call, traces=False)
        what = judging.described(subject, call)
        if isinstance(tried.stop, Exception):
            pass_over(Raised.of(tried.stop).thrown, what, tried.stop)
        elif mistake := judging.mistake_in(subject, tried, is_a_product(handler.name)):
            problem, operand, cause, _ = mistake
            branches = (Frame(file, lines.start, "") for file, lines in handler.branches[:1])
            line = first_line_of(handler.function) or tuple(branches)
            where = Cause(Fault.WRONG_HANDLER, where=function_of(line[0])) if line else None
            cause = cause or where or Cause(Fault.WRONG_OPERATOR, handler.name)
            message = f"{f'{operand} after ' if operand else ''}{what}: {problem}"
            with gathered():
                raise Violation(message, cause, problem.path, problem, line)


@check(level="optional", has_control=False)
def factory_takes_its_options(subject: Subject) -> None:
    """The factory builds an instance of each combination of ``options``, or refuses it.

    Why: a combination that it trips over is left out of every other check.
    Fix: mend that line, or raise ValueError for the combination.
    """
    if not (subject.configurations[1:] or subject.slips):
        raise Skip("its factory has no options")
    for recipe in subject.slips:
        try:
            recipe.build()
        except Exception as error:
            pass_over(Thrown.of(error), f"its factory, with {recipe.label.short}", error)
    record("the others", None)


@check(level="optional", patience=_PATIENCE + 60, has_control=False)
def custom_operators_pass_opcheck(subject: Subject, calls: tuple[DrivenCall, ...] = ()) -> None:
    """A custom operator passes ``torch.library.opcheck`` with what the class's handlers give it.

    Why: the compiler trusts its schema and its fake kernel, and is silently wrong if they are.
    Fix: mend the part of the operator's registration that opcheck names.
    """
    _require_calls(subject)
    found = calls or list(dict.fromkeys(custom_operators.calls_with_custom_operators(subject)))
    if not found:
        raise Skip("its handlers were not seen to call a custom operator")
    failed = set[object]()
    for call in found:
        latest = {one[0]: one for one in custom_operators.custom_calls_in(subject, call)}
        for func, args, kwargs in (one for func, one in latest.items() if func not in failed):
            if call.operator not in ("", str(func)):
                continue
            _begin(call._replace(operator=str(func), shows_in=(call.configuration,)))
            with gathered(f"{func} in {call.code}"):
                results = torch.library.opcheck(func, args, kwargs, raise_exception=False)
                for test, error in results.items():
                    if isinstance(error, Exception):
                        failed.add(func)
                        message = (
                            f"{func}, as `{call.code}` calls it, fails {test}: {summarize(error)}"
                        )
                        raise Violation(message, Cause(Fault.CUSTOM_OPERATOR, str(func)))
