"""``torch.compile`` and ``torch.export``."""

from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import compiler
from subclass_lab.checks.compile import PATIENCE, require_compilable
from subclass_lab.checks.scenarios.declaring import scenario
from subclass_lab.checks.scenarios.learning import expect_as_eager, has_a_backward_pass
from subclass_lab.checks.scenarios.serving import batches_of, expect_served
from subclass_lab.subject import toy_model
from subclass_lab.subject.acceptance import allowed, expect_near, twin_of_model
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.toy_model import (
    AS_DATA,
    batch_of,
    model_of,
    output_of,
)


@InScripts.SETTLED
def backend_for(subject: Subject) -> str:
    return "inductor" if subject.thorough else "aot_eager"


@scenario("compile", AS_DATA, "backward", "fullgraph", patience=PATIENCE)
def compile_scenario(subject: Subject, variant: str) -> None:
    """A compiled model has the output and the gradients of an eager one with plain weights.

    Why: the compiler runs your handlers once, on fake tensors, and keeps only the operators.
    Fix: compute the same while being traced, and keep Python side effects out of handlers.
    """
    toy_model.require_a_model(subject, variant)
    require_compilable(subject)
    model, batch = model_of(subject, variant, 0), batch_of(subject, variant, 0)
    with compiler.fresh_compiler():
        options: Any = {"backend": backend_for(subject), "fullgraph": variant == "fullgraph"}
        with torch.set_grad_enabled(has_a_backward_pass(subject, variant)):
            output = torch.compile(model, **options)(batch)
        expect_as_eager(subject, variant, model, output, allowed(subject, variant))


@scenario("compile", AS_DATA, patience=PATIENCE)
def inference_scenario(subject: Subject, variant: str) -> None:
    """Under ``inference_mode``, a compiled model takes batches of two shapes.

    Why: the second shape makes the compiler trace the class again, with symbolic sizes.
    Fix: compute the same while being traced, and keep Python side effects out of handlers.
    """
    toy_model.require_a_use(subject, variant)
    with compiler.fresh_compiler():
        model = torch.compile(model_of(subject, variant, 0).eval(), backend=backend_for(subject))
        expect_served(subject, variant, model, dict([*batches_of(subject, variant).items()][:2]))


@scenario("compile", AS_DATA, patience=PATIENCE)
def export_scenario(subject: Subject, variant: str) -> None:
    """An exported model gives the right output for a new batch.

    Why: deployment runs the exported graph, not your Python.
    Fix: compute the same while being traced, and keep Python side effects out of handlers.
    """
    toy_model.require_a_model(subject, variant)
    model, batch = model_of(subject, variant, 0).eval(), batch_of(subject, variant, 1)
    with compiler.fresh_compiler():
        exported = torch.export.export(model, (batch_of(subject, variant, 0),)).module()
    due = output_of(subject, twin_of_model(subject, variant, 0), subject.read(batch))
    got = output_of(subject, exported, batch)
    expect_near(got, due, allowed(subject, variant), "the exported model's output")
