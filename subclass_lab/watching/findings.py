"""A flaw as a finding: its words, the user's line, and a script on the saved operands."""

import linecache
import os
import reprlib
import sys
import sysconfig
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from subclass_lab._torch import dispatch, operators
from subclass_lab.cell import location
from subclass_lab.oracle.operators import traits_of
from subclass_lab.subject import inference
from subclass_lab.subject.replicas import CannotCopy, pickled
from subclass_lab.vocabulary.address import roots_for
from subclass_lab.vocabulary.causes import Aspect, Cause, Fault
from subclass_lab.vocabulary.words import printable
from subclass_lab.watching.comparing import Sighting
from subclass_lab.watching.reading import Readers
from subclass_lab.watching.traces import Trace

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MOST_OF_A_LIST = 4
_SCRIPT = """\
import pickle
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

sys.path[:0] = {roots!r}
{definitions}

def read(x):
    if type(x) in (torch.Tensor, torch.nn.Parameter):
        return x.detach().clone()
    with torch.no_grad():
        return ({reading}).detach().clone()


def load():
    return pickle.loads(Path(__file__).with_suffix(".pickle").read_bytes())


def run(args, kwargs):
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
{steps}


got, expected = run(*load()), run(*tree_map_only(torch.Tensor, read, load()))
torch.testing.assert_close(*tree_map_only(torch.Tensor, read, (got, expected)), {tolerance})
"""
_OF_THE_PROGRAM = """
# The program defines the class. Run it up to its last class, and take its later functions.
import ast

program = ast.parse(Path({file!r}).read_bytes())
last = max(n for n, step in enumerate(program.body) if isinstance(step, ast.ClassDef))
kept = ast.FunctionDef | ast.Import | ast.ImportFrom
program.body[last + 1 :] = [step for step in program.body[last + 1 :] if isinstance(step, kept)]
exec(compile(program, {file!r}, "exec"))
"""
_READINGS = {
    inference.OWN_STORAGE: "x.as_subclass(torch.Tensor)",
    inference.ADDITION: "torch.zeros(x.shape, dtype=x.dtype, device=x.device) + x",
}
_BY_COPYING = "(p := torch.zeros(x.shape, dtype=x.dtype, device=x.device), p.copy_(x))[0]"


class Finding(NamedTuple):
    """``script`` loads ``operands`` from a file beside it; ``repro`` is its path, once saved."""

    cause: Cause
    is_mild: bool
    message: str
    location: str | None
    script: str | None
    operands: bytes
    repro: str | None = None


def finding_of(
    trace: Trace, flaw: Sighting, readers: Readers, trained: Sequence[bool] = ()
) -> Finding:
    name = dispatch.name_of_operator(trace.func)
    message = f"{name}({_arguments(trace)}): {_part(flaw)}: {flaw.problem}"
    try:
        operands, modules = pickled(trace.before)
        script = _script(trace, flaw, readers, modules, trained)
    except CannotCopy as problem:
        operands, script, message = b"", None, f"{message}. There is no script, since {problem}"
    return Finding(_cause(trace.func, flaw), flaw.is_mild, message, _users_line(), script, operands)


def _arguments(trace: Trace) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return f"{type(value).__name__} {value.dtype} {tuple(value.shape)}"
        if isinstance(value, list | tuple):
            more = ["..."] * (len(value) > _MOST_OF_A_LIST)
            return f"[{', '.join([*map(shown, value[:_MOST_OF_A_LIST]), *more])}]"
        return reprlib.repr(value)

    args, kwargs = trace.before
    named = [f"{key}={shown(value)}" for key, value in kwargs.items() if value is not None]
    return ", ".join([*map(shown, args), *named]).replace("torch.", "")


def _part(flaw: Sighting) -> str:
    if flaw.operand is None or flaw.is_shared:
        return "its result" if flaw.output is None else f"its result {flaw.output + 1}"
    part = f"its tensor {flaw.operand + 1}"
    if flaw.is_gradient:
        return f"the gradient of {part}"
    return part if flaw.is_written else f"{part}, which it should leave alone"


def _cause(func: Any, flaw: Sighting) -> Cause:
    if flaw.is_shared:
        return Cause(Fault.RESULTS_SHARE)
    aspect = flaw.problem.aspect
    shared = {Aspect.PRECISION: Fault.IMPRECISE, Aspect.NO_GRADIENT: Fault.GRAPH_CUT}
    if aspect is Aspect.LOST_WRITE:
        return Cause(Fault.VIEWS_ARE_COPIES if flaw.is_through_a_view else Fault.WRITES_ARE_LOST)
    if aspect in shared:
        return Cause(shared[aspect])
    return Cause(Fault.WRONG_OPERATOR, traits_of(func).family.removeprefix("foreach_"))


def _users_line() -> str | None:
    """The innermost in the user's own files, or else the innermost in a library."""
    stack = [(f.f_code, line) for f, line in traceback.walk_stack(sys._getframe())]
    torchs = os.path.dirname(torch.__file__) + os.sep
    frames = [
        (code.co_filename, line)
        for code, line in stack
        if not (code.co_filename.startswith(("<frozen", torchs)) or "__torch_" in code.co_name)
        if not location.is_labs(code.co_filename)
    ]
    for file, line in sorted(frames, key=lambda frame: _is_installed(frame[0])):
        return f"{location.short_path(file)}:{line}: {linecache.getline(file, line).strip()}"
    return None


def _is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or "site-packages" in file


def _script(
    trace: Trace, flaw: Sighting, readers: Readers, modules: set[str], trained: Sequence[bool]
) -> str:
    definitions = ""
    if "__main__" in modules:
        if not (file := getattr(sys.modules["__main__"], "__file__", None)):
            raise CannotCopy("the class is defined in no file")
        definitions = _OF_THE_PROGRAM.format(file=os.path.abspath(file))
    call = f"{_spelled(trace.func)}(*args, **kwargs)"
    if flaw.is_gradient:
        leaves = [n for n, is_trained in enumerate(trained) if is_trained]
        steps = [f"for n in {leaves}:", "    operands[n].requires_grad_()"]
        steps += [f"results = [y for y in tree_leaves({call}) if torch.is_tensor(y)]"]
        steps += ["start = torch.zeros((), requires_grad=True)  # in case no result needs one"]
        steps += ["sum((y.sin().sum() for y in results if y.requires_grad), start).backward()"]
        steps += [f"return operands[{flaw.operand}].grad"]
    elif flaw.is_shared:
        steps = [f"results = tree_leaves({call})", f"operands[{flaw.operand}].mul_(2).add_(1)"]
        steps += ["return results"]
    elif flaw.is_through_a_view:
        steps = [f"tree_leaves({call})[0].mul_(2).add_(1)", "return operands[0]"]
    elif flaw.operand is None:
        steps = [f"return tree_leaves({call})"]
    else:
        steps = [call, f"return operands[{flaw.operand}]"]
    allowed = flaw.problem.allowed
    return _SCRIPT.format(
        roots=roots_for(modules),
        definitions=definitions,
        reading=_reading(readers.found[trace.cls][0]),
        steps="\n".join(f"    {step}" for step in steps),
        tolerance=f"rtol={allowed.rtol + 1e-6:.2g}, atol={allowed.atol:.2g}, equal_nan=True",
    )


def _reading(reader: str) -> str:
    if reader.startswith((".", inference.INNER)):
        return "x" + reader.removeprefix(inference.INNER)
    return _READINGS.get(reader, _BY_COPYING)


def _spelled(func: Any) -> str:
    name = dispatch.name_of_operator(func)
    name = f"torch.ops.{func}" if operators.overloads_of(func) else name
    if not (name.startswith("torch.") and all(map(str.isidentifier, name.split(".")))):
        raise CannotCopy(f"{printable(name)} has no name in torch")
    return name
