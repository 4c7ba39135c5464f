"""The script of a call that the ``handlers`` area has made up."""

import ast
import textwrap
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from subclass_lab.cell.folder import in_an_empty_folder
from subclass_lab.cell.signals import may_refuse
from subclass_lab.cell.thrown import stack_of
from subclass_lab.driving import attempts, custom_operators, laws
from subclass_lab.driving.attempts import Tried
from subclass_lab.driving.judging import Mistake, mistake_in
from subclass_lab.oracle import own_results, twins
from subclass_lab.repro import endings, layout
from subclass_lab.repro.interpreter import Interpreter
from subclass_lab.repro.recording import Recording
from subclass_lab.repro.sources import new_namespace, without_annotations
from subclass_lab.repro.subject_code import Origin, SubjectCode
from subclass_lab.subject import inference
from subclass_lab.subject.instances import Subject, default_dtype
from subclass_lab.subject.transports import flattened_and_rebuilt
from subclass_lab.vocabulary.causes import Aspect
from subclass_lab.vocabulary.driven import DrivenCall, Law, Member

_DEFINITIONS = {
    "F": "import torch.nn.functional as F",
    "aten": "aten = torch.ops.aten",
    "tree_leaves": "from torch.utils._pytree import tree_leaves",
    "np": "import numpy as np",
    "copy": "import copy",
    "pickle": "import pickle",
    "Mapping": "from collections.abc import Mapping",
    "resolve_name": "from pkgutil import resolve_name",
    "seen": "def seen(result):\n return parts_of_a_result(result, read)",
    "Any": "from typing import Any",
    "TorchDispatchMode": "from torch.utils._python_dispatch import TorchDispatchMode",
}
_SEEN_OF_TENSORS = "def seen(result):\n return [read(x).to_dense() for x in tree_leaves(result)]"
_HELPERS: tuple[Any, ...] = attempts.values, default_dtype, custom_operators.CustomCalls
_HELPERS += own_results.parts_of_a_result, own_results.assert_alike, flattened_and_rebuilt


def script_for(subject: Subject, origin: Origin, call: DrivenCall) -> str | None:
    """One that has been seen to fail."""
    script = _CallScript(subject, origin, call)
    if call.law:
        text = script.of_its_law(call.law)
    else:
        text = script.of_its_custom_operator() if call.operator else script.of_its_result()
    try:
        with in_an_empty_folder():
            exec(compile(text, "<script>", "exec"), new_namespace() | origin.given)
    except SystemExit:
        return None
    except Exception as error:
        return None if isinstance(error, NameError) and len(stack_of(error)) == 2 else text
    return None


def draft_for(subject: Subject, origin: Origin, call: DrivenCall) -> str:
    """For a call that may not return."""
    script = _CallScript(subject, origin, call)
    return (
        script.of_its_law(call.law or laws.RUNS) if call.is_its_own else script.of_the_call_alone()
    )


class _CallScript:
    def __init__(self, subject: Subject, origin: Origin, call: DrivenCall) -> None:
        self._subject, self._call = subject, call
        self._recording = recording = Recording()
        Interpreter(recording)  # which teaches the recording to copy our helpers
        for name, code in _DEFINITIONS.items():
            recording.define(name, code)
        for helper in _HELPERS:
            recording.define(helper.__name__, without_annotations(helper))
        self._code = SubjectCode(recording, subject, origin, exact=True)
        self._lines = [step.code for step in recording.script.steps]
        made = [line for name, one in call.operands for line in self._operand(name, one)]
        self._made = _inside("torch.inference_mode()" * call.is_all_inference, made)

    def of_its_law(self, law: Law) -> str:
        call, names = self._call, ", ".join(name for name, _ in self._call.operands)
        other = self._operand("x", call.members[0]._replace(variant=1))
        functions = {
            "operands()": [*self._made, f"return [{names}]"],
            "other()": [*other, "return x"],
            f"call({names})": ["torch.manual_seed(0)", self._statement("result"), "return result"],
        }
        if self._gives_only_tensors():
            self._recording.script.definitions["seen"] = _SEEN_OF_TENSORS
        if call.code.startswith("use"):
            self._recording.define("use", f"use = {self._code.field('use')}")
        for head, body in functions.items():
            source = "\n".join([f"def {head}:", *(f"    {line}" for line in body)])
            self._recording.define(head.partition("(")[0], source)
        self._made = []
        refusable = [
            "try:",
            textwrap.indent(law.body, "    "),
            "except NotImplementedError:",
            "    sys.exit()",
        ]
        return self._text(refusable if law.may_refuse else [law.body])

    def _gives_only_tensors(self) -> bool:
        if self._call.law and self._call.law.claim:  # then the call is known to return
            with may_refuse():
                operands = attempts.operands_of(self._subject, self._call)
                result = attempts.perform(self._call, operands, self._subject)
                return isinstance(result, Tensor)
        return False

    def of_its_result(self) -> str:
        """It ends in the class's exception, or in an assertion."""
        tried, call = attempts.attempt(self._subject, self._call), self._call
        mistake = mistake_in(self._subject, tried, False)
        if mistake is None or mistake.problem.thrown:
            read = ["read(" + (mistake.operand or "got") + ")"] if mistake else []
            return self._text([*_inside(call.condition, self._on_instances()), *read])
        if mistake.assertion:
            usual = [self._statement("usual")] * ("usual" in mistake.assertion)
            ours = _inside(call.condition, self._on_instances())
            return self._text([*usual, *ours, mistake.assertion])
        plain = {name: f"plain_{name}" for name, _ in call.operands}
        lines = [f"{plain[name]} = {self._twin(name, tried)}" for name in plain]
        both = [self._statement("expected", plain), *self._on_instances()]
        return self._text([*lines, *_inside(call.condition, both), self._assertion(tried, mistake)])

    def of_the_call_alone(self) -> str:
        reading = "[read(one) for one in tree_leaves(got) if isinstance(one, torch.Tensor)]"
        lines = ["got = None", *_inside(self._call.condition, [self._statement("got")])]
        return self._text([*lines, reading])

    def of_its_custom_operator(self) -> str:
        checking = [
            f"for func, args, kwargs in mode.calls:\n if func is torch.ops.{self._call.operator}:"
        ]
        checking.append("  torch.library.opcheck(func, args, kwargs)")
        return self._text([*_inside("CustomCalls() as mode", [self._call.code]), *checking])

    def _operand(self, name: str, one: Member | str) -> Iterator[str]:
        if isinstance(one, str):
            yield f"{name} = {one}"
            return
        recipe, dense = attempts.recipe_of(self._subject, one)
        if recipe.info.from_dense and not dense:
            dense = self._recording.quote(inference.dense_values)
            dense += f"{recipe.shape, recipe.dtype, recipe.seed}{self._code.moved(recipe.device)}"
        if not recipe.info.from_dense:
            yield f"torch.manual_seed({recipe.seed})"
        yield f"{name} = {self._code.factory_call(recipe, dense or str(recipe.shape))}"
        if recipe.call_factory(None).requires_grad:
            yield f"{name}.requires_grad_(False)"
        yield from (f"{name} = {step.format(x=name)}" for step in one.steps)

    def _twin(self, name: str, tried: Tried) -> str:
        operand = tried.operands[name]
        if not isinstance(operand.ours, self._subject.cls):
            return f"{name}.clone()"
        if operand.before.is_contiguous():
            return f"read({name}).contiguous()"
        return f"read({name}).new_empty_strided({name}.shape, {name}.stride()).copy_(read({name}))"

    def _on_instances(self) -> list[str]:
        """A class may be mended by refusing the call."""
        return [
            "try:",
            f"    {self._statement('got')}",
            "except NotImplementedError:",
            "    sys.exit()",
        ]

    def _statement(self, target: str, names: dict[str, str] | None = None) -> str:
        code = self._call.template.format(**names) if names else self._call.code
        return f"{target} = {code}" if isinstance(ast.parse(code).body[0], ast.Expr) else code

    def _assertion(self, tried: Tried, mistake: Mistake) -> str:
        subject, problem = tried.judge, mistake.problem
        got, due, codes = tried.got, tried.expected, ["got", "expected"]
        if name := mistake.operand:
            got, due, codes = *tried.operands[name][:2], [name, f"plain_{name}"]
        if isinstance(got, tuple | list) and isinstance(due, tuple | list) and len(got) == len(due):
            wrong = (
                n
                for n, two in enumerate(zip(got, due, strict=True))
                if twins.difference(subject, *two)
            )
            position = next(wrong, 0)
            got, due, codes = (
                got[position],
                due[position],
                [f"{code}[{position}]" for code in codes],
            )
        if problem.aspect is Aspect.NAMES:
            return f"assert hasattr(got, {type(tried.expected).__match_args__[0]!r})"
        if problem.aspect is Aspect.MISREPORTED:
            return "assert ({0}.shape, {0}.dtype) == (read({0}).shape, read({0}).dtype)".format(
                codes[0]
            )
        ours = f"read({codes[0]})" if isinstance(got, Tensor) else codes[0]
        values = subject.read_all(got), subject.read_all(due)
        return endings.agreement(ours, codes[1], *values, problem.allowed)

    def _text(self, lines: list[str]) -> str:
        return layout.with_definitions(
            self._recording.script, "\n".join([*self._lines, *self._made, *lines])
        )


def _inside(context: str, lines: list[str]) -> list[str]:
    return [f"with {context}:", *(f"    {line}" for line in lines)] if context else lines
