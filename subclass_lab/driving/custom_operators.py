"""The custom operators that a class's handlers call, with the arguments that they get."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from subclass_lab._torch import dispatch
from subclass_lab._torch.dispatch import TorchDispatchMode
from subclass_lab.cell.signals import may_refuse
from subclass_lab.driving.attempts import operands_of, perform
from subclass_lab.driving.pool import budget_for, driven_handlers, ground_of
from subclass_lab.driving.steering import Driver
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.driven import DrivenCall

_CALLS, _FIRST_CALLS = 32, 10  # of each handler; and before it must have called one
_KINDS = 4  # of arguments, for each operator


class CustomCalls(TorchDispatchMode):
    """Notes each call of an operator that is not torch's own."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:
            return NotImplemented  # the class's handler runs, and this mode sees what it calls
        if (
            func.namespace not in ("aten", "prim", "prims", "profiler")
            and "c10d" not in func.namespace
        ):
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


def custom_calls_in(subject: Subject, call: DrivenCall) -> list[Any]:
    operands, mode = operands_of(subject, call), CustomCalls()
    with mode:
        perform(call, operands)
    return mode.calls


def calls_with_custom_operators(subject: Subject) -> Iterator[DrivenCall]:
    """For each operator, a few that give it unlike arguments."""
    kinds: dict[Any, set[object]] = defaultdict(set)
    for name in driven_handlers(subject):
        for call, (func, *arguments) in _custom_calls_of(subject, name):
            kind = tuple((x.dim(), x.dtype) for x in dispatch.tensors_in(arguments))
            if kind not in kinds[func] and len(kinds[func]) < _KINDS:
                kinds[func].add(kind)
                yield call


def _custom_calls_of(subject: Subject, name: str) -> Iterator[tuple[DrivenCall, Any]]:
    driven = Driver(name, ground_of(subject), "custom").drive(budget_for(subject, _CALLS))
    seen, calls_one = set[object](), False
    for count, (draft, tried) in enumerate(driven):
        kind = tried.arcs, *(one.twin.dim() for one in tried.operands.values())
        if not (tried.stop or kind in seen):
            seen.add(kind)
            found = []
            with may_refuse():
                found = custom_calls_in(subject, draft.call)
            calls_one = calls_one or bool(found)
            yield from ((draft.call, one) for one in found)
        if count >= _FIRST_CALLS and not calls_one:
            return
