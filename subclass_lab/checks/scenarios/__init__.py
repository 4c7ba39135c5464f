"""Each workflow from end to end, on a small model, as its users run it.

A scenario belongs to the area whose processes and libraries it needs. A script copies it whole, so
it keeps to plain torch code, and raises the lab's signals only inside helpers that are ``SETTLED``.
"""

from subclass_lab.checks.scenarios import (  # noqa: F401
    compiled,
    learning,
    on_ranks,
    serving,
    shard_loading,
    storing,
    with_libraries,
)
