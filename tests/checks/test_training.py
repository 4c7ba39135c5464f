"""What the training checks let pass, and what they do not."""

import torch

from broken.training import Sampled, TakesTheFirstRate
from lab import judged, statuses
from subclass_lab import SubclassInfo, check_subclass
from subclass_lab.results import findings
from subclass_lab.zoo import QuantizedTensor


class Trained(QuantizedTensor):
    """With no info, so that the lab must find out that it trains."""


class RoundsAtRandom(QuantizedTensor):
    def _store(self, whole):
        step = whole.abs().amax(-1, keepdim=True) / 127
        self.scales.copy_(step)
        self.codes.copy_(
            (whole / step.clamp(min=1e-30) + torch.rand_like(whole)).floor().clamp(-127, 127)
        )


class TakesNoWrite(QuantizedTensor):
    def _store(self, whole):
        raise NotImplementedError


def test_an_int8_weight_that_cannot_learn_is_one_finding():
    [finding] = findings(r for r in judged(Trained, "training") if r.status in ("fail", "warn"))
    assert finding[0].heading == "it does not learn at a small learning rate"


def test_stochastic_rounding_trains():
    assert statuses(RoundsAtRandom, "training", skip=["training.batching-mixes-*"]) == {"pass"}


def test_a_format_is_frozen_if_it_takes_no_step_or_says_so():
    declared = SubclassInfo("frozen", from_dense=Trained.from_dense, autograd="frozen")
    for subject in (TakesNoWrite, declared):
        assert statuses(subject, "learns-at-a-small-rate") == {"skip"}
    [notes] = check_subclass(Trained, only="accumulation").notes.values()
    assert any("so it is trained" in note for note in notes)


def test_the_allowance_of_a_lossy_class_hides_no_wrong_step():
    class HalfSteps(RoundsAtRandom):
        def _store(self, whole):
            super()._store((whole + self.decode()) / 2)

    assert "fail" in statuses(HalfSteps, "training.loss-falls")


def test_a_rule_for_combining_is_no_mix_up():
    class TakesTheHigherRate(Sampled):
        common = staticmethod(max)

    cell = "batching-mixes-no-quantities"
    assert [statuses(cls, cell) for cls in (TakesTheHigherRate, TakesTheFirstRate)] == [
        {"pass"},
        {"fail"},
    ]
