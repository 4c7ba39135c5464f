"""accelerate, which moves a weight by building a new one of its class."""

from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import simulated
from subclass_lab.cell.signals import Refused, expect
from subclass_lab.cell.thrown import stack_of
from subclass_lab.checks.devices import places
from subclass_lab.checks.libraries import models
from subclass_lab.checks.libraries.models import PATIENCE, expect_like_plain, imported
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.labels import labels_of
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.checks import Param, check

NO_SUCH_CONSTRUCTOR = "accelerate needs a constructor that takes (value, requires_grad=...)"
CALL = Param.of("call", "set_module_tensor_to_device", "cpu_offload", "dispatch_model")


@InScripts.LEFT_OUT
def _execution_device(subject: Subject) -> torch.device:
    """With no second device, the weights still go to ``meta`` and are built again."""
    if subject.device.type == "cpu" and simulated.why_impossible():
        return subject.device
    places.require_moves(subject)
    return places.ends(subject, "out")[1]


@InScripts.LEFT_OUT
def is_about_the_constructor(subject: Subject, error: TypeError) -> bool:
    """Whether it does not take those arguments at all, which is no slip in its code."""
    if stack_of(error)[0].function not in ("set_module_tensor_to_device", "__new__", "__init__"):
        return False
    try:
        subject.cls(subject.plain(), requires_grad=False)  # type: ignore[call-overload]
    except TypeError:
        return True
    return False


@InScripts.COPIED
def _weights_in_forward(layer: Any) -> list[Any]:
    """It replaces ``forward``: a hook would run before accelerate has fetched the weight."""
    forward, seen = layer.forward, []

    def noting(rows: Any) -> Any:
        seen.append(layer.weight)
        return forward(rows)

    layer.forward = noting
    return seen


@check(params=(CALL,), level="optional", patience=PATIENCE)
def accelerate_offloads(subject: Subject, call: str) -> None:
    """A model that accelerate moves or offloads gives the same output twice, and keeps its class.

    Why: it rebuilds each weight as ``type(w)(value, requires_grad=...)``, from a moved instance.
    Fix: take ``requires_grad`` in the constructor, and an instance with its metadata as the value.
    """
    accelerate = imported(subject, "accelerate", may_be_packed=True)
    device, labels = _execution_device(subject), labels_of(subject, subject.make_other())

    def workflow(x: Any, y: Any) -> dict[str, Any]:
        model = models.layers(subject, x, y)
        seen = _weights_in_forward(model[2])
        if call == "cpu_offload":
            accelerate.cpu_offload(model, device)
        elif call == "dispatch_model":
            placed = {"0": device, "1": "cpu", "2": "cpu"}
            accelerate.dispatch_model(model, placed, device, force_hooks=True)
        else:
            for name, weight in list(model.named_parameters()):
                accelerate.utils.set_module_tensor_to_device(model, name, "meta")
                accelerate.utils.set_module_tensor_to_device(model, name, device, weight)
        rows = models.batch(subject).to(device)
        with torch.no_grad():
            first, second = model(rows).to(device), model(rows).to(device)
        return {"the first output": first, "the second output": second, "the weight": seen[-1]}

    try:
        weight = expect_like_plain(subject, workflow, 3 * subject.info.closed_under_ops)[
            "the weight"
        ]
    except TypeError as error:
        if is_about_the_constructor(subject, error):
            raise Refused.because(NO_SUCH_CONSTRUCTOR, error) from error
        raise
    models.expect_class_kept(subject, weight, "in the forward pass")
    for name in labels_of(subject, weight):
        if type(labels.get(name)) in (str, int, float):
            label = getattr(weight, name)
            message = f"in the forward pass, its {name} is {label!r}, not {labels[name]!r}"
            expect(label == labels[name], message, Cause(Fault.RESETS, where=f".{name}"))
