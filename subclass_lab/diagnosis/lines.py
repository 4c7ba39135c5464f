"""The line of a finding whose traceback has none: that of the handler or method behind it."""

import re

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
    called = re.findall(r"\.(\w+)\(", call_of(p.seen))[:1]
    names = [_BEHIND.get(p.cause.fault, ""), named, *called, *p.cell.methods]
    names += [p.cause.about] if p.cause.fault is Fault.OWN_METHOD else []
    if p.cell.reducer:
        words = [dict(p.cell.labels).get("transport"), *p.cell.check.partition(".")[2].split("-")]
        ways = (_OF_A_TRANSPORT[word] for word in words if word in _OF_A_TRANSPORT)
        names.append(next(ways, "__reduce_ex__" * p.cell.conduct.pickles_elsewhere))
    else:
        names += re.findall(r"`(\w+)\(?[^`]*`", p.cell.fix)[:1]
    return [name for name in dict.fromkeys(names) if name]


def line_or_gap(p: Problem) -> tuple[Stack, str | None]:
    """Where the class serves the call; or else what it lacks, so that a default serves it."""
    names = _names_behind(p)
    line, gap = p.trace("line_or_gap", tuple(names)) or (None, None)
    return ((line,) if line else ()), gap
