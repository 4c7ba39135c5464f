"""The line of a finding whose traceback has none: that of the handler or method behind it."""

import re

from subclass_lab.cell.location import user_frame
from subclass_lab.diagnosis.headings import call_of
from subclass_lab.diagnosis.problem import Problem
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.outcomes import Stack

_BEHIND = {
    Fault.DATA_SETTER: "data",
    Fault.FLATTENING: "__tensor_flatten__",
    Fault.NO_PARAMETER: "detach",
    Fault.DTYPE_NOT_CONVERTED: "to",
    Fault.ENCODES_AGAIN: "copy_",
}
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


def line_or_gap(p: Problem) -> tuple[Stack, str | None]:
    """Where the class serves the call; or else what it lacks, so that a default serves it."""
    stack = p.explained.stack
    known = user_frame(stack, p.profile.class_files)
    # An error of torch's only passes through a dispatcher, on its way from some handler's result.
    only_passes = known and known != stack[0] and known.function.startswith("__torch_")
    if p.cell.source or (known and not only_passes):
        return stack, None
    line, gap = p.trace("line_or_gap", tuple(_names_behind(p)), call_of(p.seen)) or (None, None)
    if known and (line is None or line.function.startswith("__torch_") or not line.function):
        return stack, None
    return ((line,) if line else ()), gap
