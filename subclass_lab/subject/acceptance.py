"""How far a model's output may be from that of its plain twin before its users would mind."""

from typing import Any

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import expect, may_refuse
from subclass_lab.subject import toy_model
from subclass_lab.subject.inference import LOSSY_LIMIT
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.roles import has_own_modules
from subclass_lab.subject.toy_model import AS_DATA, USUAL
from subclass_lab.subject.traits import trait

_EXACT, _OF_FLOAT32, _OF_16_BITS = 1e-5, 0.001, 0.03
_MOST_FOR_ACTIVATIONS = 0.12  # float8 inputs and weights give about 0.04
DRIFT = 0.125  # encodings: what a workflow that should leave the weights alone may add


def distance(got: Tensor, due: Tensor) -> float:
    got, due = got.cpu().double(), due.cpu().double()
    return float((got - due).norm() / due.norm().clamp(min=1e-30))


def share_of(got: Tensor, due: Tensor) -> float:
    """How much of ``due`` there is in ``got``. Unbiased noise leaves that at 1."""
    got, due = got.cpu().double().flatten(), due.cpu().double().flatten()
    return float(got @ due / (due @ due))


def _encoding_error(subject: Subject) -> float:
    """As a share of a weight's norm, which is about twice its share of the largest value."""
    declared = max(subject.info.rtol or 0, subject.info.atol or 0)
    return max(2 * subject.rounding_error(subject.dtype), declared)


def _rounding_against(subject: Subject, use: str, twin_of: Any) -> float | None:
    """The distance of a forward pass from that twin's, if it is bounded and unbiased."""
    with may_refuse():
        batch = toy_model.batch_of(subject, use, 0)
        got = toy_model.output_of(subject, toy_model.model_of(subject, use, 0), batch)
        due = toy_model.output_of(subject, twin_of(subject, use, 0), subject.read(batch))
        if (error := distance(got, due)) < _EXACT:
            return 0.0
        most = max(_MOST_FOR_ACTIVATIONS, 2 * _encoding_error(subject))
        return error if error < most and abs(share_of(got, due) - 1) < error / 2 else None
    return None


@trait
def _only_follows_the_original(subject: Subject) -> bool:
    """A converted layer may fold scales into its weight, or keep it transposed."""
    if not subject.info.convert:
        return False
    twins = toy_model.decoded_model, toy_model.unconverted_model
    decoded, original = (_rounding_against(subject, USUAL, twin) for twin in twins)
    return decoded is None and original is not None


@InScripts.SETTLED
def is_held_to_the_original(subject: Subject, use: str) -> bool:
    return use != AS_DATA and _only_follows_the_original(subject)


def twin_of_model(subject: Subject, use: str, seed: int) -> Any:
    if not is_held_to_the_original(subject, use):
        return toy_model.decoded_model(subject, use, seed)
    twin = toy_model.unconverted_model(subject, use, seed)
    for layer in toy_model.layers_in(twin).values():
        layer.weight.requires_grad_(toy_model.weights_train(subject, use))
    return twin


def _error_of_a_forward_pass(subject: Subject, use: str) -> float:
    may_round = _encoding_error(subject) > _EXACT or has_own_modules(subject)
    return (may_round and _rounding_against(subject, use, twin_of_model)) or 0.0


activation_error = trait(lambda subject: _error_of_a_forward_pass(subject, USUAL))
_error_as_data = trait(lambda subject: _error_of_a_forward_pass(subject, AS_DATA))


@InScripts.SETTLED
def allowed(subject: Subject, use: str, encodings: float = DRIFT, bits: int = 32) -> float:
    """The distance from the twin, after so many encodings, and in so narrow a dtype."""
    floor = _OF_FLOAT32 if min(bits, 8 * subject.dtype.itemsize) >= 32 else _OF_16_BITS
    activations = _error_as_data(subject) if use == AS_DATA else activation_error(subject)
    total = floor + 2 * activations + encodings * _encoding_error(subject)
    return float(f"{min(total, LOSSY_LIMIT):.2g}")


@InScripts.SETTLED
def allowed_in_depth(subject: Subject) -> float:
    """For a model whose further layers amplify an error, with no bias to dilute it."""
    return min(4 * allowed(subject, USUAL), 0.5)


@InScripts.SETTLED
def allowed_drift(subject: Subject) -> float:
    """The distance between two models of the class that should be one."""
    return float(f"{min(_OF_FLOAT32 + DRIFT * _encoding_error(subject), LOSSY_LIMIT):.2g}")


def expect_near(got: Tensor, due: Tensor, most: float, what: str) -> None:
    expect(got.shape == due.shape, f"{what} has the shape {[*got.shape]}, not {[*due.shape]}")
    if got.shape == due.shape:
        off = distance(got, due)
        expect(off <= most, f"{what} is {off:.1%} off, where {most:.1%} would do")


def expect_same_change(got: Tensor, due: Tensor, most: float, what: str) -> None:
    """For a gradient, or what steps have done. Rounding makes those noisy, but not shorter."""
    share, slack = share_of(got, due), min(0.02 + 10 * most, 0.5)
    expect(abs(share - 1) <= slack, f"{what} is {share:.0%} of that with plain weights")


def expect_same_progress(got: list[Any], due: list[Any], most: float) -> None:
    """Each list has a model's output before some steps, and after them."""
    expect_near(got[0], due[0], most, "before the first step, the output")
    expect(torch.isfinite(got[1]).all(), "after the steps, the output holds NaN or infinity")
    expect_same_change(got[1] - got[0], due[1] - due[0], most, "what the steps change")
