"""The helpers that the interpreter does not follow, and what each leaves in the script."""

import ast
import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._script_forms import TREATMENTS, InScripts
from subclass_lab._torch import compiler, shell
from subclass_lab.cell.signals import Raised
from subclass_lab.oracle import programs, state, twins, values
from subclass_lab.oracle.tolerance import NO_TOLERANCE, ONE_STEP, Tolerance
from subclass_lab.processes.worker import call_in_fresh_process
from subclass_lab.repro import endings
from subclass_lab.repro.interpreter import Interpreter
from subclass_lab.repro.sources import Scope, Value
from subclass_lab.repro.subject_code import SubjectCode
from subclass_lab.subject import inference
from subclass_lab.subject.instances import PLAIN_SEED, Recipe, Subject
from subclass_lab.subject.transports import REDUCER
from subclass_lab.vocabulary.causes import Aspect

_EXACT, _ONCE = Value(NO_TOLERANCE), Value(ONE_STEP)
_OTHER_PROCESS = """
def in_new_process(function, packed):
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, packed).result()
"""


class StandIns:
    """Installs itself as the interpreter's handlers. Each takes and returns Values."""

    def __init__(self, interpreter: Interpreter, subject: Subject, code: SubjectCode) -> None:
        self._interpreter, self._recording = interpreter, interpreter.recording
        self._subject, self._code = subject, code
        self._taken: dict[int, endings.Taken] = {}
        treated: dict[InScripts, Callable[..., Value]] = {
            InScripts.LEFT_OUT: self._natively,
            InScripts.FINDS_PARTS: self._find_parts,
            InScripts.COPIED: self._copied,
            InScripts.RELEASES: self._releasing,
        }
        handlers: dict[Any, Callable[..., Value]] = {
            **{
                helper: functools.partial(treated[how], helper)
                for helper, how in TREATMENTS.items()
                if how in treated
            },
            Recipe.dense: lambda r: code.values(r.held.shape, r.held.dtype, r.held.seed),
            Recipe.build: lambda recipe, dense=Value(None): code.build(recipe.held, dense),  # noqa: B008
            Subject.plain: self._plain,
            Subject.read: lambda _, tensor: code.read(tensor),
            snapshot.take: self._take,
            snapshot.diff: self._diff,
            shell.raw_property: lambda t, name: interpreter.operate(f"{{0}}.{name.held}", t),
            inference.identical: self._identical,
            values.mismatch: self._mismatch,
            twins.difference: self._difference,
            twins.lost_write: self._lost_write,
            twins.gradient_problem: self._gradient_problem,
            programs.run: self._run,
            state.geometry_mismatch: self._geometry_mismatch,
            compiler.fresh_compiler: lambda: Value(contextlib.nullcontext()),
            call_in_fresh_process: self._in_other_process,
        }
        interpreter.handlers = {id(helper): handler for helper, handler in handlers.items()}

    def _natively(self, helper: Any, /, *args: Value, **kwargs: Value) -> Value:
        return self._interpreter.natively(helper, list(args), kwargs)

    def _copied(self, helper: Any, /, *args: Value) -> Value:
        spell = self._recording.spell
        code = f"{spell(Value(helper))}({', '.join(map(spell, args))})"
        return self._recording.run(code, lambda: helper(*(value.held for value in args)))

    def _find_parts(self, helper: Any, /, *args: Value) -> Value:
        for root in args:  # what two share is then known by way of the second
            if root.code:
                for part in reversed(endings.parts_of(root.held).values()):
                    if part.held is not root.held:
                        self._recording.rename(part.held, part.reach.replace("@@", root.code))
        return self._natively(helper, *args)

    def _plain(self, _: Value, *args: Value, **kwargs: Value) -> Value:
        names = "shape", "variant", "dtype"
        given = dict(zip(names, args, strict=False)) | kwargs
        shape, variant, dtype = (given[name].held if name in given else None for name in names)
        subject = self._subject
        seed = subject.recipe.seed + PLAIN_SEED + (variant or 0)
        shape = subject.shape if shape is None else tuple(shape)
        value = self._code.values(shape, dtype or subject.dtype, seed)
        self._recording.hint(value, "plain", 50)
        return value

    def _take(self, root: Value, *args: Value) -> Value:
        taken = self._natively(snapshot.take, root, *args)
        if code := root.code:
            self._recording.hint(self._recording.add("None"), "expected", 0)
            at, parts = operator.methodcaller("replace", "@@", code), endings.parts_of(root.held)
            step = self._recording.script.steps[-1]
            self._taken[id(taken.held)] = endings.Taken(taken.held, at, parts, step)
        return taken

    def _diff(self, before: Value, after: Value) -> Value:
        changes = snapshot.diff(before.held, after.held)
        old, new = self._taken.get(id(before.held)), self._taken.get(id(after.held))
        if old and new:
            endings.note_differences(self._recording, changes, old, new)
        return Value(changes)

    def _identical(self, first: Value, second: Value) -> Value:
        code = f"torch.equal({self._recording.spell(first)}, {self._recording.spell(second)})"
        return self._recording.add(code, inference.identical(first.held, second.held))

    def _note(self, evidence: object, code: str) -> None:
        ending = self._recording.ending(evidence, code, in_two_processes="in_new_process(" in code)
        self._recording.endings.append(ending)

    def _mismatch(self, actual: Value, expected: Value, allowed: Value = _EXACT) -> Value:
        problem = values.mismatch(actual.held, expected.held, allowed.held)
        spell = self._recording.spell
        for got, wanted in endings.paired_leaves(self._recording, actual, expected):
            if problem and values.mismatch(got.held, wanted.held, allowed.held):
                seen = got.held, wanted.held, allowed.held
                self._note(problem, endings.agreement(spell(got), spell(wanted), *seen))
                break
        return Value(problem)

    def _difference(self, _: Value, actual: Value, expected: Value, how: Value = _ONCE) -> Value:
        for got, _ in endings.paired_leaves(self._recording, actual, expected):
            if isinstance(got.held, self._subject.cls) and got.code:
                with contextlib.suppress(Exception):  # the step stays, as the script's last
                    self._code.read(got)  # which is where a corrupt tensor raises or crashes
        problem = twins.difference(self._subject, actual.held, expected.held, how.held)
        if problem and problem.thrown:
            return Value(problem)
        if problem and problem.aspect is Aspect.NAMES:
            field = type(expected.held).__match_args__[0]
            self._note(problem, f"assert hasattr({self._recording.spell(actual)}, {field!r})")
        elif problem:
            for got, wanted in endings.paired_leaves(self._recording, actual, expected):
                if part := twins.difference(self._subject, got.held, wanted.held, how.held):
                    self._note(problem, self._agreement(got, wanted, part.allowed))
                    break
        return Value(problem)

    def _agreement(self, got: Value, wanted: Value, allowed: Tolerance) -> str:
        subject, spell = self._subject, self._recording.spell
        seen = subject.read_all(got.held), subject.read_all(wanted.held)
        codes = [
            f"read({spell(v)})" if torch.is_tensor(v.held) else spell(v) for v in (got, wanted)
        ]
        for name in ("shape", "dtype") if isinstance(got.held, Tensor) else ():
            if getattr(got.held, name) != getattr(seen[0], name):
                return f"assert {spell(got)}.{name} == {codes[0]}.{name}"
        if type(wanted.held) is Tensor and not wanted.held.is_sparse:
            codes[1] = spell(wanted)
        return endings.agreement(codes[0], codes[1], *seen, allowed)

    def _gradient_problem(self, subject: Value, got: Value, wanted: Value, how: Value) -> Value:
        if got.held is not None and wanted.held is not None:
            return self._interpreter.follow(twins.gradient_problem, [subject, got, wanted, how], {})
        problem = self._natively(twins.gradient_problem, subject, got, wanted, how)
        if problem.held:
            self._note(problem.held, f"assert {got.code} is {'not ' * (got.held is None)}None")
        return problem

    def _lost_write(self, _: Value, before: Value, after: Value, *more: Value) -> Value:
        if problem := twins.lost_write(self._subject, *(v.held for v in (before, after, *more))):
            old, new = map(self._recording.spell, (before, after))
            self._note(problem, f"assert not torch.equal({new}, {old})")
        return Value(problem)

    def _geometry_mismatch(self, tensor: Value, **options: Value) -> Value:
        problem = self._natively(state.geometry_mismatch, tensor, **options)
        if part := problem.held and endings.parts_of(tensor.held).get(problem.held.path):
            both = (tensor.code, part.reach.replace("@@", tensor.code or ""))
            outer, inner = (f"({one}.stride(), {one}.storage_offset())" for one in both)
            self._note(problem.held, f"assert {outer} == {inner}")
        return problem

    def _run(self, program: Value, variables: Value) -> Value:
        recording = self._recording
        given = {k: recording.member(variables, k, v) for k, v in variables.held.items()}
        has_instance = any(type(value.held) is self._subject.cls for value in given.values())
        for name, value in given.items():
            recording.hint(value, name if has_instance else f"plain_{name}", -1)
        scope = Scope(programs.PROGRAM_GLOBALS, given)
        self._interpreter.run(programs.parsed(program.held).body, scope)
        result = scope.variables.get("result", Value(None))
        recording.hint(result, "got" if has_instance else "expected", 0)
        return result

    def _releasing(self, helper: Any, /, *args: Value) -> Value:
        references = self._interpreter.follow(helper, list(args), {})
        self._taken.clear()
        self._recording.release()
        return references

    def _in_other_process(self, function: Value, *args: Value) -> Value:
        """The script asks the other process for one thing: the part that differs."""
        recording = self._recording
        *_, transport, reducer, packed = args
        reply = self._natively(call_in_fresh_process, function, *args).held
        node = ast.parse("lambda packed: unpack(reducer, packed)", mode="eval").body
        given = {"unpack": transport.held.unpack, "reducer": REDUCER.values[reducer.held]}
        unpacked = recording.quote(self._interpreter.function(node, Scope(given)))[1:-1]
        recording.define("multiprocessing", "import multiprocessing")
        recording.define("futures", "from concurrent import futures")
        recording.define("in_new_process", _OTHER_PROCESS)

        def at(question: str) -> str:
            name = "value_in" if question == "read(@@)" else "part_of"
            source = f"def {name}(packed):\n x = {unpacked.partition(': ')[2]}\n return {question}"
            name = self._interpreter.quoter.named(ast.parse(source.replace("@@", "x")).body[0])
            return f"in_new_process({name}, {packed.code})"

        if isinstance(reply, Raised):
            self._note(reply.thrown, at("read(@@)"))
        else:
            self._taken[id(reply[0])] = endings.Taken(reply[0], at, {}, None, elsewhere=True)
            recording.track(reply[1].get("the value"), at("read(@@)"))
        return Value(reply)
