"""The line of a finding whose traceback has none: that of the handler or method behind it."""

import re

from subclass_lab.cell.location import user_frame
from subclass_lab.diagnosis.headings import call_of
from subclass_lab.diagnosis.problem import Problem
from subclass_lab.vocabulary.causes import PROTOCOLS, Fault
from subclass_lab.vocabulary.outcomes import Frame, Stack

_BEHIND = {
    Fault.FLATTENING: "__tensor_flatten__",
    Fault.NO_PARAMETER: "detach",
    Fault.DTYPE_NOT_CONVERTED: "to",
    Fault.ENCODES_AGAIN: "copy_",
}
_CONSTRUCTORS = ("__new__", "__init__")
_OF_A_CALL = ("TypeError", "RuntimeError")  # arguments that do not fit, or torch's own refusal
_OF_A_TRANSPORT = {"deepcopy": "__deepcopy__", "copy": "__copy__", "clone": "clone"}


def _names_behind(p: Problem) -> list[str]:
    """Of methods and operators, the likeliest first."""
    operator = p.explained.operator or ""
    named = operator.split(".")[1 if operator.startswith("aten.") else -1]
    called = (
        re.findall(r"\.(\w+)\(", call_of(p.seen))[:1] or re.findall(r"(\w+)\(", p.seen.message)[:1]
    )
    names = [_BEHIND.get(p.cause.fault, ""), named, *called, *p.cell.methods]
    names += [p.cause.about] if p.cause.fault is Fault.OWN_METHOD else []
    if p.cell.reducer:
        words = [dict(p.cell.labels).get("transport"), *p.cell.check.partition(".")[2].split("-")]
        ways = (_OF_A_TRANSPORT[word] for word in words if word in _OF_A_TRANSPORT)
        names.append(next(ways, "__reduce_ex__" * p.cell.conduct.pickles_elsewhere))
        names += ["clone"] * (names[-1] == "__deepcopy__" and p.profile.has_dispatch)  # torch's way
    else:
        names += ["__tensor_flatten__"] * (p.cell.conduct.compiles and p.profile.has_dispatch)
        names += re.findall(r"`(\w+)\(?[^`]*`", p.cell.fix)[:1]
    return [name for name in dict.fromkeys(names) if name]


def _past_its_constructor(stack: Stack, class_files: tuple[str, ...]) -> Stack:
    """Torch's error in there is about what a handler has passed to it."""
    own = [frame for frame in stack if frame.file.startswith(class_files)]
    caller = next((frame for frame in own if frame.function not in _CONSTRUCTORS), None)
    is_a_handlers = caller and caller != own[0] and not caller.function.startswith("__torch_")
    return stack[stack.index(caller) :] if caller and is_a_handlers else stack


def _only_passes_through(p: Problem, stack: Stack, known: Frame) -> bool:
    """An error at a dispatcher may be about the handler that it calls, or that one's result."""
    is_of_the_call = p.seen.symptom.exception in _OF_A_CALL and p.seen.manner != "stated"
    return known.function.startswith("__torch_") and (known != stack[0] or is_of_the_call)


def _where_it_is_mended(p: Problem) -> tuple[str, ...]:
    """The methods for a mistake that shows elsewhere than in them."""
    if p.cause.fault is Fault.STALE and p.profile.has_dispatch and p.seen.call:
        return ("copy_",)  # a cache is dropped where the write lands
    if p.cause.fault is Fault.RECURSES and p.cell.reducer and not p.methods:
        return tuple(name for name in _names_behind(p) if name in PROTOCOLS)
    return ("data",) if p.cause.fault is Fault.DATA_SETTER and not p.explained.stack else ()


def line_or_gap(p: Problem) -> tuple[Stack, str | None]:
    """Where the class serves the call; or else what it lacks, so that a default serves it."""
    stack, files = p.explained.stack, p.profile.class_files
    if p.cell.source:
        return stack, None
    if p.seen.symptom.exception == "RuntimeError" and p.seen.manner == "accident":
        stack = _past_its_constructor(stack, files)
    elsewhere = _where_it_is_mended(p)
    known = None if elsewhere else user_frame(stack, files)
    if known and not _only_passes_through(p, stack, known):
        return stack, None
    asked = (elsewhere, "") if elsewhere else (tuple(_names_behind(p)), call_of(p.seen))
    line, gap = p.trace("line_or_gap", *asked) or (None, None)
    if known and (line is None or line.function.startswith("__torch_") or not line.function):
        return stack, None
    return ((line,) if line else ()), gap
