"""A cell, and the settings of the run that it is in."""

import fnmatch
import functools
import re
from dataclasses import dataclass, field, replace
from typing import Any

from subclass_lab.vocabulary.address import Address
from subclass_lab.vocabulary.areas import SIMULATED, VARYING, Conduct
from subclass_lab.vocabulary.checks import Check
from subclass_lab.vocabulary.profiles import Profile

Labels = tuple[tuple[str, str], ...]
_ELEMENTS_PER_TIME_LIMIT = 2**20  # a live weight can be so large that slow looks like stuck


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    seed: int = 0
    timeout: float = 60.0
    thorough: bool = False
    is_configured: bool = False  # by pyproject.toml, which a rerun must not apply again

    @property
    def is_simulated(self) -> bool:
        return self.device.partition(":")[0] == SIMULATED

    @property
    def is_real(self) -> bool:
        """Whether the device is a real accelerator."""
        return self.device.partition(":")[0] not in ("cpu", SIMULATED)

    def unusual(self) -> dict[str, Any]:
        """The options that a rerun must repeat."""
        given = {name: getattr(self, name) for name in ("device", "seed", "timeout", "thorough")}
        return {name: value for name, value in given.items() if value != getattr(Settings, name)}


@dataclass(frozen=True)
class Cell:
    """One check with one set of parameters. See ``Check`` for the rest.

    Attributes:
        source: for a check of the user's own, where a worker finds it, or else the check itself.
        keywords: for its check, such as the calls that went wrong, which spare a rerun the search.
        is_traced: whether all of it counts towards the class's code coverage.
        configuration: the position of the subject's that it runs in. A control has only one.
    """

    check: str
    labels: Labels
    level: str
    of_torch: bool
    crashes: tuple[str, ...]
    patience: float
    rule: str
    fix: str
    workaround: str | None
    has_control: bool
    wrapper_fix: str
    methods: tuple[str, ...]
    ranks: int | None
    conduct: Conduct
    source: Address | Check | None = field(default=None, compare=False)
    keywords: tuple[tuple[str, Any], ...] = ()
    is_traced: bool = field(default=True, compare=False)
    configuration: int = field(default=0, compare=False)

    @property
    def is_local(self) -> bool:
        """Whether only the caller's process has its check."""
        return isinstance(self.source, Check)

    @property
    def area(self) -> str:
        return self.check.partition(".")[0]

    @property
    def id(self) -> str:
        shown = ",".join(f"{name}={label}" for name, label in self.labels)
        return f"{self.check}[{shown}]" if shown else self.check

    @property
    def stands_for_several(self) -> bool:
        """Whether it is yet to become one cell for each of a subject's handlers or methods."""
        return self.check in VARYING and not self.labels

    def named(self, name: str) -> "Cell":
        return replace(self, labels=((VARYING[self.check], name),))

    def given(self, **keywords: Any) -> "Cell":
        return replace(self, keywords=tuple((dict(self.keywords) | keywords).items()))

    def with_label(self, parameter: str, label: str) -> "Cell":
        labels = tuple((name, label if name == parameter else old) for name, old in self.labels)
        return self if self.source else replace(self, labels=labels)

    def time_limit(self, settings: Settings, profile: Profile | None) -> float:
        scale = max(1, profile.elements // _ELEMENTS_PER_TIME_LIMIT) if profile else 1
        return settings.timeout * scale + self.patience * (10 if settings.thorough else 1)

    @property
    def can_crash_torch(self) -> bool:
        return any(matches(glob, self.id) for glob in self.crashes)

    @property
    def reducer(self) -> str | None:
        return dict(self.labels).get("reducer") if self.source is None else None


def matches(glob: str, cell_id: str) -> bool:
    """Only ``*`` and ``?`` are wild, since ids hold brackets. A check's name matches its cells."""
    pattern = _compiled(glob)
    return bool(pattern.match(cell_id) or pattern.match(cell_id.partition("[")[0]))


@functools.lru_cache(maxsize=4096)
def _compiled(glob: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(glob.replace("[", "[[]")))
