"""Subclasses with one deliberate mistake each, and the checks that must catch them."""

import importlib

from broken.registry import CAUGHT_BY
from subclass_lab.checks import AREAS

for area in AREAS:
    importlib.import_module(f"broken.{area}")

__all__ = ["CAUGHT_BY"]
