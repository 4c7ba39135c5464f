"""Operands whose metadata differs."""

from subclass_lab.cell.signals import expect, pass_over
from subclass_lab.oracle.combining import expect_neither_is_taken_for_both
from subclass_lab.oracle.programs import error_in, lines, supported
from subclass_lab.oracle.state import unchanged
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import edit_labels
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.checks import check

_COMBINING = lines("""
    torch.stack([x, y])
    torch.cat([x, y])
    x + y
""")
_WRITING = lines("""
    x.add_(y)
    x.mul_(y)
    x[:1] = y[:1]
    x.lerp_(y, 0.5)
""")


@check(level="advisory")
def differing_labels_are_not_merged(subject: Subject) -> None:
    """When two operands have different metadata, the result does not just take the first one's.

    Why: metres that are added to seconds, or stacked with them, then all pass for metres.
    Fix: raise if the operands disagree, or combine their metadata, or drop it. If the first
    operand is meant to win, accept this finding in a baseline.
    """
    expect_neither_is_taken_for_both(subject, _COMBINING, (str, dict, int, float))


@check(level="optional")
def differing_labels_are_not_overwritten(subject: Subject) -> None:
    """An in-place operation with an operand of other metadata leaves each tensor its own.

    Why: a sample that takes on the label of the noise that was added to it is wrong from then on.
    Fix: set no attribute on a tensor that was passed in. Raise if the two must agree.
    """
    for program in supported(subject, _WRITING):
        x, y = subject.make(), subject.make(variant=1)
        names = edit_labels(subject, y, with_numbers=not subject.is_lossy)
        with unchanged(subject, y, f"y, in `{program}`,"):
            if error := error_in(program, {"x": x, "y": y}):
                pass_over(error, program)
        for name in names:
            message = f"after `{program}`, x.{name} is that of y"
            cause = Cause(Fault.CHANGES_INPUT, where=f".{name}")
            expect(getattr(x, name, None) != getattr(y, name, None), message, cause)
