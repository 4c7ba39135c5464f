"""The Python entry point."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from subclass_lab.checks._building import name_of
from subclass_lab.results import LabError, Report
from subclass_lab.runner import repros, targets
from subclass_lab.runner.cells import Settings, split_selectors
from subclass_lab.runner.entries import Entry, Survey
from subclass_lab.runner.executors import preload_for, unwrapped
from subclass_lab.runner.fuzzing import Fuzzing
from subclass_lab.runner.run import Run
from subclass_lab.runner.surveyor import Surveyor


def entries_for(subjects: Any) -> list[Entry]:
    """The subjects in what a caller passed, each with its address if it has one."""
    if isinstance(subjects, Iterable) and not hasattr(subjects, "__getitem__"):
        subjects = list(subjects)  # dict views and generators
    entries = []
    for _, obj in targets.flatten(subjects, "the subject"):
        given = targets.as_given(obj, "the subject")
        entries.append(Entry(targets.locate(obj), given, name_of(given)))
    if not entries:
        raise LabError("there is no subject to check")
    return entries


def _path(given: str | os.PathLike[str] | None) -> Path | None:
    return None if given is None else Path(given)


def check_subclass(
    subject: Any,
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    strict: bool = False,
    thorough: bool = False,
    timeout: float = Settings.timeout,
    jobs: int | None = None,
    device: str = Settings.device,
    seed: int = Settings.seed,
    baseline: str | os.PathLike[str] | None = None,
    update_baseline: bool = False,
    repro_dir: str | os.PathLike[str] | None = None,
) -> Report:
    """Run the checks, each subject in a worker of its own.

    ``subject`` is a class, a ``from_dense`` function, a ``SubclassInfo``, or a list or dict of
    them. The options are those of ``subclass-lab check``. Findings go into the report; a subject
    or an option of the wrong kind raises ``ValueError``.
    """
    _require_positive(timeout=timeout, jobs=jobs)
    settings = Settings(str(device), seed, timeout, thorough)
    run = Run(settings, jobs, strict, _path(baseline), update_baseline, _path(repro_dir))
    only, skip = split_selectors(only), split_selectors(skip)
    preload_for(only, skip)
    cells, every_id = unwrapped(Surveyor().cells(only, skip))
    environment = unwrapped(Surveyor().environment(settings.device))
    return _if_complete(run.execute(Survey(environment, cells, every_id, entries_for(subject))))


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
    _require_positive(timeout=timeout, jobs=jobs)
    settings = Settings(str(device), seed, timeout)
    return fuzz_entries(entries_for(subject), settings, seconds, jobs, strict, _path(repro_dir))


def fuzz_entries(
    entries: list[Entry],
    settings: Settings,
    seconds: float,
    jobs: int | None,
    strict: bool,
    repro_dir: Path | None,
) -> Report:
    _require_positive(seconds=seconds)
    if repro_dir:
        repros.prepare(repro_dir)
    survey = Survey(unwrapped(Surveyor().environment(settings.device)), [], [], entries)
    return _if_complete(Fuzzing(survey, settings, seconds).run(jobs, strict, repro_dir))


def _require_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise LabError(f"{name} must be positive, got {value}")


def _if_complete(report: Report) -> Report:
    if not report.complete:
        raise KeyboardInterrupt
    return report
