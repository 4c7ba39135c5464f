"""Where a class refuses the operators that it has no handler for."""

from subclass_lab._torch import schemas
from subclass_lab.cell.signals import may_refuse
from subclass_lab.cell.thrown import Thrown
from subclass_lab.subject.handlers import handlers_of
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import trait
from subclass_lab.vocabulary.outcomes import Stack

# No class has a handler for these.
_OBSCURE = ("atan", "signbit", "nansum")


def is_refused_whatever_the_call(subject: Subject, thrown: Thrown, family: str) -> bool:
    """Whether it turned this operator away as it does any other, and handles none of its kin."""
    is_unknown = thrown.operator and thrown.operator.split(".")[1:2] == [family]
    is_general = thrown.is_declined and _place(thrown) == _place_of_refusals(subject)
    return bool(is_unknown and is_general) and family not in _families(subject)


def _place(thrown: Thrown) -> Stack:
    """Empty if torch raised, after the class had returned NotImplemented."""
    return thrown.stack[:1] if thrown.is_stated or thrown.exception == "KeyError" else ()


@trait
def _place_of_refusals(subject: Subject) -> Stack | None:
    places: set[Stack | None] = set()
    with may_refuse():
        for name in _OBSCURE:
            instance = subject.make()
            try:
                getattr(instance, name)()
                places.add(None)
            except Exception as error:
                places.add(_place(Thrown.of(error)))
    return places.pop() if len(places) == 1 else None


@trait
def _families(subject: Subject) -> set[str]:
    every = (one for name in handlers_of(subject.cls) for one in schemas.signatures_of(name))
    return {signature.family.removeprefix("foreach_") for signature in every}
