"""The small model that scenarios run, with the class as its weights or as its batches.

Scripts copy these functions whole, so they keep to plain torch code. ``use`` is the label of a
scenario's variant, of which only ``AS_DATA`` matters here.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from subclass_lab._script_forms import InScripts
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import Skip, may_refuse
from subclass_lab.cell.thrown import summarize
from subclass_lab.subject.instances import Shape, Subject
from subclass_lab.subject.roles import has_own_modules, roles_of
from subclass_lab.subject.traits import (
    require_a_linear_weight,
    require_dense_twin,
    require_values,
    trait,
)
from subclass_lab.subject.workloads import compute_on_its_value
from subclass_lab.vocabulary.roles import DATA, TRAINED, WEIGHTS

AS_DATA, USUAL = "as_data", "usual"
BATCH = 32  # rows; integer and float8 kernels take no fewer
_SHAPE, WIDE = (32, 64), (256, 256)


class Gain(nn.Module):
    def __init__(self, gain: Tensor) -> None:
        super().__init__()
        self.gain = nn.Parameter(gain)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain


class TwoLayers(nn.Module):
    """A plain parameter stands in front of them, so that a gradient must pass them."""

    def __init__(self, first: Any, second: Any, gain: Tensor, size: float) -> None:
        super().__init__()
        self.first, self.second, self.front = first, second, Gain(gain)
        self.scale = len(gain) ** -0.5 / size  # of the weights, so that outputs are near one

    def forward(self, x: Tensor) -> Tensor:
        x = self.front(x)
        return self.first(x) * self.scale + F.silu(self.second(x) * self.scale)


@InScripts.SETTLED
def require_a_use(subject: Subject, use: str) -> None:
    """That the class has the role, and can be put in that place."""
    if subject.info.ranks:
        raise Skip("it has ranks of its own, which a plain model's tensors would not share")
    roles = roles_of(subject)
    if set(roles).isdisjoint([DATA] if use == AS_DATA else WEIGHTS):
        raise Skip(f"its role is {' and '.join(roles)}")
    if use == AS_DATA:
        require_dense_twin(subject)
        if not (subject.shape and subject.dtype.is_floating_point):
            raise Skip("it holds no rows of floats, which a linear layer could take")
    else:
        require_values(subject)
        is_its_weight = sorted(subject.shape) == sorted(subject.recipe.shape)
        if subject.info.convert and not (is_its_weight and subject.dtype.is_floating_point):
            raise Skip("the lab cannot read the weight of a converted layer; give a `to_dense`")
        if not has_own_modules(subject):
            require_a_linear_weight(subject)
    subject.make_other()


@InScripts.SETTLED
def require_a_model(subject: Subject, use: str) -> None:
    """A class that no stock linear layer can run may be meant for another kind of layer."""
    require_a_use(subject, use)
    why_not = _why_no_batch(subject) if use == AS_DATA else _why_no_weight(subject)
    if why_not and not (has_own_modules(subject) and use != AS_DATA):
        raise Skip(f"a model of stock linear layers cannot run it ({why_not[:80]})")


def _why_it_cannot_run(subject: Subject, use: str) -> str | None:
    try:
        output_of(subject, model_of(subject, use, 0), batch_of(subject, use, 0))
    except Exception as error:
        return summarize(error)
    return None


_why_no_batch = trait(lambda subject: _why_it_cannot_run(subject, AS_DATA))
_why_no_weight = trait(lambda subject: _why_it_cannot_run(subject, USUAL))


def can_be_made(subject: Subject, shape: Shape) -> bool:
    with may_refuse():
        return tuple(subject.read(subject.make_shaped(shape)).shape) == shape
    return False


@trait
def _larger_shape(subject: Subject) -> Shape | None:
    """Rounding errors cancel out only over many values, and a shard must hold whole blocks."""
    shapes = (WIDE, _SHAPE) if subject.is_lossy else (_SHAPE,)
    larger = (shape for shape in shapes if math.prod(shape) > math.prod(subject.shape))
    return next((shape for shape in larger if can_be_made(subject, shape)), None)


@InScripts.SETTLED
def factory_shape(subject: Subject) -> Shape:
    return _larger_shape(subject) or subject.recipe.shape


@InScripts.SETTLED
def weight_shape(subject: Subject, use: str) -> Shape:
    """That of its value, which a packed instance does not report."""
    if use == AS_DATA:
        return _SHAPE[0], subject.shape[-1]
    if subject.info.convert:  # which may keep it transposed
        return factory_shape(subject)
    return _larger_shape(subject) or subject.shape


@InScripts.SETTLED
def weights_train(subject: Subject, use: str) -> bool:
    return use == AS_DATA or TRAINED in roles_of(subject)


@trait
def _size_of_its_values(subject: Subject) -> float:
    value = subject.read(subject.make_variant(factory_shape(subject), 0))
    return float(f"{float(value.cpu().double().square().mean().sqrt()):.2g}") or 1.0


@InScripts.SETTLED
def weight_size(subject: Subject, use: str) -> float:
    """A live weight is fifty times smaller than the lab's values."""
    return 1.0 if use == AS_DATA or subject.info.convert else _size_of_its_values(subject)


@trait
def _converts_layers_with_a_bias(subject: Subject) -> bool:
    with may_refuse():
        shape = weight_shape(subject, USUAL)
        model = _converted(subject, nn.Sequential(linear(*map(subject.plain, (shape, shape[:1])))))
        return isinstance(weight_of(subject, model), subject.cls)
    return True


@InScripts.SETTLED
def has_biases(subject: Subject, use: str) -> bool:
    return use == AS_DATA or not subject.info.convert or _converts_layers_with_a_bias(subject)


def linear(weight: Tensor, bias: Tensor | None) -> Any:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, "meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias, False)
    return layer


def as_parameter(x: Any) -> Any:
    return x if issubclass(type(x), nn.Parameter) else nn.Parameter(x, False)


def _layer_of(subject: Subject, use: str, variant: int) -> Any:
    """The bias is as large as the product, so that its loss shows."""
    rows, columns = weight_shape(subject, use)
    bias = subject.plain((rows,), 40 + variant) * columns**0.5 * weight_size(subject, use)
    weight = subject.plain((rows, columns), 50 + variant)
    layer = linear(weight, bias if has_biases(subject, use) else None)
    if use == AS_DATA or subject.info.convert:
        return layer
    if subject.new_layer:
        layer = subject.new_layer()
        if layer.bias is not None:
            layer.bias = nn.Parameter(bias, False)
    elif subject.misreports:
        compute_on_its_value(subject, layer)
    layer.weight = as_parameter(subject.make_variant(factory_shape(subject), variant))
    return layer


def _converted(subject: Subject, model: Any) -> Any:
    converted = subject.info.convert(model, **subject.recipe.keywords)  # type: ignore[misc]
    return converted if isinstance(converted, nn.Module) else model


def unconverted_model(subject: Subject, use: str, seed: int) -> Any:
    """Either its weights train, or its gain does."""
    gain = 1 + subject.plain(weight_shape(subject, use)[1:], 60 + seed) / 8
    # A live model may have only two weights, which the next seed then has in the other order.
    first, second = _layer_of(subject, use, seed), _layer_of(subject, use, seed + 1)
    model = TwoLayers(first, second, gain, weight_size(subject, use))
    if weights_train(subject, use):
        model.front.requires_grad_(False)
    return model


def model_of(subject: Subject, use: str, seed: int) -> Any:
    model = unconverted_model(subject, use, seed)
    if use == AS_DATA:
        return model
    seed_torch(seed)  # converting may round at random
    return ready_to_run(subject, use, model)


def ready_to_run(subject: Subject, use: str, model: Any) -> Any:
    if subject.info.convert:
        model = _converted(subject, model)
    for layer in layers_in(model).values():
        layer.requires_grad_(False)
        weight_of(subject, layer).requires_grad_(weights_train(subject, use))
    return model


def layers_in(model: Any) -> dict[str, Any]:
    """Wherever a library or a wrapper has put them."""
    named = model.named_modules()
    return {name: layer for name, layer in named if name.endswith(("first", "second"))}


def weight_of(subject: Subject, layer: Any) -> Any:
    """The instance, under whichever name a library keeps it. If it is gone, the first tensor."""
    held = [*layer.parameters(), *layer.buffers(), *vars(layer).values()]
    return next((x for x in held if isinstance(x, subject.cls)), held[0])


def decoded_model(subject: Subject, use: str, seed: int) -> Any:
    """That model with stock layers, and the plain values of its weights."""
    model, layers = model_of(subject, use, seed), []
    for layer in layers_in(model).values():
        bias = None if getattr(layer, "bias", None) is None else subject.read(layer.bias)
        layers.append(linear(subject.read(weight_of(subject, layer)), bias))
        layers[-1].weight.requires_grad_(weights_train(subject, use))
    [gain] = [x for name, x in model.named_parameters() if name.endswith("front.gain")]
    twin = TwoLayers(layers[0], layers[1], subject.read(gain), weight_size(subject, use))
    twin.front.requires_grad_(gain.requires_grad)
    return twin


def batch_of(subject: Subject, use: str, seed: int) -> Any:
    if use == AS_DATA:
        return subject.make_variant(subject.recipe.shape, seed)
    return subject.plain((BATCH, weight_shape(subject, use)[1]), 70 + seed)


def output_of(subject: Subject, model: Any, batch: Any) -> Tensor:
    with torch.no_grad():
        return subject.read(model(batch))


def loss_of(subject: Subject, output: Any, seed: int) -> Any:
    """Linear in the output, so that a rounding error is not amplified from step to step."""
    return (output * subject.plain(tuple(output.shape), 80 + seed)).sum()


def trainable(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@InScripts.SETTLED
def sgd_rate(subject: Subject) -> float:
    """At which a step moves what trains by about a quarter of its size."""
    rows, columns = weight_shape(subject, USUAL)
    of_weights = weight_size(subject, USUAL) ** 2
    rate = (
        0.035 * math.sqrt(columns) * (of_weights if weights_train(subject, USUAL) else rows**-0.5)
    )
    return float(f"{rate:.2g}")
