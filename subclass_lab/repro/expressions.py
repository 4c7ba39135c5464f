"""Evaluate the expressions of a check. An operation on a script's variable becomes a step."""

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from subclass_lab.repro.recording import Recording, Unfollowable, Unspellable
from subclass_lab.repro.script import Role
from subclass_lab.repro.sources import Function, Scope, Value


class Expressions:
    """The subclass supplies calls, assignment and functions."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def call(self, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value:
        raise NotImplementedError

    def assign(self, target: Any, value: Value, scope: Scope) -> None:
        raise NotImplementedError

    def function(self, node: Any, scope: Scope) -> Function:
        raise NotImplementedError

    def evaluate(self, node: Any, scope: Scope) -> Value:
        return self.rule_for("_on_", node)(node, scope)

    def rule_for(self, prefix: str, node: ast.AST) -> Callable[..., Any]:
        if not hasattr(self, name := prefix + type(node).__name__):
            raise Unfollowable
        return getattr(self, name)

    def step(self, spell: Callable[[], str], action: Any, role: Role = "optional") -> Value:
        """Record an operation, if a script can say it. Its result is otherwise a constant."""
        try:
            code = spell()
        except Unspellable:
            return self.recording.known(action())
        return self.recording.run(code, action, role)

    def operate(self, template: str, *operands: Value, role: Role = "optional") -> Value:
        """Apply Python's own syntax, such as ``{0} + {1}``, to values."""
        names = {f"a{index}": operand.held for index, operand in enumerate(operands)}
        mode = "exec" if role == "action" else "eval"
        code = compile(template.format(*names), "<repro>", mode)

        def spell() -> str:
            return template.format(*(f"({self.recording.spell(value)})" for value in operands))

        if any(value.code for value in operands):
            return self.step(spell, lambda: eval(code, {}, names), role)
        return self.recording.known(eval(code, {}, names))

    def iterate(self, value: Value) -> Iterator[Value]:
        if value.code and not isinstance(value.held, list | tuple):
            value = self.operate("list({0})", value)
        for index, held in enumerate(value.held):
            yield self.recording.member(value, index, held)

    def sequence(self, cls: type, members: Sequence[Value]) -> Value:
        held = cls(member.held for member in members)
        return self.recording.container(held, dict(enumerate(members)))

    def mapping(self, members: dict[Any, Value]) -> Value:
        return self.recording.container({key: v.held for key, v in members.items()}, members)

    def _spread(self, nodes: Sequence[Any], scope: Scope) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.iterate(self.evaluate(node.value, scope))
            else:
                values.append(self.evaluate(node, scope))
        return values

    def _entries(self, pairs: Sequence[tuple[Any, Any]], scope: Scope) -> dict[Any, Value]:
        members: dict[Any, Any] = {}
        for key, node in pairs:
            if key is None:
                other = self.evaluate(node, scope)
                members |= {k: self.recording.member(other, k, v) for k, v in other.held.items()}
            else:
                key = key if isinstance(key, str) else self.evaluate(key, scope).held
                members[key] = self.evaluate(node, scope)
        return members

    def _on_Constant(self, node: ast.Constant, scope: Scope) -> Value:
        return Value(node.value)

    def _on_Name(self, node: ast.Name, scope: Scope) -> Value:
        value = scope.find(node.id)
        return value if value.code else self.recording.known(value.held)

    def _on_Tuple(self, node: Any, scope: Scope) -> Value:
        cls = {ast.Tuple: tuple, ast.List: list, ast.Set: set}[type(node)]
        return self.sequence(cls, self._spread(node.elts, scope))

    _on_List = _on_Set = _on_Tuple

    def _on_Dict(self, node: ast.Dict, scope: Scope) -> Value:
        return self.mapping(self._entries(list(zip(node.keys, node.values, strict=True)), scope))

    def _on_Attribute(self, node: ast.Attribute, scope: Scope) -> Value:
        return self.operate(f"{{0}}.{node.attr}", self.evaluate(node.value, scope))

    def subscript(self, node: ast.Subscript, scope: Scope) -> tuple[str, list[Value]]:
        """The template and the operands of ``a[b]``, with slices kept as they are written."""
        operands = [self.evaluate(node.value, scope)]

        def part(index: Any) -> str:
            if isinstance(index, ast.Slice):
                bounds = (index.lower, index.upper, *filter(None, [index.step]))
                return ":".join(part(bound) if bound else "" for bound in bounds)
            operands.append(self.evaluate(index, scope))
            return f"{{{len(operands) - 1}}}"

        is_grid = isinstance(node.slice, ast.Tuple)
        inside = "".join(f"{part(i)}," for i in node.slice.elts) if is_grid else part(node.slice)  # type: ignore[attr-defined]
        return f"{{0}}[{inside}]", operands

    def _on_Subscript(self, node: ast.Subscript, scope: Scope) -> Value:
        template, (owner, *indexes) = self.subscript(node, scope)
        if owner.code or not isinstance(owner.held, dict | list | tuple):
            return self.operate(template, owner, *indexes)
        found = self.operate(template, owner, *(Value(index.held) for index in indexes))
        return self.recording.member(owner, indexes[0].held, found.held) if indexes else found

    def _on_BinOp(self, node: ast.BinOp, scope: Scope) -> Value:
        template = ast.unparse(ast.BinOp(ast.Name("{0}"), node.op, ast.Name("{1}")))
        return self.operate(template, *self._spread([node.left, node.right], scope))

    def _on_UnaryOp(self, node: ast.UnaryOp, scope: Scope) -> Value:
        template = ast.unparse(ast.UnaryOp(node.op, ast.Name("{0}")))
        return self.operate(template, self.evaluate(node.operand, scope))

    def _on_Compare(self, node: ast.Compare, scope: Scope) -> Value:
        left = result = self.evaluate(node.left, scope)
        for operator, other in zip(node.ops, node.comparators, strict=True):
            if result is not left and not result.held:
                break
            right = self.evaluate(other, scope)
            template = ast.unparse(ast.Compare(ast.Name("{0}"), [operator], [ast.Name("{1}")]))
            operands = [left, right]
            if isinstance(operator, ast.Eq | ast.NotEq):
                operands = [self._as_variable(operand) for operand in operands]
            left, result = right, self.operate(template, *operands)
        return result

    def _as_variable(self, value: Value) -> Value:
        """A list or tuple of variables, so that comparing it is a step too."""
        if value.code or not self.recording.holds_variables(value):
            return value
        try:
            return Value(value.held, self.recording.spell(value))
        except Unspellable:
            return value

    def _on_BoolOp(self, node: ast.BoolOp, scope: Scope) -> Value:
        values = []
        for operand in node.values:
            values.append(self.evaluate(operand, scope))
            if operand is node.values[-1] or bool(values[-1].held) == isinstance(node.op, ast.Or):
                break
        last = values[-1]  # of equal truths, the one that a script can state
        equal = (v for v in reversed(values) if v.code and v.held is last.held)
        return next(equal, last) if type(last.held) is bool else last

    def _on_IfExp(self, node: ast.IfExp, scope: Scope) -> Value:
        branch = node.body if self.evaluate(node.test, scope).held else node.orelse
        return self.evaluate(branch, scope)

    def _on_NamedExpr(self, node: ast.NamedExpr, scope: Scope) -> Value:
        value = self.evaluate(node.value, scope)
        self.assign(node.target, value, scope)
        return value

    def _on_Lambda(self, node: ast.Lambda, scope: Scope) -> Value:
        return Value(self.function(node, scope))

    def _on_JoinedStr(self, node: ast.JoinedStr, scope: Scope) -> Value:
        pattern, operands = "", []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                operands.append(self.evaluate(part.value, scope))
                conversion = f"!{chr(part.conversion)}" if part.conversion > 0 else ""
                spec = f":{self.evaluate(part.format_spec, scope).held}" if part.format_spec else ""
                pattern += "{" + conversion + spec + "}"
            else:
                pattern += self.evaluate(part, scope).held.replace("{", "{{").replace("}", "}}")
        slots = ", ".join(f"{{{index + 1}}}" for index in range(len(operands)))
        return self.operate(f"{{0}}.format({slots})", Value(pattern), *operands)

    def _on_Call(self, node: ast.Call, scope: Scope) -> Value:
        if isinstance(node.func, ast.Attribute):
            owner, name = self.evaluate(node.func.value, scope), node.func.attr
            # A method of a variable is one step with its call.
            callee = Value(getattr(owner.held, name), owner.code and f"{owner.code}.{name}")
        else:
            callee = self.evaluate(node.func, scope)
        args = self._spread(node.args, scope)
        kwargs = self._entries([(keyword.arg, keyword.value) for keyword in node.keywords], scope)
        return self.call(callee, args, kwargs)

    def _passes(self, loops: Sequence[ast.comprehension], scope: Scope) -> Iterator[Scope]:
        if not loops:
            yield scope
            return
        for value in self.iterate(self.evaluate(loops[0].iter, scope)):
            self.assign(loops[0].target, value, scope)
            if all(self.evaluate(test, scope).held for test in loops[0].ifs):
                yield from self._passes(loops[1:], scope)

    def _on_ListComp(self, node: Any, scope: Scope) -> Value:
        members = [self.evaluate(node.elt, s) for s in self._passes(node.generators, scope.inner())]
        return self.sequence(list if isinstance(node, ast.ListComp) else set, members)

    _on_SetComp = _on_ListComp

    def _on_DictComp(self, node: ast.DictComp, scope: Scope) -> Value:
        passes = self._passes(node.generators, scope.inner())
        pairs = ((self.evaluate(node.key, s).held, self.evaluate(node.value, s)) for s in passes)
        return self.mapping(dict(pairs))

    def _on_GeneratorExp(self, node: ast.GeneratorExp, scope: Scope) -> Value:
        passes = self._passes(node.generators, scope.inner())
        return Value(self.evaluate(node.elt, inner).held for inner in passes)
