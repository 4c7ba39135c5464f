"""What the training checks let pass, and what they do not."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from broken.training import Sampled, TakesTheFirstRate
from lab import judged, statuses
from on_bases import Packed, Stochastic
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab.results import findings
from subclass_lab.zoo import QuantizedTensor


class Trained(QuantizedTensor):
    """With no info, so that the lab must find out that it trains."""


class TakesNoWrite(QuantizedTensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func._schema.is_mutable and isinstance(args[0], cls | list):
            raise NotImplementedError
        return super().__torch_dispatch__(func, types, args, kwargs)


def test_an_int8_weight_that_cannot_learn_is_one_finding():
    [finding] = findings(r for r in judged(Trained, "training") if r.status in ("fail", "warn"))
    assert finding[0].heading.startswith("it does not learn at a small learning rate: ")


def test_stochastic_rounding_trains():
    assert statuses(Stochastic, "training", skip=["training.batching-mixes-*", "*=backward]"]) == {
        "pass"
    }


def test_a_format_is_frozen_if_it_takes_no_step_or_says_so():
    declared = SubclassInfo("frozen", from_dense=Trained.from_dense, autograd="frozen")
    for subject in (TakesNoWrite, declared):
        assert statuses(subject, "learns-at-a-small-rate") == {"skip"}
    [notes] = check_subclass(Trained, only="accumulation").notes.values()
    assert any("so it is trained" in note for note in notes)


def test_the_allowance_of_a_lossy_class_hides_no_wrong_step():
    class HalfSteps(Stochastic):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.add_.Tensor:
                kwargs = {"alpha": (kwargs or {}).get("alpha", 1) / 2}
            return super().__torch_dispatch__(func, types, args, kwargs)

    assert "fail" in statuses(HalfSteps, "training.loss-falls")


def test_a_rule_for_combining_is_no_mix_up():
    class TakesTheHigherRate(Sampled):
        common = staticmethod(max)

    cell = "batching-mixes-no-quantities"
    assert [statuses(cls, cell) for cls in (TakesTheHigherRate, TakesTheFirstRate)] == [
        {"pass"},
        {"fail"},
    ]


@pytest.mark.slow
def test_a_coarse_format_learns_only_with_its_residue():
    class Forgetful(Packed):
        keeps_residue = False

    infos = [SubclassInfo("4-bit", from_dense=c, shapes=[(8, 16)]) for c in (Packed, Forgetful)]
    assert [statuses(info, "learns-at-a-small-rate") for info in infos] == [{"pass"}, {"fail"}]


def test_dicts_that_differ_late_are_not_shown_as_equal():
    class Scan(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            scans = [one for one in tree_leaves(args) if isinstance(one, Scan)]
            if isinstance(result, Scan) and scans:
                result.meta = getattr(scans[0], "meta", None)
            return result

    def scan(dense):
        x = dense.as_subclass(Scan)
        x.meta = {"affine": torch.eye(4)}
        return x

    [result] = judged(SubclassInfo("scan", from_dense=scan), "differing-labels-are-not-merged")
    assert result.message.startswith("y.meta has an entry that x.meta lacks, yet `")
