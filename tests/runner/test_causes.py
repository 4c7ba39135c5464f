"""Red names one mistake once, and its fix fits the class."""

import copy

import pytest
import torch

from broken.rewriting import Rewriting, on_a_copy
from formats import Coded, Recoded
from lab import judged, statuses
from sound import Labelled, Measured
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab.diagnosis.advice import ADVICE
from subclass_lab.reports import summary
from subclass_lab.results import findings
from subclass_lab.vocabulary.causes import Fault


def own_findings(subject, *selectors):
    return findings(r for r in judged(subject, *selectors) if r.status in ("fail", "warn", "error"))


def sweeping(*names):
    return [f"ops.opinfo[op={name}]" for name in names]


def test_the_cells_that_fail_through_one_method_are_one_finding():
    class Doubles(Labelled):
        def __deepcopy__(self, memo):
            return self * 1

    [finding] = own_findings(Doubles, "copy")
    assert {result.status for result in finding} == {"fail", "warn"}
    assert len({(result.heading.partition(":")[0], result.fix) for result in finding}) == 1
    assert finding[0].location.endswith("return self * 1")


def test_an_override_is_named_if_the_problem_goes_with_it():
    class Lists(Labelled):
        def tolist(self):
            return (-self).numpy().tolist()

    [finding] = own_findings(Lists, "interop.converts", "metadata.unusual-input")
    assert finding[0].heading.startswith("`x.tolist()` gives 2.56, not -2.56")


def halved(func, *args, **kwargs):
    return func(*args, **kwargs) / 2


def shifted(func, *args, **kwargs):
    return func(*args, **kwargs) + 1


def test_one_handler_is_one_finding_and_two_are_two():
    class Handles(Rewriting):
        rewrites = {"sin": halved, "cos": halved, "exp": shifted}

    found = own_findings(Handles, *sweeping("sin", "cos", "exp"))
    assert sorted(f[0].location.rpartition(") ")[2] for f in found) == ["+ 1", "/ 2"]


def test_a_wrong_fallback_is_one_finding():
    class Flips(Recoded):
        @classmethod
        def wrapped_result(cls, result):
            return super().wrapped_result(-result if result.is_floating_point() else result)

    [finding] = own_findings(Flips, *sweeping("sin", "mm", "sum", "nn.functional.gelu"))
    assert finding[0].heading.startswith("its fallback gives wrong results: ")


def test_a_write_that_a_copied_view_swallows_is_put_down_to_the_view():
    class Slices(Rewriting):
        rewrites = {"slice": on_a_copy}

    checks = "aliasing.view-writes-through", "aliasing.item-assignment", "autograd.gradients"
    [finding] = own_findings(Slices, *checks)
    assert finding[0].cause == "views are copies"


def test_a_wrong_store_is_one_finding_whichever_operator_meets_it():
    class KeepsItsUnit(Coded):
        @classmethod
        def compute(cls, func, args, kwargs):
            result = func(*args, **kwargs)
            return result.mul_(1.5) if func._schema.is_mutable and result is not None else result

    [finding] = own_findings(KeepsItsUnit, "aliasing.in-place-lands", "aliasing.foreach")
    assert finding[0].heading.startswith("its fallback gives wrong writes: x after `x.mul_(2)`")


def test_a_write_that_reaches_a_clones_original_is_put_down_to_the_clone():
    class SharesItsUnit(Coded):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_dispatch__(func, types, args, kwargs)
            if func is torch.ops.aten.clone.default:
                result.unit = args[0].unit
            return result

    [finding] = own_findings(SharesItsUnit, "copy.clone-independent", *sweeping("zero_"))
    assert finding[0].heading.startswith("a result shares memory with its operand: ")


def test_a_line_that_misses_lost_state_is_not_blamed_for_it():
    class Pops(Measured):
        def __getstate__(self):
            return {"tags": vars(self).pop("tags"), **vars(self)}

    [finding] = own_findings(Pops, "serialization.*[as_param=False,reducer=torch]")
    assert "__getstate__" in finding[0].heading


def test_a_plain_operand_that_is_taken_for_an_instance_is_an_accident():
    class Assumes(Measured):
        def add_(self, other):
            return super().add_(other.wrapped)

    [finding] = own_findings(Assumes, "metadata.in-place-keeps-state")
    assert finding[0].heading.startswith("`x.add_(p * 0)` raises AttributeError")


def test_a_lock_that_python_cannot_copy_is_no_accident():
    class CopiesItsDict(Labelled):
        def __deepcopy__(self, memo):
            twin = self.clone()
            vars(twin).update(copy.deepcopy(vars(self), memo))
            return twin

    assert statuses(CopiesItsDict, "copy.deepcopy-honours-getstate") == {"warn"}


def test_a_reset_to_the_default_shows_though_the_factory_gives_the_default():
    class Rated(Measured):
        def __init__(self, inner, rate=0.5):
            super().__init__(inner)
            self.rate = rate

    [finding] = own_findings(Rated, "metadata.edited-state-survives[through=flatten]")
    assert finding[0].path == ".rate"
    assert finding[0].heading.startswith("flattening loses part of it: ")


def test_dropped_keywords_are_one_finding():
    class Positional(Labelled):
        @classmethod
        def call(cls, func, types, args, kwargs):
            return super().call(func, types, args, {})

    checks = "parameter.random-init", "aliasing.out-argument", "metadata.memory-format"
    [finding] = own_findings(Positional, *checks)
    assert finding[0].heading.startswith("its handler drops keyword arguments: ")


class Bytes(torch.nn.Parameter):
    def __new__(cls, dense):
        return torch.Tensor._make_subclass(cls, dense.contiguous().view(torch.uint8))


class Fleeting(Labelled):
    def detach(self):
        return super().detach().as_subclass(torch.Tensor)


class ReadOnly(Measured):
    @classmethod
    def compute(cls, func, args, kwargs):
        is_write = func._schema.is_mutable and not kwargs.get("out") and func.__name__[:4] != "copy"
        return on_a_copy(func, *args, **kwargs) if is_write else func(*args, **kwargs)


BYTES = SubclassInfo(
    "bytes", from_dense=Bytes, to_dense=lambda x: x.data.view(torch.float32), autograd="none"
)


@pytest.mark.parametrize(
    ("subject", "home", "repeating"),
    [
        (BYTES, "metadata.reports-its-value", ["ops.indexing", "module.load-state-dict[*=plain]"]),
        (
            Fleeting,
            "parameter.wraps-an-instance",
            ["*round-trip[as_param=True*", "parameter.*buffer"],
        ),
        (ReadOnly, "aliasing.in-place-lands", ["parameter.optimizer-moves-the-value[*=sgd]"]),
    ],
)
def test_a_broken_basic_fact_is_reported_once(subject, home, repeating):
    assert "fail" in statuses(subject, home)
    results = [r for r in judged(subject, *repeating) if r.area != "cache"]
    assert {(r.status, r.cause, home in r.message) for r in results} == {("skip", home, True)}


def test_a_run_that_leaves_out_the_broken_fact_says_so():
    report = check_subclass(ReadOnly, only="joins-a-module,*.optimizer-moves-the-value[*=sgd]")
    assert "a fault that aliasing.in-place-lands reports" in summary.conclusion(report)


def test_every_fault_of_a_class_has_advice():
    of_torch = {Fault.LAZY_BITS, Fault.GRAPH_BREAK}
    no_verdict = {Fault.NOT_RUN, Fault.INCONCLUSIVE, Fault.TORCH_FAILS}
    of_the_check = {Fault.CHECK, Fault.NO_PARAMETER, Fault.RAISES, Fault.RECURSES, Fault.OWN_METHOD}
    of_its_line = {Fault.ACCIDENT, Fault.OWN_CALL, Fault.WRONG_HANDLER, Fault.WRONG_OPERATOR}
    assert set(Fault) - set(ADVICE) == of_the_check | of_its_line | no_verdict | of_torch
