"""Run a failing cell again, to find the method or the handler that it fails through."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from subclass_lab._causes import PROTOCOLS, WRONG_WRITES, Aspect, Cause, Fault
from subclass_lab._location import function_of, within_its_package
from subclass_lab._outcomes import Outcome
from subclass_lab._process import Frame
from subclass_lab._torch import dispatch
from subclass_lab.oracle.operators import Auditor, Culprit
from subclass_lab.oracle.programs import error_in, operands
from subclass_lab.runner.cells import Cell
from subclass_lab.runner.worker import overrides
from subclass_lab.subject.inference import READER_NAMES
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.traits import cuts_the_graph, drops_keywords, is_keyed, why_no_dense_twin

# Runs a cell inside a context, up to the problem of that number, and calls back at each problem.
Attempt = Callable[[Cell, Any, int | None, Callable[[], object]], Outcome]

_COPIED_VIEW = Cause(Fault.VIEWS_ARE_COPIES)
_LOOKUPS = ("aten.select.", "aten.index.", "aten.index_select.", "torch.Tensor.__getitem__")
_SETTLED = {Fault.STALE, Fault.LEAK, Fault.IMPRECISE, Fault.MISREPORTS, Fault.NAMES_LOST}
_SETTLED |= {Fault.WRITES_ARE_LOST, Fault.HOOKS_BYPASSED, Fault.FLATTENING, Fault.SHARES_STATE}
_SETTLED |= {Fault.LEFT_BEHIND, Fault.MOVE_CHANGES, Fault.MISPLACES, Fault.SMALL_STEPS_LOST}
_SETTLED |= {Fault.MOVES_THE_ORIGINAL, Fault.NOT_PINNED}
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

    def cause(self, culprit: Culprit) -> tuple[Cause, Frame | None]:
        if not culprit.is_write:
            return Cause(Fault.WRONG_FALLBACK, "results"), None
        storing = (f for f in culprit.ran if f.function not in self.readers)
        return WRONG_WRITES, next((f for f in storing if "<locals>" not in f.function), None)


@dataclass
class Diagnosis:
    subject: Subject
    class_files: tuple[str, ...]
    attempt: Attempt

    def with_methods(self, cell: Cell, problems: Sequence[Outcome]) -> list[Outcome]:
        """The problems, each with the class's protocol methods that had run before it."""
        if cell.ranks:  # this rank cannot run it again alone
            own = overrides.definitions(self.subject.cls, cell.methods)
            methods = tuple(Frame(c.co_filename, c.co_firstlineno, name) for c, name in own.items())
            return [problem._replace(methods=methods) for problem in problems]
        own = overrides.definitions(self.subject.cls, [*cell.methods, *PROTOCOLS])
        if not own or cell.area in ("compile", "ops"):
            return list(problems)
        trail: list[Frame] = []
        ends: list[int] = []
        tracing = overrides.tracing(self.class_files, trail)
        self.attempt(cell, tracing, None, lambda: ends.append(len(trail)))

        # What pickles or unpickles in another process leaves no trail here.
        pickling = [code for code, name in own.items() if PROTOCOLS.get(name) is Fault.OWN_PICKLING]
        elsewhere = {
            (code.co_filename, overrides.label(code)): Frame(
                code.co_filename, code.co_firstlineno, ""
            )
            for code in (pickling if cell.area == "serialization" and not cell.methods else ())
        }

        def ran(problem: Outcome) -> tuple[Frame, ...]:
            end = ends[problem.number] if problem.number < len(ends) else None
            lines = {(frame.file, frame.function): frame for frame in trail[:end][::-1]}
            lines = elsewhere | lines
            found = ((lines.get((c.co_filename, overrides.label(c))), own[c]) for c in own)
            return tuple(frame._replace(function=name) for frame, name in found if frame)

        return [problem._replace(methods=ran(problem)) for problem in problems]

    def explained(self, cell: Cell, problem: Outcome) -> Outcome:
        """The problem, with the cause that says the most."""
        if (
            cell.area != "compile"
            and drops_keywords(self.subject)
            and self._passes_keywords(cell, problem)
        ):
            return problem._replace(cause=Cause(Fault.KEYWORDS_DROPPED))
        if cell.area == "autograd" and problem.ending == "wrong" and cuts_the_graph(self.subject):
            return problem._replace(cause=Cause(Fault.GRAPH_CUT))
        if problem.cause == Cause(Fault.MOVE_CHANGES):
            return self._blaming_an_override(cell, problem) or problem
        is_settled = problem.cause and problem.cause.fault in _SETTLED
        if problem.cause == Cause(Fault.MIXES_DEVICES) and cell.area != "compile":
            # An earlier operator may have put one of the tensors on the wrong device.
            return self._blaming_a_call(cell, problem._replace(stack=())) or problem
        if problem.ending != "wrong" or is_settled or cell.area == "compile":
            return problem
        is_about_values = not problem.path or problem.symptom.aspect is Aspect.ELEMENTS
        blamed = self._blaming_a_call(cell, problem) if is_about_values else None
        return blamed or self._blaming_an_override(cell, problem) or problem

    def _blaming_a_call(self, cell: Cell, problem: Outcome) -> Outcome | None:
        if not why_no_dense_twin(self.subject):
            for level in dispatch.handler_levels(self.subject.cls):
                if culprit := self._first_faulty_call(cell, problem, level):
                    return self._blaming(culprit, problem, level)
        return None

    def explained_by(self, programs: Sequence[str], problem: Outcome) -> Outcome:
        """For a cell on several ranks: an operator that it needs, and that is wrong on one too."""
        is_open = not problem.cause if problem.ending == "wrong" else not problem.manner
        if not is_open or why_no_dense_twin(self.subject):
            return problem
        for program, level in itertools.product(
            programs, dispatch.handler_levels(self.subject.cls)
        ):
            trail: list[Frame] = []
            with probing(), contextlib.suppress(Exception):
                variables, auditor = operands(self.subject, program), Auditor(self.subject, trail)
                with overrides.tracing(self.class_files, trail), level(auditor.on_call):
                    error_in(program, variables)
                if auditor.culprit:
                    return self._blaming(auditor.culprit, problem, level)
        return problem

    def _passes_keywords(self, cell: Cell, problem: Outcome) -> bool:
        """Whether the class's handler is given any on the way to the problem."""
        seen: list[bool] = []

        def on_call(func: Any, args: Any, kwargs: Any, run: Any) -> Any:
            tensors = dispatch.tensors_in((args, kwargs))
            if kwargs and any(isinstance(tensor, self.subject.cls) for tensor in tensors):
                seen.append(True)
            return run(args, kwargs)

        for level in dispatch.handler_levels(self.subject.cls):
            self.attempt(cell, level(on_call), problem.number, bool)
        return bool(seen)

    def _first_faulty_call(self, cell: Cell, problem: Outcome, level: Any) -> Culprit | None:
        trail: list[Frame] = []
        auditor, culprits = Auditor(self.subject, trail), []
        watching = _both(overrides.tracing(self.class_files, trail), level(auditor.on_call))
        writes_are_wrong = True in _general_path(self.subject, self.class_files, level).wrong

        def note() -> None:
            is_explained = auditor.has_seen_a_copied_view and problem.cause == _COPIED_VIEW
            guess = auditor.latest_write if writes_are_wrong and not is_explained else None
            culprits.append(auditor.culprit or guess)

        again = self.attempt(cell, watching, problem.number, note)
        return culprits[-1] if culprits and again.failed else None

    def _blaming(self, culprit: Culprit, problem: Outcome, level: Any) -> Outcome:
        if culprit.operator.startswith(_LOOKUPS) and is_keyed(self.subject):
            return Outcome("skip", "it looks rows up by key, not by position")
        message = f"{problem.message}; underneath, {culprit.operator} {culprit.symptom}"
        cause, line = self._cause_of(culprit, _general_path(self.subject, self.class_files, level))
        stack = problem.stack or tuple(filter(None, [line]))
        return problem._replace(
            message=message, cause=cause, operator=culprit.operator, stack=stack
        )

    def _cause_of(self, culprit: Culprit, general: _GeneralPath) -> tuple[Cause, Frame | None]:
        """Operators share a cause if one handler serves them, or a fallback that is wrong."""
        functions = {(frame.file, frame.function) for frame in general.lines}
        lines = [frame for frame in culprit.ran if frame not in general.lines]
        # A closure is a decorator's wrapper or a comprehension, and not the handler.
        named = [frame for frame in lines if "<locals>" not in frame.function]
        handler = next((f for f in named if (f.file, f.function) not in functions), None)
        if handler and overrides.is_a_property(self.subject.cls, handler):
            handler = None  # a branch of the dispatcher reads it, and does the work itself
        line = handler or next(iter(named or lines), None)
        if culprit.fault:
            return Cause(culprit.fault), line
        # With no line of its own, a write can only go wrong where every write is stored.
        if handler is None and (
            culprit.is_write in general.wrong or (culprit.is_write and not line)
        ):
            return general.cause(culprit)
        if line:
            place = function_of(line) if handler else f"{within_its_package(line.file)}:{line.line}"
            return Cause(Fault.WRONG_HANDLER, where=place), line
        return Cause(Fault.WRONG_OPERATOR, operator_family(culprit.operator)), None

    def _blaming_an_override(self, cell: Cell, problem: Outcome) -> Outcome | None:
        """An override that ran, and without which the problem is gone."""
        cls = self.subject.cls
        own = overrides.definitions(cls, overrides.ordinary(cls))
        if not own or cell.can_crash_torch or cell.source:
            return None
        trail: list[Frame] = []
        self.attempt(cell, overrides.tracing(self.class_files, trail), problem.number, bool)
        names = {(code.co_filename, overrides.label(code)): name for code, name in own.items()}
        ran = {names.get((frame.file, frame.function)): frame for frame in reversed(trail)}
        suspects = [name for name in ran if name and name not in READER_NAMES]
        for name in suspects[:_MOST_OVERRIDES_TRIED]:
            again = self.attempt(cell, overrides.without(cls, name), None, bool)
            is_gone = not any(other.symptom == problem.symptom for other in again.problems)
            # Torch's own method may refuse the class; that counts only if the line calls it.
            is_called = f".{name}(" in str(problem.symptom.place[-1:])
            is_mended = again.ending == "pass" and set(again.refused) <= set(problem.refused)
            if is_gone and (is_mended or is_called):
                return problem._replace(cause=Cause(Fault.OWN_METHOD, name), stack=(ran[name],))
        return None


def operator_family(operator: str) -> str:
    """``add`` for ``aten.add_.Tensor`` and for ``torch.Tensor.add``."""
    parts = operator.split(".")
    return (parts[-1] if parts[0] == "torch" else parts[:2][-1]).strip("_")


@functools.lru_cache(maxsize=16)
def _general_path(subject: Subject, files: tuple[str, ...], level: Any) -> _GeneralPath:
    trails: dict[bool, list[Frame]] = {False: [], True: []}
    wrong = set()
    for program in _OBSCURE + _OBSCURE_WRITES:
        with probing(), contextlib.suppress(Exception):
            variables, auditor = operands(subject, program), Auditor(subject, [])
            with overrides.tracing(files, trails[program in _OBSCURE_WRITES]):
                error_in(program, variables)
            with level(auditor.on_call):
                error_in(program, operands(subject, program))
            wrong |= {auditor.culprit.is_write} if auditor.culprit else set()
    return _GeneralPath({*trails[False], *trails[True]}, {f.function for f in trails[False]}, wrong)


@contextlib.contextmanager
def _both(first: Any, second: Any) -> Any:
    with first, second:
        yield
