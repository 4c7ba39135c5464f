"""Optimizers, mixed precision, clipping, averaging and resuming."""

import copy
import io
import math
from typing import Any

import torch
from torch import nn
from torch.optim import swa_utils

from subclass_lab._script_forms import InScripts
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Inconclusive, Skip, expect, refusable
from subclass_lab.checks.training.model import (
    STEPS,
    expect_as_plain,
    layer_of,
    loss_of,
    model_of,
    require_a_model,
    share_of_the_way,
    trainable,
    weights_of,
)
from subclass_lab.oracle.memory import expect_flat
from subclass_lab.oracle.twins import twin_of
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.forms import for_a_thousand_values
from subclass_lab.subject.inference import LOSSY_LIMIT, relative_error
from subclass_lab.subject.instances import Subject
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check

_RATE = 0.1  # a few steps then move a weight much further than a lossy format rounds it
_OPTIMIZERS: dict[str, Any] = {
    "sgd": lambda ps: torch.optim.SGD(ps, _RATE, 0.5),
    "adamw": lambda ps: torch.optim.AdamW(ps, 3 * _RATE, eps=1.0),
}
OPTIMIZER = Param("optimizer", _OPTIMIZERS)


def _step(subject: Subject, model: Any, optimizer: Any) -> None:
    optimizer.zero_grad()
    loss_of(subject, model).backward()
    optimizer.step()


@check(params=(OPTIMIZER,), level="optional")
def loss_falls(subject: Subject, optimizer: Any) -> None:
    """Over several steps, the weights and so the loss go where plain ones do.

    Why: a cache that one step leaves behind spoils the next, and no single operator shows it.
    Fix: let each forward pass see the latest write, and each write land.
    """

    def loop(model: Any) -> dict[str, Any]:
        stepping = optimizer(trainable(model))
        for _ in range(STEPS):
            _step(subject, model, stepping)
        return weights_of(model)

    expect_as_plain(subject, loop)


_SMALL_RATE, _USUAL_SIZE = 5e-5, 0.02
_FEWEST_STEPS, _MOST_STEPS = 10, 400
_AT_A_SMALL_RATE: dict[str, Any] = {
    "sgd": lambda x: torch.optim.SGD([x], _SMALL_RATE),
    "adamw": lambda x: torch.optim.AdamW([x], _SMALL_RATE),
}


def _of_a_usual_size(subject: Subject, shape: tuple[int, ...], variant: int) -> Any:
    """With values as small as a layer's are, if the class takes and holds them."""
    if not subject.info.from_dense or subject.shape != subject.recipe.shape:
        return subject.make_variant(shape, variant)
    dense = subject.plain(shape, variant) * _USUAL_SIZE
    x = subject.wrap(dense.clone())
    is_held = relative_error(subject.read(x), dense) < LOSSY_LIMIT
    return x if is_held else subject.make_variant(shape, variant)


@InScripts.LEFT_OUT
def _small_steps(subject: Subject, before: torch.Tensor) -> int:
    """Enough to cross a step of the format: a kept remainder shows only then."""
    one_code = 2 * subject.rounding_error(subject.dtype) * float(before.abs().max())
    return min(max(math.ceil(one_code / _SMALL_RATE), _FEWEST_STEPS), _MOST_STEPS)


@check(params=(Param("optimizer", _AT_A_SMALL_RATE),), level="optional")
def learns_at_a_small_rate(subject: Subject, optimizer: Any) -> None:
    """At a learning rate of 5e-5, the weight moves at least half as far as a plain one.

    Why: each such step is less than half a step of the format, so rounding to nearest undoes it.
    Fix: round stochastically, or keep the remainder for the next write. If it is not meant to be
    trained, refuse gradients, or declare ``autograd="frozen"``.
    """
    subject.require_leaf()
    require_a_model(subject)
    shape, count = for_a_thousand_values(subject)
    moved, due = [], []
    for variant in range(count):
        x = subject.parameter(_of_a_usual_size(subject, shape, variant), True)
        before, plain = subject.read(x), nn.Parameter(twin_of(subject, x))
        steps = _small_steps(subject, before)
        for weight in (plain, x):
            weight.grad = subject.plain(tuple(x.shape), count + variant).sign()
            stepping = optimizer(weight)
            for _ in range(steps):
                stepping.step()
        moved.append(subject.read(x) - before)
        due.append(plain.detach() - before)
    if not torch.stack(due).any():
        raise Skip("a plain tensor of its dtype does not move either")
    share, doubt = share_of_the_way(moved, due)
    if share < 0.5 and share + 5 * doubt > 1:
        raise Inconclusive("its rounding is too noisy to tell whether it learns")
    message = f"in {steps} steps it moved {share:.0%} as far as a plain weight"
    expect(share >= 0.5, message, Fault.SMALL_STEPS_LOST if subject.is_lossy else None)


@check(level="optional")
def mixed_precision(subject: Subject) -> None:
    """Autocast with a gradient scaler trains as on plain tensors, and skips an overflow.

    Why: the scaler unscales gradients in place, and reads a flag that the same operator sets.
    Fix: write back every argument that an operator changes, in lists too.
    """
    if subject.dtype is not torch.float32:
        raise Skip("autocast acts on float32")
    device = subject.device.type

    def loop(model: Any) -> dict[str, Any]:
        optimizer = torch.optim.SGD(trainable(model), _RATE)
        scaler = torch.amp.GradScaler(device, init_scale=64.0)
        for overflow in (1.0, math.inf, 1.0):
            optimizer.zero_grad()
            with torch.autocast(device, torch.float16):
                loss = loss_of(subject, model)
            scaler.scale(loss.float() * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights_of(model) | {"the scale": torch.tensor(scaler.get_scale())}

    expect_as_plain(subject, loop)


_CLIPPING: dict[str, Any] = {
    "norm": lambda ps: nn.utils.clip_grad_norm_(ps, 1.0),
    "norm_foreach": lambda ps: nn.utils.clip_grad_norm_(ps, 1.0, foreach=True),
    "value": lambda ps: nn.utils.clip_grad_value_(ps, 0.1),
}


@check(params=(Param("by", _CLIPPING),), level="optional")
def clipping(subject: Subject, by: Any) -> None:
    """Clipped gradients take the steps that plain ones do.

    Why: a norm of the stored numbers, or a scaling that is lost, lets one bad batch ruin a run.
    Fix: compute norms on the value, and let ``mul_`` and ``clamp_`` land in a gradient.
    """

    def loop(model: Any) -> dict[str, Any]:
        optimizer = torch.optim.SGD(trainable(model), 10 * _RATE)
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(subject, model).backward()
            by(trainable(model))
            optimizer.step()
        return weights_of(model)

    expect_as_plain(subject, loop)


@check(level="optional")
def accumulation(subject: Subject) -> None:
    """Gradients that add up over several batches, and are then zeroed in place, train alike.

    Why: the last batch alone, or the sum of all so far, trains another model with no error.
    Fix: let ``add_`` and ``zero_`` land in a gradient, and give it memory of its own.
    """

    def loop(model: Any) -> dict[str, Any]:
        optimizer = torch.optim.SGD(trainable(model), _RATE)
        for _ in range(2):
            for scale in (1.0, -0.5, 0.75):
                loss_of(subject, model, scale).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return weights_of(model)

    expect_as_plain(subject, loop)


@check(params=(Param.of("by", "hand", "averaged_model"),), level="optional")
def moving_average(subject: Subject, by: str) -> None:
    """A moving average of the weights follows them as a plain one does, and leaves them alone.

    Why: the averaged copy is the model that gets shipped.
    Fix: give a deep copy memory of its own, and let ``lerp_``, ``mul_`` and ``add_`` land in it.
    """
    subject.require_leaf()
    with refusable():  # the copy area reports this
        copy.deepcopy(model_of(subject, subject.make()))

    def loop(model: Any) -> dict[str, Any]:
        optimizer = torch.optim.SGD(trainable(model), 2 * _RATE)
        averaged: Any = swa_utils.AveragedModel(
            model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5)
        )
        for _ in range(STEPS):
            _step(subject, model, optimizer)
            if by == "hand":
                averaged.module.x.data.mul_(0.5).add_(model.x.data, alpha=0.5)
            else:
                averaged.update_parameters(model)
        return weights_of(model) | {"the average": averaged.module.x}

    expect_as_plain(subject, loop)


@check(params=(OPTIMIZER,), level="optional")
def resumes(subject: Subject, optimizer: Any) -> None:
    """A run that is saved with its optimizer and resumed takes the steps that it would have taken.

    Why: state that a checkpoint leaves out, or encodes again, bends the run at every restart.
    Fix: keep all that a step depends on in the state, and let ``copy_`` take it over exactly.
    """
    require_a_model(subject)
    models = model_of(subject, subject.make()), model_of(subject, subject.make_other())
    first, second = (optimizer(trainable(model)) for model in models)
    _step(subject, models[0], first)
    stream = io.BytesIO()
    with refusable():  # the serialization and module areas report this
        torch.save((models[0].state_dict(), first.state_dict()), stream)
        weights, state = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
        models[1].load_state_dict(weights)
    second.load_state_dict(state)
    for model, stepping in zip(models, (first, second), strict=True):
        seed_torch(1)  # a class may round at random
        _step(subject, model, stepping)
        _step(subject, model, stepping)
    for name, weight in weights_of(models[1]).items():
        due = subject.read(weights_of(models[0])[name])
        expect_close(subject.read(weight), due, f"{name}, against a run that went on")


@check(params=(Param.of("by", "to_empty", "assign"),), level="optional")
def meta_init(subject: Subject, by: str) -> None:
    """A model that is built on ``meta`` and then given its weights trains as any other.

    Why: that is how a large model is built without first filling the CPU's memory.
    Fix: read no values in the constructor, and honour ``device`` in ``empty_like``.
    """
    require_a_model(subject)
    hollow = subject.wrap(subject.recipe.dense().to("meta"))

    def loop(source: Any) -> dict[str, Any]:
        is_plain = type(source.x) is nn.Parameter and subject.cls is not nn.Parameter
        model = model_of(subject, source.x.detach().to("meta") if is_plain else hollow)
        if by == "to_empty":
            model.to_empty(device=subject.device)
        model.load_state_dict(source.state_dict(), assign=by == "assign")
        _step(subject, model, torch.optim.SGD(trainable(model), _RATE))
        return weights_of(model)

    expect_as_plain(subject, loop)


@InScripts.COPIED
def _next_step(run: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    optimizer, forward, model = run
    optimizer.zero_grad()
    forward(model.x, model.w).sum().backward()
    optimizer.step()
    return run


@check(level="optional")
def memory_stays_flat(subject: Subject) -> None:
    """Later steps of training leave no more tensors alive than earlier ones.

    Why: one tensor for each step is invisible in a test, and ends a long run.
    Fix: keep no table of results, activations or graphs that only grows.
    """
    require_a_model(subject)
    model = model_of(subject, subject.make())
    optimizer = torch.optim.SGD(trainable(model), _RATE / 10, 0.5)
    forward = layer_of(subject).forward

    expect_flat(_next_step, (optimizer, forward, model), "training")


@check(params=(Param.of("step", "add", "clone", "in_place"),), level="optional")
def loops_hold_one_step(subject: Subject, step: str) -> None:
    """A loop of ``x = x + 1`` holds no more memory than one step.

    Why: a result that remembers its operand keeps every earlier one alive, until memory runs out.
    Fix: keep no reference from a result to an operand, and no table that only grows.
    """
    if step == "add":
        expect_flat(lambda x: x + 1, subject.make(), "x = x + 1")
    elif step == "clone":
        expect_flat(lambda x: x.clone().detach(), subject.make(), "x = x.clone().detach()")
    else:
        expect_flat(lambda x: x.mul_(-1), subject.make(), "x.mul_(-1)")
