"""From all the problems that a cell gathered to one result."""

from typing import Any, NamedTuple

from subclass_lab.cell.location import user_line
from subclass_lab.diagnosis import advice
from subclass_lab.diagnosis.problem import Problem, Reruns, Witness
from subclass_lab.diagnosis.rules import RULES
from subclass_lab.results import Result
from subclass_lab.vocabulary.causes import BASIC_FACTS, Fault
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.outcomes import Outcome
from subclass_lab.vocabulary.profiles import Profile

_WORST_FIRST = ("error", "fail", "warn", "upstream", "unsupported")
_WHY_SKIPPED = BASIC_FACTS | {Fault.NOT_RUN: Fault.NOT_RUN.value}
_MOST_EXPLAINED = 3  # of a cell's problems, in search of one that repeats no basic fact


class Verdict(NamedTuple):
    """A result, and the problem behind it: the class's own by its number, or the control's."""

    result: Result
    number: int = 0
    witness: Witness | None = None


def result_of(profile: Profile, cell_id: str, status: Any, outcome: Outcome, **more: Any) -> Result:
    kind: Any = outcome.ending if outcome.failed else {"refused": "raised"}.get(outcome.ending)
    area, location = cell_id.partition(".")[0], user_line(outcome.stack, profile.class_files)
    seen = kind, outcome.message, outcome.path, location
    return Result(profile.name, cell_id, area, status, *seen, operator=outcome.operator, **more)


def verdict_on(cell: Cell, outcome: Outcome, profile: Profile, reruns: Reruns) -> Verdict:
    """A cell is ``upstream`` only if every one of its problems is."""
    seen = (outcome,) if outcome.ending == "refused" else outcome.problems
    worst = _worst([Problem(RULES, reruns, profile, cell, outcome, one) for one in seen])
    told, witness = worst.explained if worst else outcome, None
    status = worst.status if worst and told.ending != "skip" else told.ending
    more: dict[str, Any] = {"refused": outcome.refused}
    if status == "skip":
        more["cause"] = told.cause and _WHY_SKIPPED.get(told.cause.fault)
    elif worst and status != "error":
        more |= {"rule": cell.rule, "cause": str(told.cause)}
        if status != "unsupported":
            more["fix"] = worst.answer(RULES.fix)
        if worst.is_torchs:
            more["avoidable"], witness = worst.is_avoidable, worst.witness
        elif worst.is_the_classes:
            more["heading"] = advice.heading_for(worst.cause, worst.method_names)
    return Verdict(result_of(profile, cell.id, status, told, **more), told.number, witness)


def _worst(problems: list[Problem]) -> Problem | None:
    """One that is another cell's to report gives way to all but a refusal."""
    problems.sort(key=lambda p: (_WORST_FIRST.index(p.status), p.seen.ending != "wrong"))
    repeated: list[Problem] = []
    explained = 0
    for p in problems:
        if not p.is_the_classes:
            return repeated[0] if repeated and p.status == "unsupported" else p
        # The later problems of a program follow from its first.
        spoilt = [other.seen.symptom.place[-1:] for other in repeated]
        if p.seen.ending == "wrong" and p.seen.symptom.place[-1:] in spoilt:
            continue
        if not p.repeats(p.sign.fault) and (explained := explained + 1) > _MOST_EXPLAINED:
            continue
        if p.explained.failed:
            return p
        repeated.append(p)
    return next(iter(repeated), None)
