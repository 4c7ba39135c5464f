"""The steps of a script, and which of them an ending needs."""

import ast
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

# An action is what the check meant to do, and stays. Anything else stays only if the failure
# needs it: dropping a read or a setting cannot make a correct class fail.
Role = Literal["action", "optional", "seed", "release"]


@functools.lru_cache(maxsize=4096)
def names_in(code: str) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name))


@dataclass(eq=False)
class Block:
    """``with context as target``, or a ``try`` whose handler ``excused`` ends the script well."""

    context: str | None = None
    target: str | None = None
    excused: str | None = None

    @property
    def uses(self) -> frozenset[str]:
        return names_in(self.context or self.excused or "")


@dataclass(eq=False)
class ScriptStep:
    code: str
    target: str | None = None
    blocks: tuple[Block, ...] = ()
    role: Role = "optional"
    raised: bool = False
    draws: bool = False  # random numbers
    after: "ScriptStep | None" = None  # one that it speaks of, though they share no variable

    @property
    def uses(self) -> frozenset[str]:
        return names_in(self.code).union(*(block.uses for block in self.blocks))


@dataclass
class Script:
    """``definitions`` are imports, functions and classes, by the name that each binds."""

    steps: list[ScriptStep] = field(default_factory=list)
    definitions: dict[str, str] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)  # a good name for a variable
    pinned: set[str] = field(default_factory=set)  # variables that keep a line of their own
    captured: set[str] = field(default_factory=set)  # lists that callbacks write to


def reachable(names: Iterable[str], definitions: Mapping[str, str]) -> set[str]:
    """These names, and those that their definitions use."""
    found: set[str] = set()
    pending = list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += names_in(definitions.get(name, ""))
    return found


def with_inputs(
    script: Script, steps: Sequence[ScriptStep], wanted: Iterable[ScriptStep]
) -> list[ScriptStep]:
    """The wanted ones among ``steps``, and those that compute their variables."""
    kept = set(wanted)
    needed: set[str] = set()
    for step in reversed(steps):
        if step in kept or step.target in needed:
            kept.add(step)
            needed |= reachable(step.uses, script.definitions)
    return [step for step in steps if step in kept]


def related(script: Script, steps: Sequence[ScriptStep]) -> list[ScriptStep]:
    """The steps that share variables with the last, at any remove, and the global ones."""
    variables = {step.target for step in steps} | {b.target for s in steps for b in s.blocks}
    touched = {
        step: (reachable(step.uses, script.definitions) | {step.target}) & (variables - {None})
        for step in steps
    }
    linked, size = set(touched[steps[-1].after or steps[-1]]), -1
    while size != len(linked):
        size = len(linked)
        for names in touched.values():
            if names & linked:
                linked |= names
    used = set().union(*(step.uses for step in steps))
    return [
        step
        for step, names in touched.items()
        if names & linked or not names or (names == {step.target} and step.target not in used)
    ]


def _hands_over_callback(script: Script, step: ScriptStep) -> bool:
    names = names_in(step.code)
    is_direct = "lambda" in step.code or ".append" in step.code.partition("(")[2]
    called = names if is_direct else names & script.definitions.keys()
    reached = reachable(called, script.definitions)
    return not reached.isdisjoint(script.captured)


def essential(script: Script, steps: Sequence[ScriptStep]) -> list[ScriptStep]:
    """The last step, the actions on what it looks at, and the seeds that those draw from."""
    calling = {step.target for step in steps if _hands_over_callback(script, step)}
    actions = [
        step
        for step in related(script, steps)
        if step.role in ("action", "release")
        or (not step.raised and _hands_over_callback(script, step))
        or any(block.context in calling for block in step.blocks if block.context)
    ]
    kept = with_inputs(script, steps, [*actions, steps[-1]])
    seeds, latest = [], None
    for step in steps:
        latest = step if step.role == "seed" else latest
        if latest and step.draws and step in kept:
            seeds.append(latest)
    return with_inputs(script, steps, [*kept, *seeds])
