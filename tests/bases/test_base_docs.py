"""The code in the docs runs, and prints what they say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from on_bases import RowScaled
from subclass_lab import bases, reducers

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (DOCS / page).read_text())


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    outputs = []
    for language, text in blocks("tutorial.md"):
        first, _, shown = text.partition("\n")
        if language == "python":
            (tmp_path / first.removeprefix("# ")).write_text(text)
            continue
        command = first.removeprefix("$ ").split()
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert language == "sh" or done.stdout == shown
        outputs.append(done.stdout)
    assert len(outputs) == 3
    assert outputs[0].endswith("Nothing failed.\n")


def test_the_examples_of_the_reference():
    variables = {"__name__": __name__}
    for _, text in blocks("bases.md"):
        exec(text, variables)
    weight, x = variables["weight"].detach(), torch.randn(2, 32)
    expected = x @ weight.to_dense().T
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        torch.nn.functional.linear(x.clone().requires_grad_(), weight)
    assert [type(t) for t in saved if t.numel() == weight.numel()] == [type(weight)]
    assert variables["Distance"].upgrade_state({"unit": "km"}) == {"units": "km"}
    variables["Int8"].decode = None
    torch.testing.assert_close(torch.nn.functional.linear(x, weight), expected)


@pytest.mark.slow
def test_the_recipe_for_transformers_keeps_tied_weights(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 24, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    saved = transformers.AutoModelForCausalLM.from_config(config)
    table = saved.get_input_embeddings()
    table.weight = saved.lm_head.weight = torch.nn.Parameter(RowScaled(table.weight.detach()))
    reducers.save_safetensors(saved.state_dict(), tmp_path / "model.safetensors")
    variables = {"config": config, "path": tmp_path / "model.safetensors", "classes": [RowScaled]}
    variables |= {"reducers": reducers, "AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    exec(blocks("safetensors.md")[-1][1], variables)
    model, tokens = variables["model"], torch.tensor([[1, 2, 3]])
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert type(model.lm_head.weight) is RowScaled
    assert model(tokens).logits.equal(saved(tokens).logits)


def test_the_reference_names_what_is_public():
    text = (DOCS / "bases.md").read_text()
    classes = bases.EncodedTensor, bases.ForwardingTensor
    names = [*bases.__all__, *(name for cls in classes for name in vars(cls) if name[0] != "_")]
    assert [name for name in names if f"`{name}" not in text] == ["handled_ops"]
