"""Copy callbacks and classes into a script. Torch calls them, so they cannot be traced."""

import ast
import copy
import itertools
from types import FunctionType, MethodType, ModuleType
from typing import Any

from subclass_lab._script_forms import SCRIPT_FORMS, TREATMENTS, InScripts
from subclass_lab.cell import signals
from subclass_lab.repro import sources
from subclass_lab.repro.recording import Recording, Unspellable
from subclass_lab.repro.sources import Function, Scope, Value, is_copied_class, is_ours


def _expression(code: str) -> Any:
    return ast.parse(code, mode="eval").body


class Quoter:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._names: dict[str, str] = {}  # by source

    def __call__(self, obj: Any) -> str:
        if is_copied_class(obj):
            return self.copy_class(*sources.class_source(SCRIPT_FORMS.get(obj, obj)))
        return self.named(self.specialized(*self.unbound(obj)))

    def unbound(self, obj: Any) -> tuple[Function, dict[str, Value]]:
        owner, obj = (obj.__self__, obj.__func__) if type(obj) is MethodType else (None, obj)
        obj = SCRIPT_FORMS.get(obj, obj)
        function = sources.function_source(obj) if type(obj) is FunctionType else obj
        if type(function) is not Function:
            raise Unspellable(type(obj).__name__)
        return function, {} if owner is None else {function.node.args.args[0].arg: Value(owner)}

    def specialized(self, function: Function, bound: dict[str, Value]) -> Any:
        """Its syntax, with the ``bound`` parameters and all that it refers to filled in."""
        node = copy.deepcopy(function.node)
        node.decorator_list = []
        node.args.args = [arg for arg in node.args.args if arg.arg not in bound]
        return _Filler(self, function.scope.inner(bound), node).visit(node)

    def copy_class(self, node: Any, scope: Scope) -> str:
        node = copy.deepcopy(node)
        node.decorator_list = []
        return self.named(_Filler(self, scope, node).visit(node))

    def named(self, node: Any) -> str:
        source = ast.unparse(ast.fix_missing_locations(node))
        if isinstance(node, ast.Lambda):
            return f"({source})"
        if source not in self._names:
            stem = node.name.lstrip("_")
            options = itertools.chain([stem], (f"{stem}{n}" for n in itertools.count(2)))
            node.name = next(n for n in options if n not in self.recording.script.definitions)
            self._names[source] = self.recording.define(node.name, ast.unparse(node))
        return self._names[source]


class _Filler(ast.NodeTransformer):
    """Replaces what a definition takes from outside with the code that gives it in the script."""

    def __init__(self, quoter: Quoter, scope: Scope, definition: ast.AST) -> None:
        self._quoter, self._recording, self._scope = quoter, quoter.recording, scope
        nodes = list(ast.walk(definition))
        self._local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self._local |= {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        self._local |= {n.name for n in nodes[1:] if isinstance(n, ast.FunctionDef)}
        binders = (ast.ExceptHandler, ast.ClassDef)
        self._local |= {n.name for n in nodes if isinstance(n, binders) and n.name}
        self._local |= {n.asname or n.name for n in nodes if isinstance(n, ast.alias)}

    def _outer(self, node: ast.AST) -> Value | None:
        """The value of a name from outside, or of an attribute of a module or an object of ours."""
        if isinstance(node, ast.Name) and node.id not in self._local:
            value = self._scope.find(node.id)
            return value if value.code else self._recording.known(value.held)
        owner = self._outer(node.value) if isinstance(node, ast.Attribute) else None
        if owner and not owner.code and not is_copied_class(owner.held):
            module = owner.held.__name__ if isinstance(owner.held, ModuleType) else ""
            if module.startswith("subclass_lab") or (not module and is_ours(owner.held)):
                return self._recording.known(getattr(owner.held, node.attr))  # type: ignore[attr-defined]
        return None

    def _filled(self, node: Any) -> ast.AST:
        if (value := self._outer(node)) is None:
            return self.generic_visit(node)
        value = self._recording.shared(value)
        self._recording.hint(value, getattr(node, "id", "_"), 0)
        return self._from_outside(self._recording.spell(value))

    def _from_outside(self, code: str) -> ast.expr:
        """A helper loses its underscore in the script, where a local variable may hide it."""
        if code in self._local and code in self._recording.script.definitions:
            code = self._recording.define(f"{code}_", f"{code}_ = {code}")
        return _expression(code)

    visit_Name = visit_Attribute = _filled

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return node.value and self.generic_visit(ast.Assign([node.target], node.value))

    def _definition(self, node: Any) -> ast.AST:
        node.returns = None
        node.body = node.body[bool(ast.get_docstring(node)) :] or [ast.Pass()]
        self.generic_visit(node)
        ends = [i for i, statement in enumerate(node.body) if isinstance(statement, ast.Return)]
        node.body = node.body[: ends[0] + 1] if ends else node.body
        return node

    visit_FunctionDef = visit_ClassDef = _definition

    def _decided(self, node: Any) -> Any:
        names = {part.id for part in ast.walk(node.test) if isinstance(part, ast.Name)}
        values = {} if names & self._local else {name: self._scope.find(name) for name in names}
        if not values or any(v.code or type(v.held) is list for v in values.values()):
            return self.generic_visit(node)
        holds = eval(ast.unparse(node.test), {name: v.held for name, v in values.items()})
        branch = node.body if holds else node.orelse
        return self._statements(branch) if isinstance(branch, list) else self.visit(branch)

    visit_If = visit_IfExp = _decided

    def _statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return self.generic_visit(ast.Module(body, [])).body  # type: ignore[attr-defined]

    def _is_signal(self, node: ast.AST) -> bool:
        value = self._outer(node) if isinstance(node, ast.Name) else None
        return value is not None and getattr(value.held, "__module__", "") == signals.__name__

    def visit_Try(self, node: ast.Try) -> Any:
        """In a script, an error needs no carrying back to the lab."""
        if any(self._is_signal(part) for handler in node.handlers for part in ast.walk(handler)):
            return self._statements(node.body)
        return self.generic_visit(node)

    def visit_With(self, node: Any) -> Any:
        entered = node.items[0].context_expr
        called = self._outer(entered.func) if isinstance(entered, ast.Call) else None
        if called and called.held is signals.refusable:
            return self._statements(node.body)
        return self.generic_visit(node)

    def visit_Raise(self, node: Any) -> ast.AST:
        raised = self._outer(node.exc.func) if isinstance(node.exc, ast.Call) else None
        if raised and raised.held is signals.Violation:
            message = self.visit(node.exc.args[0])
            return ast.Raise(ast.Call(_expression("AssertionError"), [message], []))
        return self.generic_visit(node)

    def visit_Expr(self, node: Any) -> ast.AST | None:
        called = self._outer(node.value.func) if isinstance(node.value, ast.Call) else None
        if called and _is_settled(called.held):
            return None
        if called and called.held is signals.expect:
            return ast.Assert(*map(self.visit, node.value.args[:2]))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """A call of a helper of ours: fill in the arguments that are the lab's own."""
        called = self._outer(node.func)
        if called and _is_settled(called.held):
            given = [self._outer(a) or Value(ast.literal_eval(a)) for a in node.args]
            return _expression(self._recording.spell(Value(called.held(*(v.held for v in given)))))
        is_helper = called and type(called.held) in (FunctionType, MethodType, Function)
        if not called or called.code or not is_helper or not is_ours(called.held):
            return self.generic_visit(node)
        if self._recording.spell_other(called.held):
            return self.generic_visit(node)
        function, bound = self._quoter.unbound(called.held)
        names = [arg.arg for arg in function.node.args.args if arg.arg not in bound]
        passed = []
        for name, argument in itertools.zip_longest(names[: len(node.args)], node.args):
            value = self._outer(argument)
            is_data = value and (type(value.held) is str or is_ours(type(value.held)))
            if name and value and is_data and not value.code:
                bound[name] = value
            else:
                passed.append(self.visit(argument))
        helper = self._quoter.specialized(function, bound)
        keywords = [self.visit(keyword) for keyword in node.keywords]
        inlined = None if keywords else _inlined(helper, passed)
        return inlined or ast.Call(self._from_outside(self._quoter.named(helper)), passed, keywords)


def _is_settled(helper: Any) -> bool:
    return type(helper) is FunctionType and TREATMENTS.get(helper) is InScripts.SETTLED


def _inlined(helper: Any, arguments: list[ast.expr]) -> ast.expr | None:
    """The body of a one-line helper, on these arguments, if that evaluates them as a call would."""
    body = helper.body
    if isinstance(body, list):
        body = body[0].value if len(body) == 1 and isinstance(body[0], ast.Return) else None
    parameters = [node.arg for node in ast.walk(helper) if isinstance(node, ast.arg)]
    if body is None or len(parameters) != len(arguments) or len(helper.args.args) != len(arguments):
        return None
    given = dict(zip(parameters, arguments, strict=True))
    uses = [node.id for node in ast.walk(body) if isinstance(node, ast.Name)]
    if any(uses.count(name) != 1 and not isinstance(given[name], ast.Name) for name in given):
        return None

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return given.get(node.id, node)

    return Substitution().visit(body)
