"""Decide what a call is: a step of the script, a helper to follow, or the lab's bookkeeping."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch

from subclass_lab._script_forms import SCRIPT_FORMS
from subclass_lab.repro import sources
from subclass_lab.repro.quoting import Quoter
from subclass_lab.repro.recording import Recording, Unfollowable
from subclass_lab.repro.script import Role
from subclass_lab.repro.sources import Function, Value, home_of, is_copied_class, is_ours
from subclass_lab.repro.statements import Statements

Handler = Callable[..., Value]  # takes the arguments as Values

_FOLLOWED = tuple(
    f"subclass_lab.{part}"
    for part in ("checks", "oracle", "subject", "cell.signals", "_torch.modules")
)
# These packages only pass values along.
_PLUMBING = ("contextlib", "functools", "itertools", "re", "dataclasses", "torch.utils._pytree")
_LOOPS = (zip, enumerate, map, filter, any, all, range)
_STANDARD = ("builtins", "operator", "_operator", "")
_ACTION_NAMES = ("register_", "load_state_dict", "_apply")


class Interpreter(Statements):
    """Runs a check from its source, and records what it does with torch.

    It follows the lab's helpers, and the functions of ``home``, the check's own module.
    """

    def __init__(self, recording: Recording, home: str = "") -> None:
        recording.quote = quoter = Quoter(recording)
        super().__init__(recording, quoter)
        self._home, self._followed = home, (*_FOLLOWED, home)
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
            held = SCRIPT_FORMS.get(held, held)
        if is_ours(held) or (type(held) is FunctionType and home_of(held) == self._home):
            return self.follow(held, args, kwargs)
        if self._is_step(held, [*args, *kwargs.values()]):
            return self.record(Value(held), args, kwargs)
        return self.natively(held, args, kwargs, watching=True)

    def follow(self, held: Any, args: list[Value], kwargs: dict[str, Value]) -> Value:
        inner = getattr(held, "__wrapped__", None)
        is_followed = home_of(held).startswith(self._followed) or held in SCRIPT_FORMS.values()
        if not is_followed or isinstance(held, type):
            return self.natively(held, args, kwargs)
        if type(held) is FunctionType and inner:
            if not inspect.isgeneratorfunction(inner):  # so it is not a context manager
                raise Unfollowable
            generator = self.enter(sources.function_source(inner), args, kwargs).held
            return Value(contextlib.contextmanager(lambda: generator)())
        if inner:  # a cached fact about the subject
            how = self.follow if self.follows_caches else self.natively
            return how(inner if self.follows_caches else held, args, kwargs)
        if type(held) is FunctionType:
            return self.enter(sources.function_source(held), args, kwargs)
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
        is_method = getattr(held, "__objclass__", None) in torch.Tensor.__mro__[:-1]
        if is_method or owner is torch.default_generator:
            return True
        is_loop = any(held is loop for loop in _LOOPS)
        if is_loop or type(owner) in (list, dict, set, str, tuple, frozenset):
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
