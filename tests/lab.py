"""Helpers that run the lab."""

import contextlib
import functools
import gc
import importlib
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from subclass_lab.cli import main
from subclass_lab.runner.cell_jobs import CellJob
from subclass_lab.runner.local_executor import LocalExecutor
from subclass_lab.runner.plan import targets_in
from subclass_lab.runner.scheduler import Scheduler
from subclass_lab.runner.selection import Selection
from subclass_lab.runner.worker.catalogue import chosen_cells
from subclass_lab.vocabulary.cells import Settings

TESTS = Path(__file__).parent
COMMAND = Path(sys.executable).with_name("subclass-lab")
_SCHEDULER = Scheduler(Settings(), isolate=False)


@functools.cache
def _target(subject):
    [target] = targets_in(subject)
    return target


def cells(*selectors, skip=(), checks=()):
    chosen = chosen_cells(Selection(selectors, skip, checks))[0]
    if selectors and any(cell.area == "libraries" for cell in chosen):
        import_the_libraries()
    return chosen


@functools.cache
def import_the_libraries():
    """Here, so that the fork that runs their cells does not, once for each class."""
    for name in ("transformers.models.llama.modeling_llama", "peft", "accelerate"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()


def judged(subject, *selectors, **options):
    """The results of some cells, one at a time, in this process."""
    for cell in cells(*selectors, **options):
        yield from _SCHEDULER.run_one(_target(subject), CellJob(cell, Selection(selectors)))


def executor_of(subject):
    """The one that has judged it."""
    return _target(subject).executors[False]


def cell_behind(subject, result):
    """With the calls that its search has found, and in the configuration that failed."""
    return _target(subject).verdicts[result.id].cell


def hosting(source):
    executor = LocalExecutor(source, Settings())
    executor.open()
    return executor.host


def statuses(subject, *selectors, **options):
    return {result.status for result in judged(subject, *selectors, **options)}


def require_a_sound_torch(sound_class, check):
    results = list(judged(sound_class, check))
    is_too_old = re.compile("this torch's|this peft|torch .* cannot simulate a device").match
    if all(is_too_old(result.message) for result in results):
        pytest.skip(results[0].message)
    if torch.__version__ < "2.7" and all("Cannot call numel()" in r.message for r in results):
        pytest.skip("this torch cannot take `linear` apart for a symbolic size")
    if all(result.status == "upstream" for result in results):
        pytest.skip("this torch fails the whole check, for the control too")


def invoke(*args):
    """The command in this process, which keeps its fork server from one test to the next."""
    return CliRunner(env={"COLUMNS": "120"}).invoke(main, list(map(str, args)))


def run_command(*args, cwd, input=None, **env):
    env = {**os.environ, "PYTHONPATH": str(TESTS), "COLUMNS": "120", **env}
    return subprocess.run(
        [COMMAND, *map(str, args)],
        cwd=cwd,
        env=env,
        input=input,
        capture_output=True,
        text=True,
        timeout=300,
    )


def error_of(script):
    """What a script file raises. A new interpreter for each would take most of the test's time."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError) as raised:
        patch.setattr(sys, "path", sys.path[:])
        runpy.run_path(str(script), run_name="__main__")
    return raised.value


def read_results(path):
    return json.loads(Path(path).read_text())["results"]


def altered_torch(*edits):
    """The environment of a process, and of all that it starts, whose torch has these edits."""
    paths = os.pathsep.join(map(str, [TESTS / "altered_torch", TESTS, TESTS / "devices"]))
    return {"PYTHONPATH": paths, "ALTERED_TORCH": json.dumps(edits)}
