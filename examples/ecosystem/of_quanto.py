"""optimum-quanto's int8 weights and activations."""

import torch
from optimum.quanto import AbsmaxOptimizer, qint8, quantize_activation, quantize_weight
from torch.nn import functional as F

from subclass_lab import SubclassInfo


def by_row(dense):
    return quantize_weight(dense, qint8, axis=0, scale=AbsmaxOptimizer()(dense, qint8, axis=0))


WEIGHT = SubclassInfo(
    "WeightQBytesTensor",
    from_dense=by_row,
    use=lambda weight: F.linear(torch.ones(2, weight.shape[-1], dtype=weight.dtype), weight),
)
ACTIVATION = SubclassInfo(
    "ActivationQBytesTensor",
    from_dense=lambda dense: quantize_activation(dense, qint8, scale=dense.abs().amax() / 127),
)
