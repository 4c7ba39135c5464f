"""peft's LoRA."""

from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import NotRun
from subclass_lab.checks.libraries import models
from subclass_lab.checks.libraries.models import PATIENCE, expect_like_plain, imported
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_writes
from subclass_lab.vocabulary.checks import Param, check


def _adapted(subject: Subject, peft: Any, x: Any, y: Any, rank: int = 2) -> tuple[Any, Any]:
    """The model, and its layer with the weight ``x``. The adapter does not start at zero."""
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules=["0"], init_lora_weights=False
    )
    layers = models.layers(subject, x, y)
    return peft.get_peft_model(layers, config), layers[0]


@check(level="optional", patience=PATIENCE)
def lora_trains(subject: Subject) -> None:
    """An adapter attaches to a layer with such a weight, and trains as it does on a plain one.

    Why: peft reads the weight's shape, dtype and device, and gradients must flow past it.
    Fix: report the shape and dtype of the value, and let ``linear`` have a gradient for its input.
    """
    peft = imported(subject, "peft")

    def workflow(x: Any, y: Any) -> dict[str, Any]:
        model, layer = _adapted(subject, peft, x, y)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            model(models.batch(subject)).sum().backward()
            optimizer.step()
        return {"the adapter": layer.lora_B.default.weight, "the frozen weight": layer.weight}

    got = expect_like_plain(subject, workflow, 3 * subject.info.closed_under_ops)
    models.expect_class_kept(subject, got["the frozen weight"], "after training")


@check(params=(Param.of("safe", False, True),), level="optional", patience=PATIENCE)
def lora_merges(subject: Subject, safe: bool) -> None:
    """Merging an adapter adds it to the weight, which keeps its class.

    Why: peft merges through ``weight.data``, and a write that is lost there ships the base model.
    Fix: let ``weight.data += delta`` and ``weight.data = other`` land, or raise.
    """
    peft = imported(subject, "peft")
    require_writes(subject)

    def workflow(x: Any, y: Any) -> dict[str, Any]:
        merged = _adapted(subject, peft, x, y)[0].merge_and_unload(safe_merge=safe)
        return {"the merged weight": merged[0].weight}

    got = expect_like_plain(subject, workflow, 1)
    models.expect_class_kept(subject, got["the merged weight"], "after merging")


@InScripts.LEFT_OUT
def _require_a_copy(keeps_its_shape: bool) -> None:
    if not keeps_its_shape:
        raise NotRun("this peft replaces the adapter's weight, and never writes into it")


@check(params=(Param.of("instance", "base", "adapter"),), level="optional", patience=PATIENCE)
def lora_hot_swaps(subject: Subject, instance: str) -> None:
    """Another adapter can be swapped in, also into an adapter weight that is an instance.

    Why: to keep a compiled graph, peft zeroes the old weight and copies the new one into its place.
    Fix: let ``fill_``, and ``copy_`` into a slice, land through ``.data``; or raise.
    """
    peft, swapping = imported(subject, "peft"), imported(subject, "peft.utils.hotswap")
    rows, columns = subject.shape
    if instance == "adapter":
        require_writes(subject)

    def workflow(x: Any, y: Any) -> dict[str, Any]:
        model, layer = _adapted(subject, peft, x, subject.read(y), columns)
        if instance == "adapter":
            layer.lora_B.default.weight = models.as_weight(subject, y)
        model, config = model.eval(), model.peft_config["default"]
        swapping.prepare_model_for_compiled_hotswap(model)
        new = {
            "base_model.model.0.lora_A.default.weight": subject.plain((columns // 2, columns), 1),
            "base_model.model.0.lora_B.default.weight": subject.plain((rows, columns // 2), 2),
        }
        swapping.hotswap_adapter_from_state_dict(model, new, "default", config)
        if type(y) is torch.Tensor and instance == "adapter":
            _require_a_copy(layer.lora_B.default.weight.shape == y.shape)
        with torch.no_grad():
            output = model(models.batch(subject))
        return {"the swapped weight": layer.lora_B.default.weight, "the output": output}

    expect_like_plain(
        subject, workflow, 3 * (subject.info.closed_under_ops or instance == "adapter")
    )
