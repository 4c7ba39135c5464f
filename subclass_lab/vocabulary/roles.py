"""What a class is for, and what it brings to the workflows. No torch."""

from typing import NamedTuple

FROZEN, TRAINED, DATA = ROLES = ("frozen weight", "trained weight", "data")
WEIGHTS = (FROZEN, TRAINED)


class Standing(NamedTuple):
    """The default is that of a class of which nothing is known.

    Attributes:
        brings: the fields of its info, such as ``convert``, that replace a stock route.
    """

    roles: tuple[str, ...] = ROLES
    brings: frozenset[str] = frozenset()

    @property
    def is_a_weight(self) -> bool:
        return not set(WEIGHTS).isdisjoint(self.roles)
