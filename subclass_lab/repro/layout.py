"""From steps, one operation each, to text that a person would have written."""

import ast
import builtins
import itertools
import keyword
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from subclass_lab.repro.script import Script, ScriptStep, names_in, reachable

_WIDTH = 92
_VARIABLE = re.compile(r"_v\d+")
_OPPOSITES: dict[type, type] = {ast.Is: ast.IsNot, ast.In: ast.NotIn, ast.Eq: ast.NotEq}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}


def as_text(script: Script, steps: Sequence[ScriptStep], guarded: bool = False) -> str:
    """With ``guarded``, the steps run only in the main process."""
    body = _nested(steps, 0)
    used = reachable(_names(body), script.definitions)
    chosen = [ast.parse(code) for name, code in script.definitions.items() if name in used]
    uses = Counter(_names([*body, *chosen], ast.Load))
    body = _tidied(body, uses, script.pinned)
    _expand_release(body)
    _rename(script, [*chosen, *body], used & script.definitions.keys())
    if guarded:
        body = [ast.If(ast.parse("__name__ == '__main__'", mode="eval").body, body, [])]
    return _joined(chosen, body)


def with_definitions(script: Script, source: str) -> str:
    """For steps that are written out already."""
    used = reachable(names_in(source), script.definitions)
    chosen = [ast.parse(code) for name, code in script.definitions.items() if name in used]
    body = ast.parse(source).body
    _rename(script, [*chosen, *body], used & script.definitions.keys())
    return _joined(chosen, body)


def _joined(definitions: Sequence[ast.AST], body: list[Any]) -> str:
    texts = [ast.unparse(definition) for definition in definitions]
    imports = [text for text in texts if text.startswith(("import ", "from "))]
    sections = ["\n\n".join(filter(None, _grouped(imports)))]
    sections += [text for text in texts if text not in imports]
    sections.append(ast.unparse(ast.fix_missing_locations(ast.Module(body, []))))
    text = "\n\n\n".join(filter(None, sections)) + "\n"
    return re.sub(r"(?m)^( +sys\.exit\(\))$", r"\1  # raising here is right", text)


def _grouped(imports: list[str]) -> tuple[str, str]:
    imports = sorted(imports, key=lambda line: (line.startswith("from"), line))
    standard = [i for i in imports if i.split()[1].partition(".")[0] in sys.stdlib_module_names]
    return "\n".join(standard), "\n".join(line for line in imports if line not in standard)


def _nodes(trees: Sequence[ast.AST]) -> Iterator[Any]:
    return itertools.chain.from_iterable(map(ast.walk, trees))


def _names(trees: Sequence[ast.AST], context: type = ast.expr_context) -> list[str]:
    return [n.id for n in _nodes(trees) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]


def _nested(steps: Sequence[ScriptStep], depth: int) -> list[Any]:
    body: list[Any] = []
    for block, group in itertools.groupby(steps, lambda s: next(iter(s.blocks[depth:]), None)):
        if block is None:
            body += map(_statement, group)
            continue
        inner = _nested(list(group), depth + 1)
        if block.context:
            header = f"with {block.context}{f' as {block.target}' if block.target else ''}: pass"
        elif block.excused:
            header = f"try: pass\nexcept {block.excused}: sys.exit()"
        else:
            body += inner
            continue
        compound: Any = ast.parse(header).body[0]
        compound.body = inner
        body.append(compound)
    return body


def _statement(step: ScriptStep) -> ast.stmt:
    if step.raised:
        return ast.parse(f"with contextlib.suppress(Exception): {step.code}").body[0]
    return ast.parse(f"{step.target} = {step.code}" if step.target else step.code).body[0]


def _assigned(statement: Any) -> str | None:
    is_simple = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
    return statement.targets[0].id if is_simple else None


def _tidied(body: list[Any], uses: Counter[str], pinned: set[str]) -> list[Any]:
    """Fold each variable that only the next statement uses into that statement."""
    tidy: list[Any] = []
    for statement in body:
        if isinstance(statement, ast.With | ast.Try):
            statement.body = _tidied(statement.body, uses, pinned)
        if isinstance(statement, ast.With) and statement.items[0].optional_vars:
            item: Any = statement.items[0]
            item.optional_vars = item.optional_vars if uses[item.optional_vars.id] else None
        if (name := _assigned(statement)) and not uses[name]:
            statement = ast.Expr(statement.value)
        head = statement.items[0] if isinstance(statement, ast.With) else statement
        while tidy and not isinstance(head, ast.Try):
            name = _assigned(tidy[-1])
            if not name or uses[name] != 1 or (name in pinned and head is statement):
                break
            length = len(ast.unparse(tidy[-1].value)) + len(ast.unparse(_without_message(head)))
            folder = _Folder(name, tidy[-1].value)
            if length <= _WIDTH:
                folder.visit(head)
            if not folder.done:
                break
            tidy.pop()
        tidy.append(_Negations().visit(statement))
    return tidy


def _without_message(node: Any) -> Any:
    return node.test if isinstance(node, ast.Assert) else ast.fix_missing_locations(node)


class _Folder(ast.NodeTransformer):
    def __init__(self, name: str, value: ast.expr) -> None:
        self._name, self._value, self.done = name, value, False

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return node  # it would run later, and again

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id != self._name or not isinstance(node.ctx, ast.Load):
            return node
        self.done = True
        return self._value


class _Negations(ast.NodeTransformer):
    def visit_UnaryOp(self, node: Any) -> ast.AST:
        operand = self.generic_visit(node).operand  # type: ignore[attr-defined]
        if isinstance(node.op, ast.Not) and isinstance(getattr(operand, "op", None), ast.Not):
            return operand.operand
        is_comparison = isinstance(node.op, ast.Not) and isinstance(operand, ast.Compare)
        if is_comparison and (opposite := _OPPOSITES.get(type(operand.ops[0]))):
            return ast.Compare(operand.left, [opposite()], operand.comparators)
        return node


def _expand_release(body: list[Any]) -> None:
    """A release is a ``pass``. It deletes the variables that nothing later uses."""
    for index, statement in enumerate(body):
        if isinstance(statement, ast.Pass):
            spent = set(_names(body[:index], ast.Store)) - set(_names(body[index:]))
            names = ", ".join(sorted(filter(_VARIABLE.fullmatch, spent)))
            body[index : index + 1] = ast.parse(f"del {names}" if names else "").body


def _rename(script: Script, trees: list[ast.AST], defined: set[str]) -> None:
    variables = [n for n in _nodes(trees) if isinstance(n, ast.Name) and _VARIABLE.fullmatch(n.id)]
    taken = {*defined, *keyword.kwlist, *dir(builtins)}
    for scope in _nodes(trees):  # a local name must not hide a variable that its function uses
        if isinstance(scope, ast.Lambda | ast.FunctionDef):
            inside = names_in(ast.unparse(scope))
            taken |= inside if any(map(_VARIABLE.fullmatch, inside)) else set()
    names: dict[str, str] = {}
    for variable in sorted({node.id for node in variables}, key=lambda name: int(name[2:])):
        hint = script.hints.get(variable, "value")
        options = itertools.chain([hint], (f"{hint}{n}" for n in itertools.count(2)))
        names[variable] = next(name for name in options if name not in taken)
        taken.add(names[variable])
    for node in variables:
        node.id = names[node.id]
