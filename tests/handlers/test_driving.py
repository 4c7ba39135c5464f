"""What the area finds, and what it says where it cannot."""

import os
import signal

import pytest
import torch
from torch.nn import functional as F

import tabled
from broken.handlers import ForgetsThatItIsTurned, ForgetsTheShift
from lab import TESTS, error_of, judged
from sound import Labelled
from subclass_lab import check_subclass, fuzz_subclass
from subclass_lab.bases import ForwardingTensor
from subclass_lab.driving.pool import ground_of
from subclass_lab.driving.steering import Driver
from subclass_lab.subject.building import build_subject
from tabled import Tabled, aten, dense, info_of, with_handler


def cell(name):
    return f"handlers.agrees-with-plain[handler={name}]"


def result_for(subject, name):
    [result] = judged(subject, cell(name))
    return result


def test_a_sound_class_has_a_passing_cell_for_each_handler():
    results = list(judged(Tabled, "handlers.agrees-with-plain"))
    assert [r.id for r in results] == [cell("F.linear"), *sorted(map(cell, Tabled.operators))]
    assert {r.status for r in results} == {"pass"}
    assert min(r.compared for r in results) >= 10


def test_a_finding_names_its_handler_and_its_configurations():
    result = result_for(ForgetsTheShift, "F.linear")
    assert "F.linear" in result.heading
    assert "broken/handlers.py" in result.location
    assert result.configurations == (
        "shifted=True",
        "shifted=True, rounds_inputs=True",
    )


@pytest.mark.slow
def test_two_runs_agree_and_a_cell_alone_gives_the_same():
    def run(only):
        return {r.id: r for r in check_subclass(ForgetsThatItIsTurned, only=only).results}

    name = cell("aten.embedding.default")
    assert run(name)[name] == run(f"{name},{cell('aten.cat.default')}")[name]


class Anything(ForwardingTensor):
    pass


@pytest.mark.parametrize(
    "name",
    [
        "F.linear",
        "aten.mm",
        "aten.addmm",
        "aten.addmm_",
        "aten.bmm",
        "aten.baddbmm",
        "torch.matmul",
        "aten._grouped_mm",
        "aten._scaled_mm",
        "aten.convolution",
        "aten.conv2d",
        "F.conv3d",
        "F.conv_transpose2d",
        "F.embedding",
        "aten.embedding",
        "aten.slice",
        "aten.select",
        "aten.view",
        "aten.expand",
        "aten.permute",
        "aten.cat",
        "aten.stack",
        "aten.split",
        "aten.split_with_sizes",
        "aten.index",
        "aten.index_select",
        "aten.index_put_",
        "Tensor.__getitem__",
        "Tensor.__setitem__",
        "aten.copy_",
        "aten._to_copy",
        "Tensor.to",
        "aten.where",
        "Tensor.__rsub__",
        "Tensor.T",
        "aten._foreach_add_",
        "aten._softmax",
    ],
)
def test_calls_fit(name):
    packet = getattr(aten, name.partition(".")[2], None)
    if name in ("aten._grouped_mm", "aten._scaled_mm") and not (
        packet and torch.__version__ >= "2.10"
    ):
        pytest.skip("this torch has no such kernel for the CPU")
    cls = type(
        "Only", (Anything,), {"table": {aten.conv2d.default: None, aten.conv3d.default: None}}
    )
    dtypes = [torch.float8_e4m3fn] if name == "aten._scaled_mm" else None
    subject = build_subject(info_of_any(cls, dtypes), "cpu", 0)
    tried = [one for _, one in Driver(name, ground_of(subject), "").drive(6)]
    assert any(one.stop is None for one in tried)
    assert [one.call for one in tried if one.flaw] == []


def info_of_any(cls, dtypes):
    return tabled.SubclassInfo("any", from_dense=cls, dtypes=dtypes)


@with_handler(F.linear, lambda x, w, bias=None: tabled.linear(x, w, bias) * 1.01)
class OnePercentOff(Tabled):
    pass


@with_handler(F.linear, lambda x, w, bias=None: tabled.linear((dense(x) / 2).round() * 2, w, bias))
class RoundsInputsCoarsely(Tabled):
    pass


def linear_with_noisy_codes(x, w, bias=None):
    weight = dense(w)
    noise = torch.sin(torch.arange(weight.numel())).view(weight.shape).to(weight.dtype)
    return tabled.linear(x, weight * (1 + 0.02 * noise), bias)


@with_handler(F.linear, linear_with_noisy_codes)
class TwoPercentOfNoise(Tabled):
    """Its errors are as small and as even as those of rounding, but the input is not rounded."""


@pytest.mark.slow
def test_rounded_activations_are_excused_in_words_and_within_a_bound():
    assert any(
        "round its plain operands" in line.reason
        for line in result_for(Tabled, "F.linear").untested
    )
    assert result_for(OnePercentOff, "F.linear").status == "fail"
    assert result_for(TwoPercentOfNoise, "F.linear").status == "fail"
    assert result_for(RoundsInputsCoarsely, "F.linear").status in ("fail", "warn")


class PlainInInferenceMode(Labelled):
    def flip(self, dims):
        result = super().flip(dims)
        return result.as_subclass(torch.Tensor) if torch.is_inference_mode_enabled() else result


def test_the_type_must_not_depend_on_a_mode(tmp_path):
    [result] = check_subclass(
        PlainInInferenceMode, only=cell("Tensor.flip"), repro_dir=tmp_path
    ).results
    assert "under torch.inference_mode()" in result.message
    assert error_of(result.repro)


def doubled(*args, **kwargs):
    with torch._C.DisableTorchFunctionSubclass():
        return 2 * F.grid_sample(*args, **kwargs)


class Resamples(Labelled):
    table = {F.grid_sample: doubled}

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in cls.table:
            return cls.table[func](*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.slow
def test_torchs_samples_serve_where_the_signature_does_not():
    assert result_for(Resamples, "F.grid_sample").status == "fail"


@with_handler(aten.bmm.default, lambda a, b: a)
@with_handler(aten.mm.default, lambda a, b: tabled.require(False))
class HardToReach(Tabled):
    pass


@pytest.mark.slow
def test_a_handler_that_no_call_fits_is_named_and_does_not_pass():
    report = check_subclass(HardToReach, only=[cell("aten.bmm.default"), cell("aten.mm.default")])
    unreached, refusing = report.results
    assert (unreached.status, unreached.cause) == ("skip", "inconclusive")
    assert "no call could be made" in unreached.message
    assert refusing.status == "unsupported"


class HasADeadBranch(Labelled):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.flip and len(args) > 9:
            return None
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.slow
def test_a_branch_that_never_ran_does_not_pass():
    assert result_for(HasADeadBranch, "torch.flip").status == "skip"


def test_a_handler_that_the_class_lacks_is_no_pass():
    report = check_subclass(Tabled, only=cell("aten.mm.default"))
    assert report.exit_code == 2
    assert "no such handler, but F.linear" in report.results[0].message


@with_handler(aten.cat.default, lambda *args: os.kill(os.getpid(), signal.SIGSEGV))
class CrashesInCat(Tabled):
    pass


@pytest.mark.slow
def test_a_handler_that_crashes_fails_its_own_cell_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    report = check_subclass(CrashesInCat, only="handlers.agrees-with-plain", repro_dir=tmp_path)
    [failure] = [result for result in report.results if result.status != "pass"]
    assert (failure.id, failure.kind) == (cell("aten.cat.default"), "crash")
    with open(failure.repro) as script:
        assert "got = aten.cat.default([x, y])" in script.read()


@pytest.mark.slow
def test_fuzz_draws_on_the_same_calls():
    [failure] = fuzz_subclass(PlainInInferenceMode, seconds=12).failures
    assert failure.id == "fuzz.handler[handler=Tensor.flip]"
    with pytest.raises(AssertionError):
        exec(failure.program, {})


def test_an_operator_that_the_class_does_not_know_is_asked_for_once():
    calls = []

    class Counting(Tabled):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            calls.append(func.overloadpacket)
            return super().__torch_dispatch__(func, types, args, kwargs)

    info = info_of(Counting, options={})
    assert [r.status for r in judged(info, "ops.opinfo[op=hypot]")] == ["unsupported"]
    assert calls.count(aten.hypot) == 1


def wrong_in_place(x, other):
    return tabled.copy_(x, dense(x))


@with_handler(aten.hypot_.default, wrong_in_place)
class KnowsOnlyTheInPlaceForm(Tabled):
    pass


def test_that_hides_no_other_form_of_the_operator():
    assert [r.status for r in judged(KnowsOnlyTheInPlaceForm, "ops.opinfo[op=hypot]")] == ["fail"]
