"""A verdict says no more than the record of its lines, and no less."""

import dataclasses
import json

import pytest
import torch
from torch.nn import functional as F

from broken.rewriting import Rewriting
from formats import Coded, Dithered, Nibbles, spoiling
from lab import cells, judged, statuses
from on_bases import Packed, RowScaled
from sound import Labelled, Measured
from subclass_lab import Report, SubclassInfo, authoring
from subclass_lab.reports import markdown, stored
from subclass_lab.runner.cell_jobs import CellJob
from subclass_lab.runner.plan import targets_in
from subclass_lab.runner.readiness import readiness_of
from subclass_lab.runner.scheduler import Scheduler
from subclass_lab.vocabulary.cells import Settings

pytestmark = pytest.mark.slow
OPERATORS, KEYWORDS = "ops.operators[dtype=float32]", "ops.keyword-arguments[dtype=float32]"
ENVIRONMENT = {"torch": "2.13.0", "python": "3.11", "device": "cpu"}


def rewriting(**rewrites):
    return type("Rewritten", (Rewriting,), {"rewrites": rewrites})


def of_lines(subject, *programs):
    @authoring.check(area="own", level="optional")
    def lines(subject):
        """These lines are right."""
        authoring.Twins(subject).expect(programs)

    [result] = judged(subject, "own.lines", checks=[lines])
    return result


def readiness(subject, workflow, *selectors):
    results = list(judged(subject, *selectors))
    [states] = readiness_of(results, [cell.id for cell in cells(*selectors)]).values()
    return states[workflow]


def refuses(*args, **kwargs):
    raise ValueError("no")


def test_each_line_is_recorded_and_survives_a_file(tmp_path):
    result = of_lines(rewriting(div=refuses), "x + y", "x / y", "x & y")
    assert (result.status, result.compared) == ("pass", 1)
    assert [line[:2] for line in result.untested] == [
        ("x / y", "refused"),
        ("x & y", "not applicable"),
    ]
    (tmp_path / "report.json").write_text(Report(ENVIRONMENT, (result,)).to_json())
    assert stored.load(tmp_path / "report.json").results == (result,)
    assert json.loads((tmp_path / "report.json").read_text())["results"][0]["untested"][0]["line"]


def test_a_line_that_cannot_tell_is_not_hidden_by_one_that_can():
    info = SubclassInfo("loose", from_dense=rewriting(mul=lambda f, x, y: f(x, y) * 0), atol=100)
    result = of_lines(info, "x + y", "x * y")
    assert (result.status, result.cause, result.compared) == ("skip", "inconclusive", 1)
    assert "declared tolerance" in result.message and "x * y" in result.message


def test_a_line_that_is_too_large_is_not_hidden():
    info = SubclassInfo("large", from_dense=Measured, shapes=[(4096, 2)])
    assert of_lines(info, "x + y", "x @ y.t()").cause == "not run"


def test_a_line_that_is_wrong_on_one_device_is_named_as_untried_on_the_other():
    cls = rewriting(relu=lambda func, x: x + 0)
    [result] = judged(cls, "devices.computes-there[family=pointwise]")
    if result.cause == "not run":
        pytest.skip(result.message)
    assert ("x.relu()", "not applicable") in [line[:2] for line in result.untested]


def test_an_inconclusive_cell_is_no_workflow_that_works():
    [result] = judged(Measured, "training.amp-scenario[variant=usual]")

    def amp(**changes):
        changed = dataclasses.replace(result, **changes)
        return readiness_of([changed], [result.id])[result.subject]["amp"]

    assert amp()["status"] == "works"
    doubtful = amp(status="skip", cause="inconclusive")
    assert (doubtful["status"], doubtful["inconclusive"]) == ("untried", True)


class NoisyNibbles(Dithered):
    largest_code = 7


@pytest.mark.parametrize("cls", [NoisyNibbles, Packed])
def test_a_coarse_format_is_judged_on_many_values(cls):
    info = SubclassInfo("coarse", from_dense=cls, autograd="leaf")
    assert statuses(info, "training.loss-falls[optimizer=sgd]") == {"pass"}


def test_a_coarse_format_that_takes_a_third_of_each_step_fails():
    class Timid(NoisyNibbles):
        @classmethod
        def compute(cls, func, args, kwargs):
            if func is torch.ops.aten.add_.Tensor and "alpha" in kwargs:
                kwargs = {"alpha": kwargs["alpha"] / 4}
            return func(*args, **kwargs)

    info = SubclassInfo("timid", from_dense=Timid, autograd="leaf")
    assert statuses(info, "training.loss-falls[optimizer=sgd]") == {"fail"}


def test_a_coarse_format_that_turns_small_weights_into_nan_fails():
    class Underflows(NoisyNibbles):
        @classmethod
        def compute(cls, func, args, kwargs):
            if func is torch.ops.aten.add_.Tensor and args[0].abs().max() < 0.2:
                return args[0].fill_(float("nan"))
            return func(*args, **kwargs)

    info = SubclassInfo("underflows", from_dense=Underflows, autograd="leaf")
    [result] = judged(info, "training.loss-falls[optimizer=sgd]")
    assert (result.status, "NaN" in result.message) == ("fail", True)


@pytest.mark.parametrize(
    "slip",
    [
        lambda func, x, y, **_: None < 0,  # "'<' not supported between ..."
        lambda func, x, y, **_: x + x.reshape(-1)[:5],
        lambda func, x, y, **_: torch.broadcast_shapes((2,), (3,)),  # a raise, but one of torch's
    ],
)
def test_an_error_that_the_class_did_not_mean_is_no_refusal(slip):
    assert statuses(rewriting(div=slip), KEYWORDS) == {"fail"}


@pytest.mark.parametrize(
    "refusal",
    [lambda func, x, y: torch._check(False), lambda func, x, y: torch._assert(False, "no")],
)
def test_an_assertion_through_torch_is_a_refusal(refusal):
    [result] = judged(rewriting(div=refusal), OPERATORS)
    assert (result.status, result.refused) == ("pass", ("aten.div.Tensor",))


def test_a_result_that_cannot_be_read_is_no_refusal():
    class Joins(Coded):
        @classmethod
        def wrapped_result(cls, result):
            broken = cls(result)
            broken.unit = torch.ones(5, 5)
            return broken

    result = of_lines(Joins, "torch.cat([x, y])")
    assert (result.status, "cannot be read" in result.message) == ("fail", True)


def test_an_exception_in_a_comparison_is_the_labs_error(monkeypatch):
    monkeypatch.setattr("subclass_lab.oracle.values.comparable", None)
    assert of_lines(Measured, "x + y").status == "error"


def test_a_cell_shows_each_of_its_problems():
    class DropsTheBias(Labelled):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.linear:
                args, kwargs = (args[0], args[1], *args[2:]), None
            return super().__torch_function__(func, types, args, kwargs)

    [result] = judged(DropsTheBias, KEYWORDS)
    assert (result.kind, "bias=" in result.message) == ("wrong", True)
    assert "IndexError" in result.also[0]
    assert "IndexError" in markdown.render(Report(ENVIRONMENT, (result,)))


def test_a_declared_tolerance_switches_no_check_off():
    class Truncates(Coded):
        whole = staticmethod(torch.floor)

    info = SubclassInfo("truncates", from_dense=Truncates, atol=0.1)
    assert statuses(info, "ops.writes-round-without-bias") == {"fail"}
    assert statuses(SubclassInfo("tight", from_dense=Coded, atol=1e-9), "in-place-lands") == {
        "pass"
    }


class RoundsActivations(RowScaled):
    pass


@RoundsActivations.implements(torch.ops.aten.mm.default)
def rounding_mm(left, right):
    def rounded(x):
        return x.to_dense() if isinstance(x, RowScaled) else RowScaled(x).to_dense()

    return rounded(left) @ rounded(right)


AMPLIFYING = "(F.linear(p, x) * 50).sin()"


def test_rounded_activations_are_one_warning_however_they_are_amplified():
    results = [of_lines(RoundsActivations, line) for line in ("F.linear(p, x)", AMPLIFYING)]
    assert {(r.status, r.cause) for r in results} == {("warn", "plain results are imprecise")}
    declared = SubclassInfo("declared", from_dense=RoundsActivations, atol=0.2)
    assert of_lines(declared, AMPLIFYING).status == "pass"


def test_rounded_activations_excuse_no_other_fault():
    class AlsoWrong(RoundsActivations):
        pass

    AlsoWrong.implements(torch.ops.aten.neg.default)(lambda x: x.to_dense())
    assert of_lines(AlsoWrong, f"{AMPLIFYING}.sum() + (-x)").status == "fail"
    assert of_lines(spoiling(Nibbles, "mm", lambda r: r * 1.3), "x @ m").status == "fail"


@torch.library.custom_op("evidence::linear", mutates_args=())
def custom_linear(batch: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return batch @ weight.t()


def with_linear(linear):
    class Kernel(Labelled):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func is F.linear:
                with torch._C.DisableTorchFunctionSubclass():
                    return linear(args[0], args[1].as_subclass(torch.Tensor))
            return super().__torch_function__(func, types, args, kwargs)

    return SubclassInfo("kernel", from_dense=Kernel, autograd="frozen")


def test_a_custom_operator_has_no_forward_derivative_for_anyone():
    [result] = judged(with_linear(custom_linear), "autograd.forward-mode")
    assert (result.status, "on plain tensors too" in result.message) == ("skip", True)

    def beside_the_way(batch, weight):
        custom_linear(batch, weight)
        return batch.detach() @ weight.t()

    detaching = with_linear(beside_the_way)
    assert statuses(detaching, "autograd.forward-mode") == {"fail"}


def test_where_plain_tensors_fail_too_the_report_says_so_first(monkeypatch):
    def no_disk(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(torch.serialization, "_save", no_disk)
    only = "serialization.weights-only[*reducer=torch]"
    [target], scheduler = targets_in(Measured), Scheduler(Settings(), isolate=False)
    results = [r for cell in cells(only) for r in scheduler.run_one(target, CellJob(cell))]
    report = Report(ENVIRONMENT, tuple(results))
    assert {(r.status, r.cause) for r in report.results} == {("skip", "plain tensors fail too")}
    assert str(report).startswith("Torch cannot work here")
    assert "No space left" in markdown.render(report).partition("Nothing")[0]
    [passing] = judged(Measured, "interop.autocast")
    lenient = Report(ENVIRONMENT, (*results, passing))
    assert (lenient.exit_code, dataclasses.replace(lenient, strict=True).exit_code) == (0, 1)


class InBytes(torch.nn.Parameter):
    def __new__(cls, dense):
        scale = float(dense.abs().max()) / 127
        codes = (dense / scale).round().to(torch.int8).reshape(-1, 1)
        self = torch.Tensor._make_subclass(cls, codes, False)
        self.scale, self.matrix = scale, dense.shape
        return self

    def unpacked(self):
        return self.data.view(self.matrix) * self.scale


def test_a_packed_class_is_taken_by_its_value():
    info = SubclassInfo("packed", from_dense=InBytes, to_dense=InBytes.unpacked, shapes=[(4, 6)])
    loading = "module.load-state-dict[as_param=True,mode={},source=instance]"
    assert statuses(info, loading.format("assign")) == {"pass"}
    [fact] = judged(info, "metadata.reports-its-value")
    [lost] = judged(info, loading.format("copy"))  # the bytes arrive without their scale
    assert (lost.status, lost.cause) == ("fail", fact.cause)
    assert readiness(info, "amp", "interop.autocast")["status"] == "untried"


class Lazy(Measured):
    """Lets go of ``source`` when it fills ``slot``."""

    dropped = "source"

    def __init__(self, inner):
        super().__init__(inner)
        self.source, self.slot, self.note = inner.clone, None, "kept"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        for x in (x for x in args if isinstance(x, cls) and x.slot is None):
            x.slot = torch.ones(1)
            setattr(x, cls.dropped, None)
        return super().__torch_dispatch__(func, types, args, kwargs)


def test_a_lazy_tensor_may_fill_its_slot_but_not_drop_a_label():
    check = "metadata.operands-are-untouched[family=pointwise]"
    assert statuses(Lazy, check) == {"pass"}
    assert statuses(type("Forgets", (Lazy,), {"dropped": "note"}), check) == {"fail"}


class ReducesLikeTorch(Measured):
    def __reduce_ex__(self, protocol):
        geometry = self.shape, self.stride(), self.storage_offset(), self.layout, self.device
        shell = type(self), self.dtype, *geometry, self.requires_grad
        rebuild = torch._utils._rebuild_wrapper_subclass
        return torch._tensor._rebuild_from_type_v2, (rebuild, type(self), shell, vars(self))


def test_torchs_own_way_of_rebuilding_is_torchs():
    cell = "serialization.map-location[as_param=False,location=dict,reducer=torch]"
    assert statuses(ReducesLikeTorch, cell) == {"upstream"}


@pytest.mark.parametrize(("copied", "status"), [("resolve_neg", "pass"), ("_neg_view", "fail")])
def test_a_copy_may_resolve_the_negative_bit_but_not_drop_it(copied, status):
    class Resolves(Measured):
        def __deepcopy__(self, memo):
            return type(self)(getattr(self.wrapped, copied)().clone())

    cell = "copy.unusual-input[form=negated,reducer=torch,transport=deepcopy]"
    assert statuses(Resolves, cell) == {status}
