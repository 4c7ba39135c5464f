"""Answers what the runner must know before it starts, so that it need not import torch."""

import platform
from collections.abc import Sequence

import torch

from subclass_lab.checks._signals import Raised
from subclass_lab.results import LabError
from subclass_lab.runner import targets
from subclass_lab.runner.cells import Address, Cell
from subclass_lab.runner.plan import all_cells, plan


class Surveyor:
    """Methods return a LabError rather than raise it, so that it reaches the runner as it is."""

    def cells(
        self, only: Sequence[str], skip: Sequence[str]
    ) -> tuple[list[Cell], list[str]] | LabError:
        try:
            return plan(only, skip), [cell.id for cell in all_cells(only, skip)]
        except LabError as error:
            return error

    def environment(self, device: str) -> dict[str, str] | LabError:
        try:
            if torch.ones(1, device=device).is_meta:
                return LabError("the meta device holds no values to check")
        except Exception as error:
            return LabError(f"the device {device!r} cannot be used: {Raised.of(error).message}")
        return {
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "device": device,
        }

    def resolve(self, names: Sequence[str]) -> list[Address] | LabError:
        try:
            found = [
                address for name in names or [targets.ZOO] for address in targets.resolve(name)
            ]
        except LabError as error:
            return error
        return list(dict.fromkeys(found))
