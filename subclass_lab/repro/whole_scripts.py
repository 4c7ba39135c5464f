"""The script that is a copy of its check: of a scenario, or where each rank has its own path."""

import functools
from types import MethodType
from typing import Any

import torch

from subclass_lab.repro import layout
from subclass_lab.repro.quoting import Quoter
from subclass_lab.repro.recording import Recording, Unspellable
from subclass_lab.repro.sources import Value, function_source
from subclass_lab.repro.subject_code import Origin, SubjectCode
from subclass_lab.subject.instances import Subject

_PLAIN = """
def plain(shape, variant=0):
    return values(*shape, seed=1000 + variant){conversion}
"""
_MAKE = """
def make(shape, variant):
    torch.manual_seed(variant)
    return {factory}
"""


def script_for(subject: Subject, origin: Origin, call: functools.partial[Any]) -> str | None:
    recording = Recording()
    quoter = recording.quote = Quoter(recording)
    try:
        code = SubjectCode(recording, subject, origin, exact=False)
        _define_factories(recording, code, subject)
        bound = {name: Value(held) for name, held in {"subject": subject, **call.keywords}.items()}
        function: Any = call.func
        name = quoter.named(quoter.specialized(function_source(function), bound))
    except Unspellable:
        return None
    recording.add(f"{name}()", role="action")
    return layout.as_text(recording.script, recording.script.steps)


def _define_factories(recording: Recording, code: SubjectCode, subject: Subject) -> None:
    device, spell_the_rest = subject.device.type, recording.spell_other

    def conversion(dtype: torch.dtype) -> str:
        return "" if (device, dtype) == ("cpu", torch.float32) else f".to({device!r}, {dtype})"

    is_float = subject.recipe.dtype.is_floating_point
    dense = "values(*shape, seed=variant)" if is_float else "torch.randint(9, shape)"
    dense += conversion(subject.recipe.dtype)
    factory = code.factory_call(subject.recipe, dense if subject.info.from_dense else "shape")
    names = {
        Subject.make_variant: recording.define("make", _MAKE.format(factory=factory)),
        Subject.plain: recording.define(
            "plain", _PLAIN.format(conversion=conversion(subject.dtype))
        ),
    }

    def spell(obj: Any) -> str | None:
        function: Any = obj.__func__ if type(obj) is MethodType else None
        return names.get(function) or spell_the_rest(obj)

    recording.spell_other = spell
