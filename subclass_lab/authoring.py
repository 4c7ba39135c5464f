"""What a check of one's own is written with. See docs/authoring.md."""

from subclass_lab._own_checks import check
from subclass_lab._signals import expect, skip
from subclass_lab.oracle.programs import Twins
from subclass_lab.subject.instances import Subject

__all__ = ["Subject", "Twins", "check", "expect", "skip"]
