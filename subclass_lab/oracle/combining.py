"""What a result says about itself when its operands disagree."""

from __future__ import annotations

from collections.abc import Iterable

from subclass_lab._causes import Fault
from subclass_lab._signals import Skip, expect, refusal
from subclass_lab.oracle.programs import run, supported
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import edit_labels


def expect_neither_is_taken_for_both(
    subject: Subject, programs: Iterable[str], kinds: tuple[type, ...]
) -> None:
    """A class that combines two labels gives one answer, whichever operand comes first.

    The numbers of a lossy class are settings of its format, which a result may take from either.
    """
    for program in supported(subject, programs):
        x, y = subject.make(), subject.make(variant=1)
        edited = edit_labels(subject, y, with_numbers=not subject.is_lossy)
        names = [name for name in edited if type(getattr(y, name)) in kinds]
        if not names:
            raise Skip("it has no such attribute to edit")
        first, second = ({name: getattr(t, name) for name in names} for t in (x, y))
        try:
            results = run(program, {"x": x, "y": y}), run(program, {"x": y, "y": x})
        except Exception as error:
            refusal(error, program)  # which is a right answer here, unless it is an accident
            continue
        for name in names:
            got = [getattr(result, name, None) for result in results]
            given = [first[name], second[name]]
            message = f"x.{name} is {given[0]!r:.40} and y.{name} is {given[1]!r:.40}"
            message += f", yet `{program}` just says {got[0]!r:.40}"
            expect(got != given and got != given[::-1], message, Fault.TAKES_ONE_FOR_BOTH)
