"""The module in which the first release had ``WrapperTensor``; pickles may name it."""

from subclass_lab.bases import WrapperTensor  # noqa: F401
