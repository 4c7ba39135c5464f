"""What a result says about itself when its operands disagree."""

from collections.abc import Iterable

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import expect, refusal
from subclass_lab.oracle.programs import run, supported
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import other_labels
from subclass_lab.vocabulary.causes import Fault


def expect_neither_is_taken_for_both(
    subject: Subject, programs: Iterable[str], kinds: tuple[type, ...]
) -> None:
    """A class that combines two labels gives one answer, whichever operand comes first."""
    for program in supported(subject, programs):
        for name, other in other_labels(subject, kinds).items():
            _expect_one_answer(subject, program, name, other)


def _expect_one_answer(subject: Subject, program: str, name: str, other: object) -> None:
    x, y = subject.make(), subject.make(variant=1)
    usual = getattr(x, name)
    setattr(y, name, other)
    try:
        first = getattr(run(program, {"x": x, "y": y}), name, None)
        second = getattr(run(program, {"x": y, "y": x}), name, None)
    except Exception as error:
        refusal(error, program)  # which is a right answer here, unless it is an accident
        return
    message = _message(program, name, usual, other)
    for taken in ((usual, other), (other, usual)):
        expect((first, second) != taken, message, Fault.TAKES_ONE_FOR_BOTH)


@InScripts.LEFT_OUT
def _message(program: str, name: str, usual: object, other: object) -> str:
    if isinstance(other, dict):  # whose first 40 characters would be those of the usual one
        given = f"y.{name} has an entry that x.{name} lacks"
    else:
        given = f"x.{name} is {usual!r:.40} and y.{name} is {other!r:.40}"
    return f"{given}, yet `{program}` has just one of them"
