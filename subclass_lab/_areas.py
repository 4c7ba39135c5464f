"""The areas of checks, for code that must not import torch."""

# In the order of running and of reports.
AREAS = (
    "serialization",
    "copy",
    "cache",
    "parameter",
    "module",
    "autograd",
    "hooks",
    "aliasing",
    "metadata",
    "interop",
    "compile",
    "ops",
)
SWEEP = "ops.opinfo"  # the one check whose cells take seconds to list
