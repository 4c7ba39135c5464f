"""Which cells to run."""

import functools
from collections.abc import Sequence

from subclass_lab.checks import CHECKS, Check
from subclass_lab.runner.cells import Cell, Labels, select, selects


def _cell(c: Check, labels: Labels) -> Cell:
    return Cell(
        c.id, labels, c.level, c.of_torch, c.crashes, c.patience, c.rule, c.fix, c.workaround
    )


@functools.cache
def _cells_of(check_id: str) -> list[Cell]:
    return [_cell(CHECKS[check_id], labels) for labels in CHECKS[check_id].cells()]


def all_cells(only: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Cell]:
    """Every cell. A lazy check that the selectors cannot reach stands as one cell, unexpanded."""
    cells = []
    for check in CHECKS.values():
        whole = _cell(check, ())
        wanted = not only or any(selects(s, whole) for s in only)
        wanted = wanted and not any(selects(s, whole) for s in skip)
        named = any(f"{param.name}=" in s for param in check.params for s in (*only, *skip))
        cells += _cells_of(check.id) if wanted or named or not check.is_lazy else [whole]
    return cells


def plan(only: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Cell]:
    return select(all_cells(only, skip), only, skip)
