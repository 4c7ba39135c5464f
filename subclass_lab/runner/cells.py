"""What crosses between the runner and its workers: plain data, with no torch."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from subclass_lab._process import Stack
from subclass_lab.results import LabError, matches

Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    seed: int = 0
    timeout: float = 60.0
    thorough: bool = False
    writes_repros: bool = False
    is_configured: bool = False  # by pyproject.toml, which a rerun must not apply again


@dataclass(frozen=True)
class Cell:
    """One check with one set of parameters. See ``checks.Check`` for the rest."""

    check: str
    labels: Labels
    level: str
    of_torch: bool
    crashes: tuple[str, ...]
    patience: float
    rule: str
    fix: str
    workaround: str | None

    @property
    def area(self) -> str:
        return self.check.partition(".")[0]

    @property
    def id(self) -> str:
        shown = ",".join(f"{name}={label}" for name, label in self.labels)
        return f"{self.check}[{shown}]" if shown else self.check

    def time_limit(self, settings: Settings) -> float:
        return settings.timeout + self.patience * (10 if settings.thorough else 1)

    @property
    def can_crash_torch(self) -> bool:
        return any(matches(glob, self.id) for glob in self.crashes)

    @property
    def reducer(self) -> str | None:
        return dict(self.labels).get("reducer")


class Address(NamedTuple):
    """Where a worker finds a subject: ``module.attribute[index]...``."""

    module: str
    file: str | None
    attribute: str
    indexes: tuple[int, ...] = ()
    # Found in a whole module, where a class may be only a base, or be covered by an info.
    optional: bool = False
    # The module's file, where a command would not find it by its name.
    seen_in: str | None = None


class Family(NamedTuple):
    """Which control a subject is measured against."""

    name: str
    flags: tuple[tuple[str, Any], ...]
    unusual_dtypes: tuple[str, ...]


class Profile(NamedTuple):
    """What a worker learns by building its subject."""

    name: str
    family: Family
    notes: list[str]
    expected_failures: dict[str, str]
    cells_expected_to_fail: dict[str, int]  # by glob, whether or not they are in this run
    class_files: frozenset[str]


class Outcome(NamedTuple):
    """How a check ended, before anyone is blamed."""

    ending: Literal["pass", "skip", "wrong", "raised", "refused", "crash", "timeout", "error"]
    message: str = ""
    cause: str | None = None
    path: str | None = None
    stack: Stack = ()
    operator: str | None = None


class Starter(NamedTuple):
    """One subject's part of the file that ``init`` writes."""

    name: str
    imports: list[str]
    root: str | None  # the directory to import from, unless the code is installed
    info: str
    is_complete: bool


def split_selectors(selectors: str | Iterable[str] | None) -> list[str]:
    """Commas separate selectors, except inside the brackets of a cell id."""
    found = []
    for text in [selectors] if isinstance(selectors, str) else selectors or ():
        depth, current = 0, ""
        for character in text + ",":
            depth += (character == "[") - (character == "]")
            if character == "," and depth <= 0:
                found.append(current)
                current = ""
            else:
                current += character
        found.append(current.removesuffix(","))
    return [selector for text in found if (selector := "".join(text.split()))]


def selects(selector: str, cell: Cell) -> bool:
    return selector in (cell.area, cell.check.partition(".")[2]) or matches(selector, cell.id)


def select(cells: Sequence[Cell], only: Sequence[str], skip: Sequence[str]) -> list[Cell]:
    """A selector is an area, a check, a cell id or a glob."""
    for selector in (*only, *skip):
        if not any(selects(selector, cell) for cell in cells):
            raise LabError(unknown_selector(selector, cells))
    chosen = [
        cell
        for cell in cells
        if (not only or any(selects(selector, cell) for selector in only))
        and not any(selects(selector, cell) for selector in skip)
    ]
    if not chosen:
        raise LabError("nothing to run: --only and --skip leave no check")
    return chosen


def unknown_selector(selector: str, cells: Sequence[Cell]) -> str:
    areas = list(dict.fromkeys(cell.area for cell in cells))
    names = {cell.check.partition(".")[2]: cell.check for cell in cells}
    names |= {cell.id if "[" in selector else cell.check: "" for cell in cells}
    names |= dict.fromkeys(areas, "")
    nearest = difflib.get_close_matches(selector.lower(), names, n=1, cutoff=0.5)
    hint = f"; did you mean {names[nearest[0]] or nearest[0]!r}?" if nearest else "."
    return f"no area or check is named {selector!r}{hint} The areas are {', '.join(areas)}."
