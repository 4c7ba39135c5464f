"""A second device: the simulated one, or the CPU if the subject is on an accelerator."""

from subclass_lab.checks.devices import moves, computing  # noqa: F401, I001
