"""The custom operators that a class's handlers call, with the arguments that they get."""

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

_CALLS = 8  # of each handler
_KINDS = 3  # of arguments, for each operator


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
    kinds: dict[Any, set[object]] = {}
    for name in driven_handlers(subject):
        paths = set[object]()
        for draft, tried in Driver(name, ground_of(subject), "custom").drive(
            budget_for(subject, _CALLS)
        ):
            kind = tried.arcs, *(one.twin.dim() for one in tried.operands.values())
            if tried.stop or draft.call.condition or kind in paths:
                continue
            paths.add(kind)
            with may_refuse():
                for func, args, kwargs in custom_calls_in(subject, draft.call):
                    seen = kinds.setdefault(func, set())
                    its = tuple((x.dim(), x.dtype) for x in dispatch.tensors_in((args, kwargs)))
                    if its not in seen and len(seen) < _KINDS:
                        seen.add(its)
                        yield draft.call
