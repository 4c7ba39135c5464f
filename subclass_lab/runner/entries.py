"""The subjects of a run: finding them, and opening each where it will run."""

import contextlib
import dataclasses
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from subclass_lab._process import Worker
from subclass_lab.results import LabError, Report, Result
from subclass_lab.runner.cells import Address, Cell, Profile, Settings
from subclass_lab.runner.executors import (
    IMPORT_SECONDS,
    CannotImport,
    Executor,
    LocalExecutor,
    WorkerExecutor,
    host,
    preload_for,
    setup_call,
)

BUILD_ID = "setup.build"
IN_PROCESS = "it has no import address, so it ran in this process, with no time limit or isolation"


@dataclass
class Entry:
    """A subject to run. ``obj`` is set when the caller passed the object itself."""

    address: Address | None
    obj: Any = None
    name: str = ""
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    scripts: dict[str, str] = field(default_factory=dict)  # by the id of the cell they come from
    executor: Executor | None = None


class Survey(NamedTuple):
    environment: dict[str, str]
    cells: list[Cell]
    every_id: list[str]  # chosen or not
    entries: list[Entry]


def survey(
    targets: Sequence[str], only: Sequence[str], skip: Sequence[str], settings: Settings
) -> Survey:
    """The user's code is imported in a child."""
    preload_for(only, skip)
    with contextlib.closing(Worker(host, "Surveyor")) as worker:

        def ask(doing: str, method: str, *args: Any) -> Any:
            return setup_call(worker, doing, method, *args, timeout=IMPORT_SECONDS)

        cells, every_id = ask("loading the checks", "cells", only, skip)
        environment = ask(f"trying the device {settings.device}", "environment", settings.device)
        addresses = ask(f"importing {', '.join(targets)}", "resolve", targets)
    return Survey(environment, cells, every_id, [Entry(address) for address in addresses])


def open_in_worker(entry: Entry, settings: Settings) -> Profile | None:
    """None, with the address dropped, if a worker does not find the caller's object there."""
    executor = entry.executor = WorkerExecutor(entry.address, settings)
    try:
        profile = executor.open()
    except LabError as error:
        if entry.obj is None or (
            executor.name == entry.name and not isinstance(error, CannotImport)
        ):
            raise
    else:
        if entry.obj is None or executor.name == entry.name:
            return profile
    executor.close()
    entry.address = None
    return None


def open_here(entry: Entry, settings: Settings) -> Profile:
    source = entry.address if entry.obj is None else entry.obj
    entry.executor = LocalExecutor(source, settings, entry.address)
    return entry.executor.open()


def open_entry(entry: Entry, settings: Settings, in_worker: bool) -> Profile | None:
    profile = (open_in_worker if in_worker else open_here)(entry, settings)
    if profile:
        entry.name = profile.name
        entry.notes += [*profile.notes, *[IN_PROCESS] * (entry.address is None)]
    return profile


def give_up(entry: Entry, error: LabError) -> None:
    entry.name = entry.executor.name if entry.executor else entry.name
    if entry.address and entry.address.optional:
        entry.notes.append("left out: it cannot be built alone; name it as a target to see why")
    else:
        entry.results.append(Result(entry.name, BUILD_ID, "setup", "error", message=str(error)))


def target_of(address: Address) -> str:
    """What to type to name this subject."""
    place = address.file or address.seen_in
    with contextlib.suppress(ValueError):  # on another drive
        place = place and min(os.path.relpath(place), place, key=len)
    indexes = "".join(f"[{index}]" for index in address.indexes)
    return f"{place or address.module}:{address.attribute}{indexes}"


def rerun_command(entry: Entry, command: Sequence[str], settings: Settings) -> str | None:
    if entry.address is None:
        return None
    words = ["subclass-lab", command[0], target_of(entry.address), *command[1:]]
    for name in ("device", "seed", "timeout"):
        if (value := getattr(settings, name)) != getattr(Settings, name):
            words += [f"--{name}", f"{value:g}" if name == "timeout" else str(value)]
    words += ["--thorough"] * settings.thorough + ["--no-config"] * settings.is_configured
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def distinct(names: Sequence[str]) -> list[str]:
    """Two subjects of one name must not be taken for one."""
    taken: dict[str, None] = {}
    for name in names:
        unique, count = name, 1
        while unique in taken:
            count += 1
            unique = f"{name} ({count})"
        taken[unique] = None
    return list(taken)


def report_of(survey: Survey, strict: bool, complete: bool) -> Report:
    entries = [entry for entry in survey.entries if entry.results or entry.notes]
    for entry, name in zip(entries, distinct([entry.name for entry in entries]), strict=True):
        if name != entry.name:
            entry.name = name
            entry.results = [dataclasses.replace(r, subject=name) for r in entry.results]
    return Report(
        survey.environment,
        tuple(result for entry in entries for result in entry.results),
        {entry.name: entry.notes for entry in entries},
        {entry.name: entry.stale for entry in entries if entry.stale},
        strict,
        complete,
    )
