"""From the cells of a run to what each class is ready for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from subclass_lab.results import BUILD_ID, Result, is_inconclusive
from subclass_lab.vocabulary.areas import conduct_of
from subclass_lab.vocabulary.causes import BASIC_FACTS, Fault
from subclass_lab.vocabulary.cells import matches
from subclass_lab.vocabulary.roles import DATA, Standing
from subclass_lab.vocabulary.workflows import WORKFLOWS, Globs, Workflow

State = dict[str, Any]
_WORST_FIRST = ("wrong", "blocked", "upstream", "untried", "works")
_NO_PARAMETER = BASIC_FACTS[Fault.NO_PARAMETER]
# A cell that only repeats one of these is skipped, but the fault is there.
_OF_A_BASIC_FACT = {
    _NO_PARAMETER: "blocked",
    BASIC_FACTS[Fault.WRITES_ARE_LOST]: "wrong",
}
_AS_A_WEIGHT, _AS_DATA, _ON_INSTANCES = "as a weight", "as data", "on bare instances"


def readiness_of(
    results: Sequence[Result],
    every_id: Sequence[str],
    standings: Mapping[str, Standing] | None = None,
    required: Sequence[str] = (),
) -> dict[str, dict[str, State]]:
    """By subject and workflow. docs/readiness.md has the keys of a state."""
    globs = {glob for workflow in WORKFLOWS.values() for glob in workflow.globs()}
    ids = {glob: [i for i in every_id if matches(glob, i)] for glob in globs}
    by_subject: dict[str, dict[str, Result]] = {}
    for result in results:
        if result.id != BUILD_ID:
            by_subject.setdefault(result.subject, {})[result.id] = result
    found = {}
    for subject, ran in by_subject.items():
        record = _Record(ran, ids, (standings or {}).get(subject, Standing()))
        found[subject] = {
            name: record.state_of(workflow, name in required)
            for name, workflow in WORKFLOWS.items()
        }
    return found


@dataclass
class _Record:
    """One subject's results."""

    ran: dict[str, Result]
    ids: dict[str, list[str]]  # by glob, whether they ran or not
    standing: Standing

    def state_of(self, workflow: Workflow, is_required: bool) -> State:
        roles = self.standing.roles
        if not (is_required or set(roles) & set(workflow.roles)):
            return _state("not-applicable", reason=f"its role is {' and '.join(roles)}")
        ways, passed_over = self._ways(workflow), []
        for way, globs in ways.items():
            if reason := self._why_silent(globs):
                passed_over.append(reason)
                continue
            state = _state_of(self._cells(globs))
            if passed_over:
                said = f"judged {way}, as {passed_over[0]}"
                state["reason"] = f"{state['reason']} ({said})" if "reason" in state else said
            if state["status"] == "works":
                state["caveats"] = list(self._caveats(workflow, way, ways))
            return state | self._route(workflow, way)
        return _state("untried", reason=passed_over[0])

    def _ways(self, workflow: Workflow) -> dict[str, Globs]:
        """The first that has anything to say decides."""
        is_a_weight, is_data = self.standing.is_a_weight, DATA in self.standing.roles
        ways = {
            _AS_A_WEIGHT: workflow.as_a_weight if is_a_weight or not workflow.as_data else (),
            _AS_DATA: workflow.as_data if is_data or not workflow.as_a_weight else (),
            _ON_INSTANCES: () if "convert" in self.standing.brings else workflow.stand_in,
        }
        return {way: globs for way, globs in ways.items() if globs}

    def _cells(self, globs: Iterable[str]) -> list[Result]:
        return [self.ran[i] for glob in globs for i in self.ids[glob] if i in self.ran]

    def _why_silent(self, globs: Globs) -> str | None:
        """A cell that fails needs no other, but one that passes does."""
        cells = self._cells(globs)
        if not self.standing.is_a_weight and cells and all(c.cause == _NO_PARAMETER for c in cells):
            return cells[0].message  # which data need not be
        statuses = {_status_of(cell) for cell in cells}
        if statuses & {"wrong", "blocked", "upstream"}:
            return None
        for glob in globs:
            if not self.ids[glob] or not self.ran.keys() >= set(self.ids[glob]):
                return f"this run left out {glob}"
        is_idle = (c.status == "skip" and c.cause in (None, Fault.NOT_RUN.value) for c in cells)
        return cells[0].message if all(is_idle) else None

    def _caveats(self, workflow: Workflow, way: str, ways: dict[str, Globs]) -> Iterator[State]:
        variants: dict[str, Globs] = {name: (glob,) for name, glob in workflow.variants.items()}
        if way != _AS_DATA and self.standing.is_a_weight and "convert" not in self.standing.brings:
            variants |= {name: (glob,) for name, glob in workflow.of_bare_weights.items()}
        if way == _AS_A_WEIGHT and _AS_DATA in ways:
            variants[_AS_DATA] = ways[_AS_DATA]
        for name, globs in variants.items():
            cells = [cell for cell in self._cells(globs) if not _is_idle_variant(cell)]
            if (state := _state_of(cells))["status"] != "works":
                yield {"variant": name} | {key: state[key] for key in ("status", "reason", "cell")}

    def _route(self, workflow: Workflow, way: str) -> State:
        if not workflow.own_route or way == _AS_DATA or not self.standing.is_a_weight:
            return {}
        return {"route": "own" if workflow.own_route in self.standing.brings else "stock"}


def _is_idle_variant(cell: Result) -> bool:
    """One that could not run says nothing of the class, and the report counts it elsewhere."""
    return cell.status == "skip" and cell.cause in (None, Fault.NOT_RUN.value)


def _status_of(cell: Result) -> str:
    if cell.status == "fail":
        return "wrong" if cell.kind == "wrong" else "blocked"
    if is_inconclusive(cell):
        return _OF_A_BASIC_FACT.get(cell.cause or "", "untried")
    return {"unsupported": "blocked", "upstream": "upstream", "error": "untried"}.get(
        cell.status, "works"
    )


def _state(status: str, **more: Any) -> State:
    return {"status": status, "needs": [], "caveats": [], **more}


def _state_of(cells: list[Result]) -> State:
    worst = min(cells, key=lambda cell: _WORST_FIRST.index(_status_of(cell)), default=None)
    if worst is None or (status := _status_of(worst)) == "works":
        return _state("works")
    refused = (cell for cell in cells if _status_of(cell) == "blocked")
    state = _state(status, reason=worst.message, cell=worst.id)
    state["needs"] = sorted({str(c.operator) for c in refused if c.operator in c.refused})
    if status == "untried" and worst.cause not in (None, Fault.NOT_RUN.value):
        state["inconclusive"] = True
    if status == "upstream" and conduct_of(worst.area).libraries and worst.fix:
        state["workaround"] = worst.fix
    return state | ({"repro": worst.repro} if worst.repro else {})
