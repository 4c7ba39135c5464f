"""What an instance reports about itself, and the state that it carries through operations."""

from subclass_lab.checks.metadata import carried, constructor, differing, lineage, reported, rows  # noqa: F401

__all__ = ["carried", "reported"]
