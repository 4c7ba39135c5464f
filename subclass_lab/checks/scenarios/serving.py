"""Inference in eager mode."""

from typing import Any

import torch

from subclass_lab.checks.scenarios.declaring import scenario
from subclass_lab.subject import toy_model
from subclass_lab.subject.acceptance import allowed, expect_near, twin_of_model
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.toy_model import (
    AS_DATA,
    batch_of,
    model_of,
    output_of,
)


def batches_of(subject: Subject, variant: str) -> dict[str, Any]:
    x = batch_of(subject, variant, 0)
    if variant == AS_DATA:
        return {"an instance": x, "another": batch_of(subject, variant, 1)}
    if variant == "empty":
        return {"no rows": x[:0]}
    return {
        "a matrix": x,
        "strided sequences": x.unflatten(0, (2, -1)).transpose(0, 1),
        "one row": x[:1],
        "a vector": x[0],
        "every other row": x[::2],
        "a transposed matrix": x.t().contiguous().t(),
        "many rows": x.repeat(9, 1),  # for which a library may pick another kernel
    }


def expect_served(subject: Subject, variant: str, model: Any, batches: dict[str, Any]) -> None:
    twin = twin_of_model(subject, variant, 0)
    for name, batch in batches.items():
        with torch.inference_mode():
            output = model(batch)
        due = output_of(subject, twin, subject.read(batch))
        expect_near(subject.read(output), due, allowed(subject, variant), f"for {name}, the output")


@scenario("module", AS_DATA, "empty")
def inference_scenario(subject: Subject, variant: str) -> None:
    """Under ``inference_mode``, a model takes batches of several shapes and strides.

    Why: there a handler sees ``linear`` whole, and a server's batches are seldom plain matrices.
    Fix: handle inputs of any number of dimensions and any strides in ``linear`` and ``matmul``.
    """
    toy_model.require_a_use(subject, variant)
    model = model_of(subject, variant, 0).eval()
    expect_served(subject, variant, model, batches_of(subject, variant))
