"""How much a problem hurts the class's users. The first row that applies answers."""

from subclass_lab.diagnosis.problem import Problem
from subclass_lab.vocabulary import harms
from subclass_lab.vocabulary.causes import TYPE_LOST, Aspect, Fault
from subclass_lab.vocabulary.roles import FROZEN

_OF_LAYOUT = (Aspect.STRIDE, Aspect.OFFSET, Aspect.FLAGS, Aspect.BITS, Aspect.ADDED)
_IN_ITS_OWN_CODE = (Fault.WRONG_HANDLER, Fault.OWN_METHOD, Fault.OWN_CALL)


def _keeps_the_values(p: Problem) -> bool:
    is_of_layout = p.seen.aspect in _OF_LAYOUT
    return is_of_layout or p.cause.fault in harms.OF_A_CONTRACT or harms.is_of_a_contract(p.cell.id)


def _has_odd_arguments(p: Problem) -> bool:
    """An operator that is called by its ATen name may get arguments that torch never passes."""
    if (call := p.seen.call) is None:
        return harms.is_unusual(p.cell.id)
    if call.law:
        return call.law.is_rare
    is_everyday = any(part.strip("_") in harms.EVERYDAY for part in call.handler.split("."))
    name, _ = call.operands[0]
    is_on_the_instance = call.template.find("{") == call.template.find(f"{{{name}}}")
    return not (is_everyday or (is_on_the_instance and not call.code.startswith("aten.")))


def _only_decodes_a_frozen_weight(p: Problem) -> bool:
    decodes = p.cause == TYPE_LOST or harms.asks_for_a_cast(p.cell.id)
    return decodes and p.seen.ending == "wrong" and p.reruns.roles() == (FROZEN,)


def _is_met(p: Problem) -> bool:
    return harms.is_met(p.cell.id, p.reruns.roles())


ROWS = (
    (lambda p: p.status == "warn", "low"),
    (lambda p: p.cell.source, "high"),  # its author has asked for it
    (lambda p: p.seen.has_stopped and (p.own_frames or _is_met(p)), "high"),
    (_keeps_the_values, "low"),
    (lambda p: _only_decodes_a_frozen_weight(p) and not p.cell.conduct.is_scenario, "low"),
    (lambda p: p.seen.aspect is Aspect.UNREADABLE and _has_odd_arguments(p), "low"),  # it is loud
    (lambda p: p.seen.ending == "wrong" and p.cause.fault in _IN_ITS_OWN_CODE, "high"),
    (lambda p: not _is_met(p), "low"),
    (lambda p: p.seen.ending == "raised" and _has_odd_arguments(p), "low"),
    (True, "high"),
)
