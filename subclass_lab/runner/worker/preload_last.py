"""Imported once by the fork server, last, so that each worker starts in milliseconds."""

import contextlib
import gc

import subclass_lab.runner.worker.planner
import subclass_lab.runner.worker.subject_host  # noqa: F401

with contextlib.suppress(Exception):
    import torch._dynamo  # noqa: F401  (optimizers would import it in every worker)

gc.freeze()  # collections in a worker then skip torch's objects, and leave their pages shared
gc.enable()
