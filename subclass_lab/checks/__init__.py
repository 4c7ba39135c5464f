"""The checks, one module for each area. Importing the package registers them all."""

import importlib

from subclass_lab.checks._registry import CHECKS, Check

__all__ = ["AREAS", "CHECKS", "Check"]

AREAS = ("serialization", "copy", "cache", "hooks")  # in the order of running and of reports

for _area in AREAS:
    importlib.import_module(f"{__name__}.{_area}")
