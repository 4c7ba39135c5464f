"""What a check of one's own is written with. See docs/authoring.md."""

from subclass_lab.cell.signals import expect, skip
from subclass_lab.checks.own import check
from subclass_lab.oracle.programs import Twins
from subclass_lab.subject.instances import Subject

__all__ = ["Subject", "Twins", "check", "expect", "skip"]
