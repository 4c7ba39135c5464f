"""The script of a check on several ranks. Each takes its own path, so the check is copied whole."""

import functools
from types import MethodType
from typing import Any

from subclass_lab.repro import layout
from subclass_lab.repro.quoting import Quoter
from subclass_lab.repro.recording import Recording, Unspellable
from subclass_lab.repro.sources import Value, function_source
from subclass_lab.repro.subject_code import Origin, SubjectCode
from subclass_lab.subject.instances import Subject

_PLAIN = """
def plain(shape, variant=0):
    return values(*shape, seed=1000 + variant).to({device!r}, {dtype})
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
    dense = f"values(*shape, seed=variant).to({device!r}, {subject.recipe.dtype})"
    if not subject.recipe.dtype.is_floating_point:
        dense = f"torch.randint(9, shape).to({device!r}, {subject.recipe.dtype})"
    field, argument = ("from_dense", dense) if subject.info.from_dense else ("create_fn", "shape")
    names = {
        Subject.make_variant: recording.define(
            "make", _MAKE.format(factory=f"{code.field(field)}({argument})")
        ),
        Subject.plain: recording.define("plain", _PLAIN.format(device=device, dtype=subject.dtype)),
    }

    def spell(obj: Any) -> str | None:
        function: Any = obj.__func__ if type(obj) is MethodType else None
        return names.get(function) or spell_the_rest(obj)

    recording.spell_other = spell
