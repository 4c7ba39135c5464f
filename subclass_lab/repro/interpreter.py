"""Decide what a call is: a step of the script, a helper to follow, or the lab's bookkeeping."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch

from subclass_lab.repro.quoting import Quoter
from subclass_lab.repro.recording import Recording
from subclass_lab.repro.script import Role
from subclass_lab.repro.sources import (
    Function,
    Value,
    function_source,
    home_of,
    is_copied_class,
    is_ours,
)
from subclass_lab.repro.statements import Statements

Handler = Callable[..., Value]  # takes the arguments as Values

_FOLLOWED = ("subclass_lab.checks", "subclass_lab.repro")
# These packages only pass values along.
_PLUMBING = ("contextlib", "functools", "itertools", "re", "dataclasses", "torch.utils._pytree")
_LOOPS = (zip, enumerate, map, filter, any, all, range)
_STANDARD = ("builtins", "operator", "_operator", "")
_ACTION_NAMES = ("register_", "load_state_dict", "_apply")


class Interpreter(Statements):
    """Runs a function of ours from its source, and records what it does with torch.

    Args:
        plain_forms: by helper, a simpler function to follow or to copy in its place.
    """

    def __init__(self, recording: Recording, plain_forms: Mapping[Any, Callable[..., Any]]) -> None:
        recording.quote = quoter = Quoter(recording, plain_forms)
        super().__init__(recording, quoter)
        self._plain_forms = plain_forms
        self.handlers: dict[Any, Handler] = {}
        self.follows_caches = False

    def call(self, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
        held = callee.held
        if callee.code:
            return self.record(callee, args, kwargs)
        if type(held) is functools.partial:
            known = self.recording.known
            preset = {name: known(value) for name, value in held.keywords.items()}
            return self.call(known(held.func), [*map(known, held.args), *args], preset | kwargs)
        if type(held) is Function:
            return self.enter(held, args, kwargs)
        if type(held) is MethodType and is_ours(held):
            return self.call(Value(held.__func__), [Value(held.__self__), *args], kwargs)
        if handler := self.handlers.get(id(held)):
            return handler(*args, **kwargs)
        if is_copied_class(held):
            return self.record(callee, args, kwargs)
        with contextlib.suppress(TypeError):  # unhashable
            held = self._plain_forms.get(held, held)
        if is_ours(held):
            return self.follow(held, args, kwargs)
        if self._is_step(held, [*args, *kwargs.values()]):
            return self.record(Value(held), args, kwargs)
        return self.natively(held, args, kwargs, watching=True)

    def follow(self, held: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
        inner = getattr(held, "__wrapped__", None)
        if not home_of(held).startswith(_FOLLOWED) or isinstance(held, type):
            return self.natively(held, args, kwargs)
        if type(held) is FunctionType and inner:  # a context manager
            manager = contextlib.contextmanager(
                lambda: self.enter(function_source(inner), args, kwargs).held
            )
            return Value(manager())
        if inner:  # a cached fact about the subject
            return (
                self.follow(inner, args, kwargs)
                if self.follows_caches
                else self.natively(held, args, kwargs)
            )
        if type(held) is FunctionType:
            return self.enter(function_source(held), args, kwargs)
        return self.call(Value(held.__call__), args, kwargs)

    def natively(
        self, held: Any, args: list[Value], kwargs: dict[str, Value], watching: bool = False
    ) -> Value:
        """With ``watching``, the helpers of ours that it is given are still followed."""

        def passed(value: Value) -> Any:
            is_helper = type(value.held) in (FunctionType, MethodType) and is_ours(value.held)
            if watching and is_helper and held is not functools.partial:
                return lambda *args, **kwargs: self.call_from_outside(value.held, args, kwargs)
            return value.held

        named = {name: passed(value) for name, value in kwargs.items()}
        return self.recording.known(held(*map(passed, args), **named))

    def _is_step(self, held: Any, arguments: list[Value]) -> bool:
        owner, home = getattr(held, "__self__", None), home_of(held)
        if (
            owner is torch.default_generator
            or getattr(held, "__objclass__", None) in (torch.Tensor.__mro__[:-1])
        ):
            return True
        if type(owner) in (list, dict, set, str, tuple, frozenset) or any(
            held is f for f in _LOOPS
        ):
            return False
        if home in _STANDARD:
            return any(value.code for value in arguments)
        return home not in _PLUMBING and not is_ours(type(owner))

    def record(self, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
        recording, code = self.recording, []

        def spell() -> str:
            spelled = [recording.spell(value) for value in args]
            spelled += [f"{name}={recording.spell(value)}" for name, value in kwargs.items()]
            code.extend([recording.spell(callee), *spelled])
            return f"{code[0]}({', '.join(spelled)})"

        def act() -> Any:
            if not code:
                return self.natively(callee.held, args, kwargs).held
            # A callback or a class of ours runs as the script has it.
            named = {name: self._as_copied(value) for name, value in kwargs.items()}
            return self._as_copied(callee)(*map(self._as_copied, args), **named)

        steps = recording.script.steps
        count = len(steps)
        result = self.step(spell, act)
        if code and len(steps) > count:
            steps[-1].role = _role(code[0], result, [*args, *kwargs.values()], "out" in kwargs)
        return result

    def _as_copied(self, value: Value) -> Any:
        if value.code or not (callable(value.held) and is_ours(value.held)):
            return value.held
        return eval(self.recording.spell(value), self.recording.namespace)


def _role(callee: str, result: Value, arguments: list[Value], has_out: bool) -> Role:
    name = callee.rpartition(".")[2]
    if name == "manual_seed" and callee.startswith("torch."):
        return "seed"
    if callee.startswith("torch.") and name.startswith("set_"):
        return "optional"
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_in_place |= any(value.held is result.held and value.code for value in arguments[:1])
    is_action = name.startswith(_ACTION_NAMES) or callee.startswith("gc.")
    is_query = callee in ("getattr", "next") or not callee.strip("_v0123456789")
    returns_nothing = result.held is None and not is_query
    return "action" if returns_nothing or has_out or is_in_place or is_action else "optional"
