"""What an instance reports about itself, and the state that it carries through operations."""

from subclass_lab.checks.metadata import (  # noqa: F401
    carried,
    constructor,
    differing,
    factory,
    lineage,
    reported,
    rows,
    spellings,
)

__all__ = ["carried", "reported"]
