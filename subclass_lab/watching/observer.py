"""What happens around each call of a handler. The program's own tensors are only ever copied."""

import contextlib
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, handlers, shell
from subclass_lab._torch.own_stream import OwnStream
from subclass_lab._torch.shell import ShellKind
from subclass_lab.cell.signals import Signal, Skip
from subclass_lab.cell.thrown import summarize
from subclass_lab.oracle.calls import on_twins
from subclass_lab.snapshot.sharing import is_a_copy
from subclass_lab.subject.inference import identical
from subclass_lab.subject.replicas import CannotCopy, replica, tensors_of
from subclass_lab.watching import comparing, sampling
from subclass_lab.watching.findings import Finding, finding_of
from subclass_lab.watching.quiet import leaving_no_trace, without_warnings
from subclass_lab.watching.reading import Readers
from subclass_lab.watching.traces import Trace, for_reading, twins_for

_OUTSIDE, _IN_A_FUNCTION, _BELOW = range(3)
_MOST_BYTES = 2**28
_COPIES_KEPT, _MOST_KNOWN = 16, 10_000
_TRACED = "it was being traced"


@dataclass
class Record:
    """What one class met of one operator."""

    calls: int = 0
    compared: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    finding: Finding | None = None

    @property
    def has_failed(self) -> bool:
        """An imprecise operator is still compared, since it may be wrong too."""
        return self.finding is not None and not self.finding.is_mild


_Known = tuple[
    Any, Record | None, str | None
]  # it holds the operator, so that its id stays its own


class _Place(threading.local):
    depth = _OUTSIDE
    faulty_calls = 0  # of operators with a finding, which explains what is built on them


class Observer:
    def __init__(self, on_finding: Callable[[Finding], Finding]) -> None:
        self.records: dict[tuple[type, Any], Record] = {}
        self.readers = Readers()
        self.interposer = handlers.Interposer(self._on_call)
        self._on_finding = on_finding
        self._sampler, self._place, self._process = sampling.Sampler(), _Place(), os.getpid()
        self._one_at_a_time = threading.Lock()
        self._known: dict[Any, _Known] = {}
        self._opaque: dict[type, str] = {}
        self._copies: deque[tuple[Tensor, Trace]] = deque(maxlen=_COPIES_KEPT)

    def _on_call(
        self, level: str, cls: type, func: Any, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        """Most calls are repeats that only pass through, and this is all that they cost."""
        place, depth = self._place, _BELOW if level is handlers.DISPATCH else _IN_A_FUNCTION
        outer = place.depth
        if outer >= depth:
            return run()
        key = depth, cls, id(func)  # an operator's own hash runs Python code
        _, record, reason = self._known.get(key) or self._meet(key, level, cls, func)
        if record is None:
            return run()
        record.calls += 1
        if reason := self._opaque.get(cls, reason):
            record.skipped[reason] += 1
            if cls in self._opaque:
                return run()  # so that the subclasses inside it are watched
        place.depth = _BELOW
        try:
            if record.finding and record.has_failed:
                place.faulty_calls += 1
            elif not reason and (count := self._sampler.taken(key, args, kwargs)):
                before = self._before(cls, record, args, kwargs)
                faulty_calls, place.depth = place.faulty_calls, depth
                result = run()
                place.depth = _BELOW
                if before and result is not NotImplemented and faulty_calls == place.faulty_calls:
                    trace = Trace(cls, func, before, (args, kwargs), result)
                    self._after(record, trace, count == 1, level is handlers.FUNCTION)
                return result
            if depth != _BELOW:
                place.depth = depth
            return run()
        finally:
            place.depth = outer

    def _meet(self, key: Any, level: str, cls: type, func: Any) -> _Known:
        reason = sampling.why_not(func)
        if reason is sampling.NOT_AN_OPERATION or not _is_watched(level, cls):
            return func, None, None  # not kept: a property's getter is a new object each time
        known = func, self.records.setdefault((cls, func), Record()), reason
        if len(self._known) < _MOST_KNOWN:
            self._known[key] = known
        return known

    def _before(self, cls: type, record: Record, args: Any, kwargs: Any) -> Any:
        if os.getpid() != self._process:
            return None
        if handlers.is_being_traced():
            record.skipped[_TRACED] += 1
            return None
        with self._aside(record), handlers.as_at_the_top_level():
            try:
                _require_copyable((args, kwargs))
            except CannotCopy as problem:
                self._opaque[cls] = str(problem)
                raise
            return replica((tuple(args), kwargs))
        return None

    def _after(self, record: Record, live: Trace, is_first: bool, is_above_autograd: bool) -> None:
        read, needs_gradients = self.readers.read, torch.is_grad_enabled()
        with self._aside(record), leaving_no_trace():
            with handlers.as_at_the_top_level(), OwnStream():
                after, result = for_reading(((tuple(live.after[0]), live.after[1]), live.result))
                trace = live._replace(after=after, result=result)
                twins = dispatch.tensors_in(twins_for(for_reading(trace.before), read))
            with dispatch.without_dispatch_modes():  # but under the program's autocast
                expected = on_twins(trace.perform, twins)
            is_cast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
            with handlers.as_at_the_top_level(), OwnStream():
                flaw = comparing.flaw_in(trace, twins, expected, read)
                self._follow_views(live, trace)
                tensors = dispatch.tensors_in(live.after)
                trained = [shell.raw_property(x, "requires_grad") for x in tensors]
                if not flaw and is_first and not getattr(trace.func, "is_view", False):
                    flaw = comparing.flaw_in_the_memory(trace, twins, expected, read)
                if not flaw and is_first and is_above_autograd and needs_gradients and not is_cast:
                    flaw = (
                        comparing.flaw_in_gradients(trace, trained, read) if any(trained) else None
                    )
                record.compared += 1
                if flaw and not (flaw.is_mild and record.finding):
                    found = finding_of(trace, flaw, self.readers, trained)
                    record.finding = self._on_finding(found)
                self._place.faulty_calls += flaw is not None
            if record.compared == 1:
                self.interposer.cover_all()

    def _follow_views(self, live: Trace, trace: Trace) -> None:
        """A view that is a copy does no harm until someone writes to it."""
        args = live.after[0]
        if getattr(live.func, "is_view", False) and isinstance(args[0], live.cls):
            origin = next((origin for view, origin in self._copies if view is args[0]), None)
            for view in dispatch.tensors_in(live.result):
                if origin or is_a_copy(view, args[0]):
                    self._copies.append((view, origin or trace))
            return
        for view, origin in self._copies:
            for n in (n for n, x in enumerate(dispatch.tensors_in(live.after)) if x is view):
                old, new = (dispatch.tensors_in(one)[n] for one in (trace.before, trace.after))
                record = self.records[origin.cls, origin.func]
                if not (record.finding or identical(*map(self.readers.read, (old, new)))):
                    flaw = comparing.flaw_in_the_view(origin, trace.func, self.readers.read)
                    if flaw:
                        record.finding = self._on_finding(finding_of(origin, flaw, self.readers))

    @contextlib.contextmanager
    def _aside(self, record: Record) -> Iterator[None]:
        """Whatever goes wrong in here is a skip, and the program goes on."""
        start = time.monotonic()
        try:
            with self._one_at_a_time, without_warnings():
                yield
        except (Skip, CannotCopy) as reason:
            record.skipped[str(reason)] += 1
        except (Exception, Signal) as error:
            record.skipped[f"comparing it raised {summarize(error)[:100]}"] += 1
        finally:
            self._sampler.seconds_spent += time.monotonic() - start


def _is_watched(level: str, cls: Any) -> bool:
    """Torch's default handler above a class's own ``__torch_dispatch__`` adds nothing to see."""
    if level is handlers.DISPATCH or not shell.has_dispatch(cls):
        return cls is not Tensor
    return dispatch.function_handler_of(cls) is not dispatch.function_handler_of(Tensor)


def _require_copyable(arguments: Any) -> None:
    """Raises CannotCopy for what holds of the whole class."""
    leaves = dispatch.leaves_of(arguments)
    if any(callable(one) or isinstance(one, torch.Generator) for one in leaves):
        raise Skip("it takes a function or a generator")
    tensors = tensors_of(arguments)
    if any(type(x).__module__.startswith("torch.distributed") for x in tensors):
        raise CannotCopy("it belongs to a process group")
    kinds = [shell.kind_of(x) for x in tensors]
    if ShellKind.INTERNAL in kinds:
        raise Skip("an operand is ragged or fake")
    stored = (x for x, kind in zip(tensors, kinds, strict=True) if kind is ShellKind.STORAGE)
    if sum(shell.storage_of(x).nbytes() for x in stored) > _MOST_BYTES:
        raise Skip(f"its operands hold more than {_MOST_BYTES // 2**20} MB")
