"""Which cells to run: ``--only``, ``--skip`` and ``--checks``."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from subclass_lab.results import LabError
from subclass_lab.vocabulary.areas import VARYING
from subclass_lab.vocabulary.cells import Cell, matches
from subclass_lab.vocabulary.workflows import READINESS, is_in_a_workflow

Selectors = str | Iterable[str] | None
_SELECTOR = re.compile(r"(?:\[[^]]*|[^,])+")


class Selection(NamedTuple):
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    checks: Sequence[Any] = ()

    @classmethod
    def of(cls, only: Selectors, skip: Selectors, checks: Any) -> "Selection":
        is_many = isinstance(checks, Iterable) and not isinstance(checks, str)
        sources = list(checks) if is_many else [checks] * (checks is not None)
        return cls(_split(only), _split(skip), sources)


def _split(selectors: Selectors) -> list[str]:
    """Commas separate selectors, except inside the brackets of a cell id."""
    texts = [selectors] if isinstance(selectors, str) else selectors or ()
    return [one for text in texts for one in _SELECTOR.findall("".join(text.split()))]


def selects(selector: str, cell: Cell) -> bool:
    if selector == READINESS:
        return is_in_a_workflow(cell.id)
    return selector in (cell.area, cell.check.partition(".")[2]) or matches(selector, cell.id)


def _may_select(selector: str, cell: Cell) -> bool:
    """It, or one of the cells that it stands for."""
    if not cell.stands_for_several:
        return selects(selector, cell)
    is_wide = selector.startswith(f"{cell.area}.") and "*" in selector
    return selects(selector, cell) or is_wide or f"{VARYING[cell.check]}=" in selector


def names_in_ids(check: str, ids: Iterable[str]) -> list[str]:
    form = re.compile(rf"{re.escape(check)}\[\w+=([\w.-]+)]")
    return [found[1] for found in map(form.fullmatch, ids) if found]


def is_chosen(cell: Cell, only: Sequence[str], skip: Sequence[str]) -> bool:
    is_named = not only or any(_may_select(selector, cell) for selector in only)
    return is_named and not any(selects(selector, cell) for selector in skip)


def select(cells: Sequence[Cell], only: Sequence[str], skip: Sequence[str]) -> list[Cell]:
    """A selector is an area, a check, a cell id, a glob, or the word for the readiness table."""
    for selector in (*only, *skip):
        if not any(_may_select(selector, cell) for cell in cells):
            raise LabError(unknown_selector(selector, [cell.id for cell in cells]))
    chosen = [cell for cell in cells if is_chosen(cell, only, skip)]
    if not chosen:
        raise LabError("nothing to run: --only and --skip leave no check")
    return chosen


def unknown_selector(selector: str, ids: Sequence[str]) -> str:
    checks = [cell_id.partition("[")[0] for cell_id in ids]
    areas = list(dict.fromkeys(check.partition(".")[0] for check in checks))
    names = {check.partition(".")[2]: check for check in checks}
    names |= dict.fromkeys([*(ids if "[" in selector else checks), *areas], "")
    nearest = difflib.get_close_matches(selector.lower(), names, n=1, cutoff=0.5)
    hint = f"; did you mean {names[nearest[0]] or nearest[0]!r}?" if nearest else "."
    return f"no area or check is named {selector!r}{hint} The areas are {', '.join(areas)}."
