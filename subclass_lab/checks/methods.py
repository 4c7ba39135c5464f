"""The methods that a class adds, which no plain tensor has; and what must hold of its results."""

import itertools
from collections.abc import Iterator

from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.location import first_line_of
from subclass_lab.cell.paths import for_coverage
from subclass_lab.cell.signals import (
    Inconclusive,
    Raised,
    Skip,
    Violation,
    gathered,
    pass_over,
    record,
)
from subclass_lab.cell.thrown import Thrown
from subclass_lab.driving import laws
from subclass_lab.driving.judging import described
from subclass_lab.driving.own_calls import OwnCalls
from subclass_lab.driving.pool import ground_of, of_the_factory
from subclass_lab.oracle import own_results
from subclass_lab.oracle.programs import lines, supported_results
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.own_methods import OwnMethod, own_methods, why_never_called
from subclass_lab.subject.traits import could_be_new
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.checks import Param, check
from subclass_lab.vocabulary.driven import DrivenCall, Law
from subclass_lab.vocabulary.words import first_of

_PATIENCE = 30  # seconds, for the first cell, which fills the pool
_HELD_TO_THE_LAWS, _MOST_PROBLEMS, _MOST_CONFIGURATIONS = 5, 4, 4


@check(
    params=(Param("method", {}, of_subject=own_methods),),
    level="optional",
    patience=_PATIENCE,
    has_control=False,
)
def behaves_alike(
    subject: Subject, method: str = "", calls: tuple[DrivenCall, ...] = (), feeds_back: bool = True
) -> None:
    """A method of its own gives the same on copies, in each mode and row by row, and sees writes.

    It leaves its operands alone, keeps their metadata, passes gradients and runs into no accident.

    Why: no plain tensor has such a method, so no other check calls it.
    Fix: mend what the message names, or raise for such a call. A name in the info's ``ignore`` is
    never called.
    """
    known = own_methods(subject)
    if method not in known:
        has = f"no such method, but {first_of(list(known), 8)}" if known else "no method of its own"
        raise Skip(f"it has {has}")
    if reason := why_never_called(subject, method, known[method].function):
        raise Skip(reason)
    if subject.info.ranks or not subject.has_values:
        raise Skip("it holds no values, or has ranks of its own")
    signs = set[object]()
    for call in calls or _with_their_laws(subject, known[method], feeds_back):
        assert call.law
        if len(signs) < _MOST_PROBLEMS and call.law.claim not in signs:
            signs |= (
                {call.law.claim} if _is_broken(subject, known[method], call, call.law) else set()
            )


def _with_their_laws(subject: Subject, method: OwnMethod, feeds_back: bool) -> Iterator[DrivenCall]:
    ground, found = (
        (ground_of if feeds_back else of_the_factory)(subject),
        OwnCalls(subject, method),
    )
    numbers = [0, *ground.covering][:_MOST_CONFIGURATIONS]
    forms = [
        form
        for form in ground.forms
        if form.is_a_state or not form.member.steps or could_be_new(subject, form.shape)
    ]
    for number, form in itertools.product(numbers, forms):
        # A method for a batch of points need not take a single one.
        has_the_rank = form.is_a_state or len(form.shape) == len(subject.shape)
        found.try_on(form, number, has_the_rank and not form.member.dtype)
    working = [call for call, _ in found.working.values()]
    surprises = list(found.surprises())
    if not (working or surprises):
        if found.error is None:
            raise Skip("the lab cannot supply its arguments; a `use` could")
        raise Skip(f"no arguments fit; a `use` could ({Thrown.of(found.error[1]).summary[:80]})")
    yield from (call._replace(law=laws.RUNS) for call in [*working, *surprises])
    if not working:
        raise Raised.of(found.error[1], found.error[0].code) if found.error else Inconclusive("")
    for call in working[:_HELD_TO_THE_LAWS]:
        applying: list[Law] = []
        try:
            applying += laws.laws_for(subject, call)
        except (Exception, Raised, Skip) as error:
            record(f"{call.code}: its further rules", Skip(f"a further call: {error!s:.80}"))
        yield from (call._replace(law=law) for law in applying)


def _is_broken(subject: Subject, method: OwnMethod, call: DrivenCall, law: Law) -> bool:
    ledger = current_ledger()
    assert ledger
    ledger.call, before = call._replace(shows_in=(call.configuration,)), len(ledger.problems)
    what, line = described(subject, call), f"{call.code} {law.claim}".strip()
    try:
        with for_coverage("gradient" in law.claim):
            laws.obey(subject, call, law)
        record(line, None)
    except Skip as reason:
        record(line, Skip(str(reason)))
    except Exception as error:
        thrown = Thrown.of(error)
        is_the_laws = thrown.stack[0].file in (laws.__file__, own_results.__file__)
        is_the_laws = is_the_laws and isinstance(error, AssertionError)
        is_refused = law.may_refuse and (thrown.is_stated or thrown.is_declined)
        if law is laws.RUNS or not law.claim or (is_refused and not is_the_laws):
            pass_over(thrown, what, error)
        else:
            seen = str(error) if is_the_laws else f"it raises {thrown}"
            cause = law.cause or Cause(Fault.OWN_CALL, method.name)
            with gathered():
                raised, stack = None if is_the_laws else thrown, first_line_of(method.function)
                raise Violation(
                    f"{what}, {law.claim}: {seen}", cause, None, raised, stack
                ) from None
    return len(ledger.problems) > before


_EVERY_KIND = lines("""
    x.clone() | x.detach() | x.to(x.device, copy=True) | x.t()
    x.flip(0) | x.flip(-1) | x.roll(1, -1) | x.chunk(2, -1) | x.unbind()
    x[1:] | x[..., 1:] | x[..., ::2] | x[..., :0] | x[..., [1, 0]] | x[0]
    torch.cat([x, y]) | torch.cat([x, y], -1) | torch.cat([y, x], -1) | torch.stack([x, y])
    x + 1 | x + y | x * 2 | x - x | x.add_(1) | x.add_(y) | x.mul_(2) | x.copy_(y) | x.zero_()
    x.copy_(x.flip(-1)) | copy.deepcopy(x) | pickle.loads(pickle.dumps(x))
""")


@check(level="optional", has_control=False)
def results_meet_the_invariant(subject: Subject) -> None:
    """Every instance meets the info's ``invariant``, or else passes the class's ``validate``.

    Why: a flag or a size that outlives the values it describes misleads whatever trusts it.
    Fix: work such metadata out again in every operation and write, or drop it.
    """
    if subject.invariant is None:
        raise Skip("it has no `validate`, and its info no `invariant`")
    programs = tuple(one for line in _EVERY_KIND for one in line.split(" | "))
    for _, variables, _, result in supported_results(subject, programs):
        subject.read_all([result, variables["x"]])
