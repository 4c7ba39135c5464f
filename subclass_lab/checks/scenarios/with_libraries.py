"""accelerate, safetensors, transformers and peft, by the class's own route where it has one."""

import os
import tempfile
from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import simulated
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import LabBug, Refused, expect
from subclass_lab.checks.devices import places
from subclass_lab.checks.libraries import models, offloading
from subclass_lab.checks.libraries.models import PATIENCE
from subclass_lab.checks.scenarios import storing
from subclass_lab.checks.scenarios.declaring import scenario
from subclass_lab.subject import toy_model
from subclass_lab.subject.acceptance import (
    allowed,
    allowed_drift,
    allowed_in_depth,
    expect_near,
    expect_same_change,
    expect_same_progress,
    twin_of_model,
)
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.live_modules import weight_behind
from subclass_lab.subject.toy_model import (
    USUAL,
    batch_of,
    layers_in,
    loss_of,
    model_of,
    output_of,
)
from subclass_lab.vocabulary.causes import TYPE_LOST

_RANK = 8  # of an adapter


@InScripts.SETTLED
def _require(subject: Subject, library: str) -> None:
    toy_model.require_a_model(subject, USUAL)
    models.import_library(library)
    if subject.info.quantization_config and library in ("transformers", "peft"):
        config = subject.info.quantization_config()
        if not (isinstance(config, dict) or hasattr(config, "quant_method")):
            given = type(config).__name__
            raise LabBug(f"its quantization_config gives a {given}, and no config of transformers")


@InScripts.SETTLED
def _execution_device(subject: Subject) -> torch.device:
    """With no second device, the weights still go to ``meta`` and are built again."""
    is_alone = subject.device.type == "cpu" and simulated.why_impossible()
    return subject.device if is_alone else places.ends(subject, "out")[1]


@scenario("libraries", patience=PATIENCE)
def offload_scenario(subject: Subject) -> None:
    """A model that ``accelerate.cpu_offload`` runs on another device gives its output, twice.

    Why: for each call, it rebuilds every weight as ``type(w)(value, requires_grad=...)``.
    Fix: take ``requires_grad`` in the constructor, and an instance with its metadata as the value.
    """
    _require(subject, "accelerate")
    import accelerate

    model, batch = model_of(subject, USUAL, 0), batch_of(subject, USUAL, 0)
    due = output_of(subject, twin_of_model(subject, USUAL, 0), batch)
    try:
        accelerate.cpu_offload(model, _execution_device(subject))
        outputs = [output_of(subject, model, batch) for _ in range(2)]
    except TypeError as error:
        if offloading.is_about_the_constructor(subject, error):
            raise Refused.because(offloading.NO_SUCH_CONSTRUCTOR, error) from error
        raise
    for number, got in enumerate(outputs, 1):
        expect_near(got, due, allowed(subject, USUAL), f"the output of call {number}")


@scenario("libraries", patience=PATIENCE)
def safetensors_scenario(subject: Subject) -> None:
    """A model that loads another's safetensors file gives that model's output.

    It goes through the info's ``save`` and ``load``, or else through ``safetensors.torch``.

    Why: that format holds the bytes of plain tensors, and no class or attribute.
    Fix: write every part of an instance, and what is needed to rebuild it, into the file.
    Workaround: safetensors refuses every wrapper. Use ``subclass_lab.reducers.save_safetensors``
    and ``load_safetensors``, or your library's functions, and name them in ``save`` and ``load``.
    """
    _require(subject, "safetensors.torch")
    from safetensors.torch import load_file, save_file

    source, model = storing.used_model(subject, 0), storing.used_model(subject, 1)
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.safetensors")
        if subject.info.save and subject.info.load:
            subject.info.save(source, path)
            loaded = subject.info.load(model, path)
            model = loaded if isinstance(loaded, torch.nn.Module) else model
        else:
            save_file(source.state_dict(), path)
            model.load_state_dict(load_file(path))
        storing.expect_restored(subject, model)
    storing.expect_class_kept(subject, model, "after loading")


@InScripts.SETTLED
def _llama_sizes(subject: Subject) -> tuple[int, ...]:
    """A quantizer converts every layer, so then each must have a size that it takes."""
    shape = toy_model.weight_shape(subject, USUAL)
    return (max(*shape, 64),) * 2 if subject.info.quantization_config else shape


def _plain_llama(subject: Subject) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    rows, columns = _llama_sizes(subject)
    sizes = {"vocab_size": 64, "hidden_size": columns, "intermediate_size": rows}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": columns // 2 * 2}
    options: Any = sizes | heads | {"initializer_range": columns**-0.5, "mlp_bias": True}
    seed_torch(0)
    model: Any = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, use_cache=False, **options))
    return model.to(subject.device, subject.dtype).eval()


def _with_layers_of(subject: Subject, donor: Any) -> Any:
    model = _plain_llama(subject)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj = layers_in(donor).values()
    for layer in (mlp.gate_proj, mlp.up_proj):
        if getattr(layer, "bias", None) is None:  # the config says that there is one
            layer.bias = torch.nn.Parameter(
                torch.zeros_like(subject.plain(_llama_sizes(subject)[:1]))
            )
    return model


def _from_folder(subject: Subject, folder: str, **options: Any) -> Any:
    from transformers import LlamaForCausalLM

    if subject.info.quantization_config:
        options["device_map"] = str(subject.device)
    options[models.dtype_keyword()] = subject.dtype
    model: Any = LlamaForCausalLM.from_pretrained(folder, **options)
    return model if "device_map" in options else model.to(subject.device)


def _llama_and_twin(subject: Subject) -> tuple[Any, Any]:
    if not subject.info.quantization_config:
        model, twin = model_of(subject, USUAL, 0), twin_of_model(subject, USUAL, 0)
        return _with_layers_of(subject, model), _with_layers_of(subject, twin)
    twin = _plain_llama(subject)
    with tempfile.TemporaryDirectory() as folder:
        twin.save_pretrained(folder)
        model = _from_folder(
            subject, folder, quantization_config=subject.info.quantization_config()
        )
    _expect_instances(subject, model, "with its quantization_config")
    for name, layer in twin.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = _value_of(subject, model.get_submodule(name))
    return model, twin


def _value_of(subject: Subject, layer: Any) -> Any:
    if subject.is_live and subject.misreports:  # its reader fits only the live layer's shape
        return weight_behind(layer, subject.dtype, subject.device)
    return subject.read(toy_model.weight_of(subject, layer))


def _expect_instances(subject: Subject, model: Any, when: str) -> None:
    weight = toy_model.weight_of(subject, model.model.layers[0].mlp.up_proj)
    message = f"{when}, from_pretrained gives a weight that is a {type(weight).__name__}"
    expect(isinstance(weight, subject.cls), message, TYPE_LOST)


def _logits(model: Any, batch: Any) -> Any:
    return model(inputs_embeds=batch[None]).logits


@scenario("libraries", patience=PATIENCE)
def transformers_scenario(subject: Subject) -> None:
    """A language model gives the logits of its plain twin, also after it was saved and loaded.

    It is quantized by the info's ``quantization_config``, or else gets two layers of the class.

    Why: transformers saves through safetensors, and only a quantizer can take a weight apart.
    Fix: let the quantizer save and rebuild every part, or keep the value itself in the storage.
    Workaround: without a quantizer, transformers refuses every wrapper. Give the info a
    ``quantization_config``, or save the state dict with ``subclass_lab.reducers.save_safetensors``.
    """
    _require(subject, "transformers")
    model, twin = _llama_and_twin(subject)
    batch = subject.plain((toy_model.BATCH, _llama_sizes(subject)[1]))
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        before, due = (subject.read(_logits(one, batch)) for one in (model, twin))
        expect_near(before, due, allowed_in_depth(subject), "the output")
        model.save_pretrained(folder)
        loaded = _from_folder(subject, folder)
        after = subject.read(_logits(loaded, batch))
    if subject.info.quantization_config:
        _expect_instances(subject, loaded, "after saving")
        expect_near(after, before, allowed_drift(subject), "after loading, the output")
    else:
        expect_near(after, due, allowed(subject, USUAL), "after loading, the output")


def _adapted(subject: Subject, model: Any) -> Any:
    """The adapter starts about as large as the weight, so that its loss shows."""
    import peft

    if subject.info.quantization_config:
        targets, scaling = ["gate_proj", "up_proj"], 3.0
    else:
        length = toy_model.weight_size(subject, USUAL) * _llama_sizes(subject)[1] ** 0.5
        targets, scaling = ["first", "second"], 4 * length
    options: Any = {"lora_alpha": _RANK * scaling, "init_lora_weights": False}
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=_RANK, target_modules=targets, **options)
    )
    for number, parameter in enumerate(toy_model.trainable(adapted)):
        values = subject.plain(tuple(parameter.shape), 90 + number)
        parameter.data.copy_(values / (3 * parameter.shape[1]) ** 0.5)
    return adapted


def _run(subject: Subject, model: Any, batch: Any) -> Any:
    return _logits(model, batch) if subject.info.quantization_config else model(batch)


def _tuned(subject: Subject, model: Any, batch: Any) -> list[Any]:
    """The output before a step and after it, and the gradient of the input."""
    batch = batch.clone().requires_grad_()
    optimizer = torch.optim.Adam(toy_model.trainable(model), 0.2 / batch.shape[1])
    before = _run(subject, model.train(), batch)
    loss_of(subject, before, 0).backward()
    optimizer.step()
    expect(batch.grad is not None, "no gradient passes the frozen weights")
    return [subject.read(x) for x in (before, _run(subject, model, batch), batch.grad)]


@scenario("libraries", "merge", patience=PATIENCE)
def lora_scenario(subject: Subject, variant: str) -> None:
    """A LoRA adapter trains on the frozen model as on its plain twin, and can be merged into it.

    Why: gradients must pass the frozen weights, and a merge that is lost ships the base model.
    Fix: give ``linear`` a gradient for its input, and let ``weight.data += delta`` land or raise.
    """
    _require(subject, "peft")
    if subject.info.quantization_config:
        model, twin = _llama_and_twin(subject)
    else:
        model, twin = model_of(subject, USUAL, 0), twin_of_model(subject, USUAL, 0)
    model, twin = _adapted(subject, model), _adapted(subject, twin)
    batch = subject.plain((toy_model.BATCH, _llama_sizes(subject)[1]))
    if variant == "merge":
        with torch.no_grad():
            unmerged = subject.read(_run(subject, twin, batch))
            _run(subject, model.eval(), batch)  # which may fill a cache, or repack a weight
            merged = subject.read(_run(subject, model.merge_and_unload(), batch))
        expect_near(merged, unmerged, allowed(subject, USUAL, 2), "after merging, the output")
    else:
        got, due = _tuned(subject, model, batch), _tuned(subject, twin, batch)
        most = allowed_in_depth(subject)
        expect_same_progress(got, due, most)
        expect_same_change(got[2], due[2], most, "the gradient that passes the frozen weights")
