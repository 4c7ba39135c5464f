"""In the worker: run a failing cell again, to see what of the class it fails through."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from subclass_lab._torch import compiler, dispatch
from subclass_lab.cell.location import (
    definition_of,
    first_line_in,
    first_line_of,
    standing_for_its_function,
)
from subclass_lab.cell.signals import may_refuse
from subclass_lab.diagnosis.auditor import Auditor, Culprit
from subclass_lab.oracle.operators import traits_by_name, traits_of
from subclass_lab.oracle.programs import error_in, operands, run
from subclass_lab.oracle.twins import difference
from subclass_lab.subject import overrides, traits
from subclass_lab.subject.handlers import DISPATCHERS, handlers_of
from subclass_lab.subject.inference import READER_NAMES
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.vocabulary.causes import PROTOCOLS, Cause, Fault
from subclass_lab.vocabulary.cells import Cell
from subclass_lab.vocabulary.outcomes import FaultyCall, Frame, Outcome, Stack
from subclass_lab.vocabulary.profiles import BREAKS_GRAPHS, CALLS_DIRECTLY
from subclass_lab.vocabulary.symbols import SYMBOLS

# Runs the cell inside these contexts, up to the problem of that number, and calls back at each.
Attempt = Callable[..., Outcome]

# No class has a handler for these, so they show the path that any other operator takes.
_OBSCURE = ["torch.atan(x)", "torch.hypot(x, y)", "torch.nextafter(p, x)", "x.aminmax(dim=0)"]
_OBSCURE += ["x.signbit()", "x.nansum()", "x.cummin(0)", "x.unfold(0, 1, 1)", "p.hypot_(x)"]
_OBSCURE_WRITES = ["x.atan_()", "torch.atan(p, out=x)", "torch._foreach_atan_([x])"]
_MOST_OVERRIDES_TRIED = 4


class _GeneralPath(NamedTuple):
    """What obscure operators run.

    Attributes:
        readers: the functions that run even if no instance is written to.
        wrong: holds False if their results are wrong, and True if their writes are.
    """

    lines: set[Frame]
    readers: set[str]
    wrong: set[bool]


@dataclass
class Tracer:
    """Each public method is a question that a ``Problem`` can ask about the cell."""

    subject: Subject
    class_files: tuple[str, ...]
    cell: Cell
    relies_on: Sequence[str]
    attempt: Attempt

    def cuts_the_graph(self) -> bool:
        return traits.cuts_the_graph(self.subject)

    def clone_is_plain(self) -> bool:
        return traits.clone_loses_the_type(self.subject)

    def flags_for_compiling(self) -> tuple[tuple[str, bool], ...]:
        return _flags_for_compiling(self.subject)

    def methods(self) -> list[Stack]:
        """The class's protocol methods that had run before each problem, and by the end."""
        cell, cls = self.cell, self.subject.cls
        if cell.ranks:  # this rank cannot run it again alone
            own = overrides.definitions(cls, cell.methods)
            return [tuple(Frame(c.co_filename, c.co_firstlineno, name) for c, name in own.items())]
        own = overrides.definitions(cls, [*cell.methods, *PROTOCOLS])
        if not (own and cell.conduct.may_copy):
            return [()]
        trail: list[Frame] = []
        ends: list[int] = []
        self.attempt([self._tracing(trail)], on_problem=lambda: ends.append(len(trail)))
        # What pickles or unpickles in another process leaves no trail here.
        is_elsewhere = cell.conduct.pickles_elsewhere and not cell.methods
        unseen = [
            Frame(code.co_filename, code.co_firstlineno, overrides.label(code))
            for code, name in own.items()
            if is_elsewhere and PROTOCOLS.get(name) is Fault.OWN_PICKLING
        ]

        def ran(end: int | None) -> Stack:
            lines = {(frame.file, frame.function): frame for frame in unseen + trail[:end][::-1]}
            found = ((lines.get((c.co_filename, overrides.label(c))), own[c]) for c in own)
            return tuple(frame._replace(function=name) for frame, name in found if frame)

        return [*map(ran, ends), ran(None)]

    def drops_its_keywords(self, problem: Outcome) -> bool:
        """Whether its handler drops all keywords, and is given some on the way to the problem."""
        seen: list[bool] = []

        def on_call(func: Any, args: Any, kwargs: Any, run: Any) -> Any:
            tensors = dispatch.tensors_in((args, kwargs))
            if kwargs and any(isinstance(tensor, self.subject.cls) for tensor in tensors):
                seen.append(True)
            return run(args, kwargs)

        if traits.drops_keywords(self.subject):
            for level in dispatch.handler_levels(self.subject.cls):
                self.attempt([level(on_call)], problem.number)
        return bool(seen)

    def faulty_call(self, problem: Outcome) -> FaultyCall | None:
        found = (self._faulty_call_at(level, problem) for level in self._comparable_levels())
        return next(filter(None, found), None)

    def redefinition_behind(self, problem: Outcome) -> tuple[str, bool] | None:
        """An operator with another meaning that ran on the way, and whether that is declared."""
        cls, declared = self.subject.cls, self.subject.info.redefines
        families = {*declared, *_redefined(self.subject)}
        names = [name for name in overrides.methods(cls) if overrides.family_of(name) in families]
        own = {
            overrides.label(code): name for code, name in overrides.definitions(cls, names).items()
        }
        trail: list[Frame] = []
        ends: list[int] = [0]
        if own and not (self.cell.ranks or self.cell.conduct.compiles):
            self.attempt([self._tracing(trail)], problem.number, lambda: ends.append(len(trail)))
        frames = [*trail[ends[-2:][0] :], *problem.stack]
        ran = [overrides.family_of(own[f.function]) for f in frames if f.function in own]
        ran += [overrides.family_of(f.function) for f in problem.stack if f.function in names]
        if (
            declared
            and not ran
            and (call := problem.ending == "wrong" and self.faulty_call(problem))
        ):
            ran = [call.family] * (call.family in declared)
        return next(
            ((one, one in declared) for one in sorted(ran, key=declared.__contains__)), None
        )

    def faulty_call_relied_on(self) -> FaultyCall | None:
        """For a cell on several ranks: an operator that it needs, and that is wrong on one too."""
        for program, level in itertools.product(self.relies_on, self._comparable_levels()):
            trail: list[Frame] = []
            with probing(), may_refuse():
                variables, auditor = operands(self.subject, program), Auditor(self.subject, trail)
                with self._tracing(trail), level(auditor.on_call):
                    error_in(program, variables)
                if auditor.culprit:
                    return self._located(auditor.culprit, level)
        return None

    def faulty_override(self, problem: Outcome, refused: Sequence[str]) -> Frame | None:
        """The first line of an override that ran, and without which the problem is gone."""
        cls = self.subject.cls
        own = overrides.definitions(cls, overrides.ordinary(cls))
        if not own or self.cell.can_crash_torch or self.cell.source:
            return None
        trail: list[Frame] = []
        self.attempt([self._tracing(trail)], problem.number)
        names = {(code.co_filename, overrides.label(code)): name for code, name in own.items()}
        ran = {names.get((frame.file, frame.function)): frame for frame in reversed(trail)}
        suspects = [name for name in ran if name and name not in READER_NAMES]
        for name in suspects[:_MOST_OVERRIDES_TRIED]:
            again = self.attempt([overrides.without(cls, name)])
            is_gone = not any(other.symptom == problem.symptom for other in again.problems)
            # Torch's own method may refuse the class; that counts only if the line calls it.
            is_called = f".{name}(" in str(problem.symptom.place[-1:])
            is_mended = again.ending == "pass" and set(again.refused) <= set(refused)
            if is_gone and (is_mended or is_called):
                return ran[name]._replace(function=name)
        return None

    def line_or_gap(self, names: Sequence[str], call: str) -> tuple[Frame | None, str | None]:
        """The first of these methods and operators that the class serves.

        Or else a method that it lacks; or its dispatcher, which serves all other operators.
        """
        cls, handlers = self.subject.cls, handlers_of(self.subject.cls)
        for name in names:
            for code in overrides.definitions(cls, [name]):
                return first_line_in(code), None
            for one in (one for one in handlers.values() if _is_named(one.name, name)):
                branches = (Frame(file, lines.start, "") for file, lines in one.branches)
                if line := next(iter((*first_line_of(one.function), *branches)), None):
                    return line, None
        if line := self._handler_that_serves(call):
            return line, None
        methods = [name for name in names if _is_a_protocol(name, self.cell)]
        # Where all else has a handler, a Parameter needs one for this too.
        if "detach" in names[:1] and any(one.function for one in handlers.values()):
            methods.append("detach")
        dispatchers = [*overrides.definitions(cls, DISPATCHERS)]
        if dispatchers and not methods:
            return definition_of(dispatchers[0]), None
        return None, next((f"`{name}`" for name in (*methods, *names)), None)

    def _handler_that_serves(self, call: str) -> Frame | None:
        """Torch may take a call apart, as it does ``narrow`` into ``slice``."""
        trail: list[Frame] = []
        if call and not (self.cell.ranks or self.cell.can_crash_torch or self.cell.keywords):
            with probing(), may_refuse():
                variables = operands(self.subject, call)
                with self._tracing(trail):
                    error_in(call, variables)
        served = [one.function for one in handlers_of(self.subject.cls).values() if one.function]
        line = _first_in(served, trail)
        return line and standing_for_its_function(line)

    def _tracing(self, trail: list[Frame]) -> Any:
        return overrides.tracing(self.class_files, trail)

    def _comparable_levels(self) -> list[Any]:
        has_twin = not traits.why_no_dense_twin(self.subject)
        return dispatch.handler_levels(self.subject.cls) if has_twin else []

    def _faulty_call_at(self, level: Any, problem: Outcome) -> FaultyCall | None:
        trail: list[Frame] = []
        auditor, culprits = Auditor(self.subject, trail), []
        writes_are_wrong = True in _general_path(self.subject, self.class_files, level).wrong

        def note() -> None:
            is_of_a_view = problem.cause == Cause(Fault.VIEWS_ARE_COPIES)
            is_explained = is_of_a_view and auditor.has_seen_a_copied_view
            guess = auditor.latest_write if writes_are_wrong and not is_explained else None
            culprits.append(auditor.culprit or guess)

        again = self.attempt([self._tracing(trail), level(auditor.on_call)], problem.number, note)
        culprit = culprits[-1] if culprits and again.failed else None
        return culprit and self._located(culprit, level)

    def _located(self, culprit: Culprit, level: Any) -> FaultyCall:
        """With the part of the class that served it."""
        general = _general_path(self.subject, self.class_files, level)
        functions = {(frame.file, frame.function) for frame in general.lines}
        lines = [frame for frame in culprit.ran if frame not in general.lines]
        # A closure is a decorator's wrapper or a comprehension, and not the handler.
        named = [frame for frame in lines if "<locals>" not in frame.function]
        handler = next((f for f in named if (f.file, f.function) not in functions), None)
        if handler and overrides.is_a_property(self.subject.cls, handler):
            handler = None  # a branch of the dispatcher reads it, and does the work itself
        handler = _in_its_table(self.subject.cls, culprit) or handler
        line = (handler and standing_for_its_function(handler)) or next(iter(named or lines), None)
        served_by: Any = "handler" if handler else "branch"
        # With no line of its own, a write can only go wrong where every write is stored.
        is_general = culprit.is_write in general.wrong or (culprit.is_write and not line)
        if is_general and not (handler or culprit.fault):
            storing = [f for f in culprit.ran if f.function not in general.readers]
            line = next(
                (f for f in storing if culprit.is_write and "<locals>" not in f.function), None
            )
            served_by = "wrong fallback"
        operator = traits_of(culprit.func)
        is_by_key = operator.picks_rows and traits.is_keyed(self.subject)
        name = dispatch.name_of_operator(culprit.func)
        _, symptom, fault, is_write, _ = culprit
        return FaultyCall(
            name, operator.family, symptom, fault, is_write, is_by_key, line, served_by
        )


def _is_a_protocol(name: str, cell: Cell) -> bool:
    return name in (*PROTOCOLS, *cell.methods, "data")


def _in_its_table(cls: type, culprit: Culprit) -> Frame | None:
    """The first line that ran of the function which the class has registered for the operator."""
    family = traits_of(culprit.func).family
    served = (one for one in handlers_of(cls).values() if one.function)
    own = [one.function for one in served if traits_by_name(one.name).family == family]
    return _first_in(own, culprit.ran)


def _first_in(functions: Sequence[Any], trail: Sequence[Frame]) -> Frame | None:
    codes = [function.__code__ for function in functions]
    places = {(code.co_filename, line) for code in codes for *_, line in code.co_lines()}
    return next((frame for frame in trail if (frame.file, frame.line) in places), None)


def _is_named(handler: str, name: str) -> bool:
    """``aten._pin_memory`` serves ``pin_memory``."""
    return handler.split(".")[1].lstrip("_") == name.lstrip("_")


@traits.trait
def _redefined(subject: Subject) -> set[str]:
    """The arithmetic that it overrides, and that is wrong in the plainest call that it takes."""
    found = set()
    for family in set(map(overrides.family_of, overrides.arithmetic(subject.cls))):
        for other in ("y", "p", "y.mT"):
            with may_refuse():
                variables = operands(subject, program := f"x {SYMBOLS[family]} {other}")
                got = subject.read_all(run(program, variables))
                plain = {name: subject.read(x) for name, x in operands(subject, program).items()}
                is_alike = not error_in(program, plain) and not difference(
                    subject, got, run(program, plain)
                )
                found |= set() if is_alike else {family}
                break
        else:
            found.add(family)
    return found


@traits.trait
def _flags_for_compiling(subject: Subject) -> tuple[tuple[str, bool], ...]:
    """Dynamo traces a ``__torch_function__``, so its faults depend on how that is written."""
    if dispatch.handler_levels(subject.cls) != [dispatch.InterceptingFunctions]:
        return ()
    if compiler.breaks_the_graph(lambda x: (x * 2).sin(), subject.make()):
        return (BREAKS_GRAPHS,)
    return (CALLS_DIRECTLY,) if overrides.replaced(subject.cls, ["__torch_function__"]) else ()


@functools.lru_cache(maxsize=16)
def _general_path(subject: Subject, files: tuple[str, ...], level: Any) -> _GeneralPath:
    trails: dict[bool, list[Frame]] = {False: [], True: []}
    wrong = set()
    for program in _OBSCURE + _OBSCURE_WRITES:
        with probing(), may_refuse():
            variables, auditor = operands(subject, program), Auditor(subject, [])
            with overrides.tracing(files, trails[program in _OBSCURE_WRITES]):
                error_in(program, variables)
            with level(auditor.on_call):
                error_in(program, operands(subject, program))
            wrong |= {auditor.culprit.is_write} if auditor.culprit else set()
    return _GeneralPath({*trails[False], *trails[True]}, {f.function for f in trails[False]}, wrong)
