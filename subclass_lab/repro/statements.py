"""Execute the statements of a check, and note the condition under which it gives up."""

import ast
import contextlib
import inspect
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from subclass_lab.cell.signals import Signal, Violation
from subclass_lab.repro.expressions import Expressions
from subclass_lab.repro.quoting import Quoter
from subclass_lab.repro.recording import Ending, Recording
from subclass_lab.repro.script import Block
from subclass_lab.repro.sources import Function, Scope, Value, is_copied_class


class Jump(NamedTuple):
    kind: type
    value: Value = Value(None)


Execution = Generator[Any, None, Jump | None]  # it yields what a generator function yields


class Condition(NamedTuple):
    held: Any
    ending: Ending | None  # the assertion that it is false


class Statements(Expressions):
    def __init__(self, recording: Recording, quoter: Quoter) -> None:
        super().__init__(recording)
        self.quoter = quoter
        self._depth = 0
        self._handled: list[BaseException] = []
        self._conditions: list[Condition] = []
        self.violated: list[Condition] = []  # those around the latest `raise Violation`
        self.violated_by: BaseException | None = None  # the error that it was handling
        self.unraised: tuple[Block, Value] | None = None  # the latest `try` that met no error

    def function(self, node: Any, scope: Scope) -> Function:
        spec = node.args
        given = [*zip(spec.args[::-1], spec.defaults[::-1], strict=False)]
        given += zip(spec.kwonlyargs, spec.kw_defaults, strict=True)
        defaults = {arg.arg: self.evaluate(default, scope) for arg, default in given if default}
        return Function(node, scope, defaults, self.call_from_outside)

    def call_from_outside(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        known = self.recording.known
        named = {name: known(held) for name, held in kwargs.items()}
        return self.call(Value(callee), list(map(known, args)), named).held

    def enter(self, function: Function, args: list[Value], kwargs: dict[str, Value]) -> Value:
        bound = function.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        scope = function.scope.inner()
        for name, value in bound.arguments.items():
            kind = bound.signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_POSITIONAL:
                value = self.sequence(tuple, value)
            elif kind is inspect.Parameter.VAR_KEYWORD:
                value = self.mapping(value)
            scope.variables[name] = value
            self.recording.hint(value, name, self._depth + 4)
        if isinstance(function.node, ast.Lambda):
            return self.evaluate(function.node.body, scope)
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(function.node)):
            return Value(self._execute(function.node.body, scope))
        return self.run(function.node.body, scope)

    def run(self, body: Sequence[ast.stmt], scope: Scope) -> Value:
        conditions, self._conditions = self._conditions, []
        self._depth += 1
        try:
            next(self._execute(body, scope))
        except StopIteration as end:
            return end.value.value if end.value else Value(None)
        finally:
            self._depth -= 1
            self._conditions = conditions
        raise AssertionError("only a generator yields")

    def _execute(self, body: Sequence[ast.stmt], scope: Scope) -> Execution:
        for node in body:
            outcome = self.rule_for("_do_", node)(node, scope)
            if jump := (yield from outcome) if inspect.isgenerator(outcome) else outcome:
                return jump
        return None

    def assign(self, target: Any, value: Value, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            scope.variables[target.id] = value
            self.recording.hint(value, target.id, self._depth)
            if hasattr(type(value.held), "__next__"):
                self.recording.script.pinned.add(value.code or "")  # it may own a process
        elif isinstance(target, ast.Attribute | ast.Subscript):
            template, operands = self._place(target, scope)
            if not operands[0].code:  # a record that the check keeps
                operands, value = [Value(operand.held) for operand in operands], Value(value.held)
            self.operate(f"{template} = {{{len(operands)}}}", *operands, value, role="action")
        else:
            values = list(self.iterate(value))
            for index, part in enumerate(target.elts):
                if isinstance(part, ast.Starred):
                    taken = slice(index, len(values) - (len(target.elts) - index - 1))
                    values[taken] = [self.sequence(list, values[taken])]
            for part, member in zip(target.elts, values, strict=True):
                self.assign(part.value if isinstance(part, ast.Starred) else part, member, scope)

    def _place(self, target: Any, scope: Scope) -> tuple[str, list[Value]]:
        if isinstance(target, ast.Subscript):
            return self.subscript(target, scope)
        return f"{{0}}.{target.attr}", [self.evaluate(target.value, scope)]

    def _do_Assign(self, node: Any, scope: Scope) -> None:
        if node.value:
            value = self.evaluate(node.value, scope)
            for target in getattr(node, "targets", None) or [node.target]:
                self.assign(target, value, scope)

    _do_AnnAssign = _do_Assign

    def _do_AugAssign(self, node: ast.AugAssign, scope: Scope) -> None:
        symbol = ast.unparse(ast.BinOp(ast.Name(""), node.op, ast.Name(""))).strip()
        change = self.evaluate(node.value, scope)
        if not isinstance(node.target, ast.Name):
            template, operands = self._place(node.target, scope)
            template += f" {symbol}= {{{len(operands)}}}"
            self.operate(template, *operands, change, role="action")
            return
        old = self.evaluate(node.target, scope)
        names = {"old": old.held, "change": change.held}

        def update() -> None:
            exec(f"old {symbol}= change", {}, names)

        if not old.code:
            update()
            self.assign(node.target, Value(names["old"]), scope)
            return
        new = self.recording.add(old.code, old.held)  # the operator may rebind it
        self.step(lambda: f"{new.code} {symbol}= {self.recording.spell(change)}", update, "action")
        self.assign(node.target, Value(names["old"], new.code), scope)

    def _do_Delete(self, node: ast.Delete, scope: Scope) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                del scope.variables[target.id]
            else:
                template, operands = self._place(target, scope)
                self.operate(f"del {template}", *operands, role="action")

    def _do_Expr(self, node: ast.Expr, scope: Scope) -> Execution:
        value, steps = node.value, self.recording.script.steps
        if isinstance(value, ast.Yield):
            yield value.value and self.evaluate(value.value, scope).held
        elif isinstance(value, ast.YieldFrom):
            yield from self.evaluate(value.value, scope).held
        else:
            result = self.evaluate(value, scope)
            is_call = result.code and steps[-1].target == result.code and steps[-1].code[-1] == ")"
            if is_call and steps[-1].role == "optional":
                steps[-1].role = "action"
        return None

    def _do_Return(self, node: ast.Return, scope: Scope) -> Jump:
        return Jump(ast.Return, self.evaluate(node.value, scope) if node.value else Value(None))

    def _do_Break(self, node: ast.stmt, scope: Scope) -> Jump | None:
        return None if isinstance(node, ast.Pass) else Jump(type(node))

    _do_Continue = _do_Pass = _do_Break

    def _do_Assert(self, node: ast.Assert, scope: Scope) -> None:
        test = self.evaluate(node.test, scope)
        if not test.held:
            ending = self.recording.ending("", f"assert {test.code}") if test.code else None
            self.violated, self.violated_by = [Condition(test.held, ending)], None
            said = self.evaluate(node.msg, scope).held if node.msg else ast.unparse(node.test)
            raise Violation(str(said))

    def _do_FunctionDef(self, node: ast.FunctionDef, scope: Scope) -> None:
        scope.variables[node.name] = Value(self.function(node, scope))

    def _do_ClassDef(self, node: ast.ClassDef, scope: Scope) -> None:
        name = self.quoter.copy_class(node, scope)
        scope.variables[node.name] = Value(self.recording.namespace[name], name)

    def _do_ImportFrom(self, node: ast.ImportFrom, scope: Scope) -> None:
        imported: dict[str, Any] = {}
        exec(ast.unparse(node), {}, imported)
        scope.variables |= {name: Value(held) for name, held in imported.items()}

    def _do_If(self, node: ast.If, scope: Scope) -> Execution:
        test = self.evaluate(node.test, scope)
        if not test.held:
            return (yield from self._execute(node.orelse, scope))
        ending = self.recording.ending("", f"assert not ({test.code})") if test.code else None
        conditions = self._conditions
        conditions.append(Condition(test.held, ending))
        try:
            return (yield from self._execute(node.body, scope))
        finally:
            conditions.pop()

    def _do_For(self, node: ast.For, scope: Scope) -> Execution:
        for value in self.iterate(self.evaluate(node.iter, scope)):
            self.assign(node.target, value, scope)
            jump = yield from self._execute(node.body, scope)
            if jump and jump.kind is not ast.Continue:
                return jump if jump.kind is ast.Return else None
        return (yield from self._execute(node.orelse, scope))

    def _do_Raise(self, node: ast.Raise, scope: Scope) -> None:
        error = self.evaluate(node.exc, scope).held if node.exc else self._handled[-1]
        if isinstance(error, Violation) and isinstance(node.exc, ast.Call):
            self.violated = list(self._conditions)
            self.violated_by = self._handled[-1] if self._handled else None
        raise error

    def _do_With(self, node: ast.With, scope: Scope) -> Execution:
        with contextlib.ExitStack() as stack:
            for item in node.items:
                context = self.evaluate(item.context_expr, scope)
                block = Block(context.code)
                if context.code:
                    stack.enter_context(self.recording.inside(block))
                entered = self.recording.known(stack.enter_context(context.held))
                if context.code and item.optional_vars:
                    entered = self.recording.variable(entered.held)
                    block.target = entered.code
                if item.optional_vars:
                    self.assign(item.optional_vars, entered, scope)
            return (yield from self._execute(node.body, scope))
        return None

    def _do_Try(self, node: ast.Try, scope: Scope) -> Execution:
        block, steps = Block(), len(self.recording.script.steps)
        caught = [self.evaluate(handler.type, scope) for handler in node.handlers]
        for handler, kind in zip(node.handlers, caught, strict=True):
            last = handler.body[-1]
            ends_the_check = isinstance(last, ast.Return) and not last.value
            if is_copied_class(kind.held) or (ends_the_check and _is_foreign(kind.held)):
                block.excused = self.recording.spell(kind)
        try:
            try:
                with self.recording.inside(block):
                    jump = yield from self._execute(node.body, scope)
            except BaseException as error:
                block.excused = None if block.excused == "Exception" else block.excused
                return (yield from self._handle(node, caught, error, scope))
            foreign = [kind for kind in caught if _is_foreign(kind.held)]
            if foreign and len(self.recording.script.steps) > steps:
                self.unraised = block, foreign[0]
            return jump or (yield from self._execute(node.orelse, scope))
        finally:
            self.run(node.finalbody, scope)

    def _handle(
        self, node: ast.Try, caught: list[Value], error: BaseException, scope: Scope
    ) -> Execution:
        for handler, kind in zip(node.handlers, caught, strict=True):
            is_copy = is_copied_class(kind.held)
            cls = self.recording.namespace[self.recording.spell(kind)] if is_copy else kind.held
            if isinstance(error, cls):
                if handler.name:
                    scope.variables[handler.name] = Value(error)
                self._handled.append(error)
                try:
                    return (yield from self._execute(handler.body, scope))
                finally:
                    self._handled.pop()
                    scope.variables.pop(handler.name or "", None)
        raise error


def _is_foreign(kind: Any) -> bool:
    return isinstance(kind, type) and not issubclass(kind, Signal)
