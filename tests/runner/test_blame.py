import pytest
import torch
from expecttest import assert_expected_inline

from broken.autograd import AddsIntoACopy
from broken.cache import CopiesItsDictFirst
from broken.copy import NewEmptyIsPlain, ResultsShareTags
from broken.serialization import ForgetsTags
from lab import cells, judged, statuses
from sound import Labelled, Measured, Sized
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab.diagnosis.problem import Reruns
from subclass_lab.diagnosis.verdicts import verdict_on
from subclass_lab.results import explain, findings
from subclass_lab.runner.local_executor import LocalExecutor
from subclass_lab.vocabulary.causes import Aspect
from subclass_lab.vocabulary.cells import Settings
from subclass_lab.vocabulary.outcomes import Outcome, Symptom
from subclass_lab.vocabulary.profiles import Family, Profile

POLICY = (("dispatch_sizes_strides_policy", "sizes"),)


@pytest.mark.slow
def test_one_mistake_is_one_finding():
    [finding] = findings(r for r in judged(ForgetsTags, "serialization") if r.status == "fail")
    assert len(finding) > 40
    assert_expected_inline(
        explain(finding[0]),
        """\
rule: A pickled instance comes back with its type, value, geometry, attributes and slots.
seen: in the copy: x.tags[0] is missing; it was 'raw'
path: .tags[0]
at: tests/broken/serialization.py:15: return {**vars(self), "tags": []}
fix: Carry the data as the very tensors, with no clone, cast or stored device, and `requires_grad` and every attribute unchanged. Leave out only what cannot be pickled, such as torch's `_*_capsule` entries, name only plain classes and functions, and edit a copy of `__dict__`, never the live instance.
rerun: subclass-lab check tests/broken/serialization.py:ForgetsTags --only 'serialization.pickle-round-trip[as_param=False,protocol=0,reducer=torch]'""",
    )


class Childless(Sized):
    pass


def test_what_the_control_fails_is_upstream():
    cell = "cache.dispatch-flags-survive[as_param=False,reducer={},transport=pickle]"
    [stock] = judged(Childless, cell.format("torch"))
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


PASS = Outcome("pass")
STRIDE, VALUE = (Outcome("wrong", a, symptom=Symptom((), a)) for a in (Aspect.STRIDE, Aspect.VALUE))
BOTH = STRIDE._replace(others=(VALUE._replace(number=1),))
CRASH = Outcome("crash")


def scripted_verdict(reducer, subject, control):
    """``subject`` and ``control`` are the outcomes under stock torch and under the layer."""
    [cell] = cells(f"copy.deepcopy-equal[as_param=False,reducer={reducer}]")
    profile = Profile("x", Family("wrapper", (), ()), [], {}, (), {})

    def on_the_subject(cell, with_mixin=False):
        return subject[cell.reducer == "lab"]

    def on_a_control(family, cell):
        return control[cell.reducer == "lab"] if family == profile.family else PASS

    reruns = Reruns(on_the_subject, on_a_control, lambda *question: None)
    return verdict_on(cell, on_the_subject(cell), profile, reruns).result


@pytest.mark.parametrize(
    ("ours", "theirs", "status", "message"),
    [
        (STRIDE, STRIDE, "upstream", "stride"),
        (VALUE, STRIDE, "fail", "value"),
        (VALUE, CRASH, "fail", "value"),
        (BOTH, STRIDE, "fail", "value"),
        (VALUE, BOTH, "upstream", "value"),
    ],
)
def test_the_control_must_show_each_problem(ours, theirs, status, message):
    result = scripted_verdict("torch", (ours, PASS), (theirs, PASS))
    assert (result.status, result.message) == (status, message)


@pytest.mark.parametrize(
    ("ours", "control", "status"),
    [
        (VALUE, (PASS, PASS), "fail"),
        (VALUE, (STRIDE, PASS), "fail"),
        (PASS, (VALUE, PASS), "fail"),
        (VALUE, (VALUE, PASS), "upstream"),
        (VALUE, (PASS, VALUE), "error"),
    ],
)
def test_a_lab_cell_is_excused_only_where_the_layer_changes_nothing(ours, control, status):
    assert scripted_verdict("lab", (ours, VALUE), control).status == status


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


def test_a_base_is_offered_only_where_a_class_on_it_passes():
    [helped] = judged(ForgetsTags, "serialization.weights-only[as_param=False,reducer=torch]")
    [not_helped] = judged(Sized, "serialization.out-of-band[*reducer=torch*]")
    assert (helped.base, "bases" in helped.fix) == ("ForwardingTensor", False)
    assert (not_helped.status, not_helped.base) == ("upstream", None)


def test_a_property_that_a_branch_reads_is_not_taken_for_the_handler():
    class CoshIsOff(Measured):
        @property
        def offset(self):
            return 1

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.cosh.default:
                return cls(func(args[0].wrapped) + args[0].offset)
            return super().__torch_dispatch__(func, types, args, kwargs)

    [result] = judged(CoshIsOff, "ops.opinfo[op=cosh]")
    assert (result.status, "return cls(func(" in result.location) == ("fail", True)
