"""The script so far, and the code that gives each value in it."""

import contextlib
import enum
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import BuiltinMethodType, MethodType
from typing import Any

import torch

from subclass_lab._torch import randomness
from subclass_lab.cell.thrown import Thrown
from subclass_lab.repro import naming
from subclass_lab.repro.script import Block, Role, Script, ScriptStep
from subclass_lab.repro.sources import Function, Value, is_ours, new_namespace

# Equal ones are often one object, so identity does not tell where they came from.
_SHARED = (type(None), bool, int, str, type, torch.dtype, torch.layout, torch.memory_format)
_LITERALS = (type(None), bool, int, str, bytes, range, slice)
_RANDOM_WORDS = ("dropout", "rand", "normal", "uniform", "bernoulli")


class Unspellable(Exception):
    """A value has no form that a script could hold."""


class Unfollowable(BaseException):
    """The check uses Python that the interpreter does not know. ``except Exception`` misses it."""


@dataclass
class Ending:
    """A way for the script to fail, after its first ``position`` steps.

    Attributes:
        evidence: the difference that its assertion states, or the ``Thrown`` of its last step.
        filled: code for the steps that only held a place.
    """

    evidence: object
    position: int
    last: ScriptStep
    filled: dict[ScriptStep, str] = field(default_factory=dict)
    in_two_processes: bool = False


class Recording:
    def __init__(self, before_step: Callable[["Recording"], object] | None = None) -> None:
        self.script = Script()
        self.endings: list[Ending] = []
        self.blocks: tuple[Block, ...] = ()
        self.namespace = new_namespace()
        self.quote: Callable[[Any], str] = str  # the interpreter sets both of these
        self.spell_other: Callable[[Any], str | None] = lambda obj: None
        self._before_step = before_step
        self._released = False
        self._numbers = itertools.count()
        self._known: dict[int, Value] = {}
        self._members: dict[int, tuple[Any, dict[Any, Value]]] = {}
        self._hint_ranks: dict[str, int] = {}
        for module in ("sys", "contextlib", "torch"):
            self.define(module, f"import {module}")

    def define(self, name: str, code: str) -> str:
        if name not in self.script.definitions:
            self.script.definitions[name] = code
            exec(code, self.namespace)
        return name

    def variable(self, held: Any = None) -> Value:
        name = f"_v{next(self._numbers)}"
        if self._released:
            return Value(held, name)
        self.namespace[name] = held
        return self.track(held, name)

    def track(self, held: Any, code: str) -> Value:
        """Know ``held``, and what it contains, when it turns up again."""
        value, is_new = Value(held, code), id(held) not in self._known
        if is_new and not issubclass(type(held), _SHARED) and held is not tuple():  # noqa: C408
            self._known[id(held)] = value
            for key, member in _entries(held):
                self.track(member, f"{code}[{key!r}]")
        return value

    def rename(self, held: Any, code: str) -> None:
        self._known.pop(id(held), None)
        self.track(held, code)

    def known(self, held: Any) -> Value:
        return self._known.get(id(held)) or Value(held)

    def container(self, held: Any, members: dict[Any, Value]) -> Value:
        self._members[id(held)] = held, members
        return Value(held)

    def member(self, container: Value, key: Any, held: Any) -> Value:
        if container.code:
            return Value(held, f"{container.code}[{self.spell(Value(key))}]")
        with contextlib.suppress(KeyError, TypeError):
            if (value := self._members[id(container.held)][1][key]).held is held and value.code:
                return value
        return self.known(held)

    def hint(self, value: Value, name: str, rank: int) -> None:
        """The lowest rank wins: the check's own name for a value, over a helper's."""
        if value.code and name != "_" and rank < self._hint_ranks.get(value.code, math.inf):
            self._hint_ranks[value.code], self.script.hints[value.code] = rank, name

    def add(self, code: str, held: Any = None, role: Role = "optional") -> Value:
        """A step whose value is known already."""
        value = self.variable(held)
        self.script.steps.append(ScriptStep(code, value.code, self.blocks, role))
        return value

    def run(self, code: str, action: Callable[[], Any], role: Role = "optional") -> Value:
        """A step. ``action`` does what ``code`` says; an action has no value."""
        step = ScriptStep(code, None, self.blocks, role)
        self.script.steps.append(step)
        if self._before_step:
            self._before_step(self)
        position, state = len(self.script.steps) - 1, randomness.state()
        try:
            held = action()
        except BaseException as error:
            step.raised, step.role = True, "optional"
            last = ScriptStep(code, None, step.blocks)
            self.endings.append(Ending(Thrown.of(error), position, last))
            raise
        # A faulty class may not draw where a correct one would.
        step.draws = state != randomness.state() or any(word in code for word in _RANDOM_WORDS)
        if role != "optional":
            return Value(held)
        value = self.variable(held)
        step.target = value.code
        return value

    def ending(self, evidence: object, code: str, **more: Any) -> Ending:
        return Ending(evidence, len(self.script.steps), ScriptStep(code, None, self.blocks), **more)

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.blocks = (*self.blocks, block)
        try:
            yield
        finally:
            self.blocks = tuple(other for other in self.blocks if other is not block)

    def release(self) -> None:
        """Let go of everything but weak references, here and in the script."""
        self.script.steps.append(ScriptStep("pass", role="release"))
        self._released = True
        self._members.clear()
        self._known = {k: v for k, v in self._known.items() if type(v.held) is weakref.ref}
        for name in self.namespace.keys() - self.script.definitions.keys():
            if name.startswith("_v"):
                del self.namespace[name]

    def spell(self, value: Value) -> str:
        held, cls = value.held, type(value.held)
        if code := value.code or self.known(held).code:
            return code
        if cls in _LITERALS or cls in (torch.dtype, torch.layout, torch.memory_format, torch.Size):
            return repr(held)
        if cls in (float, complex):
            return repr(held) if held - held == 0 else f"{cls.__name__}({str(held)!r})"
        if cls is torch.device:
            return f"torch.device({str(held)!r})"
        if held is ...:
            return "..."
        if cls is list and self.holds_variables(value):  # it may be stored, and then compared
            return self.add(self._display(value), held).code or ""
        if cls in (tuple, list, dict, set, frozenset):
            return self._display(value)
        if code := self.spell_other(held):
            return code
        if isinstance(held, enum.Enum):
            return f"{self.spell(Value(cls))}.{held.name}"
        if cls is Function or (callable(held) and is_ours(held)):
            return self.quote(held)
        if name := naming.name_of(held):
            if name.binds:
                self.define(name.binds, name.statement)
            return name.code
        if cls in (MethodType, BuiltinMethodType) and held.__self__ is not None:
            return f"{self.spell(self.shared(Value(held.__self__)))}.{held.__name__}"
        raise Unspellable(cls.__name__)

    def _display(self, value: Value) -> str:
        held = value.held
        keyed = held.items() if type(held) is dict else enumerate(held)
        items = {key: self.spell(self.member(value, key, member)) for key, member in keyed}
        if type(held) is dict:
            pairs = (f"{self.spell(Value(key))}: {item}" for key, item in items.items())
            return "{" + ", ".join(pairs) + "}"
        if type(held) in (set, frozenset):
            return "{" + ", ".join(sorted(items.values())) + "}" if held else "set()"
        joined = "".join(f"{item}, " for item in items.values())
        return f"({joined})" if type(held) is tuple else f"[{joined}]"

    def shared(self, value: Value) -> Value:
        """A list that a callback uses must be one object in the script too."""
        value = value if value.code else self.known(value.held)
        if type(value.held) is list:
            value = value if value.code else self.add(self._display(value), value.held)
            self.script.captured.add(value.code or "")
        return value

    def holds_variables(self, value: Value) -> bool:
        members = (self.member(value, key, member) for key, member in _entries(value.held))
        return bool(value.code) or any(map(self.holds_variables, members))


def _entries(held: Any) -> list[tuple[Any, Any]]:
    if issubclass(type(held), dict):
        return [(key, member) for key, member in held.items() if type(key) in (str, int)]
    return list(enumerate(held)) if issubclass(type(held), list | tuple) else []
