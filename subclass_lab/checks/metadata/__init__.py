"""What an instance reports about itself, and the state that it carries through operations."""

from subclass_lab.checks.metadata import (  # noqa: F401
    carried,
    constructor,
    differing,
    factory,
    lineage,
    reported,
    rows,
)

__all__ = ["carried", "reported"]
