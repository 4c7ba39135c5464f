"""Checkpoints of ``torch.save``."""

import io
import pickle
import pkgutil
from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab.cell.signals import Refused, Skip, expect, may_refuse
from subclass_lab.checks.scenarios.declaring import scenario
from subclass_lab.subject import toy_model
from subclass_lab.subject.acceptance import allowed_drift, expect_near
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.toy_model import USUAL, batch_of, model_of, output_of
from subclass_lab.vocabulary.causes import TYPE_LOST


def expect_class_kept(subject: Subject, model: Any, when: str) -> None:
    for layer in toy_model.layers_in(model).values():
        weight = toy_model.weight_of(subject, layer)
        message = f"{when}, the weight is a {type(weight).__name__}"
        expect(isinstance(weight, subject.cls), message, TYPE_LOST)


def expect_restored(subject: Subject, model: Any) -> None:
    """That it is now the model of the seed 0."""
    batch = batch_of(subject, USUAL, 0)
    due = output_of(subject, model_of(subject, USUAL, 0), batch)
    got = output_of(subject, model, batch)
    expect_near(got, due, allowed_drift(subject), "after loading, the output")


def used_model(subject: Subject, seed: int) -> Any:
    """One that has run, and so has filled any cache of its weights."""
    model = model_of(subject, USUAL, seed)
    output_of(subject, model, batch_of(subject, USUAL, 0))
    return model


def saved(state: Any) -> io.BytesIO:
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return file


def unlisted_in(state: Any) -> list[str]:
    return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(saved(state)))


def allowing(names: list[str]) -> Any:
    return torch.serialization.safe_globals([pkgutil.resolve_name(name) for name in names])


def for_want_of_an_allowlist(state: Any) -> Refused:
    """With the line that its user must add."""
    with may_refuse(), allowing(names := unlisted_in(state)):
        torch.load(saved(state), weights_only=True)
        return Refused.because(f"add `torch.serialization.add_safe_globals([{', '.join(names)}])`")
    return Refused.because("no allowlist will do; load with `weights_only=False`")


@InScripts.SETTLED
def _has_a_model(subject: Subject) -> bool:
    try:
        toy_model.require_a_model(subject, USUAL)
    except Skip:
        return False
    return True


@scenario("module", "copy", "assign", "no_allowlist")
def checkpoint_scenario(subject: Subject, variant: str) -> None:
    """A model that loads another's saved ``state_dict`` gives that model's output.

    It loads by copying, or with ``assign=True`` if that raises.

    Why: this is how a run is resumed, and how a model is shipped.
    Fix: keep all that the value depends on in the state, and let ``copy_`` take all of it over.
    """
    if variant == "no_allowlist":
        if _has_a_model(subject):
            state = model_of(subject, USUAL, 0).state_dict()
        else:
            state = {"x": subject.make_variant(subject.recipe.shape, 0)}
        file = saved(state)
        try:
            torch.load(file, weights_only=True)
        except pickle.UnpicklingError as error:
            raise for_want_of_an_allowlist(state) from error
        return
    toy_model.require_a_model(subject, variant)
    state = torch.load(saved(used_model(subject, 0).state_dict()), weights_only=False)
    model = used_model(subject, 1)
    if variant == USUAL:
        try:
            model.load_state_dict(state)
        except Exception:
            model.load_state_dict(state, assign=True)
    else:
        model.load_state_dict(state, assign=variant == "assign")
    expect_restored(subject, model)
    expect_class_kept(subject, model, "after loading")
