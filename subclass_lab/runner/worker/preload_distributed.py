"""Imported by the fork server when checks will run on several ranks."""

from subclass_lab._torch import distributed
from subclass_lab.runner.worker.preloading import ahead_of_the_workers

ahead_of_the_workers(distributed.preload)
