"""A small differentiable computation that the subject supports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Inconclusive, Refused, Skip
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import trait

Forward = Callable[[Any, Tensor], Any]


@dataclass(frozen=True)
class Workload:
    """``forward(x, w)``, for an instance ``x`` and a plain ``w``. It saves ``x`` for backward."""

    subject: Subject
    name: str
    forward: Forward
    plain_shape: tuple[int, ...]

    def inputs(self, variant: int = 0) -> tuple[Any, Tensor]:
        subject = self.subject
        x = subject.make(requires_grad=subject.trains, variant=variant)
        return x, subject.plain(self.plain_shape).requires_grad_()

    def gradients(self, forward: Forward | None = None, variant: int = 0) -> list[Tensor | None]:
        """The gradients of ``x`` and ``w``, from new inputs."""
        inputs = self.inputs(variant)
        seed_torch(variant)  # a class may round at random
        (forward or self.forward)(*inputs).sum().backward()
        return self.read_gradients(inputs)

    def read_gradients(self, inputs: tuple[Any, Tensor]) -> list[Tensor | None]:
        return [None if t.grad is None else self.subject.read(t.grad) for t in inputs]


def compute_on_its_value(subject: Subject, layer: Any) -> None:
    """``F.linear`` cannot take a packed weight. Its library's layer decodes it, as this does."""

    def forward(batch: Tensor) -> Tensor:
        if not isinstance(layer.weight, subject.cls):
            raise RuntimeError(f"the packed weight has become a {type(layer.weight).__name__}")
        return F.linear(batch, subject.read(layer.weight), layer.bias)

    layer.forward = forward


def candidates(subject: Subject) -> list[Workload]:
    rows = (3, subject.shape[-1] if subject.shape else 1)
    pointwise = Workload(subject, "(x * w).sin()", lambda x, w: (x * w).sin(), subject.shape)
    linear = Workload(subject, "F.linear(w, x).sin()", lambda x, w: F.linear(w, x).sin(), rows)
    if not subject.trains:
        return [linear, pointwise]
    # The last two are for a class that mixes with no plain tensor.
    squared = Workload(subject, "(x * x).sin()", lambda x, w: (x * x).sin(), ())
    return [pointwise, linear, squared, Workload(subject, "x * x", lambda x, w: x * x, ())]


@trait
def workload(subject: Subject) -> Workload:
    if subject.autograd == "none" or not subject.dtype.is_floating_point:
        raise Skip("it takes no part in autograd")
    refusals = []
    for candidate in candidates(subject):
        try:
            with torch.enable_grad():
                if any(gradient is not None for gradient in candidate.gradients()):
                    return candidate
        except Exception as error:
            refusals.append(Refused.of(error))
    raise refusals[0] if refusals else Inconclusive("no gradient flows through it")
