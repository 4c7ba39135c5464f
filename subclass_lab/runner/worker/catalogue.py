"""The cells that there are."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from subclass_lab.checks import CHECKS
from subclass_lab.checks.own import checks_at, load_checks
from subclass_lab.runner.selection import Selection, is_chosen, select
from subclass_lab.vocabulary.address import Address
from subclass_lab.vocabulary.cells import Cell, Labels
from subclass_lab.vocabulary.checks import Check


def _cell(c: Check, labels: Labels, source: Address | Check | None = None) -> Cell:
    rest = c.rule, c.fix, c.workaround, c.has_control, c.wrapper_fix, c.methods, c.ranks_of(labels)
    return Cell(c.id, labels, c.level, c.of_torch, c.crashes, c.patience, *rest, c._conduct, source)


@functools.cache
def cells_of(check_id: str) -> list[Cell]:
    """Tracing is slow, so of a check's cells only those are traced that bring a new value."""
    check, seen, cells = CHECKS[check_id], set[tuple[str, str]](), list[Cell]()
    is_whole = not (check.is_lazy or check._conduct.makes_up_calls)
    for labels in check.cells():
        is_new = not (cells and seen.issuperset(labels))
        cells.append(dataclasses.replace(_cell(check, labels), is_traced=is_whole and is_new))
        seen.update(labels)
    return cells


def all_cells(selection: Selection) -> list[Cell]:
    """Every cell. A lazy check that the selectors cannot reach stands as one cell, unexpanded."""
    (only, skip, sources), cells = selection, []
    for check in CHECKS.values():
        whole = _cell(check, ())
        named = any(f"{param.name}=" in s for param in check.params for s in (*only, *skip))
        is_listed = named or not check.is_lazy or is_chosen(whole, only, skip)
        cells += cells_of(check.id) if is_listed else [whole]
    return cells + own_cells(sources)


def own_cells(sources: Sequence[Any]) -> list[Cell]:
    loaded = load_checks(sources)
    return [_cell(c, labels, address or c) for c, address in loaded for labels in c.cells()]


def chosen_cells(selection: Selection) -> tuple[list[Cell], list[str]]:
    """The cells to run, and the ids of all that there are."""
    cells = all_cells(selection)
    return select(cells, selection.only, selection.skip), [cell.id for cell in cells]


def chosen_checks(selection: Selection) -> list[Check]:
    return list({cell.check: check_for(cell) for cell in chosen_cells(selection)[0]}.values())


def check_for(cell: Cell) -> Check:
    if isinstance(cell.source, Address):
        return next(c for c in checks_at(cell.source) if c.id == cell.check)
    return cell.source or CHECKS[cell.check]
