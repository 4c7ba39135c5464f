"""Run a failing check again, and write down what it did."""

import contextlib
import dataclasses
import functools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from subclass_lab.checks._signals import Accepted, Raised, Skip, Violation, summarize
from subclass_lab.checks._subject import Subject
from subclass_lab.repro import layout
from subclass_lab.repro.interpreter import Interpreter
from subclass_lab.repro.plain_forms import PLAIN_FORMS
from subclass_lab.repro.recording import Ending, Recording
from subclass_lab.repro.script import Script, Step, essential, new_namespace, related, with_inputs
from subclass_lab.repro.sources import Value
from subclass_lab.repro.stand_ins import StandIns
from subclass_lab.repro.subject_code import Origin, SubjectCode

_FILE = "<repro script>"
_MOST_TRIALS = 150


@dataclasses.dataclass(frozen=True)
class Job:
    """``function(subject, **arguments)`` fails. Each run of it starts from a ``clean_slate``."""

    subject: Subject
    origin: Origin
    function: Callable[..., None]
    arguments: dict[str, Any]
    clean_slate: Callable[[], contextlib.AbstractContextManager[Any]]


def script_for(job: Job, is_wrong: bool, cause: str | None = None) -> str | None:
    """A script that has been seen to fail as the job does, or None if none can be written."""
    for exact in (False, True):
        interpreter, error = _trace(job, exact)
        is_same = isinstance(error, Violation) == is_wrong or isinstance(error, AssertionError)
        if error is None or isinstance(error, Skip) or not is_same:
            continue
        if isinstance(error, Violation) and not exact and cause not in (None, error.cause):
            continue
        for ending in _endings(interpreter, error):
            if text := _reduced(job, interpreter.recording.script, ending):
                return text
    return None


def keep_drafts(job: Job, keep: Callable[[list[str]], object]) -> None:
    """For a job that crashes or hangs: before each step, ``keep`` the scripts that end in it."""

    def before_step(recording: Recording) -> None:
        script = recording.script
        everything = with_inputs(script, script.steps, related(script, script.steps))
        keep([layout.as_text(script, s) for s in (essential(script, script.steps), everything)])

    _trace(job, False, before_step)


def _trace(
    job: Job, exact: bool, before_step: Callable[[Recording], object] | None = None
) -> tuple[Interpreter, Exception | None]:
    recording = Recording(before_step)
    interpreter = Interpreter(recording, PLAIN_FORMS)
    interpreter.follows_caches = before_step is not None
    arguments = {name: Value(held) for name, held in job.arguments.items()}
    with job.clean_slate():
        StandIns(interpreter, job.subject, SubjectCode(recording, job.subject, job.origin, exact))
        try:
            interpreter.call(Value(job.function), [Value(job.subject)], arguments)
        except Exception as error:
            return interpreter, error
    return interpreter, None


def _endings(interpreter: Interpreter, error: Exception) -> Iterator[Ending]:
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
        yield Ending("", last + 1, Step(f"raise AssertionError({message!r})", after=step))
        return
    said = [message, *(str(c.held[0]) for c in conditions if type(c.held) is list)]
    if interpreter.violated_by and isinstance(error, Violation):
        said.append(summarize(interpreter.violated_by))
    yield from [e for e in reversed(recording.endings) if any(e.text in s for s in said)][:3]
    for condition in conditions:
        if condition.ending:
            yield dataclasses.replace(condition.ending, text=message)
            return


def _reduced(job: Job, script: Script, ending: Ending) -> str | None:
    for step, code in ending.filled.items():
        step.code = code
    if ending.last.code.startswith("assert "):
        ending.last.code += f", {ending.text!r}"
    steps = [*script.steps[: ending.position], ending.last]
    core = essential(script, steps)
    if ending.in_two_processes:  # which only a file of its own can start
        return layout.as_text(script, core, guarded=True)

    def chosen(extra: Sequence[Step]) -> list[Step]:
        return with_inputs(script, steps, [*core, *extra])

    @functools.cache
    def fails(*extra: Step) -> bool:
        return _fails(job, layout.as_text(script, chosen(extra)), ending)

    if fails():
        return layout.as_text(script, core)
    for pool in (related(script, steps), steps):
        extra = [step for step in pool if step not in core and step.code != "None"]
        if fails(*extra):
            return layout.as_text(script, chosen(_fewest(extra, fails)))
    return None


def _fewest(steps: list[Step], fails: Callable[..., bool]) -> list[Step]:
    """Drop ever smaller runs of steps, for as long as the failure stays."""
    size, trials = len(steps), 0
    while size > 1 and trials < _MOST_TRIALS:
        size, start = (size + 1) // 2, 0
        while start < len(steps) and trials < _MOST_TRIALS:
            rest, trials = steps[:start] + steps[start + size :], trials + 1
            steps, start = (rest, start) if fails(*rest) else (steps, start + size)
    return steps


def _gist(message: str) -> str:
    return re.sub(r"\d+", "", message)[:100]


def _fails(job: Job, text: str, ending: Ending) -> bool:
    try:
        with job.clean_slate():
            exec(compile(text, _FILE, "exec"), new_namespace())
    except Exception as error:
        if ending.error:
            return _gist(summarize(error)) == _gist(ending.error)
        frames = traceback.extract_tb(error.__traceback__)
        line = next((frame.lineno for frame in frames if frame.filename == _FILE), None)
        return isinstance(error, AssertionError) and line == text.count("\n")
    except SystemExit:
        pass
    return False
