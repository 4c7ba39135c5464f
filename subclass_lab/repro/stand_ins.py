"""The helpers that the interpreter does not follow, and what each leaves in the script."""

import ast
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from subclass_lab import _process, snapshot
from subclass_lab._torch import compiler, shell
from subclass_lab.checks import (
    _compare,
    _inference,
    _opinfo_trials,
    _round_trips,
    _sweep,
    _twins,
    _values,
    cache,
    copy,
    hooks,
    parameter,
    serialization,
)
from subclass_lab.checks._params import REDUCER
from subclass_lab.checks._signals import Raised
from subclass_lab.checks._subject import PLAIN_SEED, Recipe, Subject
from subclass_lab.repro import endings
from subclass_lab.repro.interpreter import Interpreter
from subclass_lab.repro.sources import Scope, Value
from subclass_lab.repro.subject_code import SubjectCode

# They decide what to try, or how to word a message, and do nothing that a script must repeat.
_BOOKKEEPING = (
    cache._is_answered_above_cpp,
    *(_compare.is_packed, _values.tolerance, _values.magnitude, _inference.relative_error),
    *(_round_trips._shared_on_purpose, _opinfo_trials.trials, _opinfo_trials.forms),
    *(_sweep._is_too_sensitive, _sweep._describe, _sweep._blamed_operators, _sweep._refusal),
    *(serialization._types_in, serialization._needed_globals, Subject.rounding_error),
    *(serialization._not_yet_allowed, Raised.of.__func__),  # type: ignore[attr-defined]
)
_FINDERS = (snapshot.walk, snapshot.tensors_with_memory, snapshot.attributes, cache._flags)
_SHARING = (snapshot.shared_memory, snapshot.shared_containers)
_COPIED = (hooks._refusal, shell.flags_of, copy._uses_all, parameter._hook_handles)
_OTHER_PROCESS = """
def in_new_process(function, packed):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, packed).result()
"""


class StandIns:
    """Installs itself as the interpreter's handlers. Each takes and returns Values."""

    def __init__(self, interpreter: Interpreter, subject: Subject, code: SubjectCode) -> None:
        self._interpreter, self._recording = interpreter, interpreter.recording
        self._subject, self._code = subject, code
        self._taken: dict[int, endings.Taken] = {}
        handlers: dict[Any, Callable[..., Value]] = {
            **{helper: functools.partial(self._natively, helper) for helper in _BOOKKEEPING},
            **{helper: functools.partial(self._find_parts, helper) for helper in _FINDERS},
            **{helper: functools.partial(self._find_parts, helper) for helper in _SHARING},
            **{helper: functools.partial(self._copied, helper) for helper in _COPIED},
            Recipe.dense: lambda r: code.values(r.held.shape, r.held.dtype, r.held.seed),
            Recipe.build: lambda recipe, dense=Value(None): code.build(recipe.held, dense),  # noqa: B008
            Subject.plain: self._plain,
            Subject.read: lambda _, tensor: code.read(tensor),
            snapshot.take: self._take,
            snapshot.diff: self._diff,
            shell.raw_property: lambda t, name: interpreter.operate(f"{{0}}.{name.held}", t),
            _inference.identical: self._identical,
            _opinfo_trials.copy_of: self._copy_of,
            _values.mismatch: self._mismatch,
            _twins.difference: self._difference,
            _twins.write_was_lost: self._write_was_lost,
            _twins.run: self._run,
            _compare.geometry_mismatch: self._geometry_mismatch,
            cache._dropped: self._dropped,
            cache._ask_from_python: self._ask_from_python,
            compiler.fresh_compiler: self._fresh_compiler,
            _process.call_in_fresh_process: self._in_other_process,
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
        given = dict(zip(("shape", "variant", "dtype"), args, strict=False)) | kwargs
        shape, variant, dtype = (
            given.get(name, Value(None)).held for name in ("shape", "variant", "dtype")
        )
        subject = self._subject
        seed = subject.recipe.seed + PLAIN_SEED + (variant or 0)
        shape = subject.shape if shape is None else tuple(shape)
        value = self._code.values(shape, dtype or subject.dtype, seed)
        self._recording.hint(value, "plain", 50)
        return value

    def _copy_of(self, tensor: Value, strided: Value | None = None) -> Value:
        if strided and strided.held:
            return self._interpreter.follow(_opinfo_trials.copy_of, [tensor, strided], {})
        code = self._recording.spell(tensor)
        return self._recording.add(f"{code}.clone()", _opinfo_trials.copy_of(tensor.held))

    def _take(self, root: Value, *args: Value) -> Value:
        taken = self._natively(snapshot.take, root, *args)
        if code := root.code:
            self._recording.hint(self._recording.add("None"), "expected", 0)
            self._taken[id(taken.held)] = endings.Taken(
                taken.held,
                lambda question: question.replace("@@", code),
                endings.parts_of(root.held),
                self._recording.script.steps[-1],
            )
        return taken

    def _diff(self, before: Value, after: Value) -> Value:
        changes = snapshot.diff(before.held, after.held)
        old, new = self._taken.get(id(before.held)), self._taken.get(id(after.held))
        if old and new:
            endings.note_differences(self._recording, changes, old, new)
        return Value(changes)

    def _identical(self, first: Value, second: Value) -> Value:
        code = f"torch.equal({self._recording.spell(first)}, {self._recording.spell(second)})"
        return self._recording.add(code, _inference.identical(first.held, second.held))

    def _note(self, text: str, code: str) -> None:
        ending = self._recording.ending(text, code, in_two_processes="in_new_process(" in code)
        self._recording.endings.append(ending)

    def _mismatch(self, actual: Value, expected: Value, **limits: Value) -> Value:
        rtol, atol = (limits.get(name, Value(0)).held for name in ("rtol", "atol"))
        problem = _values.mismatch(actual.held, expected.held, rtol, atol)
        spell = self._recording.spell
        for got, wanted in endings.paired_leaves(self._recording, actual, expected):
            if problem and _values.mismatch(got.held, wanted.held, rtol, atol):
                values = got.held, wanted.held, rtol, atol
                self._note(problem, endings.agreement(spell(got), spell(wanted), *values))
                break
        return Value(problem)

    def _difference(self, _: Value, actual: Value, expected: Value, **limits: Value) -> Value:
        subject, numbers = self._subject, {name: value.held for name, value in limits.items()}
        if isinstance(actual.held, Tensor) and actual.code:
            self._code.read(actual)  # which is where a corrupt tensor raises or crashes
        problem = _twins.difference(subject, actual.held, expected.held, **numbers)
        if not problem:
            return Value(None)
        for got, wanted in endings.paired_leaves(self._recording, actual, expected):
            if _twins.difference(subject, got.held, wanted.held, **numbers):
                self._note(problem, self._agreement(got, wanted, numbers))
                return Value(problem)
        spell = self._recording.spell  # only the names of a result tuple are left to differ
        for field in getattr(type(expected.held), "__match_args__", ())[:1]:
            self._note(problem, f"assert hasattr({spell(actual)}, {field!r})")
        return Value(problem)

    def _agreement(self, got: Value, wanted: Value, limits: dict[str, float]) -> str:
        subject, spell = self._subject, self._recording.spell
        values = subject.read_all(got.held), subject.read_all(wanted.held)
        codes = [
            f"read({spell(v)})" if isinstance(v.held, Tensor) else spell(v) for v in (got, wanted)
        ]
        for name in ("shape", "dtype") if isinstance(got.held, Tensor) else ():
            if getattr(got.held, name) != getattr(values[0], name):
                return f"assert {spell(got)}.{name} == {codes[0]}.{name}"
        if type(wanted.held) is Tensor and not wanted.held.is_sparse:
            codes[1] = spell(wanted)
        allowed = _values.tolerance(subject, values[1])
        rtol, atol = (limits.get(name, 0) + allowed.get(name, 0) for name in ("rtol", "atol"))
        return endings.agreement(codes[0], codes[1], *values, rtol, atol)

    def _write_was_lost(self, _: Value, before: Value, after: Value, expected: Value) -> Value:
        is_lost = _twins.write_was_lost(self._subject, before.held, after.held, expected.held)
        if is_lost:
            old, new = map(self._recording.spell, (before, after))
            self._note("was silently lost", f"assert not torch.equal({new}, {old})")
        return Value(is_lost)

    def _geometry_mismatch(self, tensor: Value, **options: Value) -> Value:
        problem = self._natively(_compare.geometry_mismatch, tensor, **options)
        for path, part in endings.parts_of(tensor.held).items():
            if path and f"its {path} has" in (problem.held or ""):
                both = (tensor.code, part.reach.replace("@@", tensor.code or ""))
                outer, inner = (f"({one}.stride(), {one}.storage_offset())" for one in both)
                self._note(problem.held, f"assert {outer} == {inner}")
        return problem

    def _ask_from_python(self, tensor: Value) -> Value:
        """An action: what it leaves behind is the point, and not what it returns."""
        code = "{0}.size(), {0}.stride()".format(self._recording.spell(tensor))
        return self._recording.run(code, lambda: cache._ask_from_python(tensor.held), "action")

    def _run(self, program: Value, variables: Value) -> Value:
        recording = self._recording
        given = {k: recording.member(variables, k, v) for k, v in variables.held.items()}
        has_instance = any(type(value.held) is self._subject.cls for value in given.values())
        for name, value in given.items():
            recording.hint(value, name if has_instance else f"plain_{name}", -1)
        scope = Scope(_twins.PROGRAM_GLOBALS, given)
        self._interpreter.run(_twins.parsed(program.held).body, scope)
        result = scope.variables.get("result", Value(None))
        recording.hint(result, "got" if has_instance else "expected", 0)
        return result

    def _dropped(self, *args: Value) -> Value:
        references = self._interpreter.follow(cache._dropped, list(args), {})
        self._taken.clear()
        self._recording.release()
        return references

    def _fresh_compiler(self) -> Value:
        if compiler.has_faulty_check() and not shell.has_dispatch(self._subject.cls):
            self._recording.define("config", "from torch._functorch import config")
            self._recording.run(f"config.{compiler.FAULTY_CHECK} = False", lambda: None, "action")
        return Value(contextlib.nullcontext())

    def _in_other_process(self, function: Value, *args: Value) -> Value:
        """The script asks the other process for one thing: the part that differs."""
        recording = self._recording
        _, transport, reducer, packed = args
        reply = self._natively(_process.call_in_fresh_process, function, *args).held
        node = ast.parse("lambda packed: unpack(reducer, packed)", mode="eval").body
        given = {"unpack": transport.held.unpack, "reducer": REDUCER.values[reducer.held]}
        unpacked = recording.quote(self._interpreter.function(node, Scope(given)))[1:-1]
        recording.define("multiprocessing", "import multiprocessing")
        recording.define(
            "ProcessPoolExecutor", "from concurrent.futures import ProcessPoolExecutor"
        )
        recording.define("in_new_process", _OTHER_PROCESS)

        def at(question: str) -> str:
            name = "value_in" if question == "read(@@)" else "part_of"
            source = f"def {name}(packed):\n x = {unpacked.partition(': ')[2]}\n return {question}"
            name = self._interpreter.quoter.named(ast.parse(source.replace("@@", "x")).body[0])
            return f"in_new_process({name}, {packed.code})"

        if isinstance(reply, Raised):
            self._note(reply.message, at("read(@@)"))
        else:
            self._taken[id(reply[0])] = endings.Taken(reply[0], at, {}, None, elsewhere=True)
            recording.track(reply[1].get("the value"), at("read(@@)"))
        return Value(reply)
