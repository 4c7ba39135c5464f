"""From all the problems that a cell gathered to one result."""

from typing import Any, NamedTuple

from subclass_lab.cell.location import user_frame, user_line
from subclass_lab.diagnosis import advice, harm, headings, lines
from subclass_lab.diagnosis.problem import Problem, Reruns, Witness
from subclass_lab.diagnosis.rules import RULES
from subclass_lab.results import Result, UntestedLine
from subclass_lab.vocabulary.causes import BASIC_FACTS
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.outcomes import Frame, Outcome
from subclass_lab.vocabulary.profiles import Profile

WORST_FIRST = ("error", "fail", "warn", "upstream", "skip", "unsupported")
_MOST_LISTED = 20  # of a cell's other problems
_MOST_EXPLAINED = 3  # of a cell's problems, in search of one that repeats no basic fact


class Verdict(NamedTuple):
    """A result, the cell as it ran, and the problem behind it: the class's, and the control's."""

    result: Result
    cell: Cell
    problem: Outcome | None = None
    witness: Witness | None = None

    @property
    def number(self) -> int:
        return self.problem.number if self.problem else 0


def result_of(profile: Profile, cell_id: str, status: Any, outcome: Outcome, **more: Any) -> Result:
    kind: Any = outcome.ending if outcome.failed else {"refused": "raised"}.get(outcome.ending)
    area, location = cell_id.partition(".")[0], user_line(outcome.stack, profile.class_files)
    seen = kind, outcome.message, outcome.path, location
    return Result(profile.name, cell_id, area, status, *seen, operator=outcome.operator, **more)


def verdict_on(cell: Cell, outcome: Outcome, profile: Profile, reruns: Reruns) -> Verdict:
    """A cell is ``upstream`` only if every one of its problems is."""
    seen = (outcome,) if outcome.ending == "refused" else outcome.problems
    problems = [Problem(RULES, reruns, profile, cell, outcome, one) for one in seen]
    worst = _worst(problems)
    told, witness = worst.explained if worst else outcome, None
    status = worst.status if worst and told.ending != "skip" else told.ending
    more: dict[str, Any] = {"refused": outcome.refused, **_record(outcome)}
    if status == "skip":
        more["cause"] = told.cause and BASIC_FACTS.get(told.cause.fault, told.cause.fault.value)
    elif worst and status != "error":
        more |= {"rule": cell.rule, "cause": str(told.cause)}
        if status != "unsupported":
            fix = worst.answer(RULES.fix)
            more |= {"fix": fix and advice.sentence(fix), "base": worst.base}
            more |= {"harm": worst.answer(harm.ROWS), "heading": _heading(worst)}
        if worst.is_torchs:
            more["avoidable"], witness = worst.is_avoidable, worst.witness
            more["owner"] = "torch"
        elif worst.is_the_classes:
            stack, more["missing"] = lines.line_or_gap(worst)
            told = told._replace(stack=stack)
            more["owner"] = _owner_of(user_frame(told.stack, profile.class_files), profile)
            more["also"] = _others(worst, problems)
    result = result_of(profile, cell.id, status, told, **more)
    return Verdict(result, cell, worst.seen if worst else None, witness)


def _heading(p: Problem) -> str:
    mistake = advice.mistake_of(p.cause, p.method_names) if p.is_the_classes else None
    labels = dict(p.cell.labels)
    called = next((labels[name] for name in ("op", "method", "write") if name in labels), None)
    called = called or headings.transport_of(p.cell)
    # The rule of a search is the same for every call.
    is_a_search = not labels.keys().isdisjoint(("op", "method", "handler"))
    return headings.heading_of(p.seen, mistake, called, "" if is_a_search else p.cell.rule)


def _owner_of(line: Frame | None, profile: Profile) -> str | None:
    inherited = profile.inherited if line else ()
    return next((name for prefix, name in inherited if line and line.file.startswith(prefix)), None)


def _record(outcome: Outcome) -> dict[str, Any]:
    others = [line for line in outcome.lines if line.evidence != "compared" and line.code]
    untested = tuple(UntestedLine(line.code, line.evidence, line.reason) for line in others)
    compared = sum(line.evidence == "compared" for line in outcome.lines)
    return {"compared": compared, "untested": untested}


def _others(worst: Problem, problems: list[Problem]) -> tuple[str, ...]:
    """Those that look unlike it come first: they are likelier to be another mistake."""
    others = [p for p in problems if p is not worst and p.is_the_classes]
    others = [p for p in others if not p.repeats(p.sign.fault)]
    firsts = {p.sign: p for p in reversed([worst, *others])}
    others.sort(key=lambda p: firsts[p.sign] is not p)
    return tuple(p.seen.message for p in others[:_MOST_LISTED])


def _worst(problems: list[Problem]) -> Problem | None:
    """One that is another cell's to report gives way to all but a refusal."""
    problems.sort(key=lambda p: (WORST_FIRST.index(p.status), p.seen.ending != "wrong"))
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
