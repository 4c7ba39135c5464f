"""What crosses between the runner and its workers: plain data, with no torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from subclass_lab._areas import SIMULATED
from subclass_lab._check import Check
from subclass_lab.results import matches
from subclass_lab.subject.address import Address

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
    source: Address | Check | None = field(default=None, compare=False)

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

    def time_limit(self, settings: Settings, profile: "Profile | None") -> float:
        scale = max(1, profile.elements // _ELEMENTS_PER_TIME_LIMIT) if profile else 1
        return settings.timeout * scale + self.patience * (10 if settings.thorough else 1)

    @property
    def can_crash_torch(self) -> bool:
        return any(matches(glob, self.id) for glob in self.crashes)

    @property
    def reducer(self) -> str | None:
        return dict(self.labels).get("reducer") if self.source is None else None


class Family(NamedTuple):
    """Which control a subject is measured against, or which reference."""

    name: str
    flags: tuple[tuple[str, Any], ...]
    unusual_dtypes: tuple[str, ...]
    reads_inner: bool = False  # its value is read from inside, and not through an operator
    is_reference: bool = False


class Profile(NamedTuple):
    """What a worker learns by building its subject.

    Attributes:
        class_files: the files, and the folders of the packages, that hold the class's code.
        replaced: the protocol methods that it overrides without calling torch's.
        ranks: those that its info asks for.
        most_ranks: how many a cell can have, and why no more.
        base: the name of the base class that it could inherit.
    """

    name: str
    family: Family
    notes: list[str]
    expected_failures: dict[str, Any]
    class_files: tuple[str, ...]
    roots: dict[str, str]  # by module of the user's that is not installed, its directory
    replaced: frozenset[str] = frozenset()
    has_dispatch: bool = False
    ranks: int | None = None
    most_ranks: tuple[float, str] = (0, "")
    base: str | None = None
    elements: int = 0  # of its usual instance


class InfoSource(NamedTuple):
    """One subject's part of the file that ``init`` writes."""

    name: str
    imports: list[str]
    root: str | None  # the directory to import from, unless the code is installed
    info: str
    is_complete: bool
