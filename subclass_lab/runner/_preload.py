"""Imported once by the fork server, so that each worker starts in milliseconds."""

import gc

import torch._dynamo  # noqa: F401  (optimizers and checkpointing would import it in every worker)

import subclass_lab.runner.bench
import subclass_lab.runner.surveyor  # noqa: F401

gc.freeze()  # collections in a worker then skip torch's objects, and leave their pages shared
