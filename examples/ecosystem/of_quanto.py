"""optimum-quanto's int8 weights, in their own layer, and its activations."""

from optimum.quanto import freeze, qint8, quantize, quantize_activation

from subclass_lab import SubclassInfo


def to_int8(model):
    quantize(model, weights=qint8)
    freeze(model)


WEIGHT = SubclassInfo("WeightQBytesTensor", convert=to_int8)
ACTIVATION = SubclassInfo(
    "ActivationQBytesTensor",
    from_dense=lambda dense: quantize_activation(dense, qint8, scale=dense.abs().amax() / 127),
    role="data",
)
