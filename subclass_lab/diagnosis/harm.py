"""How much a problem hurts the class's users. The first row that applies answers."""

from subclass_lab.diagnosis.problem import Problem
from subclass_lab.vocabulary import harms
from subclass_lab.vocabulary.causes import Aspect, Fault

_OF_LAYOUT = (Aspect.STRIDE, Aspect.OFFSET, Aspect.FLAGS, Aspect.BITS, Aspect.ADDED)
_IN_ITS_OWN_CODE = (Fault.WRONG_HANDLER, Fault.OWN_METHOD, Fault.OWN_CALL)


def _keeps_the_values(p: Problem) -> bool:
    is_of_layout = p.seen.aspect in _OF_LAYOUT
    return is_of_layout or p.cause.fault in harms.OF_A_CONTRACT or harms.is_of_a_contract(p.cell.id)


def _has_odd_arguments(p: Problem) -> bool:
    """An operator that is called by its ATen name may get arguments that torch never passes."""
    if (call := p.seen.call) is None:
        return harms.is_unusual(p.cell.id)
    is_everyday = not set(harms.EVERYDAY).isdisjoint(call.handler.split("."))
    is_plain_torch = not call.code.startswith("aten.") and call.operands[0][1] == call.members[0]
    return not (is_everyday or is_plain_torch)


def _is_met(p: Problem) -> bool:
    return harms.is_met(p.cell.id, p.reruns.roles())


ROWS = (
    (lambda p: p.status == "warn", "low"),
    (lambda p: p.cell.source, "high"),  # its author has asked for it
    (lambda p: p.seen.has_stopped and (p.own_frames or _is_met(p)), "high"),
    (_keeps_the_values, "low"),
    (lambda p: p.seen.ending == "wrong" and p.cause.fault in _IN_ITS_OWN_CODE, "high"),
    (lambda p: not _is_met(p), "low"),
    (lambda p: p.seen.ending == "raised" and _has_odd_arguments(p), "low"),
    (True, "high"),
)
