"""Training in one process: as it is, and under autocast."""

from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Skip, expect
from subclass_lab.checks.scenarios.declaring import scenario
from subclass_lab.subject import toy_model
from subclass_lab.subject.acceptance import (
    allowed,
    expect_near,
    expect_same_change,
    expect_same_progress,
    twin_of_model,
)
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.toy_model import (
    AS_DATA,
    batch_of,
    loss_of,
    model_of,
    output_of,
    trainable,
    weights_train,
)

_STEPS = 8
_RATE = 0.05  # of a weight's size, as 1e-3 is of a real weight's


@InScripts.SETTLED
def require_training(subject: Subject, variant: str) -> None:
    if not weights_train(subject, variant):
        raise Skip("it is frozen, so no optimizer meets it")


def _fitted(subject: Subject, variant: str, model: Any, batch: Any, steps: int) -> list[Any]:
    """The output before the steps, and after them."""
    before = output_of(subject, model, batch)
    kind = torch.optim.AdamW if variant == "adamw" else torch.optim.Adam
    optimizer = kind(
        trainable(model),
        _RATE * toy_model.weight_size(subject, variant),
        foreach=variant == "foreach",
    )
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(subject, model(batch), 0).backward()
        optimizer.step()
    return [before, output_of(subject, model, batch)]


@scenario("training", AS_DATA, "adamw", "foreach")
def training_scenario(subject: Subject, variant: str) -> None:
    """Eight steps of Adam take a model's output where they take that of plain weights.

    Why: otherwise the loss stalls, or the model learns something else, with no error.
    Fix: pass gradients to the weight, and let each of the optimizer's writes land in it.
    """
    toy_model.require_a_model(subject, variant)
    require_training(subject, variant)
    batch, twin = batch_of(subject, variant, 0), twin_of_model(subject, variant, 0)
    model = model_of(subject, variant, 0)
    # Adam would hide a gradient of the wrong size.
    expect_as_eager(subject, variant, model, model(batch), allowed(subject, variant, 1))
    due = _fitted(subject, variant, twin, subject.read(batch), _STEPS)
    got = _fitted(subject, variant, model, batch, _STEPS)
    expect_same_progress(got, due, allowed(subject, variant, 1))


@InScripts.SETTLED
def has_a_backward_pass(subject: Subject, variant: str) -> bool:
    """A frozen weight may be for inference alone, so for it that is a variant."""
    if variant == "backward" and weights_train(subject, variant):
        raise Skip("it trains, so the usual variant has a backward pass")
    return variant == "backward" or weights_train(subject, variant)


def expect_same_gradients(subject: Subject, model: Any, twin: Any, most: float) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            expect(parameter.grad is not None, f"{name} gets no gradient")
            due = [p.grad for n, p in twin.named_parameters() if n.split(".")[0] in name.split(".")]
            if parameter.grad is not None and due:
                got = subject.read(parameter.grad)
                got = got if got.shape == due[0].shape else got.t()
                expect_same_change(got, due[0], most, f"the gradient of {name}")


def expect_as_eager(subject: Subject, variant: str, model: Any, output: Any, most: float) -> None:
    twin = twin_of_model(subject, variant, 0)
    due = twin(subject.read(batch_of(subject, variant, 0)))
    expect_near(subject.read(output), subject.read(due), most, "the output")
    if has_a_backward_pass(subject, variant):
        loss_of(subject, due, 0).backward()
        loss_of(subject, output, 0).backward()
        expect_same_gradients(subject, model, twin, most)


@scenario("training", AS_DATA, "backward")
def amp_scenario(subject: Subject, variant: str) -> None:
    """Under autocast to bfloat16, a model's output and gradients are those of full precision.

    Why: there the inputs of a layer have another dtype than its weight and its bias.
    Fix: cast the decoded weight and the bias to the dtype of the input.
    """
    toy_model.require_a_model(subject, variant)
    model, batch = model_of(subject, variant, 0), batch_of(subject, variant, 0)
    # As behind another layer, whose output autocast has narrowed.
    [*toy_model.layers_in(model).values()][1].register_forward_pre_hook(
        lambda _, inputs: (inputs[0].to(torch.bfloat16),)
    )
    with (
        torch.set_grad_enabled(has_a_backward_pass(subject, variant)),
        torch.autocast(subject.device.type, torch.bfloat16),
    ):
        output = model(batch)
    expect_as_eager(subject, variant, model, output, allowed(subject, variant, 1, 16))
