"""Imported by the fork server when the OpInfo sweep will run."""

import contextlib

from subclass_lab._torch import opinfo

with contextlib.suppress(Exception):  # the sweep says why
    opinfo.operators()
