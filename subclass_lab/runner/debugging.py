"""``--pdb``: look at a failing cell from the inside."""

import pdb

from subclass_lab.results import FINDINGS, Report, findings
from subclass_lab.runner.plan import Plan
from subclass_lab.vocabulary.outcomes import STOPS
from subclass_lab.vocabulary.words import printable


def post_mortem(report: Report, plan: Plan) -> None:
    """Run the cell of the most urgent finding again, in this process, and stop where it fails."""
    target_named = {target.name: target for target in plan.targets}
    for first, *_ in findings(r for r in report.results if r.status in ("error", *FINDINGS)):
        target = target_named[first.subject]
        cells = {cell.id: cell for cell in plan.cells}
        cells |= {cell_id: verdict.cell for cell_id, verdict in target.verdicts.items()}
        profile = target.profile
        has_ranks = first.id in cells and (cells[first.id].ranks or (profile and profile.ranks))
        if first.id in cells and first.kind not in STOPS and not has_ranks:
            said = f"\nIn {first.subject} {first.id}; `up` and `down` move between frames"
            print(printable(said), flush=True)
            number = target.verdicts[first.id].number if first.id in target.verdicts else 0
            target.executors[False].call(
                "debug", cells[first.id], number, pdb.post_mortem, timeout=0
            )
            return
