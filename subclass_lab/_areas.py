"""The areas of checks and their limits, for code that must not import torch."""

import sys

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
    "devices",
    "distributed",
    "training",
    "libraries",
)
# Their cells may need the simulated device, which cannot be taken out of a process again.
IN_A_WORKER_APART = ("devices", "libraries")
SWEEP = "ops.opinfo"  # the one check whose cells take seconds to list

# For a baseline with no [catalogue], which tells what else was added after it was written.
AFTER_THE_FIRST_RELEASE = (
    "devices.*",
    "distributed.*",
    "training.*",
    "libraries.*",
    "aliasing.own-value-changes-nothing",
    "aliasing.running-statistics-land",
    "compile.one-graph-for-many-sizes",
    "interop.meets-a-sibling",
    "metadata.constructor-*",
    "metadata.differing-*",
    "metadata.rows-keep-their-entries",
    "metadata.*-stay-instances",
    "metadata.later-instances-leave-it-alone",
    "metadata.pickling-adds-no-attribute",
    "metadata.results-work-as-new-ones",
    "metadata.views-keep-their-labels",
    "ops.loops-over-no-rows",
    "ops.stores-no-idle-bytes",
    "module.weak-references-block-nothing",
    "ops.*-shapes",
    "ops.empty-operands",
    "ops.dimensions-in-any-order",
    "ops.rows-by-tensor",
    "ops.views-feed-every-consumer",
    "ops.overrides-*",
    "ops.writes-round-without-bias",
    "compile.*backend=eager*",
    "metadata.edited-state-survives[through=flatten]",
)
SIMULATED = "sim"  # the name of the second device that the lab simulates on the CPU
MOST_RANKS = 16
BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", SIMULATED: f"cpu:gloo,{SIMULATED}:gloo"}
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def problem_with_ranks(ranks: object) -> str | None:
    if ranks is None or (type(ranks) is int and 1 <= ranks <= MOST_RANKS):
        return None
    is_number = isinstance(ranks, int | float) and abs(ranks) < float("inf")
    nearest = min(max(round(ranks), 1), MOST_RANKS) if is_number else 2  # type: ignore[call-overload]
    return f"ranks must be a whole number from 1 to {MOST_RANKS}; did you mean {nearest}?"
