"""Subclasses with one deliberate mistake each, and the checks that must catch them."""

import importlib

from broken.registry import CAUGHT_BY
from sound import SOUND
from subclass_lab.checks import AREAS

for area in (*AREAS, "lineage", "of_torch"):
    importlib.import_module(f"broken.{area}")


def parent_of(cls):
    """The nearest base that is sound. Those in these modules say so in their docstring."""
    bases = (
        base
        for base in cls.__mro__[1:]
        if base in SOUND or (base.__doc__ or "").startswith("Sound")
    )
    return next(bases)


__all__ = ["CAUGHT_BY", "parent_of"]
