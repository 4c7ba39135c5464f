"""Memory follows the number of jobs, and not that of subjects."""

import multiprocessing

import pytest

from lab import cells
from sound import Grouped, Labelled, Measured, Sized
from subclass_lab.runner.cell_jobs import CellJob
from subclass_lab.runner.plan import targets_in
from subclass_lab.runner.scheduler import Scheduler
from subclass_lab.vocabulary.cells import Settings
from subclass_lab.zoo import LoggingTensor, NonWrapperTensor, QuantizedTensor

pytestmark = pytest.mark.slow


def test_workers_do_not_pile_up():
    """Each family has a control and a reference, and each of those its groups of ranks."""
    classes = Measured, Sized, Labelled, Grouped, LoggingTensor, NonWrapperTensor, QuantizedTensor
    jobs = [
        CellJob(cell)
        for cell in cells("fsdp-keeps-the-class", "devices.map-location[*=dict,*torch]")
    ]
    earlier, alive = len(multiprocessing.active_children()), []

    def count(_):
        alive.append(len(multiprocessing.active_children()) - earlier)

    work = {target: jobs for cls in classes for target in targets_in(cls)}
    Scheduler(Settings(), on_progress=count).run(work, 1)
    assert sum(r.status == "upstream" for t in work for r in t.results.values()) >= 4
    assert 3 < max(alive) <= 16
    assert len(multiprocessing.active_children()) == earlier
