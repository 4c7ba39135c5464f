"""What a worker tells the runner about its subject."""

from typing import Any, NamedTuple

# A file, the first line of a function, and two lines that ran one after the other.
Arcs = frozenset[tuple[str, int, int, int]]

# The ways in which a control follows its subject, since each meets other faults of torch. Torch's
# docs ask for none of them.
MIRRORS_BITS = ("mirrors_bits", True)  # a wrapper that has its inner tensor's conjugate bits
IS_A_VIEW = ("is_a_view", True)  # built with as_subclass
FORWARDS = ("forwards", True)  # its __torch_function__ hands every call to an attribute
BREAKS_GRAPHS = ("breaks_graphs", True)  # its __torch_function__ cuts a compiled graph in two
CALLS_DIRECTLY = ("calls_directly", True)  # its __torch_function__ does not call torch's


DEFAULT = "the default"


class ConfigurationLabel(NamedTuple):
    """All of its options, and those alone that are not at their default."""

    whole: str
    short: str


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
        misreports: it reports another shape or dtype than that of its value.
        configurations: the label of each of its own, if its factory has options.
        may_redefine: it declares so, or overrides an arithmetic method of Tensor.
        package: the one that holds the class.
        inherited: the other packages that it has a base from, by the prefix of their files.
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
    misreports: bool = False
    configurations: tuple[ConfigurationLabel, ...] = ()
    may_redefine: bool = False
    package: str = ""
    inherited: tuple[tuple[str, str], ...] = ()
    has_float64: bool = True  # on its device
    sees_gpus: bool = False  # though the run's device is none


class OwnFunction(NamedTuple):
    """``serves`` names the operators and functions that it is the handler of."""

    file: str
    name: str
    lines: frozenset[int]
    serves: tuple[str, ...]


class Divergence(NamedTuple):
    """How the class's code runs in its configurations.

    Attributes:
        paths: what the same few calls ran in each.
        bare: what making and reading an instance runs.
        covering: few configurations, among which each option has each of its other values.
    """

    paths: tuple[Arcs, ...] = ()
    bare: Arcs = frozenset()
    covering: tuple[int, ...] = ()

    def needed_for(self, arcs: Arcs | None) -> list[int]:
        """For a cell that took these arcs in the default. None if it cannot be traced.

        Code with no branch may still drop an option's value, so the covering ones always run.
        """
        if arcs is not None and arcs <= self.bare:
            return []
        needed, functions = list(self.covering), {arc[:2] for arc in arcs or ()}
        seen = set(arcs or ()).union(*self.paths[:1], *(self.paths[n] for n in needed))
        for number, path in enumerate(self.paths):
            if any(arc[:2] in functions for arc in path - seen):
                needed.append(number)
                seen |= path
        return needed


class InfoSource(NamedTuple):
    """One subject's part of the file that ``init`` writes."""

    name: str
    imports: list[str]
    root: str | None  # the directory to import from, unless the code is installed
    info: str
    is_complete: bool
