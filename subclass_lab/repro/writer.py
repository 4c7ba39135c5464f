"""Run a failing check again, and write down what it did."""

import contextlib
import dataclasses
import functools
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from subclass_lab._torch import simulated
from subclass_lab.cell.signals import Accepted, Raised, Signal, Skip, Violation
from subclass_lab.cell.thrown import Thrown, summarize
from subclass_lab.repro import layout
from subclass_lab.repro.interpreter import Interpreter
from subclass_lab.repro.recording import Ending, Recording, Unfollowable
from subclass_lab.repro.script import Script, ScriptStep, essential, related, with_inputs
from subclass_lab.repro.sources import Value, new_namespace
from subclass_lab.repro.stand_ins import StandIns
from subclass_lab.repro.subject_code import Origin, SubjectCode
from subclass_lab.subject.instances import Subject

_FILE = "<repro script>"
_MOST_TRIALS = 150


@dataclasses.dataclass(frozen=True)
class FailingRun:
    """``function(subject, **arguments)`` fails. Each run of it starts from a ``clean_slate``."""

    subject: Subject
    origin: Origin
    function: Callable[..., None]
    arguments: dict[str, Any]
    clean_slate: Callable[[], contextlib.AbstractContextManager[Any]]


def script_for(run: FailingRun, failure: BaseException) -> str | None:
    """A script that has been seen to end in this failure, or None if none can be written."""
    is_wrong = isinstance(failure, Violation | AssertionError)
    cause = failure.cause if isinstance(failure, Violation) else None
    for exact in (False, True):
        try:
            interpreter, error = _trace(run, exact)
        except Unfollowable:
            return None
        is_same = isinstance(error, Violation) == is_wrong or isinstance(error, AssertionError)
        if error is None or isinstance(error, Skip) or not is_same:
            continue
        if isinstance(error, Violation) and not exact and cause not in (None, error.cause):
            continue
        for ending in _endings(interpreter, error):
            text = _reduced(run, interpreter.recording.script, ending)
            # Here a cache may hold a tensor of the other device, which a new process would not.
            is_in_doubt = simulated.is_registered() and isinstance(ending.evidence, Thrown)
            if text and (not is_in_doubt or _fails_as_a_file(text, ending)):
                return text
    return None


def keep_drafts(run: FailingRun, keep: Callable[[list[str]], object]) -> None:
    """For a run that crashes or hangs: before each step, ``keep`` the scripts that end in it."""

    def before_step(recording: Recording) -> None:
        script = recording.script
        everything = with_inputs(script, script.steps, related(script, script.steps))
        keep([layout.as_text(script, s) for s in (essential(script, script.steps), everything)])

    with contextlib.suppress(Unfollowable):
        _trace(run, False, before_step)


def _trace(
    run: FailingRun, exact: bool, before_step: Callable[[Recording], object] | None = None
) -> tuple[Interpreter, BaseException | None]:
    recording = Recording(before_step)
    interpreter = Interpreter(recording, run.function.__module__)
    interpreter.follows_caches = before_step is not None
    arguments = {name: Value(held) for name, held in run.arguments.items()}
    with run.clean_slate():
        StandIns(interpreter, run.subject, SubjectCode(recording, run.subject, run.origin, exact))
        try:
            interpreter.call(Value(run.function), [Value(run.subject)], arguments)
        except (Exception, Signal) as error:
            return interpreter, error
    return interpreter, None


def _endings(interpreter: Interpreter, error: BaseException) -> Iterator[Ending]:
    """The endings that may state the error, the likeliest first."""
    recording = interpreter.recording
    is_signal = isinstance(error, Violation | Raised)
    message = error.message if is_signal else summarize(error)  # type: ignore[attr-defined]
    conditions = interpreter.violated[::-1] if isinstance(error, Violation) else []
    if isinstance(error, Accepted) and interpreter.unraised:
        block, kind = interpreter.unraised
        block.excused = block.excused or recording.spell(kind)
        last = max(i for i, step in enumerate(recording.script.steps) if block in step.blocks)
        step = recording.script.steps[last]
        step.role = "action"
        yield Ending("", last + 1, ScriptStep(f"raise AssertionError({message!r})", after=step))
        return
    evidence = [error.thrown if isinstance(error, Raised) else Thrown.of(error)]
    if isinstance(error, Violation):
        handled = interpreter.violated_by and Thrown.of(interpreter.violated_by)
        evidence = [error.evidence, getattr(error.evidence, "thrown", None), handled]  # type: ignore[list-item]
    yield from [e for e in reversed(recording.endings) if e.evidence in evidence][:3]
    for condition in conditions:
        if condition.ending:
            yield dataclasses.replace(condition.ending, evidence=message)
            return


def _reduced(run: FailingRun, script: Script, ending: Ending) -> str | None:
    for step, code in ending.filled.items():
        step.code = code
    if ending.last.code.startswith("assert "):
        ending.last.code += f", {str(ending.evidence)!r}"
    steps = [*script.steps[: ending.position], ending.last]
    core = essential(script, steps)
    if ending.in_two_processes:
        text = layout.as_text(script, core, guarded=True)
        return text if _fails_as_a_file(text, ending) else None

    def chosen(extra: Sequence[ScriptStep]) -> list[ScriptStep]:
        return with_inputs(script, steps, [*core, *extra])

    @functools.cache
    def fails(*extra: ScriptStep) -> bool:
        return _fails(run, layout.as_text(script, chosen(extra)), ending)

    if fails():
        return layout.as_text(script, core)
    for pool in (related(script, steps), steps):
        extra = [step for step in pool if step not in core and step.code != "None"]
        if fails(*extra):
            return layout.as_text(script, chosen(_fewest(extra, fails)))
    return None


def _fewest(steps: list[ScriptStep], fails: Callable[..., bool]) -> list[ScriptStep]:
    """Drop ever smaller runs of steps, for as long as the failure stays."""
    size, trials = len(steps), 0
    while size > 1 and trials < _MOST_TRIALS:
        size, start = (size + 1) // 2, 0
        while start < len(steps) and trials < _MOST_TRIALS:
            rest, trials = steps[:start] + steps[start + size :], trials + 1
            steps, start = (rest, start) if fails(*rest) else (steps, start + size)
    return steps


def _fails_as_a_file(text: str, ending: Ending) -> bool:
    """Only a file of its own can start another process."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(text, encoding="utf-8")
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, os.path.join(folder, "script.py")]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    is_thrown = isinstance(ending.evidence, Thrown)
    name = str(ending.evidence).partition(":")[0] if is_thrown else "AssertionError"
    return bool(done.returncode) and name in done.stderr


def _fails(run: FailingRun, text: str, ending: Ending) -> bool:
    try:
        with run.clean_slate():
            exec(compile(text, _FILE, "exec"), new_namespace())
    except (Exception, Signal) as error:
        if isinstance(ending.evidence, Thrown):
            return Thrown.of(error).gist == ending.evidence.gist
        frames = traceback.extract_tb(error.__traceback__)
        line = next((frame.lineno for frame in frames if frame.filename == _FILE), None)
        return isinstance(error, AssertionError) and line == text.count("\n")
    except SystemExit:
        pass
    return False
