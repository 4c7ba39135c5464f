"""The Python entry point."""

import os
from collections.abc import Iterable
from typing import Any

from subclass_lab._run import Run
from subclass_lab.results import LabError, Report
from subclass_lab.runner.plan import plan_for_objects, targets_in
from subclass_lab.runner.selection import Selection
from subclass_lab.vocabulary.cells import Settings


def check_subclass(
    subject: Any,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    checks: Any = None,
    strict: bool = False,
    thorough: bool = False,
    timeout: float = Settings.timeout,
    jobs: int | None = None,
    device: str = Settings.device,
    seed: int = Settings.seed,
    baseline: str | os.PathLike[str] | None = None,
    update_baseline: bool = False,
    repro_dir: str | os.PathLike[str] | None = None,
    require: str | Iterable[str] | None = None,
    min_coverage: float | None = None,
    fail_on: str | Iterable[str] | None = None,
) -> Report:
    """Run the checks, each subject in a worker of its own.

    ``subject`` is a class, an instance, a module, a state dict, a ``from_dense`` function, a
    ``SubclassInfo``, or a list or dict of them. The lab works on copies of live objects.
    ``checks`` is a check of one's own, a module or a file of them, or a list of those. The
    other options are those of ``subclass-lab check``. Findings go into the report; a subject or
    an option of the wrong kind raises ``ValueError``.
    """
    _require_positive(timeout=timeout, jobs=jobs)
    settings = Settings(str(device), seed, timeout, thorough)
    files = repro_dir, baseline, update_baseline
    gates: dict[str, Any] = {"require": require, "min_coverage": min_coverage, "fail_on": fail_on}
    run = Run(settings, jobs, strict, *files, **gates)
    plan = plan_for_objects(targets_in(subject), Selection.of(only, skip, checks), settings)
    return _if_complete(run.check(plan))


def fuzz_subclass(
    subject: Any,
    *,
    seconds: float = 30,
    seed: int = Settings.seed,
    strict: bool = False,
    timeout: float = Settings.timeout,
    jobs: int | None = None,
    device: str = Settings.device,
    repro_dir: str | os.PathLike[str] | None = None,
) -> Report:
    """Search random programs for one in which a subject parts from plain tensors.

    ``subject`` is as for ``check_subclass``, and the options are those of ``subclass-lab fuzz``.
    A finding's ``program`` is a script that fails.
    """
    _require_positive(timeout=timeout, jobs=jobs, seconds=seconds)
    settings = Settings(str(device), seed, timeout)
    run = Run(settings, jobs, strict, repro_dir)
    return _if_complete(run.fuzz(plan_for_objects(targets_in(subject), None, settings), seconds))


def _require_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise LabError(f"{name} must be positive, got {value}")


def _if_complete(report: Report) -> Report:
    if not report.complete:
        raise KeyboardInterrupt
    return report
