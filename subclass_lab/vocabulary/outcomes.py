"""How a cell or a fuzzed program ended, before anyone is blamed. Plain data, with no torch."""

from typing import Literal, NamedTuple, get_args

from subclass_lab.vocabulary.causes import BASIC_FACTS, Aspect, Cause, Fault
from subclass_lab.vocabulary.driven import DrivenCall
from subclass_lab.vocabulary.profiles import Arcs

STOPS = ("crash", "timeout")
# Its name in a stack is all that a crash leaves to tell the plain call from the class's.
RUNS_THE_TWINS = "on_twins"


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # innermost first


class Symptom(NamedTuple):
    """What a problem is, with all that is particular to the class left out.

    Attributes:
        place: for a wrong result, the lines of the check and the program under way; for an
            exception, the function of torch or Python that raised it.
        exception, gist: its type, and its text without names and numbers.
    """

    place: tuple[object, ...] = ()
    aspect: Aspect | None = None
    exception: str = ""
    gist: str = ""


Evidence = Literal["compared", "refused", "inconclusive", "not applicable"]
EVIDENCE: tuple[Evidence, ...] = get_args(Evidence)  # the strongest first


class Line(NamedTuple):
    """What came of one thing that a cell tried. ``cause`` is that of an inconclusive one."""

    code: str
    evidence: Evidence
    reason: str = ""
    cause: Cause | None = None


class Outcome(NamedTuple):
    """One problem, with the cell's later ones in ``others``; or else how the cell ended.

    Attributes:
        cause: the one that the check states, until the diagnosis has found one. A skip has one
            unless the cell does not apply.
        manner: of an exception. "declined" is one whose type means not implemented, "stated" is
            any other that the class raises itself, "accident" one that its code ran into,
            "forbidden" one that the check rules out, and "unclaimed" one that the check ran into.
        number: its position among the cell's problems.
        refused: the operators that the class refused on the way.
        aspect: of a wrong result, what differs.
        gist: of an exception, its type and text, the same for every class.
        lacks: the attribute of new instances that the exception found missing.
        mixes_devices: whether it is torch's complaint about tensors on two devices.
        step: in a fuzzed program, the number of steps up to the failure.
        lines: the record of the whole cell.
        call: the call behind the problem, where the check had to search for it.
        arcs: the ways from line to line that the class's own code took.
    """

    ending: Literal["pass", "skip", "wrong", "raised", "refused", "crash", "timeout", "error"]
    message: str = ""
    cause: Cause | None = None
    path: str | None = None
    stack: Stack = ()
    operator: str | None = None
    manner: Literal["declined", "stated", "accident", "forbidden", "unclaimed"] | None = None
    symptom: Symptom = Symptom()
    number: int = 0
    others: tuple["Outcome", ...] = ()
    refused: tuple[str, ...] = ()
    aspect: Aspect | None = None
    gist: str = ""
    lacks: str | None = None
    mixes_devices: bool = False
    step: int | None = None
    lines: tuple[Line, ...] = ()
    call: DrivenCall | None = None
    arcs: Arcs = frozenset()

    @property
    def failed(self) -> bool:
        return self.ending in ("wrong", "raised", "crash", "timeout")

    @property
    def has_stopped(self) -> bool:
        """Whether it took its process along."""
        return self.ending in STOPS

    @property
    def problems(self) -> tuple["Outcome", ...]:
        return (self, *self.others) if self.failed else ()

    def is_like(self, other: "Outcome") -> bool:
        """Whether two problems, of two classes, are of one kind and in one aspect."""
        ours, theirs = self.symptom, other.symptom
        if (self.ending, self.step) != (other.ending, other.step):
            return False
        if not ours.exception:
            return ours == theirs
        is_same_place = bool(ours.place) and ours.place == theirs.place
        return ours.exception == theirs.exception and (is_same_place or ours.gist == theirs.gist)


class FaultyCall(NamedTuple):
    """The first call in a cell that parts from its dense twin.

    Attributes:
        family: ``add`` for ``aten.add_.Tensor`` and for ``torch.Tensor.add``.
        fault: the mistake, where the kind of difference alone tells it.
        line: the class's own line that is likeliest to be at fault.
        served_by: a function of its own, a branch of the dispatcher, or what all operators share.
    """

    operator: str
    family: str
    symptom: str
    fault: Fault | None
    is_write: bool
    is_a_lookup_by_key: bool
    line: Frame | None
    served_by: Literal["handler", "branch", "wrong fallback"]


def inconclusive(reason: str, why: Fault = Fault.INCONCLUSIVE) -> Outcome:
    """For a cell that applies to its subject and has no verdict. Its workflows are untried."""
    return Outcome("skip", reason, Cause(why))


def not_run(reason: str) -> Outcome:
    return inconclusive(reason, Fault.NOT_RUN)


def repeating(fault: Fault) -> Outcome:
    """For a cell that would only show a broken basic fact again."""
    return inconclusive(f"{fault.value}; see {BASIC_FACTS[fault]}", fault)
