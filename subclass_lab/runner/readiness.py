"""From the cells of a run to what each class is ready for."""

from collections.abc import Sequence
from typing import Any

from subclass_lab.results import BUILD_ID, Result, is_inconclusive
from subclass_lab.vocabulary.areas import conduct_of
from subclass_lab.vocabulary.causes import BASIC_FACTS, Fault
from subclass_lab.vocabulary.cells import matches
from subclass_lab.vocabulary.workflows import DECISIVE, IF_RUN, RESTS_ON, WORKFLOWS

# The other basic facts only leave the lab without a yardstick.
_SPOILING = (BASIC_FACTS[Fault.NO_PARAMETER], BASIC_FACTS[Fault.WRITES_ARE_LOST])


def readiness_of(results: Sequence[Result], every_id: Sequence[str]) -> dict[str, dict[str, Any]]:
    """By subject and workflow: ``status``, the operators that it ``needs``, and a ``reason``."""
    members = {
        name: [i for i in every_id if any(matches(glob, i) for glob in globs)]
        for name, globs in WORKFLOWS.items()
    }
    by_subject: dict[str, dict[str, Result]] = {}
    for result in results:
        if result.id != BUILD_ID:
            by_subject.setdefault(result.subject, {})[result.id] = result
    return {
        subject: {name: _of_workflow(name, ids, ran) for name, ids in members.items()}
        for subject, ran in by_subject.items()
    }


def _of_workflow(name: str, ids: list[str], ran: dict[str, Result]) -> dict[str, Any]:
    cells = [ran[i] for i in ids if i in ran]
    left_out = len(ids) - len(cells)
    extra = (c for c in ran.values() if any(matches(glob, c.id) for glob in IF_RUN.get(name, ())))
    cells += [cell for cell in extra if cell.status != "skip"]
    refused = [cell for cell in cells if _is_refusal(cell)]
    skipped = [cell for cell in cells if cell.status == "skip"]
    doubts = [cell for cell in cells if is_inconclusive(cell)]
    wrong = [cell for cell in cells if cell.status == "fail" and cell not in refused]
    # A cell that only repeats a broken basic fact is skipped, but the fault is there.
    wrong += [cell for cell in skipped if cell.cause in _SPOILING]
    if len(skipped) < len(cells):
        silent = [cell for cell in ran.values() if (cell.status, cell.kind) == ("fail", "wrong")]
        wrong += [c for c in silent if any(matches(glob, c.id) for glob in RESTS_ON.get(name, ()))]
    for status, found in (
        ("wrong", wrong),
        ("blocked", refused),
        ("upstream", [cell for cell in cells if cell.status == "upstream"]),
        ("untried", [cell for cell in cells if cell.status == "error"] + doubts),
    ):
        if found:
            needs = sorted({cell.operator for cell in refused if cell.operator})
            state = {
                "status": status,
                "needs": needs,
                "reason": f"{found[0].id}: {found[0].message}",
            }
            if found[0] in doubts and found[0].cause != Fault.NOT_RUN.value:
                return state | {"inconclusive": True}
            is_a_librarys = status == "upstream" and conduct_of(found[0].area).libraries
            return state | ({"workaround": found[0].fix} if is_a_librarys and found[0].fix else {})
    decisive = [cell for cell in cells if matches(DECISIVE.get(name, "*"), cell.id)]
    if left_out or not ids:
        reason = f"this run left out {left_out} of its {len(ids)} cells"
    elif not any(cell.status in ("pass", "warn") for cell in decisive):
        reason = decisive[0].message
    elif skipped:
        reason = f"{len(skipped)} of its {len(ids)} cells do not apply: {skipped[0].message}"
        return {"status": "works", "needs": [], "reason": reason}
    else:
        return {"status": "works", "needs": []}
    return {"status": "untried", "needs": [], "reason": reason}


def _is_refusal(cell: Result) -> bool:
    is_required = cell.status == "fail" and cell.kind == "raised" and cell.operator in cell.refused
    return cell.status == "unsupported" or is_required
