"""Whether a product is off only because the class quantizes its input, as some do by design."""

import torch
from torch import Tensor

from subclass_lab.cell.signals import may_refuse
from subclass_lab.driving.attempts import Tried, operands_of, perform, values
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import Aspect

MOST = 0.07  # of the product's length. One value in float8 can be off by 6.25%.
_ENOUGH = 64  # values, in which a scale or a shift can be told from chance
_LEANING = 0.5  # of the errors' length


def only_rounds_its_inputs(subject: Subject, tried: Tried) -> bool:
    """A product is linear in its input, however wrong its weight. Rounding the input is not.

    So the error must be no larger than what shows when the mean of two inputs is taken.
    """
    flaw, got, due = tried.flaw, tried.got, tried.expected
    is_of_values = flaw and flaw.problem.aspect in (Aspect.ELEMENTS, Aspect.PRECISION)
    if not (flaw and is_of_values and flaw.operand is None and type(got) is type(due) is Tensor):
        return False
    due = due.cpu().double().flatten()
    errors = got.cpu().double().flatten() - due
    if not tried.judge.rounding_error(tried.judge.dtype) or errors.norm() > MOST * due.norm():
        return False
    for position, operand in enumerate(tried.operands.values()):  # an instance may be the input
        # The errors that one row of the input causes are not independent of each other.
        count = operand.before.numel() * (operand.before.squeeze().dim() > 1)
        ways = (due, torch.ones_like(due)) if min(count, len(due)) >= _ENOUGH else ()
        leans = any(abs(errors @ way) > _LEANING * errors.norm() * way.norm() for way in ways)
        slack = 1 if ways else 4
        with may_refuse():
            if not leans and errors.norm() <= slack * _curvature(subject, tried, position):
                return True
    return False


def _curvature(subject: Subject, tried: Tried, position: int) -> Tensor:
    def product_of(plain: Tensor) -> Tensor:
        operands = operands_of(subject, tried.call)
        operands[position] = plain
        return perform(tried.call, operands).cpu().double()

    first = [*tried.operands.values()][position].before
    others = [values(*first.shape, seed=seed, dtype=first.dtype) for seed in (5, 7)]
    others = [other.to(first.device) * (first.norm() / other.norm()) for other in others]
    own = product_of(first)
    gaps = (own + product_of(one) - 2 * product_of((first + one) / 2) for one in others)
    return torch.stack([gap.norm() for gap in gaps]).max()
