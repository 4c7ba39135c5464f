"""Whether a forward-mode derivative is lost in a custom operator, as it is for plain tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.oracle.operators import traits_of
from subclass_lab.oracle.programs import operands, run
from subclass_lab.oracle.values import mismatch
from subclass_lab.subject.instances import Subject, probing


@InScripts.LEFT_OUT
def where_tangents_stop(subject: Subject, program: str) -> Skip | None:
    """If the tangent is zero, and its way leads through a custom operator that passes none on."""

    def calls_in(doubled: str = "", spoilt: Any = None) -> tuple[list[Any], Tensor]:
        calls, variables = [], operands(subject, program)

        def note(func: Any, args: Any, kwargs: Any, run: Any) -> Any:
            if traits_of(func).is_foreign:
                calls.append((func, subject.read_all(args), subject.read_all(kwargs)))
            result = run(args, kwargs)
            return dispatch.map_tensors(lambda x: x + 1, result) if func is spoilt else result

        variables |= {doubled: variables[doubled] * 2} if doubled else {}
        with dispatch.Intercepting(note):
            primal = run(program, variables)[0]
        return calls, subject.read(primal)

    with may_refuse(), probing():
        if subject.read(run(program, operands(subject, program))[1]).any():
            return None
        calls, primal = calls_in()
        varied = calls_in(doubled="x" if "(x,)" in program else "p")[0]
        for (func, args, kwargs), (_, other, _) in zip(calls, varied, strict=True):
            is_on_the_way = mismatch(args, other) and mismatch(calls_in(spoilt=func)[1], primal)
            if is_on_the_way and not _passes_tangents(func, args, kwargs):
                return Skip(f"torch gives {func} no forward-mode derivative, on plain tensors too")
    return None


def _passes_tangents(func: Any, args: Any, kwargs: Any) -> bool:
    def dual(x: Tensor) -> Tensor:
        return forward_ad.make_dual(x, torch.randn_like(x)) if x.is_floating_point() else x

    with forward_ad.dual_level():
        results = dispatch.tensors_in(func(*dispatch.map_tensors(dual, args), **kwargs))
        tangents = (forward_ad.unpack_dual(result).tangent for result in results)
        return any(tangent is not None and tangent.any() for tangent in tangents)
