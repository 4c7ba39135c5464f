import functools
import json
import subprocess
import sys

import pytest
import torch

from broken.aliasing import RunsEveryWriteTwice
from broken.rewriting import Rewriting
from broken.serialization import ForgetsTags
from lab import TESTS, hosting, invoke
from sound import Labelled, Measured
from subclass_lab import SubclassInfo, fuzz_subclass, parametrize_with_fuzzing, zoo
from subclass_lab._torch import dispatch
from subclass_lab.fuzz.pool import Pool
from subclass_lab.fuzz.program import FAMILIES, Step
from subclass_lab.fuzz.search import Search
from subclass_lab.runner.controls import Controls
from subclass_lab.runner.local_executor import LocalExecutor
from subclass_lab.subject.building import build_subject
from subclass_lab.vocabulary.cells import Settings
from subclass_lab.vocabulary.outcomes import Outcome
from subclass_lab.vocabulary.profiles import Family

aten = torch.ops.aten
PATIENT = 120  # a search ends with its first finding, and the seed decides when that comes


class StaleSum(Measured):
    """Reading, writing and reading again."""

    def sum(self, *args):
        if args or self.requires_grad:
            return super().sum(*args)
        return vars(self).setdefault("total", self.wrapped.sum()).clone()


class TransposeCopies(Rewriting):
    rewrites = {"t": lambda func, x: func(x.clone())}


class CutsTheGraph(Labelled):
    def sin(self):
        return super().sin().detach()


class StopsOnceNegated(Measured):
    def neg_(self):
        self.is_armed = True
        return super().neg_()

    def mul_(self, other):
        if hasattr(self, "is_armed"):
            self.stop()
        return super().mul_(other)


class Crashes(StopsOnceNegated):
    def stop(self):
        __import__("os").abort()


class Hangs(StopsOnceNegated):
    def stop(self):
        __import__("time").sleep(600)


def steps_of(program):
    body = program.partition("def program(")[2].partition("\n\n")[0].splitlines()[1:]
    return [line.strip() for line in body if "return" not in line and "faulthandler" not in line]


@pytest.mark.parametrize(
    ("cls", "aspect", "most_steps"),
    [
        (StaleSum, "values", 3),
        (TransposeCopies, "", 2),
        (CutsTheGraph, "gradients", 2),
        (ForgetsTags, "state", 1),
    ],
)
@pytest.mark.slow
def test_it_finds_and_shrinks(cls, aspect, most_steps, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    [finding] = fuzz_subclass(cls, seconds=PATIENT).failures
    assert finding.id.startswith(f"fuzz.{aspect}")
    assert len(steps_of(finding.program)) <= most_steps
    with pytest.raises(AssertionError):
        exec(finding.program, {})
    sound = "Labelled" if issubclass(cls, Labelled) else "Measured"
    imported = f"from {cls.__module__} import {cls.__name__}"
    exec(finding.program.replace(imported, f"from sound import {sound} as {cls.__name__}"), {})


@pytest.mark.parametrize(("cls", "kind"), [(Crashes, "crash"), (Hangs, "timeout")])
@pytest.mark.slow
def test_a_program_that_stops_the_worker_is_recovered(cls, kind):
    [finding] = fuzz_subclass(cls, seconds=PATIENT, timeout=1).failures
    assert finding.kind == kind
    assert [step[:6] for step in steps_of(finding.program)] == ["x.neg_", "x.mul_"]


@pytest.mark.slow
def test_the_command(tmp_path):
    report = tmp_path / "r.json"
    options = "--seconds", PATIENT, "--repro-dir", tmp_path, "--json", report
    done = invoke("fuzz", "broken.aliasing:RunsEveryWriteTwice", *options)
    assert done.exit_code == 1
    assert "def program(x):" in done.output
    written = json.loads(report.read_text())
    assert f"{written['searches']['RunsEveryWriteTwice']['steps']} steps" in done.output
    [script] = [result["repro"] for result in written["results"] if result["status"] == "fail"]
    ran = subprocess.run([sys.executable, script], env={"PYTHONPATH": TESTS}, capture_output=True)
    assert b"AssertionError" in ran.stderr
    assert invoke("fuzz", "nowhere:X").exit_code == invoke("fuzz", "os:getpid").exit_code == 2


@pytest.mark.slow
def test_a_subject_with_no_address():
    class Local(RunsEveryWriteTwice):
        pass

    assert "SUBJECT(" in fuzz_subclass(Local, seconds=PATIENT).failures[0].program


def test_a_class_with_no_dense_twin_is_not_passed():
    def masked(dense):
        return torch.masked.masked_tensor(dense, dense > 0)

    info = SubclassInfo("m", from_dense=masked, to_dense=lambda x: x.to_tensor(0))
    report = fuzz_subclass(info, seconds=1)
    assert (report.exit_code, report.results[0].status) == (2, "skip")


class RefusesAll(Measured):
    data = property()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") not in ("__get__", "stride", "is_contiguous"):
            raise NotImplementedError(func)
        return dispatch.disabled_torch_function(func, types, args, kwargs or {})


@pytest.mark.slow
def test_steps_on_plain_tensors_alone_give_no_pass():
    info = SubclassInfo("x", from_dense=RefusesAll, to_dense=lambda x: x.wrapped)
    assert fuzz_subclass(info, seconds=2).results[-1].status == "unsupported"


class Empty(torch.Tensor):
    pass


@pytest.mark.slow
def test_an_empty_class_is_not_blamed():
    info = SubclassInfo("x", from_dense=lambda dense: dense.as_subclass(Empty))
    assert fuzz_subclass(info, seconds=6).failures == ()


class Flaky:
    """Fails a program in the first run of each process, or never again."""

    def __init__(self, problem, recurs):
        self.problem, self.recurs, self.is_new = problem, recurs, False

    def call(self, *args, **options):
        return None

    def replay(self, steps):
        is_new, self.is_new = self.is_new, False
        return self.problem if is_new and self.recurs else Outcome("pass")

    def close(self):
        self.is_new = True


@pytest.mark.parametrize(("recurs", "note"), [(True, "in a new process"), (False, "on chance")])
def test_a_failure_that_does_not_replay_is_reported(recurs, note):
    steps, crash = program(("{a}.neg_()", "xx_")), Outcome("crash", "it died", step=1)
    search = Search(Flaky(crash, recurs), lambda *_: False, 0, 60, bool)
    search._batch = lambda number, seconds: [(steps, crash)]
    [found] = search.run(0.01)
    assert (found.program, found.outcome.ending) == (steps, "crash")
    assert note in found.outcome.message


def batch(subject, seed, journal):
    return hosting(subject).fuzz("search", seed, PATIENT, str(journal)), journal.read_text()


def test_the_seed_decides_the_programs(tmp_path):
    first, again, other = (batch(Measured, seed, tmp_path / "j") for seed in "001")
    assert first == again != other


def test_plain_tensors_agree_with_themselves_in_every_step(tmp_path):
    for seed in "012":
        (tally, divergences), _ = batch(zoo.subclass_db[torch.Tensor], seed, tmp_path / "j")
        assert (tally.steps > 100, tally.refused, divergences) == (True, 0, [])


@pytest.mark.parametrize("template", [t for family in FAMILIES.values() for t in family])
def test_every_step_can_run(template):
    pool = Pool(build_subject(SubclassInfo("t", from_dense=Labelled, use=torch.cos), "cpu", 0))
    if "backward" in template or ".grad" in template:
        pool.take(Step("{a}.requires_grad_()", "p", "p", ""))
        pool.take(Step("{a}.sum().backward(retain_graph=True)", "p", "p", ""))
    pool.take(Step("{new} = {a}.t()", "p", "p", "t"))
    pool.take(Step("{new} = {a}.double()", "p", "p", "d"))
    assert any(pool.take(Step(template, a, "y", "new")) == "ran" for a in "ptd")


def test_a_refused_step_is_dropped_and_leaves_no_trace():
    pool = Pool(build_subject(zoo.DiagTensorBelow, "cpu", 0))
    steps = ["{a}.mul_(2)", "{a}.fill_(3)", "{a}.neg_()"]
    assert [pool.take(Step(t, "x", "x", "")) for t in steps] == ["ran", "refused", "ran"]
    assert len(pool.program) == 2


def test_a_divergence_that_the_control_shares_is_passed_by():
    # The control's shallow copy holds the same inner tensor, which unsqueeze_ then reshapes for both.
    shared = program(("{new} = copy.copy({a})", "xxa"), ("{a}.unsqueeze_(0)", "xx_"))
    family, controls = (
        Family("wrapper", (), ()),
        Controls(lambda f, _: LocalExecutor(f, Settings())),
    )
    subject = LocalExecutor(family, Settings())
    subject.open()
    outcome = subject.replay(shared)
    assert (outcome.ending, controls.share(family, shared, outcome)) == ("wrong", True)
    assert not controls.share(family, shared, outcome._replace(step=1))

    search = Search(subject, functools.partial(controls.share, family), 0, 60, bool)
    search._batch = lambda number, seconds: [(shared, outcome)]
    [found, end] = search.run(0.01)
    assert (found.is_upstream, end.id) == (True, "fuzz.search")


@parametrize_with_fuzzing([zoo.QuantizedTensor, Labelled], seconds=3)
@pytest.mark.slow
def test_sound_classes(case):
    assert case.run().status == "pass"


def program(*lines):
    """Each line is a template, then its operands and its target, then maybe a mode."""
    return tuple(Step(template, *names, *mode) for template, names, *mode in lines)


RESHAPED_BESIDE_A_COPY = program(
    ("{new} = reducers.copy({a})", "xxa"),
    ("{a}.unsqueeze_(0)", "xx_"),
    ("{new} = {a}.sum(0)", "aab"),
)
FOUND = [
    (zoo.WrapperTensorWithCustomSizes, RESHAPED_BESIDE_A_COPY),
    (zoo.LoggingTensor, RESHAPED_BESIDE_A_COPY),
]


@pytest.mark.parametrize(("cls", "steps"), FOUND)
def test_what_the_search_found_in_the_zoo(cls, steps):
    pool = Pool(build_subject(zoo.subclass_db[cls], "cpu", 0))
    assert [pool.take(step) for step in steps] == ["ran"] * len(steps)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_running_out_of_time_is_not_taken_for_a_refusal(seed):
    [result] = fuzz_subclass(Measured, seconds=0.001, seed=seed).results
    assert result.status == "pass"
