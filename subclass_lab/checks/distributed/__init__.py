"""Collectives, DDP, FSDP2, DTensor and distributed checkpoints, on several ranks.

Every rank runs the check. A script copies it whole, so it keeps to plain torch code and the
helpers in ``steps``, and reads its rank into a variable before it branches on it.
"""

from subclass_lab.checks.distributed import collectives, ddp, fsdp, dtensor, checkpoints  # noqa: F401, I001
