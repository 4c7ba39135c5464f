"""What a run will do: its targets and its cells."""

import contextlib
import functools
import itertools
import os
import shlex
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from subclass_lab.diagnosis.verdicts import Verdict
from subclass_lab.processes import starting
from subclass_lab.processes.stops import NO_ANSWER
from subclass_lab.processes.worker import Worker
from subclass_lab.results import LabError, Result
from subclass_lab.runner import worker as in_child
from subclass_lab.runner.executors import (
    IMPORT_SECONDS,
    Executor,
    misses_a_gpu,
    preload_for,
    setup_call,
)
from subclass_lab.runner.selection import Selection, select
from subclass_lab.vocabulary.address import Address
from subclass_lab.vocabulary.cells import Cell, Settings
from subclass_lab.vocabulary.profiles import Divergence, OwnFunction, Profile
from subclass_lab.vocabulary.roles import Standing


class Scratch:
    """A folder for copies of live objects, which lasts as long as a target refers to it."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="lab-")
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not in a fork
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(eq=False)
class Target:
    """A subject to run, and what the run learns of it.

    Attributes:
        obj: the object itself, if the caller passed one.
        problem: why it cannot be imported or built.
        executors: by whether they are isolated.
        verdicts, scripts: by the id of the result that each comes from.
        lines: those of its class's files that have run.
        red_cells: the ids of those that keep a workflow from working.
    """

    address: Address | None
    obj: Any = None
    name: str = ""
    profile: Profile | None = None
    problem: str | None = None
    executors: dict[bool, Executor] = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    scripts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    scratch: Scratch | None = None
    lines: set[tuple[str, int]] = field(default_factory=set)
    functions: list[OwnFunction] = field(default_factory=list)
    divergence: Divergence | None = None
    red_cells: set[str] = field(default_factory=set)
    standing: Standing | None = None

    def standing_by(self, executor: Executor) -> Standing:
        """If asking stops the worker, so will some cell, and nothing narrows its roles."""
        if self.standing is None:
            standing = Standing()
            with contextlib.suppress(*NO_ANSWER):
                standing = executor.call("standing", timeout=executor.settings.timeout)
            self.standing = standing
        return self.standing

    def rerun_command(self, command: Sequence[str], settings: Settings) -> str | None:
        if not (self.address and self.address.module):
            return None
        words = ["subclass-lab", command[0], str(self.address), *command[1:]]
        for name, value in settings.unusual().items():
            shown = f"{value:g}" if name == "timeout" else str(value)
            words += [f"--{name}"] if value is True else [f"--{name}", shown]
        words += ["--no-config"] * settings.is_configured
        return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


class Plan(NamedTuple):
    environment: dict[str, str]
    cells: list[Cell]
    every_id: list[str]  # chosen or not
    targets: list[Target]
    selection: Selection = Selection()


def plan_for_names(names: Sequence[str], selection: Selection | None, settings: Settings) -> Plan:
    """The user's code is imported in a child. With no selection, there are no cells."""
    try:
        return _plan_for_names(names, selection, settings, settings.is_real)
    except LabError as error:
        if settings.is_real or not misses_a_gpu(error):
            raise
    return _plan_for_names(names, selection, settings, sees_gpus=True)


def _plan_for_names(
    names: Sequence[str], selection: Selection | None, settings: Settings, sees_gpus: bool
) -> Plan:
    with _planner(selection, sees_gpus) as ask:
        cells, every_id = ask("loading the checks", "cells", selection) if selection else ([], [])
        environment = ask(f"trying the device {settings.device}", "environment", settings.device)
        scratch = Scratch()
        addresses = ask(f"importing {', '.join(names)}", "resolve", names, scratch.path)
    targets = [Target(address, scratch=scratch) for address in addresses]
    return Plan(environment, cells, every_id, targets, selection or Selection())


def plan_for_objects(found: list[Target], selection: Selection | None, settings: Settings) -> Plan:
    """Listing the operators or trying a device here would spoil the caller's own forks."""
    from subclass_lab._torch import accelerators
    from subclass_lab.runner.worker import catalogue

    runs_here = settings.device == "cpu" and not any(target.address for target in found)
    if runs_here and not accelerators.may_be_present():
        cells = catalogue.all_cells(selection) if selection else []  # they will run here too
        environment = environment_of(settings.device)
    else:
        with _planner(selection, settings.is_real) as ask:
            built_in = selection and selection._replace(checks=())
            cells = ask("loading the checks", "all_cells", built_in) if built_in else []
            environment = ask(
                f"trying the device {settings.device}", "environment", settings.device
            )
        cells += catalogue.own_cells(selection.checks) if selection else []
    chosen = select(cells, selection.only, selection.skip) if selection else []
    return Plan(environment, chosen, [cell.id for cell in cells], found, selection or Selection())


def environment_of(device: str) -> dict[str, str]:
    from subclass_lab.runner.worker.planner import Planner

    if device == "cpu":
        return Planner().environment(device)
    with _planner(None, Settings(device).is_real) as ask:
        return ask(f"trying the device {device}", "environment", device)


@contextlib.contextmanager
def _planner(selection: Selection | None, sees_gpus: bool) -> Iterator[Callable[..., Any]]:
    if selection:
        preload_for(selection.only, selection.skip)
    start = functools.partial(Worker, in_child.start, "planner:Planner", sees_gpus=sees_gpus)
    with contextlib.closing(start()) as worker:
        ask = functools.partial(setup_call, worker, timeout=IMPORT_SECONDS)
        if not ask("starting", "is_a_bad_fork"):
            yield ask
            return
    starting.stop_forking()
    with contextlib.closing(start()) as worker:
        yield functools.partial(setup_call, worker, timeout=IMPORT_SECONDS)


def targets_in(subjects: Any) -> list[Target]:
    """The subjects in what a caller passed, each with its address if it has one."""
    from subclass_lab.subject import building, saved_specimens, targets
    from subclass_lab.subject.specimen import Specimen

    if isinstance(subjects, Iterable) and not hasattr(subjects, "__getitem__"):
        subjects = list(subjects)  # dict views and generators
    found = []
    for _, obj in targets.flatten(subjects, "the subject"):
        given = targets.as_given(obj, "the subject")
        target = Target(None, given, building.name_of(given))
        if isinstance(given, Specimen):  # importing it again might give another object
            target.scratch = Scratch()
            if saved := saved_specimens.save(given, target.scratch.path):
                target.address = Address("", None, target.name, saved=saved)
        else:
            target.address = targets.locate(obj)
        found.append(target)
    if not found:
        raise LabError("there is no subject to check")
    return found


def distinct_names(found: Sequence[Target]) -> list[str]:
    """Two subjects of one name must not be taken for one."""
    taken: list[str] = []
    for target in found:
        numbered = (f"{target.name} ({count})" for count in itertools.count(2))
        taken.append(next(n for n in itertools.chain([target.name], numbered) if n not in taken))
    return taken
