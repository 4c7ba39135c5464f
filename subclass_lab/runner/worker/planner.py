"""Answers what the runner must know before it starts, so that it need not import torch."""

import platform
from collections.abc import Sequence

import torch

from subclass_lab._torch import accelerators
from subclass_lab.cell.thrown import summarize
from subclass_lab.results import LabError
from subclass_lab.runner.worker.catalogue import all_cells, chosen_cells
from subclass_lab.subject import targets
from subclass_lab.vocabulary.address import Address


class Planner:
    cells, all_cells = staticmethod(chosen_cells), staticmethod(all_cells)

    is_a_bad_fork = staticmethod(accelerators.is_a_bad_fork)

    def environment(self, device: str) -> dict[str, str]:
        try:
            is_meta = accelerators.opened(device).type == "meta"
        except Exception as error:
            problem = f"the device {device!r} cannot be used: {summarize(error)[:120]}"
            usable = f"Available: {', '.join(accelerators.available())}"
            raise LabError(f"{problem}\n{usable}") from None
        if is_meta:
            raise LabError("the meta device holds no values to check")
        versions = {"torch": str(torch.__version__), "python": platform.python_version()}
        return versions | {"device": device}

    def resolve(self, names: Sequence[str], folder: str) -> list[Address]:
        found = (one for name in names or [targets.ZOO] for one in targets.resolve(name, folder))
        return list({address._replace(saved=None): address for address in found}.values())
