"""Imported once by the fork server, last, so that each worker starts in milliseconds."""

import gc

import subclass_lab.runner.worker.planner
import subclass_lab.runner.worker.subject_host  # noqa: F401
from subclass_lab.runner.worker.preloading import ahead_of_the_workers

ahead_of_the_workers(lambda: __import__("torch._dynamo"))  # which optimizers import

gc.freeze()  # collections in a worker then skip torch's objects, and leave their pages shared
gc.enable()
