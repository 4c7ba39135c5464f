"""What is wrong with a call that has been tried, if anything."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import may_refuse
from subclass_lab.driving.activations import only_rounds_its_inputs
from subclass_lab.driving.attempts import Tried, evaluated, operands_of, perform
from subclass_lab.driving.pool import THERE, settings_of
from subclass_lab.oracle.operators import traits_by_name
from subclass_lab.oracle.twins import cause_of
from subclass_lab.oracle.values import Mismatch
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.invariants import inconsistency_of
from subclass_lab.vocabulary.causes import Aspect, Cause, Fault
from subclass_lab.vocabulary.driven import DrivenCall, Member

_KEEP_EVERY_VALUE = ("alias", "clone", "contiguous", "detach", "to", "to_copy")


class Mistake(NamedTuple):
    """Attributes:
    operand: the one that differs afterwards, unless it is the result.
    assertion: for a script, about ``got``, the operand ``x``, and ``usual``, the result outside
        the call's condition. Without one, the values differ.
    """

    problem: Mismatch
    operand: str | None = None
    cause: Cause | Fault | None = None
    assertion: str = ""


def mistake_in(subject: Subject, tried: Tried, is_a_product: bool) -> Mistake | None:
    if tried.stop:
        return None
    if (flaw := tried.flaw) and not (is_a_product and only_rounds_its_inputs(subject, tried)):
        return Mistake(flaw.problem, flaw.operand, cause_of(subject, flaw.problem))
    with may_refuse():
        return (
            _inconsistency(tried)
            or _beside_its_usual_result(subject, tried)
            or _lost_option(subject, tried)
        )
    return None


def _inconsistency(tried: Tried) -> Mistake | None:
    results = [(f"got{place}", got) for place, got, _ in _pairs(tried.got, tried.got)]
    for code, instance in [*results, *((name, one.ours) for name, one in tried.operands.items())]:
        if thrown := inconsistency_of(tried.judge, instance):
            text = (
                f"{'its result' if code.startswith('got') else code} is then inconsistent: {thrown}"
            )
            cause = Cause(Fault.INCONSISTENT, tried.call.handler)
            return Mistake(Mismatch(Aspect.VALUE, text), None, cause, f"assert invariant({code})")
    return None


def _result_of(subject: Subject, call: DrivenCall) -> Any:
    return perform(call, operands_of(subject, call))


def _beside_its_usual_result(subject: Subject, tried: Tried) -> Mistake | None:
    """A mode changes neither the type of a plain result, nor anything else but its dtype."""
    call = tried.call
    if not call.condition or call.is_all_inference:
        return None
    usual = _result_of(subject, call._replace(condition=""))
    for place, got, due in _pairs(tried.got, usual):
        if isinstance(got, subject.cls) != isinstance(due, subject.cls) and got.dtype is due.dtype:
            text = f"it gives a {type(got).__name__}, and otherwise a {type(due).__name__}"
            assertion = f"assert type(got{place}) is type(usual{place})"
            return Mistake(Mismatch(Aspect.TYPE, text), assertion=assertion)
        ours, theirs = settings_of(subject, got), settings_of(subject, due)
        for path in theirs if type(got) is type(due) else ():
            if ours.get(path) != theirs[path] and not isinstance(theirs[path], torch.dtype):
                text = (
                    f"its {path} is {_shown(ours.get(path))}, and otherwise {_shown(theirs[path])}"
                )
                assertion = _is_kept(f"got{place}{path}", theirs[path])
                return Mistake(Mismatch(Aspect.VALUE, text, path), assertion=assertion)
    return None


def _lost_option(subject: Subject, tried: Tried) -> Mistake | None:
    """A format's option that the result has as in the default configuration.

    In a class that is not lossy it may describe the values, as an order does, so only a copy
    must keep it.
    """
    call, x = tried.call, tried.operands["x"].ours
    is_of_one_kind = len({member.configuration for member in call.members}) == 1
    must_keep = tried.judge.is_lossy or traits_by_name(call.handler).family in _KEEP_EVERY_VALUE
    results = [r for r in dispatch.tensors_in(tried.got) if isinstance(r, subject.cls)]
    if not (results and call.configuration and is_of_one_kind and must_keep):
        return None
    before = settings_of(subject, x)
    if all(settings_of(subject, result) == before for result in results):
        return None
    default = call.in_configuration(0)
    operands = operands_of(subject, default)
    usual_before, usual = settings_of(subject, operands[0]), perform(default, operands)
    for place, got, due in _pairs(tried.got, usual):
        after, usual_after = settings_of(subject, got), settings_of(subject, due)
        for path in sorted(before.keys() & after.keys() & usual_before.keys() & usual_after.keys()):
            if before[path] != after[path] == usual_after[path] == usual_before[path]:
                text = f"x{path} is {_shown(before[path])}, and in the result {_shown(after[path])}"
                assertion = _is_kept(f"got{place}{path}", before[path])
                return Mistake(Mismatch(Aspect.VALUE, text, path), assertion=assertion)
    return None


def _pairs(got: Any, due: Any) -> list[tuple[str, Tensor, Tensor]]:
    """The tensors of two results, with the subscript that reaches each."""
    every = [("", got, due)]
    if isinstance(got, tuple | list):
        every = [(f"[{n}]", *two) for n, two in enumerate(zip(got, due, strict=False))]
    return [one for one in every if isinstance(one[1], Tensor) and isinstance(one[2], Tensor)]


def _shown(setting: Any) -> str:
    return "set" if setting is THERE else repr(setting)


def _is_kept(code: str, setting: Any) -> str:
    if setting is THERE:
        return f"assert {code} is not None"
    is_literal = type(setting) in (bool, str, type(None))
    return (
        f"assert {code} == {setting!r}" if is_literal else f"assert str({code}) == {str(setting)!r}"
    )


def described(subject: Subject, call: DrivenCall) -> str:
    """The call, and what its operands are."""
    words = []
    for name, one in call.operands:
        if isinstance(one, Member):
            options = subject.configured(one.configuration).recipe.label.short
            is_other = one.configuration or call.configuration
            facts = filter(None, [str(list(one.shape)), one.dtype, options if is_other else ""])
            text = f"<instance {', '.join(facts)}>"
            for step in one.steps:
                text = (
                    re.sub(r"resolve_name\('[\w.]+:([\w.]+)'\)", r"\1", step)
                    .replace("{x}", text, 1)
                    .replace("{x}", "it")
                )
        else:
            plain = evaluated(one)
            kind = str(plain.dtype).removeprefix("torch.") + ", strided" * (
                not plain.is_contiguous()
            )
            text = f"<plain {list(plain.shape)}, {kind}>"
        words.append(f"{name} = {text}")
    under = f" under {call.condition}" if call.condition else ""
    return f"`{call.code}`{under}, with {', '.join(words)}"
