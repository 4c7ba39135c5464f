"""The checks, one module for each area. Importing the package registers them all."""

import importlib

from subclass_lab.vocabulary.areas import AREAS
from subclass_lab.vocabulary.checks import CHECKS, Check

__all__ = ["AREAS", "CHECKS", "Check"]

for _area in AREAS:
    importlib.import_module(f"{__name__}.{_area}")
importlib.import_module(f"{__name__}.of_torch")
importlib.import_module(f"{__name__}.scenarios")
for _check in sorted(CHECKS.values(), key=lambda check: AREAS.index(check.area)):
    CHECKS[_check.id] = CHECKS.pop(_check.id)  # each scenario goes to the end of its area
