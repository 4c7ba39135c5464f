"""The model that the loops train, and the comparison of two runs."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from subclass_lab._script_forms import InScripts
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Skip, may_refuse, no_dense_result
from subclass_lab.oracle.tolerance import Computation
from subclass_lab.oracle.twins import expect_agreement, twin_of
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_dense_twin, require_writes, trait
from subclass_lab.subject.workloads import Workload, workload
from subclass_lab.subject.writes import holder

STEPS = 3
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
    raise Skip("no gradient flows through it")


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
    x = subject.make()
    plain = model_of(subject, twin_of(subject, x))
    try:
        due = loop(plain)
    except Exception as error:
        raise no_dense_result(error) from None
    seed_torch(0)
    got = loop(model_of(subject, x))
    for name, wanted in due.items():
        expect_agreement(subject, got[name], wanted.detach(), name, None, _allowing(subject, due))


@InScripts.LEFT_OUT
def _allowing(subject: Subject, due: dict[str, Any]) -> Computation:
    terms = [tensor.detach() for tensor in due.values()]
    is_rounded = subject.rounding_error(subject.dtype) > 1e-6
    return Computation(terms, encodings=STEPS * is_rounded)
