"""Short loops of real training, against the same loops on plain tensors."""

from subclass_lab.checks.training import loops, data  # noqa: F401, I001
