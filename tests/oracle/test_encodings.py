"""Rounding is excused, and nothing that hides behind it."""

import pytest
import torch

from formats import Coded, Dithered, Nibbles, Recoded, RecodedNibbles, spoiling
from lab import judged, statuses
from subclass_lab import SubclassInfo
from subclass_lab.authoring import Twins, check

COMPOSITE = ["nn.functional.softsign", "nn.functional.tanhshrink", "logsumexp", "cov", "log"]
NUMERIC = ["ops.own-precision", "ops.python-scalars", "aliasing.in-place-lands", "cache", "hooks"]
NUMERIC += ["interop", "metadata.unusual-input", "autograd.gradients"]


def swept(subject, *names):
    return statuses(subject, *(f"ops.opinfo[op={name}]" for name in names))


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Coded, Nibbles, Dithered, Recoded, RecodedNibbles])
def test_a_sound_format_has_no_finding(cls):
    results = judged(cls, *NUMERIC, *(f"ops.opinfo[op={name}]" for name in COMPOSITE))
    assert [r.message for r in results if r.status in ("fail", "warn", "error")] == []


@pytest.mark.parametrize(
    ("base", "spoil"),
    [
        (Coded, lambda t: t * 1.002),
        (Nibbles, lambda t: t * 1.05),
        (Nibbles, lambda t: t + 0.1),
        (Recoded, lambda t: t * 0.98),
        (RecodedNibbles, lambda t: t * 0.85),
        (RecodedNibbles, torch.zeros_like),
        (RecodedNibbles, lambda t: t.flip(0)),
    ],
)
def test_an_error_that_rounding_does_not_explain_fails(base, spoil):
    assert swept(base, "mm") == {"pass"}
    assert swept(spoiling(base, "mm", spoil), "mm") == {"fail"}


def test_an_error_between_two_encodings_fails():
    assert swept(spoiling(Recoded, "abs", lambda t: t * 1.5), "nn.functional.softsign") == {"fail"}


@pytest.mark.parametrize(
    "spoil", [lambda t: t.nan_to_num(0, 0, 0), lambda t: t * 2, lambda t: t.double(), torch.flatten]
)
def test_a_nan_excuses_nothing(spoil):
    beside_nan = spoiling(Coded, "sqrt", lambda t: spoil(t) if t.isnan().any() else t)
    assert swept(beside_nan, "sqrt") == {"fail"}


def test_writes_that_always_round_down_fail():
    class Truncates(Coded):
        whole = staticmethod(torch.floor)

    assert statuses(Truncates, "metadata.unusual-input[form=large]") == {"fail"}


def test_a_bias_that_the_factory_shares_fails():
    class Drifts(Coded):
        @classmethod
        def coded(cls, dense, whole):
            return super().coded(dense, lambda scaled: (scaled + torch.rand_like(scaled)).trunc())

    found = [statuses(cls, "ops.writes-round-without-bias") for cls in (Drifts, Dithered, Nibbles)]
    assert found == [{"fail"}, {"pass"}, {"pass"}]


def test_a_plain_result_that_is_nearly_right_warns_until_a_tolerance_is_declared():
    rounded = spoiling(Coded, "mm", lambda t: Coded(t).dequantize())
    [result] = judged(rounded, "ops.opinfo[op=mm]")
    assert (result.status, "declare `rtol` or `atol`" in result.fix) == ("warn", True)
    assert swept(SubclassInfo("x", from_dense=rounded, atol=2.0), "mm") == {"pass"}


def test_a_declared_tolerance_excuses_no_nan():
    lax = SubclassInfo("x", from_dense=spoiling(Coded, "log", torch.nan_to_num), rtol=1, atol=1e30)
    assert swept(lax, "log") == {"fail"}


def test_a_format_that_cannot_hold_nan_does_not_pass_for_it():
    hides = spoiling(Coded, "log_", lambda t: t.fill_(7) if t.isnan().any() else t)
    assert statuses(hides, "mine", checks=[logs_in_place]) == {"fail"}
    assert statuses(Coded, "mine", checks=[logs_in_place]) == {"skip"}


@check(area="mine")
def logs_in_place(subject):
    """It is right."""
    Twins(subject).expect("x.log_()")
