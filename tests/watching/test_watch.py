import json
import runpy
import sys
import threading
import traceback
import warnings
from pathlib import Path

import jsonschema
import pytest
import torch

import faults
import on_bases
import subclass_lab
from broken.aliasing import RunsEveryWriteTwice, SelectCopies
from broken.autograd import CatDetaches
from broken.cache import RemembersItsSum
from broken.rewriting import Rewriting
from formats import Coded, Dithered, Nibbles
from lab import error_of
from programs import edit, train
from sound import Labelled, Measured, Sized
from subclass_lab import watch, zoo
from subclass_lab.results import findings
from watched import compared, flagged, scripts_stay_here, watched  # noqa: F401

ZOO = [
    info for cls, info in zoo.subclass_db.items() if cls not in (torch.Tensor, zoo.StockParameter)
]  # those two have no handler to watch
TRAINING = [
    *(Measured, Sized, Labelled, on_bases.RowScaled, on_bases.Stochastic),
    *(on_bases.Tagged, on_bases.WrappedTagged, zoo.LoggingTensor, zoo.NonWrapperTensor),
]


@pytest.mark.parametrize("cls", TRAINING, ids=lambda cls: cls.__name__)
def test_training_is_silent_and_goes_as_it_would_have(cls):
    unwatched = train(cls), torch.rand(3).tolist()
    with watch(strict=True) as run:
        assert (train(cls), torch.rand(3).tolist()) == unwatched
    assert run.report.ok, str(run.report)
    assert any("addcdiv_" in operator for operator in compared(run.report))


@pytest.mark.parametrize("info", ZOO, ids=lambda info: info.name)
def test_the_zoo_is_silent(info):
    with watch(strict=True) as run:
        x = info.create_fn(4)
        (x * 2 + 1).sum(), x @ torch.ones(4, 2), x.mul_(2), torch.ones(x.shape).add_(x)
    assert run.report.ok, str(run.report)
    assert len(compared(run.report)) >= 4


@pytest.mark.parametrize("cls", TRAINING, ids=lambda cls: cls.__name__)
def test_edits_are_silent_and_go_as_they_would_have(cls):
    with watch(strict=True) as run:
        results = edit(cls)
    assert results == edit(cls)
    assert run.report.ok, str(run.report)


def on_ones(step):
    return lambda cls: step(cls(torch.arange(1.0, 7).view(2, 3)))


def backward_of(step):
    return on_ones(lambda x: step(x.requires_grad_()).sum().requires_grad_().backward())


def one_odd_call(odd):
    def program(cls):
        for step in range(300):
            (odd(cls) if step == 270 else cls(torch.ones(3, 3))).neg()

    return program


def step_of(codes):
    def program(cls):
        x = cls(torch.randn(16, 16))
        x.addcdiv_(torch.randn(16, 16).sign(), torch.ones(16, 16), value=codes * float(x.unit))

    return program


FAULTS = [
    (faults.CloneIsAnAlias, on_ones(torch.clone), "aten.clone.default"),
    (faults.CloneOnlyDetaches, on_ones(lambda x: x.clone()), "torch.Tensor.clone"),
    (faults.IgnoresAdamsStep, step_of(0.7), "aten.addcdiv_.default"),
    (faults.IgnoresAlpha, edit, "aten.add.Tensor"),
    (faults.SpoilsItsOperand, on_ones(lambda x: x @ torch.ones(3, 2)), "aten.mm.default"),
    (faults.WrongInTheBackwardPass, train, "aten.threshold_backward.default"),
    (faults.WrongInTheOptimizer, train, "aten.addcdiv_.default"),
    (faults.WrongForOneShape, one_odd_call(lambda c: c(torch.ones(7, 3))), "aten.neg.default"),
    (faults.WrongWhenTransposed, one_odd_call(lambda c: c(torch.ones(3, 3).t())), "aten.neg.default"),
    (RunsEveryWriteTwice, on_ones(lambda x: x.add_(1)), "aten.add_.Tensor"),
    (faults.KeepsItsFirstSum, on_ones(lambda x: (x.sum(), x.mul_(2), x.sum())), "aten.sum.default"),
    (SelectCopies, on_ones(lambda x: x[0].fill_(9)), "aten.select.int"),
    (faults.SineHasNoSlope, backward_of(torch.sin), "torch.sin"),
    (CatDetaches, backward_of(lambda x: torch.cat([x, x])), "torch.cat"),
]  # fmt: skip
each_fault = pytest.mark.parametrize(
    ("cls", "program", "operator"), FAULTS, ids=[row[0].__name__ for row in FAULTS]
)


@each_fault
def test_a_fault_is_one_finding_with_a_script_that_fails(cls, program, operator, tmp_path):
    report = watched(program, cls, folder=tmp_path / "scripts")
    assert flagged(report) == {operator: "fail"}
    assert (len(findings(report.results)), report.exit_code) == (1, 1)
    [result] = report.failures
    assert Path(result.repro).parent == tmp_path / "scripts"
    assert "assert_close" in "".join(traceback.format_exception(error_of(result.repro)))


def test_a_finding_has_the_line_and_the_shapes():
    report = watched(edit, faults.IgnoresAlpha)
    [result] = report.failures
    assert "programs.py" in result.location
    assert "torch.add(x, y, alpha=2)" in result.location
    assert "IgnoresAlpha float32 (4, 8), IgnoresAlpha float32 (4, 8), alpha=2" in result.message
    schema = Path(subclass_lab.__file__).with_name("report.schema.json").read_text()
    jsonschema.validate(json.loads(report.to_json()), json.loads(schema))


@pytest.mark.parametrize("codes", [0.1, 0.45, 0.7, 3])
@pytest.mark.parametrize("cls", [Coded, Dithered, Nibbles])
def test_a_small_step_that_is_rounded_is_no_finding(cls, codes):
    assert watched(step_of(codes), cls).ok


@pytest.mark.slow
def test_the_script_of_a_lost_lossy_write_passes_once_it_lands(monkeypatch):
    [result] = watched(step_of(5), faults.IgnoresAdamsStep).failures
    monkeypatch.setattr("sys.path", sys.path[:])
    with pytest.raises(AssertionError, match="not close"):
        runpy.run_path(result.repro)
    monkeypatch.delattr(faults.IgnoresAdamsStep, "compute")
    runpy.run_path(result.repro)


@pytest.mark.parametrize(("sign", "due"), [(1, {}), (-1, {"aten.add_.Tensor": "fail"})])
def test_a_kept_remainder_is_no_finding_and_hides_no_wrong_step(sign, due):
    class Stepped(faults.Float8):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.add_.Tensor:
                args = args[0], sign * args[1]
            return super().__torch_dispatch__(func, types, args, kwargs)

    x = Stepped(torch.randn(8, 16))
    steps = [x.to_dense().sign() * 0.004] * 30 + [x.to_dense() * 0.06]
    found = [flagged(watched(x.add_, step)) for step in steps]
    assert (found[-1], any(found)) == (due, bool(due))


def test_the_unwritten_workspace_of_an_lstm_is_no_finding():
    lstm = torch.nn.LSTM(8, 8)
    report = watched(lambda: lstm(Measured(torch.randn(3, 2, 8)))[0].sum().backward())
    assert report.ok, str(report)


def test_a_method_that_it_overrides_is_named_as_unseen():
    notes = watched(on_ones(lambda x: x.sin().sum()), RemembersItsSum).notes["RemembersItsSum"]
    assert notes[-1] == "not compared as a whole, as it overrides them: sum"


def test_a_view_that_is_a_copy_is_no_finding_until_it_is_written():
    assert watched(on_ones(lambda x: x[0] + 1), SelectCopies).ok


def test_repeats_are_sampled_and_a_late_fault_still_shows():
    class GoesWrongLater(Rewriting):
        is_late = False
        rewrites = {"neg": lambda func, x: x.clone() if GoesWrongLater.is_late else func(x)}

    with watch() as run:
        x = GoesWrongLater(torch.ones(3))
        for step in range(1100):
            GoesWrongLater.is_late = step > 1000
            x.neg()
    assert flagged(run.report) == {"aten.neg.default": "fail"}
    assert "There is no script" in run.report.failures[0].message


def with_outliers(cls):
    inputs = torch.randn(64, 256)
    inputs[0, 0] = 100
    weight = torch.randn(256, 64)
    weight[0] = 0
    return inputs @ cls(weight)


@pytest.mark.parametrize(
    ("spoil", "status"),
    [
        (lambda y: y, "warn"),
        (lambda y: y * 1.2, "fail"),
        (lambda y: y + 3, "fail"),
        (lambda y: y + 6 * torch.randn_like(y), "fail"),
        (lambda y: y.roll(1), "fail"),
    ],
    ids=["sound", "scaled", "shifted", "noisier", "rolled"],
)
def test_rounded_activations_warn_and_hide_nothing_else(spoil, status):
    cls = type("Dynamic", (faults.RoundsActivations,), {"spoil": staticmethod(spoil)})
    assert flagged(watched(with_outliers, cls)) == {"aten.mm.default": status}


def test_an_imprecise_operator_is_still_compared():
    class WrongForTwoRows(faults.RoundsActivations):
        spoil = staticmethod(lambda y: -y if len(y) == 2 else y)

    with watch() as run:
        with_outliers(WrongForTwoRows)
        torch.randn(2, 8) @ WrongForTwoRows(torch.randn(8, 8))
    assert flagged(run.report) == {"aten.mm.default": "fail"}


def test_what_it_cannot_compare_is_listed_and_does_not_pass():
    report = watched(on_ones(lambda x: (torch.rand_like(x), torch.empty_like(x))), Measured)
    assert report.notes["Measured"] == [
        "skipped, as it draws random numbers: rand_like",
        "skipped, as its result is uninitialized memory: empty_like",
    ]
    assert report.exit_code == 2


def test_a_class_that_cannot_be_read_is_named():
    class Sealed(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.sum.default:
                return torch.ones(())
            raise NotImplementedError(func)

    report = watched(lambda: torch.Tensor._make_wrapper_subclass(Sealed, (3,)).sum())
    assert report.notes == {"Sealed": ["skipped, as the lab finds no way to read a Sealed: sum"]}


def test_no_subclass_is_an_error():
    report = watched(train, lambda dense: dense)
    assert report.exit_code == 2
    assert "nothing to watch" in str(report)


def test_a_class_with_no_handler_of_its_own_is_seen():
    class Bare(torch.Tensor):
        pass

    assert compared(watched(lambda: torch.ones(3).as_subclass(Bare).sin())) == {"torch.Tensor.sin"}


def test_other_threads_are_seen():
    thread = threading.Thread(target=edit, args=[faults.IgnoresAlpha])
    assert flagged(watched(lambda: (thread.start(), thread.join()))) == {"aten.add.Tensor": "fail"}


def test_a_class_that_prints_warns_and_draws_does_so_once(capsys):
    class Chatty(Measured):
        @classmethod
        def compute(cls, func, args, kwargs):
            print(func, torch.rand(()), torch.randint(9, ()), torch.rand_like(args[0]))
            warnings.warn(str(func), stacklevel=1)
            return super().compute(func, args, kwargs)

    def seen():
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            Chatty(torch.ones(3)).sin().mul_(2)
        return capsys.readouterr().out, [str(one.message) for one in caught], torch.rand(())

    with watch() as run:
        under_the_watch = seen()
    assert under_the_watch == seen()
    assert len(compared(run.report)) == 2


def test_everything_is_put_back_even_after_an_error():
    classes = torch.Tensor, Measured, Labelled
    before = [dict(vars(cls)) for cls in classes]
    with pytest.raises(RuntimeError, match="must match"), watch():
        Measured(torch.ones(3)) + torch.ones(4)
    assert [dict(vars(cls)) for cls in classes] == before


def test_an_inner_watch_takes_over_and_hands_back():
    x = Measured(torch.ones(3))
    with watch() as outer:
        inner = watched(x.sin)
        x.cos()
    assert (compared(inner), compared(outer.report)) == ({"aten.sin.default"}, {"aten.cos.default"})


@pytest.mark.slow
@pytest.mark.parametrize("cls", [on_bases.WrappedTagged, on_bases.Tagged])
def test_it_says_what_compile_hid(cls):
    def step(x):
        return (x * 2).sin()

    x = cls(torch.randn(3))
    try:
        torch.compile(step, backend="eager", fullgraph=True)(x)
    except torch._dynamo.exc.Unsupported:
        pytest.skip("this torch cannot trace it, even unwatched")
    torch.compiler.reset()
    with watch() as run:
        result = torch.compile(step, backend="eager", fullgraph=True)(x)
        assert result.tolist() == step(x).tolist()
    torch.compiler.reset()
    assert run.report.notes["torch.compile"] == ["it made 1 graph; what it traced was not seen"]
    assert run.report.ok
