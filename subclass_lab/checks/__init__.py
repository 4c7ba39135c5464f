"""The checks, one module for each area. Importing the package registers them all."""

import importlib

from subclass_lab.checks._registry import CHECKS, Check

__all__ = ["AREAS", "CHECKS", "Check"]

# In the order of running and of reports.
AREAS = (
    "serialization",
    "copy",
    "cache",
    "parameter",
    "module",
    "autograd",
    "hooks",
    "aliasing",
    "metadata",
    "interop",
    "compile",
    "ops",
)

for _area in AREAS:
    importlib.import_module(f"{__name__}.{_area}")
