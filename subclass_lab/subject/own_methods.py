"""The public methods and properties that a class adds to Tensor's, and that are safe to call."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from subclass_lab.subject import overrides
from subclass_lab.subject.handlers import function_in, handlers_of
from subclass_lab.subject.inference import READER_NAMES
from subclass_lab.subject.instances import Subject, is_ignored
from subclass_lab.subject.own_code import files_of_its_classes
from subclass_lab.subject.traits import stands_for_another_tensor, trait

USE = "use"
# What says, in a parameter's name or annotation, that it names a place outside the process.
_PLACE = re.compile(
    r"path|file|fname|dir(?!ect(?!or[yi]))|folder|host|address|location|checkpoint|dest|stream"
    r"|(?<![a-z])(f|fp|io|binaryio|textio|repo)(?![a-z])|ur[il]s?(?![a-z])|(?<![a-z])ur[il]"
)
_OF_PROTOCOLS = ("fsdp_",)
IGNORED = "it is named in `ignore`, so it is never called"


class OwnMethod(NamedTuple):
    """``kind`` is "method", "property", "classmethod" (a static one too) or "use"."""

    name: str
    kind: str
    function: Any = None


@trait
def own_methods(subject: Subject) -> dict[str, OwnMethod]:
    """By name. Overrides count where a plain tensor is no yardstick for them."""
    cls, files = subject.cls, files_of_its_classes(subject.cls)
    found, handlers = {}, {one.function for one in handlers_of(cls).values()}
    for name in sorted({name for base in overrides.own_bases(cls) for name in vars(base)}):
        member = inspect.getattr_static(cls, name)
        is_a_property = isinstance(member, property | functools.cached_property)
        function = function_in(getattr(member, "fget", None) or getattr(member, "func", member))
        is_a_handler = function in handlers and not hasattr(Tensor, name)
        is_written = function and function.__code__.co_filename in files and not is_a_handler
        if is_written and _is_its_own(subject, name):
            is_static = isinstance(member, classmethod | staticmethod)
            kind = "property" if is_a_property else "classmethod" if is_static else "method"
            found[name] = OwnMethod(name, kind, function)
    use = subject.info.use
    names = [f"{USE}.{name}" for name in use] if isinstance(use, Mapping) else [USE] * bool(use)
    return found | {name: OwnMethod(name, USE) for name in names}


def _is_its_own(subject: Subject, name: str) -> bool:
    if overrides.family_of(name) in subject.info.redefines:
        return True
    if name.startswith(("_", *_OF_PROTOCOLS)):
        return False
    return name in READER_NAMES or not hasattr(Tensor, name) or stands_for_another_tensor(subject)


def why_never_called(subject: Subject, name: str, function: Any) -> str | None:
    if is_ignored(subject.info, name):
        return IGNORED
    for parameter in inspect.signature(function).parameters.values() if function else ():
        annotation = "" if parameter.annotation is parameter.empty else parameter.annotation
        if _PLACE.search(f"{parameter.name} {annotation}".lower()):
            return f"its `{parameter.name}` may be a path, so it is never called"
    return None
