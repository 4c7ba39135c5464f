"""Every cell that the checks define."""

from subclass_lab.checks import CHECKS
from subclass_lab.runner.cells import Cell


def all_cells() -> list[Cell]:
    return [
        Cell(c.id, labels, c.level, c.of_torch, c.crashes, c.rule, c.fix, c.workaround)
        for c in CHECKS.values()
        for labels in c.cells()
    ]
