import subprocess
import sys
from pathlib import Path

import pytest
import torch

from broken.aliasing import RunsEveryWriteTwice
from broken.devices import KeepsATableOnTheCpu
from broken.serialization import ForgetsTags
from lab import TESTS, cells, invoke, judged, read_results, statuses
from live_model import MODEL, PLAIN, Sealed, holding
from on_bases import RowScaled, WrappedTagged
from sound import Labelled, Measured
from subclass_lab import check_subclass, fuzz_subclass, snapshot
from subclass_lab._torch import simulated
from subclass_lab.runner.local_executor import LocalExecutor
from subclass_lab.subject.live import specimens_in
from subclass_lab.subject.replicas import replica
from subclass_lab.vocabulary.cells import Settings

FILE = Path(__file__).with_name("live_model.py")
ROUND_TRIP = "serialization.save-round-trip"


def measured(shape, unit="kg", dtype=torch.float32):
    instance = Measured(torch.randn(shape, dtype=dtype))
    instance.unit = unit
    return instance


def kinds_in(obj):
    return [(one.name, one.shape) for one in specimens_in(obj)]


def test_each_class_and_configuration_counts_once_by_its_smallest_instance():
    weights = [measured((64, 8)), measured((4, 8)), measured((6, 8), "m")]
    weights += [measured((5, 8), dtype=torch.float64), RowScaled(torch.randn(3, 8))]
    due = [*(("Measured", (rows, 8)) for rows in (4, 6, 5)), ("RowScaled", (3, 8))]
    assert kinds_in(dict(enumerate(weights))) == due


def test_a_name_on_each_instance_is_no_configuration():
    assert len(kinds_in({n: measured((4,), f"layer {n}") for n in range(20)})) == 1


def test_a_model_and_its_state_dict_hold_the_same():
    due = [("Measured", (4, 8)), ("ForgetsTags", (4, 8))]
    assert kinds_in(MODEL) == kinds_in({"model": MODEL.state_dict(), "epoch": 3}) == due


@pytest.mark.parametrize("cls", [Measured, Labelled, RowScaled, ForgetsTags, Sealed])
def test_a_copy_is_equal_and_shares_nothing(cls):
    original = cls(torch.randn(4, 8))
    copy = replica(original)
    assert snapshot.diff(snapshot.take(original), snapshot.take(copy)) == []
    assert not snapshot.shared_memory(original, copy)


@pytest.mark.parametrize("obj", [PLAIN, PLAIN.state_dict(), PLAIN.weight], ids=type)
def test_no_subclass_is_a_clear_error(obj):
    with pytest.raises(ValueError, match=r"plain tensors?, and no torch\.Tensor subclass"):
        check_subclass(obj)


def test_other_values_are_written_into_a_copy():
    assert statuses(measured((4, 8)), "module.load-state-dict") == {"pass"}
    assert "fail" in statuses(RunsEveryWriteTwice(torch.randn(4, 8)), "aliasing.in-place-lands")


@pytest.mark.parametrize(
    "make",
    [
        lambda: RowScaled(torch.randn(8, 32)).t()[2:6],
        lambda: WrappedTagged(torch.randn(1, 4)).expand(3, 4),
        lambda: WrappedTagged(torch.tensor(2.0)),
    ],
    ids=["with gaps", "expanded", "scalar"],
)
def test_an_unusual_instance_is_not_blamed_for_what_plain_tensors_do(make):
    assert "fail" not in statuses(make(), "aliasing")


def test_a_cell_that_needs_a_factory_says_so():
    for instance, check in [
        (Sealed(torch.randn(4, 8)), "module.load-state-dict"),
        (measured((4, 8)), "ops.special-shapes"),
    ]:
        results = list(judged(instance, check))
        assert {(r.status, "needs a factory" in r.message) for r in results} == {("skip", True)}


@pytest.mark.slow
@pytest.mark.parametrize("cls", [WrappedTagged, RowScaled, Labelled])
def test_a_sound_instance_has_no_finding_and_stays_as_it_was(cls):
    instance = cls(torch.randn(6, 8))
    before = snapshot.take(instance)
    report = check_subclass(instance, skip="ops.opinfo,compile,distributed,libraries,devices")
    assert report.ok, str(report)
    assert sum(result.status == "pass" for result in report.results) > 200
    assert snapshot.diff(before, snapshot.take(instance)) == []


@pytest.mark.slow
def test_a_class_defined_in_a_function_is_checked_on_copies_too():
    class Local(RunsEveryWriteTwice):
        pass

    instance = Local(torch.ones(4, 8))
    assert not check_subclass(instance, only="aliasing.in-place-lands").ok
    assert instance.wrapped.eq(1).all()


def require_failing_scripts(folder):
    [script] = folder.glob("fail-*.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd="/")
    assert "AssertionError" in done.stderr, done.stderr


@pytest.mark.slow
def test_a_model_from_python(tmp_path):
    model = holding(measured((4, 8)), ForgetsTags(torch.randn(4, 8)))
    report = check_subclass(model, only=ROUND_TRIP, repro_dir=tmp_path)
    assert {result.subject for result in report.failures} == {"ForgetsTags"}
    assert "a copy of 1.weight, of the shape (4, 8)" in report.notes["ForgetsTags"][0]
    require_failing_scripts(tmp_path)


@pytest.mark.slow
def test_a_model_from_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    options = "--json", tmp_path / "r.json", "--repro-dir", tmp_path
    assert invoke("check", f"{FILE}:MODEL", "--only", ROUND_TRIP, *options).exit_code == 1
    failed = [r for r in read_results(tmp_path / "r.json") if r["status"] == "fail"]
    assert {r["subject"] for r in failed} == {"ForgetsTags"}
    assert "live_model.py:MODEL[1]" in failed[0]["rerun"]
    require_failing_scripts(tmp_path)
    done = invoke("check", f"{FILE}:PLAIN")
    assert (done.exit_code, "holds only plain tensors" in done.output) == (2, True)


@pytest.mark.slow
def test_fuzzing_an_instance(tmp_path):
    report = fuzz_subclass(RunsEveryWriteTwice(torch.randn(4, 8)), repro_dir=tmp_path)
    assert report.exit_code == 1
    require_failing_scripts(tmp_path)


@pytest.mark.slow
def test_a_model_in_pytest(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}:{FILE.parent}")
    pytester.makepyfile(
        f"""
        from live_model import MODEL
        from subclass_lab import parametrize_with_checks

        @parametrize_with_checks(MODEL, only="{ROUND_TRIP}[as_param=False,option=mmap,reducer=lab]")
        def test_subclass(case):
            case.run()
        """
    )
    pytester.runpytest_subprocess("--lab-isolate").assert_outcomes(passed=1, failed=1)


@pytest.mark.parametrize(("rows", "status"), [(4, "pass"), (300, "skip")])
def test_only_a_large_instance_is_spared_the_lists(rows, status):
    instance = Labelled(torch.randn(rows, 256))
    assert statuses(instance, "interop.converts[to=tolist]") == {status}
    assert statuses(instance, "interop.converts[to=item]") == {"pass"}


@pytest.mark.parametrize(("rows", "seconds"), [(4, 60), (2**10, 120)])
def test_the_time_limit_grows_with_a_large_instance(rows, seconds):
    [specimen] = specimens_in(Labelled(torch.ones(rows, 2**11)))
    profile = LocalExecutor(specimen, Settings()).open()
    assert cells(ROUND_TRIP)[0].time_limit(Settings(), profile) == seconds


def test_a_part_that_stays_on_the_cpu_is_a_warning_if_the_value_does_without_it():
    checks = (
        "devices.move-takes-everything[direction=out,spelling=device]",
        "nothing-stays-on-the-cpu",
    )
    results = judged(KeepsATableOnTheCpu(torch.randn(4, 8)), *checks)
    assert [result.status for result in results] == ["pass", "warn"]


def test_a_part_that_the_value_needs_must_move():
    class KeepsItsCodes(Measured):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if func is torch.ops.aten._to_copy.default:
                result.wrapped = args[0].wrapped.clone()
            return result

    cell = "devices.move-takes-everything[direction=out,spelling=device]"
    assert statuses(KeepsItsCodes(torch.randn(4, 8)), cell) == {"fail"}


@pytest.mark.skipif(bool(simulated.why_impossible()), reason="nothing is read on meta")
def test_so_must_a_scale():
    class KeepsItsScales(RowScaled):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if func is torch.ops.aten._to_copy.default:
                result.scales = args[0].scales.clone()
            return result

    cell = "devices.move-takes-everything[direction=out,spelling=device]"
    assert statuses(KeepsItsScales(torch.randn(4, 8)), cell) == {"fail"}


@pytest.mark.parametrize(("gain", "status"), [(1.0, "pass"), (1.001, "fail")])
def test_the_order_of_a_long_sum_is_no_fault(gain, status):
    class SumsBackwards(Measured):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                if func is torch.nn.functional.linear:
                    return func(args[0].flip(-1), args[1].flip(-1)) * gain
                return func(*args, **(kwargs or {}))

    instance = SumsBackwards(torch.randn(64, 2048))
    assert statuses(instance, "autograd.double-backward", "autograd.forward-mode") == {status}


def test_a_product_that_would_fill_memory_is_left_out_and_the_rest_is_tried():
    sizes = []

    class SumsWrongly(Measured):
        @classmethod
        def compute(cls, func, args, kwargs):
            result = func(*args, **kwargs)
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result + 1 if func is torch.ops.aten.sum.dim_IntList else result

    instance = SumsWrongly(torch.randn(64, 128))
    [result] = judged(instance, "ops.views-feed-every-consumer[view=halved]")
    assert (result.status, result.kind, "r.sum(-1)" in result.message) == ("fail", "wrong", True)
    assert 0 < max(sizes) <= 2**22
