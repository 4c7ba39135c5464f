"""The model that the loops train, and the comparison of two runs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from subclass_lab._script_forms import InScripts
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import (
    Inconclusive,
    Repeated,
    expect,
    expect_none,
    gathered,
    may_refuse,
    no_dense_workflow,
    record,
)
from subclass_lab.cell.thrown import after_its_twin
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import difference, twin_of
from subclass_lab.oracle.values import mismatch
from subclass_lab.subject.inference import LOSSY_LIMIT, relative_error
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.traits import require_dense_twin, require_writes, trait
from subclass_lab.subject.workloads import Workload, workload
from subclass_lab.subject.writes import holder

STEPS = 3
_SMALL = 0.02
_NEAR, _FAR = 0.25, 0.5  # shares of the way; between them, lost small steps could be the cause
# It trains a model, and returns the tensors to compare, by name.
Loop = Callable[[Any], dict[str, Any]]


def _layers(subject: Subject) -> list[Workload]:
    """Linear in each weight, with a gain near one, so that no step amplifies a rounding."""
    rows, columns = subject.shape if len(subject.shape) == 2 else (1, 1)
    mix, signs = subject.plain((3, rows), 1) / math.sqrt(rows), subject.plain(variant=1).sign()
    return [
        Workload(subject, "linear", lambda x, w: F.linear(w, x) * mix, (3, columns)),
        Workload(subject, "product", lambda x, w: x * w * signs, subject.shape),
        Workload(subject, "square", lambda x, w: x * x / 2, ()),  # it mixes with no plain tensor
    ][len(subject.shape) != 2 :]


@trait
def _best_layer(subject: Subject) -> int:
    workload(subject)  # which says why, if it takes part in no autograd
    for index, layer in enumerate(_layers(subject)):
        with may_refuse():
            if any(gradient is not None for gradient in layer.gradients()):
                return index
    raise Inconclusive("no gradient flows through it")


@InScripts.LEFT_OUT
def _choice(subject: Subject) -> int:
    return _best_layer(subject)


def layer_of(subject: Subject) -> Workload:
    return _layers(subject)[_choice(subject)]


def model_of(subject: Subject, x: Tensor) -> Any:
    """``x``, which trains unless its class is frozen, and a plain ``w``, which always does."""
    is_plain = type(x) is Tensor
    weight = nn.Parameter(x, subject.trains) if is_plain else subject.parameter(x, subject.trains)
    return holder(x=weight, w=nn.Parameter(subject.plain(layer_of(subject).plain_shape)))


def loss_of(subject: Subject, model: Any, scale: float = 1.0) -> Any:
    return layer_of(subject).forward(model.x, model.w * scale).sum()


def trainable(model: Any) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def weights_of(model: Any) -> dict[str, Any]:
    return {"the weight": model.x, "the plain weight beside it": model.w}


def require_a_model(subject: Subject) -> None:
    require_dense_twin(subject)
    _choice(subject)
    if subject.trains:
        require_writes(subject)


def expect_as_plain(subject: Subject, loop: Loop) -> None:
    """A lossy class is allowed one encoding for each step."""
    require_a_model(subject)
    start, got, due = _trained(subject, loop, subject.make(), 0)
    computation, open_ones = _allowing(subject, due), []
    for name, wanted in due.items():
        try:
            problem = difference(subject, got[name], wanted.detach(), computation)
        except Repeated:
            raise
        except Inconclusive:
            open_ones.append(name)
            continue
        if not problem and _could_have_stood_still(subject, start.get(name), wanted, computation):
            open_ones.append(name)
            continue
        record(name, None)
        expect_none(problem, name)
    if open_ones:
        _expect_as_plain_on_average(subject, loop, open_ones)


def _trained(subject: Subject, loop: Loop, x: Any, seed: int) -> tuple[dict[str, Any], ...]:
    """The values before, and the tensors afterwards: on an instance, and on its twin."""
    plain = model_of(subject, twin_of(subject, x))
    start = {name: weight.detach().clone() for name, weight in weights_of(plain).items()}
    try:
        due = loop(plain)
    except Exception as error:
        raise no_dense_workflow(error) from None
    seed_torch(seed)
    model = model_of(subject, x)
    with after_its_twin():
        return start, loop(model), due


@InScripts.LEFT_OUT
def _could_have_stood_still(
    subject: Subject, start: Tensor | None, due: Tensor, computation: Computation
) -> bool:
    """Whether the rounding that is allowed would hide a weight that never moved."""
    with may_refuse(), probing():
        if start is None or not mismatch(start, due.detach()):
            return False
        return not difference(subject, start, due.detach(), computation)
    return True


@InScripts.LEFT_OUT
@trait
def _shrinks(subject: Subject) -> bool:
    """Whether its codes get finer with its values."""
    with may_refuse():
        x = subject.make()
        due = subject.read(x) * _SMALL
        return subject.trains and relative_error(subject.read(x.mul_(_SMALL)), due) < LOSSY_LIMIT
    return False


def _expect_as_plain_on_average(subject: Subject, loop: Loop, names: list[str]) -> None:
    """From a small weight, the same steps are many codes long; and rounding cancels out."""
    runs = []
    for variant in range(1 + 1000 // math.prod(subject.shape)):
        x = subject.make(variant=variant)
        runs.append(_trained(subject, loop, x.mul_(_SMALL) if _shrinks(subject) else x, variant))
    for name in names:
        moved, due = [], []
        for start, got, wanted in runs:
            origin = start.get(name, start["the weight"])
            moved.append(subject.read(got[name]) - origin)
            due.append(wanted[name].detach() - origin)
        if torch.stack(due).isfinite().all():  # NaN is neither near nor far, and would be a doubt
            expect(torch.stack(moved).isfinite().all(), f"{name} holds NaN or infinity")
        share, doubt = share_of_the_way(moved, due)
        # A step under one code may wait in a residue, where it does not show yet.
        is_wrong = abs(share - 1) - 5 * doubt > _FAR and _shrinks(subject)
        with gathered(name):
            if not (is_wrong or abs(share - 1) + 3 * doubt < _NEAR):
                raise Inconclusive("its format is too coarse to tell whether it takes these steps")
            expect(not is_wrong, f"{name} moved {share:.0%} as far as a plain one, on average")


@InScripts.COPIED
def share_of_the_way(moves: list[Tensor], dues: list[Tensor]) -> tuple[float, float]:
    """How much of ``dues`` there is in ``moves``, and the standard error of that."""
    moved, due = (torch.stack(some).cpu().double().flatten() for some in (moves, dues))
    share = float(moved @ due / (due @ due))
    return share, float((moved - share * due).norm() / due.norm()) / math.sqrt(len(due))


@InScripts.LEFT_OUT
def _allowing(subject: Subject, due: dict[str, Any]) -> Computation:
    terms = [tensor.detach() for tensor in due.values()]
    is_rounded = subject.rounding_error(subject.dtype) > 1e-6
    return Computation(terms, encodings=STEPS * is_rounded)
