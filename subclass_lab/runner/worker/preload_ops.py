"""Imported by the fork server when the OpInfo sweep will run."""

from subclass_lab._torch import opinfo
from subclass_lab.runner.worker.preloading import ahead_of_the_workers

ahead_of_the_workers(opinfo.operators)
