"""Imported by the fork server when checks will run on several ranks."""

import contextlib

from subclass_lab._torch import distributed

with contextlib.suppress(Exception):  # the cells say why
    distributed.preload()
