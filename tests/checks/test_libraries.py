"""What the libraries area says when a library is missing, has changed, or refuses every wrapper."""

import sys

import pytest

from lab import invoke, judged, statuses
from sound import Labelled, Measured
from subclass_lab.checks.libraries import models

pytestmark = pytest.mark.slow


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    [result] = judged(type("New", (Measured,), {}), "lora-trains")
    assert (result.status, "subclass-lab[libraries]" in result.message) == ("skip", True)


def test_a_change_in_a_library_is_not_the_classs(monkeypatch):
    monkeypatch.delattr("safetensors.torch.save")
    [result] = judged(type("New", (Measured,), {}), "safetensors-saves")
    assert (result.status, result.cause) == ("skip", "plain tensors fail too")


def test_where_every_wrapper_is_refused_the_report_says_what_to_use():
    done = invoke("check", "subclass_lab.zoo:LoggingTensor", "--only", "libraries.safetensors-*")
    assert (done.exit_code, "upstream" in done.output) == (0, True)
    assert "reducers.save_safetensors" in done.output


def test_a_constructor_that_accelerate_cannot_call_blocks_offloading():
    class TakesOneArgument(Measured):
        def __new__(cls, inner):
            return super().__new__(cls, inner)

    [result] = judged(TakesOneArgument, "*offloads[call=cpu_offload]")
    assert (result.status, "requires_grad=" in result.message) == ("unsupported", True)


@pytest.mark.slow
def test_transformers_4_51_is_given_its_own_keyword_for_the_dtype(monkeypatch):
    transformers = pytest.importorskip("transformers")
    stock = transformers.LlamaForCausalLM.from_pretrained

    def as_in_4_51(folder, *, torch_dtype):
        return stock(folder).to(torch_dtype)

    monkeypatch.setattr(models, "version", lambda name: "4.51.0")
    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", as_in_4_51)
    storable = type("Storable", (Labelled,), {})  # new, so that its fork has these patches
    assert statuses(storable, "transformers-saves", "transformers-scenario") == {"pass"}
