"""From a failing program to a short one.

Hypothesis's own shrinker lives in the process that runs the program, so it cannot outlive a crash,
nor ask a control in another worker.
"""

from collections.abc import Callable, Iterator

from subclass_lab.fuzz.program import ROOTS, Program, Step

_MOST_TRIALS = 400
_NAMES = "abcdefghijklmnoqrstuvw"  # none of the roots


def shrunk(program: Program, still_fails: Callable[[Program], Program | None]) -> Program:
    """``still_fails`` returns the steps up to the failure, or None."""
    tried = {program}
    while len(tried) < _MOST_TRIALS:
        for candidate in _simpler(program):
            if candidate and candidate not in tried and len(tried) < _MOST_TRIALS:
                tried.add(candidate)
                if failing := still_fails(candidate):
                    program = failing
                    break
        else:
            break
    return _renamed(program)


def _simpler(program: Program) -> Iterator[Program]:
    for size in sorted({len(program) // 2, len(program) // 4, 1} - {0}, reverse=True):
        for start in range(0, len(program), size):
            yield _runnable(program[:start] + program[start + size :])
    for index, step in enumerate(program):
        before, after = program[:index], program[index + 1 :]
        for other in dict.fromkeys([*step.operands, "x"]) if step.target else ():
            yield before + tuple(_replaced(later, {step.new: other}) for later in after)
        if step.mode:
            yield (*before, step._replace(mode=None), *after)
        for name in (name for name in step.operands if name != "x"):
            yield _runnable((*before, _replaced(step, {name: "x"}), *after))
    if not any("x" in step.operands for step in program):
        yield tuple(_replaced(step, {"y": "x"}) for step in program)


def _replaced(step: Step, names: dict[str, str]) -> Step:
    a, b, new = (names.get(name, name) for name in (step.a, step.b, step.new))
    return step._replace(a=a, b=b, new=new)


def _runnable(program: Program) -> Program:
    defined, kept = {*ROOTS, None}, []
    for step in program:
        if defined.issuperset(step.operands):
            defined.add(step.target)
            kept.append(step)
    return tuple(kept)


def _renamed(program: Program) -> Program:
    names = dict(zip((step.new for step in program if step.target), _NAMES, strict=False))
    return tuple(_replaced(step, names) for step in program)
