"""The one comparison of a call with its dense twin: for checks, the tracer, `fuzz` and `watch`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab.cell.signals import Skip, no_dense_result
from subclass_lab.oracle.allowances import after_allowances
from subclass_lab.oracle.operators import draws, traits_of
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import Comparable, Flaw, Operand, differences
from subclass_lab.subject.instances import Subject


def flaw_in(subject: Subject, call: Comparable) -> Flaw | None:
    """The worst difference that nothing excuses. Raises Skip if right cannot be told from wrong."""
    call = call._replace(computation=call.computation._replace(cancels=call.repeat is None))
    found = differences(subject, call)
    return after_allowances(subject, call, found) if found else None


def on_twins(perform: Callable[[list[Any]], Any], twins: list[Tensor]) -> Any:
    """The dense result. Raises Skip if there is none to hold a class to."""
    try:
        with _without_chance():
            return perform(twins)
    except Exception as error:
        raise no_dense_result(error) from None


@InScripts.LEFT_OUT
def _without_chance() -> Any:
    def on_call(func: Any, args: Any, kwargs: Any, run: Callable[..., Any]) -> Any:
        if draws(func, args, kwargs):
            raise Skip("it draws random numbers")
        return run(args, kwargs)

    return dispatch.InterceptingInThisThread(on_call)


def of_an_operator(func: Any, operands: Mapping[int, Operand], got: Any, due: Any) -> Comparable:
    """A call that a handler was given. Of its result, only new tensors and numbers count."""
    traits = traits_of(func)
    if traits.returns_a_workspace:
        got, due = dispatch.map_tensors(lambda x: None if x.dtype is torch.uint8 else x, (got, due))
    kinds: Any = Tensor | int | float | complex | None if traits.is_known else Tensor
    is_an_operand = any(due is one.twin and got is one.ours for one in operands.values())
    if is_an_operand or not all(isinstance(leaf, kinds) for leaf in dispatch.leaves_of(due)):
        got = due = None
    terms = dispatch.tensors_in([operand.before for operand in operands.values()])
    leaves = dispatch.leaves_of(got), dispatch.leaves_of(due)
    return Comparable(operands, *leaves, Computation(terms), operator=func)
