"""``convert``, roles, and what the scenarios accept."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from torch import nn

import converting
from converting import CODED, info_with
from formats import Coded, Dithered, Nibbles
from lab import TESTS, cell_behind, executor_of, invoke, judged, statuses
from sound import Grouped, Labelled, Measured
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab._torch.distributed import fsdp_can_gather
from subclass_lab.results import LabError
from subclass_lab.subject.building import build_subject
from subclass_lab.subject.live import specimens_in
from subclass_lab.subject.notes import switched_off
from subclass_lab.subject.roles import roles_of

INFERENCE = "module.inference-scenario[variant=usual]"
CHECKPOINT = "module.checkpoint-scenario[variant=usual]"
AMP = "training.amp-scenario[variant=usual]"


def built(given):
    return build_subject(given, "cpu", 0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"from_dense": Coded}, "got from_dense and convert"),
        ({"create_fn": torch.ones}, "got create_fn and convert"),
        ({"save": converting.save}, "has save without load"),
        ({"load": converting.load}, "has load without save"),
        ({"role": "weight"}, "role must be one of"),
        ({"role": []}, "role must be one of"),
        ({"quantization_config": {}}, "a function that gives the config"),
    ],
)
def test_a_bad_info_names_its_cause(fields, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        SubclassInfo("bad", convert=converting.quantize, **fields)


@pytest.mark.parametrize(
    ("convert", "cause"),
    [(lambda model: 1 / 0, "ZeroDivisionError"), (lambda model: model, "leaves no subclass")],
)
def test_a_convert_that_gives_no_instance_is_an_error(convert, cause):
    with pytest.raises(LabError, match=f"(?s)convert .*{cause}.*list them in `shapes`"):
        built(SubclassInfo("bad", convert=convert))


def test_larger_layers_are_tried():
    assert built(SubclassInfo("big", convert=converting.converter(least=200))).shape == (256, 256)


def test_convert_may_return_another_model_and_take_options():
    def convert(model, coarse: bool = False):
        other = nn.Sequential(*model)
        converting.converter(cls=Nibbles if coarse else Coded)(other)
        model[0] = nn.Identity()
        return other

    info = SubclassInfo("both", convert=convert)
    assert type(dataclasses.replace(info, name="again").from_dense(torch.ones(2, 2))) is Coded
    assert type(info.from_dense(torch.ones(2, 2), coarse=True)) is Nibbles
    assert "coarse=True gives a Nibbles" in " ".join(built(info).notes)


@pytest.mark.parametrize(
    ("given", "roles"),
    [
        (Measured, ("frozen weight", "trained weight", "data")),
        (Grouped, ("frozen weight", "trained weight")),
        (CODED, ("frozen weight",)),
        (SubclassInfo("f", from_dense=Coded, autograd="frozen"), ("frozen weight",)),
        (SubclassInfo("ids", from_dense=Labelled, dtypes=[torch.int64]), ("data",)),
        (SubclassInfo("given", from_dense=Labelled, role=["data"]), ("data",)),
    ],
)
def test_roles(given, roles):
    assert roles_of(built(given)) == roles


def test_the_workflows_run_the_librarys_own_module():
    assert statuses(CODED, INFERENCE, AMP, CHECKPOINT) == {"pass"}
    [result] = judged(converting.NO_AUTOCAST, AMP)
    assert (result.status, "no autocast in this layer" in result.message) == ("unsupported", True)


def test_rounded_activations_are_accepted_with_a_note():
    info = info_with(converting.RoundsItsInput)
    assert statuses(info, INFERENCE) == {"pass"}
    assert any("taken for rounded activations" in note for note in switched_off(built(info)))


@pytest.mark.parametrize("layer", [converting.ShrinksItsInput, converting.RoundsTooCoarsely])
def test_a_biased_or_large_error_is_no_rounding(layer):
    assert statuses(info_with(layer), INFERENCE) == {"fail"}


def test_a_drift_is_held_to_the_formats_own_error():
    assert statuses(info_with(converting.ReloadsAlmostExactly, Nibbles), CHECKPOINT) == {"pass"}
    assert statuses(info_with(converting.ReloadsAlmostExactly), CHECKPOINT) == {"fail"}
    assert statuses(converting.OFF_THE_GRID, CHECKPOINT) == {"fail"}


def test_a_layer_that_does_more_than_multiply_is_held_to_the_unconverted_one():
    info = SubclassInfo("smooth", convert=converting.smooth)
    assert statuses(info, INFERENCE, AMP) == {"pass"}
    assert any("the unconverted model is their twin" in note for note in switched_off(built(info)))
    assert statuses(info_with(converting.ScalesItsInput), INFERENCE) == {"fail"}


def test_a_convert_may_pass_over_layers_with_a_bias():
    info = SubclassInfo("bare", convert=converting.only_without_a_bias)
    assert statuses(info, CHECKPOINT, INFERENCE) == {"pass"}


def test_a_model_has_run_before_it_loads_and_gets_narrow_input_under_autocast():
    assert statuses(info_with(converting.KeepsItsDecodedWeight), CHECKPOINT) == {"fail"}
    assert statuses(info_with(converting.RefusesNarrowInput), AMP) == {"unsupported"}


def test_a_live_packed_weight_is_read_through_its_layer():
    model = nn.Sequential(converting.BytesLinear(1), converting.BytesLinear(2))
    [specimen] = specimens_in(model)
    subject = built(specimen)
    torch.testing.assert_close(subject.read(model[0].weight), model[0].weight.unpacked())
    assert statuses(specimen, INFERENCE, CHECKPOINT) == {"pass", "fail"}  # it saves no scale


def test_an_allowlist_is_a_caveat_with_its_line():
    [result] = judged(CODED, "module.checkpoint-scenario[variant=no_allowlist]")
    line = "torch.serialization.add_safe_globals([formats.Coded])"
    assert (result.status, result.message) == ("unsupported", f"add `{line}`")


def live_model(layer):
    model = nn.Sequential(nn.Linear(64, 32), nn.Linear(64, 32))
    converting.converter(layer)(model)
    return model


def test_a_live_model_brings_its_modules():
    [sound], [faulty] = (
        specimens_in(live_model(layer))
        for layer in (converting.CodedLinear, converting.ShrinksItsInput)
    )
    assert roles_of(built(sound)) == ("frozen weight",)
    assert (statuses(sound, INFERENCE), statuses(faulty, INFERENCE)) == ({"pass"}, {"fail"})


@pytest.mark.slow
def test_the_script_of_a_live_model_runs_its_module(tmp_path):
    model = live_model(converting.ShrinksItsInput)
    [result] = check_subclass(model, only=INFERENCE, repro_dir=tmp_path).results
    done = subprocess.run([sys.executable, result.repro], capture_output=True, text=True)
    assert "AssertionError: for a matrix, the output is" in done.stderr


@pytest.mark.slow
def test_a_red_workflow_has_a_plain_script(tmp_path):
    report = check_subclass(converting.NO_AUTOCAST, only=AMP, repro_dir=tmp_path)
    state = report.readiness["RefusesAutocast"]["amp"]
    assert (state["status"], state["route"]) == ("blocked", "own")
    done = subprocess.run([sys.executable, state["repro"]], capture_output=True, text=True)
    assert ("no autocast in this layer" in done.stderr, "check_subclass" in done.stderr) == (
        True,
        False,
    )


@pytest.mark.slow
def test_save_and_load_replace_the_stock_route():
    stock = dataclasses.replace(CODED, save=None, load=None)
    cell = "libraries.safetensors-scenario"
    assert (statuses(CODED, cell), statuses(stock, cell)) == ({"pass"}, {"upstream"})


@pytest.mark.slow
def test_a_quantizer_is_used_by_transformers_and_peft():
    import quantizer

    cells = "libraries.transformers-scenario", "libraries.lora-scenario"
    assert statuses(quantizer.INFO, *cells) == {"pass"}
    [result] = judged(quantizer.FORGETFUL, cells[0])
    assert "after saving, from_pretrained gives a weight that is a Parameter" in result.message
    [specimen] = specimens_in(quantizer.loaded_model())
    assert type(built(specimen).info.quantization_config()) is quantizer.LabelledConfig


@pytest.mark.slow
def test_a_packed_weight_goes_through_every_workflow():
    [states] = check_subclass(converting.BYTES, only="*-scenario").readiness.values()
    untried = [name for name, state in states.items() if state["status"] == "untried"]
    assert untried == ([] if fsdp_can_gather("cpu") else ["fsdp2"])
    assert [states[name]["status"] for name in ("inference", "ddp", "lora")] == ["works"] * 3
    assert states["checkpoint"]["status"] == "wrong"  # the state dict lacks its scale


class DitheredWeight(Dithered):
    largest_code = 15

    @classmethod
    def view_of(cls, func, x, *args, **kwargs):
        return func(x.dequantize(), *args, **kwargs)


@pytest.mark.slow
def test_noisy_steps_train_but_leave_replicas_apart():
    info = SubclassInfo("noisy", from_dense=DitheredWeight, role="trained weight", autograd="leaf")
    assert statuses(info, "training.training-scenario[variant=usual]") == {"pass"}
    [result] = judged(info, "distributed.ddp-scenario[variant=usual]")
    assert "against rank 0's replica" in result.message


class BuiltWithNoise(Nibbles):
    def __init__(self, dense):
        self.steps, self.unit = self.coded(dense.detach(), Dithered.whole)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its DDP always syncs at the start")
def test_seeds_that_its_user_must_set_are_a_caveat():
    cell = "distributed.ddp-scenario[variant=unsynced]"
    noisy = info_with(converting.CodedLinear, BuiltWithNoise)
    assert statuses(noisy, CHECKPOINT) == statuses(CODED, cell) == {"pass"}
    [result] = judged(noisy, cell)
    assert (result.status, "seed every rank alike" in result.message) == ("unsupported", True)


@pytest.mark.slow
def test_init_writes_an_info_with_convert(tmp_path):
    done = invoke("init", f"{TESTS / 'converting.py'}:quantize", "-o", tmp_path / "test_it.py")
    text = (tmp_path / "test_it.py").read_text()
    assert (done.exit_code, "convert=quantize," in text) == (0, True)
    assert "role=['frozen weight']" in text


@pytest.mark.parametrize("way", ["rows", "columns", "fused"])
def test_the_script_of_shard_loading_fails_as_the_lossy_class_does(way):
    [result] = judged(CODED, f"module.shard-loading-scenario[way={way}]")
    cell = cell_behind(CODED, result)
    host = executor_of(CODED).for_cell(cell)
    script = host.call("whole_script", cell, timeout=200)
    seen = host.call("outcome_of", script, timeout=200)
    assert (seen.ending, seen.message) == ("raised", host.run(cell).symptom.exception)
