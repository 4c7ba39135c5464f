"""A program as a plain torch script: one function, called on instances and on plain tensors."""

import itertools
import re
from collections.abc import Iterator

from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.fuzz.agreement import Diverged
from subclass_lab.fuzz.pool import names_for
from subclass_lab.fuzz.program import ROOTS, Program, Topic
from subclass_lab.repro import endings, layout
from subclass_lab.repro.interpreter import Interpreter
from subclass_lab.repro.recording import Recording
from subclass_lab.repro.script import names_in
from subclass_lab.repro.sources import Value
from subclass_lab.repro.subject_code import Origin, SubjectCode
from subclass_lab.subject.instances import PLAIN_SEED, Subject
from subclass_lab.subject.specimen import VARIANT_SEED


def drafts(
    subject: Subject, origin: Origin, program: Program, divergence: Diverged | None
) -> Iterator[str]:
    """The shortest first. With no divergence, they are for a crash or a hang."""
    # The search reads every variable after each step, which can fill a cache, or be what crashes.
    for reads, exact in itertools.product((False, True), repeat=2):
        recording = Recording()
        Interpreter(recording)  # which teaches the recording to copy our helpers
        code = SubjectCode(recording, subject, origin, exact)
        roots = _define_program(recording, subject, program, divergence, reads)
        arguments = [_root(recording, code, subject, name) for name in roots]
        _call(recording, arguments, divergence)
        yield layout.as_text(recording.script, recording.script.steps)


def _define_program(
    recording: Recording, subject: Subject, program: Program, found: Diverged | None, reads: bool
) -> list[str]:
    """Returns its parameters."""
    ending = [f"return {found.expression}"] if found else []
    used = names_in("\n".join([*(step.code for step in program), *ending]))
    roots = [name for name in ROOTS if name in used]
    lines, defined = [], [*roots]
    for step in program:
        lines += [f"read({name})" for name in defined if reads]
        lines.append(step.code)
        defined += filter(None, [step.target])
    lines += ending or [f"read({name})" for name in defined if reads]
    source = f"def program({', '.join(roots)}):\n" + "".join(f"    {line}\n" for line in lines)
    for name, helper in (names_for(subject) | {"share_storage": dispatch.share_storage}).items():
        if name in used:
            spelled = recording.spell(Value(helper))
            source = re.sub(rf"(?<![\w.]){name}\b", spelled.replace("\\", r"\\"), source)
    recording.define("program", source)
    return roots


def _root(recording: Recording, code: SubjectCode, subject: Subject, name: str) -> str:
    recipe = subject.recipe
    if name == "p":
        value = code.values(subject.shape, subject.dtype, recipe.seed + PLAIN_SEED)
    else:
        seed = recipe.seed + VARIANT_SEED * ROOTS.index(name)
        value = code.build(recipe._replace(seed=seed), Value(None))
    recording.hint(value, name, 0)
    return value.code or ""


def _call(recording: Recording, arguments: list[str], divergence: Diverged | None) -> None:
    def named(code: str, name: str) -> str:
        value = recording.add(code)
        recording.hint(value, name, 0)
        recording.script.pinned.add(value.code or "")
        return value.code or ""

    def state(code: str) -> None:
        recording.run(code, lambda: None, "action")

    on_instances = f"program({', '.join(arguments)})"
    if divergence is None:
        state(on_instances)
    elif divergence.topic is Topic.STATE:
        part = endings.parts_of(divergence.expected)[divergence.got]
        is_simple = type(part.held) in (bool, int, float, str)
        is_kept = f"== {part.held!r}" if is_simple else "is not None"
        got = named(on_instances, "got")
        there, reach = (code.replace("@@", got) for code in (part.is_there, part.reach))
        state(f"assert {there} and {reach} {is_kept}")
    else:
        expected = named(f"program({', '.join(f'read({one})' for one in arguments)})", "expected")
        got = named(on_instances, "got")
        if isinstance(divergence.got, Tensor):
            values = divergence.got, divergence.expected, divergence.allowed
            state(endings.agreement(f"read({got})", expected, *values))
        else:
            state(f"assert {got} == {expected}, {str(divergence)!r}")
