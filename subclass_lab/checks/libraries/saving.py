"""safetensors and transformers."""

import os
import tempfile
from typing import Any

import torch

from subclass_lab import reducers, snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import refusable
from subclass_lab.checks.libraries import models
from subclass_lab.checks.libraries.models import PATIENCE, expect_like_plain, imported
from subclass_lab.oracle.state import expect_preserved
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.checks import check


@check(level="optional", patience=PATIENCE)
def safetensors_saves(subject: Subject) -> None:
    """Weights that ``safetensors.torch`` saves load into another model with their values.

    Why: it writes the bytes of a tensor's own storage, whatever they stand for.
    Fix: keep the value itself in the storage, or let ``state_dict`` give plain parts.
    Workaround: safetensors refuses every wrapper. Use ``subclass_lab.reducers.save_safetensors``
    and ``load_safetensors``, which write an ordinary file.
    """
    safetensors = imported(subject, "safetensors.torch", may_be_packed=True)

    def workflow(x: Any, y: Any) -> dict[str, Any]:
        loaded = safetensors.load(safetensors.save(models.layers(subject, x, y).state_dict()))
        other = models.layers(subject, y, y)
        other[0].load_state_dict({"weight": loaded["0.weight"]}, strict=False)
        return {"the loaded weight": other[0].weight}

    expect_like_plain(subject, workflow)


@InScripts.LEFT_OUT
def _classes_in(x: Any) -> list[type]:
    return sorted({type(part) for _, part in snapshot.walk(x)}, key=repr)


@check(level="optional")
def safetensors_through_the_lab(subject: Subject) -> None:
    """An instance comes back whole from ``reducers.save_safetensors`` and ``load_safetensors``.

    Why: it is the way into that format for a wrapper, and the only one that keeps a class.
    Fix: keep the state to tensors, numbers, strings, containers, enums and dataclasses.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "model.safetensors")

        def through_a_file(x: Any) -> Any:
            with refusable():  # it names what it cannot store
                reducers.save_safetensors({"w": x}, path)
            return reducers.load_safetensors(path, _classes_in(x), x.device)["w"]

        expect_preserved(subject, subject.make(), through_a_file)


def _language_model(subject: Subject, transformers: Any, x: Any, y: Any) -> Any:
    rows, columns = subject.shape
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 2}
    sizes = {"vocab_size": 8, "hidden_size": columns, "intermediate_size": rows}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=0.5, **heads, **sizes)
    seed_torch(0)
    model = transformers.LlamaForCausalLM(config).to(subject.device, subject.dtype).eval()
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.weight, mlp.up_proj.weight = (models.as_weight(subject, t) for t in (x, y))
    return model


def _logits(model: Any) -> Any:
    return model(torch.tensor([[1, 5, 2]], device=model.device), use_cache=False).logits


@check(level="optional", patience=PATIENCE)
def transformers_runs(subject: Subject) -> None:
    """A language model with instances among its weights gives the logits of a plain one.

    Why: a class that spreads to the activations meets every operator of the model.
    Fix: compute each operator on the value, or return plain tensors from ``linear``.
    """
    transformers = imported(subject, "transformers")

    def workflow(x: Any, y: Any) -> dict[str, Any]:
        return {"the logits": _logits(_language_model(subject, transformers, x, y))}

    expect_like_plain(subject, workflow, 3 * subject.info.closed_under_ops)


@check(level="optional", patience=PATIENCE)
def transformers_saves(subject: Subject) -> None:
    """What ``save_pretrained`` writes, ``from_pretrained`` loads with the same weights.

    Why: it finds tied weights by their storage, and drops all but one of those that look tied.
    Fix: keep the value itself in the storage, or let ``state_dict`` give plain parts.
    Workaround: transformers saves through safetensors, which refuses every wrapper. Save
    ``model.state_dict()`` with ``subclass_lab.reducers.save_safetensors``, build the model from its
    config, and load that with ``assign=True``.
    """
    transformers = imported(subject, "transformers")

    def workflow(x: Any, y: Any) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            _language_model(subject, transformers, x, y).save_pretrained(folder)
            options = {models.dtype_keyword(): subject.dtype}
            loaded = transformers.LlamaForCausalLM.from_pretrained(folder, **options)
        mlp = loaded.model.layers[0].mlp
        return {"the first weight": mlp.gate_proj.weight, "the second": mlp.up_proj.weight}

    expect_like_plain(subject, workflow)
