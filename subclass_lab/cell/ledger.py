"""What a cell gathers on its way, so that its first problem hides no later one."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from subclass_lab.vocabulary.driven import DrivenCall
from subclass_lab.vocabulary.outcomes import EVIDENCE, Line, Outcome

_MOST_PROBLEMS = 200


@dataclass
class Ledger:
    """It keeps outcomes and not exceptions, whose frames would keep tensors alive.

    Attributes:
        describe: turns an exception, and the program under way, into an outcome.
        stop_at: the number of the problem that ends the check, for a script or a debugger.
        lines: the record. A line that is tried on several inputs keeps its strongest evidence.
        program: the line of torch code under way, and ``call`` its operands if they were made up.
        has_compared: whether the check has looked at an instance's values.
        asks_the_invariant: the check does so by itself, so reading an instance need not.
        others_raise_too: for a subject with ranks, whether they all meet the exception at hand.
        read_apart: the first value that they read differently: rank 0's, the others', the program.
    """

    describe: Callable[[BaseException, str], Outcome]
    stop_at: int | None = None
    problems: list[Outcome] = field(default_factory=list)
    refused: set[str] = field(default_factory=set)
    program: str = ""
    call: DrivenCall | None = None
    has_compared: bool = False
    asks_the_invariant: bool = False
    on_problem: Callable[[], object] = bool
    others_raise_too: Callable[[], bool] | None = None
    lines: dict[str, Line] = field(default_factory=dict)
    read_apart: tuple[Any, list[Any], str] | None = None

    def outcome_of(self, error: BaseException) -> Outcome:
        outcome = self.describe(error, self.program)
        return outcome._replace(number=len(self.problems), call=self.call)

    def record(self, code: str, ending: Outcome) -> None:
        line = _line(code, ending)
        self.lines[code] = min(self.lines.get(code, line), line, key=_weakness)

    def keeps(self, problem: Outcome) -> bool:
        """False if the check is to end here."""
        if problem.ending == "skip":  # torch or the simulated device lacks what one line needs
            self.record(self.program, problem)
            return True
        if len(self.problems) in (self.stop_at, _MOST_PROBLEMS):
            return False
        self.on_problem()
        self.problems.append(problem)
        return True

    def summary(self, ending: Outcome, class_files: tuple[str, ...]) -> Outcome:
        """The cell's first problem with its others, or else how it ended."""
        lines = tuple(self.lines.values()) or (_line("", ending),)
        doubts = [line for line in lines if line.evidence == "inconclusive"]
        if doubts and ending.ending == "pass":
            where = f" (in `{doubts[0].code}`)" if doubts[0].code else ""
            ending = Outcome("skip", doubts[0].reason + where, doubts[0].cause)
        # After a wrong result, the check's own steps may trip over it.
        in_class = any(frame.file.startswith(class_files) for frame in ending.stack)
        is_own = ending.ending != "raised" or (
            in_class and ending.symptom.exception != "AttributeError"
        )
        is_problem = ending.failed and (is_own or not self.problems)
        distinct = {p.message: p for p in [*self.problems, *[ending] * is_problem][::-1]}
        first, *others = sorted(distinct.values(), key=lambda p: p.number) or [ending]
        if ending.operator and ending.manner != "accident":
            self.refused.add(ending.operator)
        refused = tuple(sorted(self.refused))
        return first._replace(others=tuple(others), refused=refused, lines=lines)


def _line(code: str, ending: Outcome) -> Line:
    if ending.ending == "skip":
        evidence: Any = "inconclusive" if ending.cause else "not applicable"
        return Line(code, evidence, ending.message, ending.cause)
    if ending.ending in ("raised", "refused") and ending.manner not in ("accident", "forbidden"):
        return Line(code, "refused", ending.message.partition(" (in ")[0])
    return Line(code, "compared")


def _weakness(line: Line) -> int:
    return EVIDENCE.index(line.evidence)


# Not thread-local: a check may go on in autograd's threads, or in one of its own.
_open: list[Ledger | None] = [None]


def current_ledger() -> Ledger | None:
    return _open[-1]


@contextlib.contextmanager
def writing_to(ledger: Ledger | None) -> Iterator[None]:
    """With None, nothing is gathered: the first problem ends the check."""
    _open.append(ledger)
    try:
        yield
    finally:
        _open.pop()
