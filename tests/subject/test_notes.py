"""The report says what was switched off, and each inferred trait can be declared."""

import pytest
import torch

from formats import Coded
from lab import hosting, statuses
from sound import Labelled, Measured
from subclass_lab import SubclassInfo, check_subclass


def measured(**declared):
    return SubclassInfo("x", from_dense=Measured, **declared)


class ReadOnly(Coded):
    def add_(self, other, *, alpha=1):
        raise NotImplementedError


class Unset(Labelled):
    def __init__(self, dense, rate=16000):
        self.labels, self.rate = None, rate


@pytest.mark.parametrize(
    ("subject", "words"),
    [
        (ReadOnly, 'taken for frozen, so it is not trained; if it trains, declare autograd="leaf"'),
        (Coded, 'it takes a gradient step, so it is trained, unless you declare autograd="frozen"'),
        (Coded, "lossy: what it encodes may be off by one step, 0.8% of the largest value"),
        (Coded, "its operations may return plain tensors"),
        (Unset, "its attributes (labels, rate) are all None or defaults"),
        (measured(views=False), "views=False"),
        (measured(rtol=0.1), "declared tolerance: rtol=0.1, atol=0"),
        (measured(ignore=["tags"]), "not compared: tags"),
        (measured(masked=True), "it is masked"),
        (measured(keyed=True), "keyed"),
        (measured(has_values=False), "it holds no values"),
        (measured(has_dense_twin=False), "no dense twin"),
        (SubclassInfo("x", lambda shape: Measured(torch.zeros(shape))), "only zeros"),
    ],
)
def test_what_is_switched_off_is_said(subject, words):
    assert any(words in note for note in hosting(subject).notes())


def test_the_notes_reach_the_report_and_a_plain_class_has_none():
    report = check_subclass([Coded, measured()], only="copy.clone-equal")
    assert "frozen" in str(report)
    assert not [note for note in report.notes["x"] if "import address" not in note]


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_declaration_overrules_the_inference():
    def masked(dense):
        return torch.masked.masked_tensor(dense, dense > 0)

    cell = "ops.opinfo[op=sum]"
    assert statuses(SubclassInfo("x", from_dense=masked), cell) == {"skip"}
    assert statuses(SubclassInfo("x", from_dense=masked, masked=False), cell) == {"fail"}
    assert statuses(measured(has_dense_twin=False), cell) == {"skip"}
