import pytest
import torch
from expecttest import assert_expected_inline

from broken.autograd import AddsIntoACopy
from broken.cache import CopiesItsDictFirst
from broken.copy import NewEmptyIsPlain, ResultsShareTags
from broken.serialization import ForgetsTags
from lab import cells, judged, statuses
from sound import Labelled, Measured, Sized
from subclass_lab import SubclassInfo, check_subclass, zoo
from subclass_lab._outcomes import Outcome
from subclass_lab.results import explain, findings
from subclass_lab.runner.blame import Controls, judge
from subclass_lab.runner.cells import Family, Profile, Settings
from subclass_lab.runner.executors import LocalExecutor

POLICY = (("dispatch_sizes_strides_policy", "sizes"),)


def test_one_mistake_is_one_finding():
    [finding] = findings(r for r in judged(ForgetsTags, "serialization") if r.status == "fail")
    assert len(finding) > 40
    assert_expected_inline(
        explain(finding[0]),
        """\
rule: A pickled instance comes back with its type, value, geometry, attributes and slots.
seen: in the copy: x.tags[0] is missing; it was 'raw'
path: .tags[0]
fix: Make `__getstate__` or `__reduce_ex__` carry all of the state, and nothing that pickle refuses.
rerun: subclass-lab check tests/broken/serialization.py:ForgetsTags --only 'serialization.pickle-round-trip[as_param=False,protocol=0,reducer=torch]'""",
    )


def test_what_the_control_fails_is_upstream():
    cell = "cache.dispatch-flags-survive[as_param=False,reducer={},transport=pickle]"
    [stock] = judged(zoo.WrapperTensorWithCustomSizes, cell.format("torch"))
    assert stock.status == "upstream"
    assert "ReducibleMixin" in stock.fix
    assert statuses(Sized, cell.format("lab")) == {"pass"}


def test_the_mixin_is_suggested_only_where_it_helps():
    [helped] = judged(NewEmptyIsPlain, "copy.deepcopy-equal[as_param=False,reducer=torch]")
    [not_helped] = judged(ForgetsTags, "serialization.weights-only[as_param=False,reducer=torch]")
    assert (helped.status, "ReducibleMixin" in helped.fix) == ("fail", True)
    assert (not_helped.status, "ReducibleMixin" in not_helped.fix) == ("fail", False)
    assert NewEmptyIsPlain.__bases__ == (Labelled,)


def test_the_same_error_is_the_authors_where_torch_copes():
    cell = "cache.capsules-round-trip[as_param=False,primed_from={},reducer=torch,transport=pickle]"
    assert statuses(CopiesItsDictFirst, cell.format("python")) == {"fail"}
    assert statuses(CopiesItsDictFirst, cell.format("cpp")) == {"upstream"}


def test_a_dtype_that_torch_cannot_pickle_is_not_the_authors_fault():
    def with_float8(dense):
        x = Measured(dense)
        x.scales = torch.ones(2).to(torch.float8_e4m3fn)
        return x

    assert "fail" not in statuses(with_float8, "serialization.pickle-round-trip[as_param=False*")


def test_a_wrong_result_is_traced_to_its_operator():
    checks = "autograd.accumulates", "aliasing.in-place-lands", "ops.opinfo[op=add]"
    [finding] = findings(judged(AddsIntoACopy, *checks))
    assert {result.area for result in finding} == {"autograd", "aliasing", "ops"}
    assert finding[0].message.endswith("underneath, aten.add_.Tensor loses its write")


def test_advisory_checks_warn():
    assert statuses(ResultsShareTags, "copy.clone-owns-metadata") == {"warn"}


def test_a_refusal_is_unsupported_unless_the_check_is_required():
    class Frozen(Measured):
        def sin(self):
            raise NotImplementedError

        __mul__ = clone = sin

    assert statuses(Frozen, "hooks.checkpoint-gradients") == {"unsupported"}
    [result] = judged(Frozen, "copy.clone-equal[as_param=False,reducer=lab]")
    assert (result.status, result.kind) == ("fail", "raised")
    assert result.location.endswith(": raise NotImplementedError")


def test_expected_failures_are_known_and_must_match_a_cell():
    info = SubclassInfo("x", from_dense=ForgetsTags, expected_failures={"*weights-only": "soon"})
    results = check_subclass(info, only="weights-only").results
    assert {(r.status, r.known) for r in results} == {("fail", "soon")}
    typo = SubclassInfo("x", from_dense=Measured, expected_failures={"copy.clone-equl": "soon"})
    [error] = check_subclass(typo, only="weights-only").results
    assert "did you mean 'copy.clone-equal'" in error.message


class Scripted:
    def __init__(self, **endings):
        self.endings = endings

    def open(self):
        pass

    def run(self, cell, with_mixin=False):
        return Outcome(self.endings[cell.reducer], "scripted")


@pytest.mark.parametrize(
    ("stock", "lab", "status"),
    [("pass", "pass", "fail"), ("wrong", "pass", "upstream"), ("pass", "wrong", "error")],
)
def test_a_lab_cell_is_judged_by_both_of_the_controls_cells(stock, lab, status):
    [cell] = cells("copy.deepcopy-equal[as_param=False,reducer=lab]")
    profile = Profile("x", Family("wrapper", (), ()), [], {}, frozenset(), {})
    controls = Controls(lambda family, is_local: Scripted(torch=stock, lab=lab))
    assert judge(cell, Scripted(lab="wrong"), profile, controls).status == status


@pytest.mark.parametrize(
    "family",
    [
        Family("plain", (), ()),
        Family("wrapper", POLICY, ("float8_e4m3fn",)),
        Family("traceable wrapper", (("dispatch_device", True), ("dispatch_layout", True)), ()),
        Family("__torch_function__", (), ()),
        Family("Parameter", (), ()),
    ],
    ids=lambda family: family.name,
)
def test_controls_hold_under_the_layer(family):
    """Otherwise a fault of the layer, or of a check, could hide behind "upstream"."""
    control = LocalExecutor(family, Settings())
    control.open()
    chosen = cells("*reducer=lab*", skip=["share-memory"])  # that is no reducer's work
    outcomes = {cell.id: control.run(cell) for cell in chosen}
    assert {k: v.message for k, v in outcomes.items() if v.ending not in ("pass", "skip")} == {}
