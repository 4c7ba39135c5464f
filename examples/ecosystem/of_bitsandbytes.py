"""bitsandbytes' 4-bit weights, in their own linear layer."""

import torch
from bitsandbytes.functional import dequantize_4bit
from bitsandbytes.nn import Linear4bit

from subclass_lab import SubclassInfo


def to_4_bits(model):
    for name, layer in list(model.named_modules()):
        if type(layer) is torch.nn.Linear:
            has_bias = layer.bias is not None
            new = Linear4bit(layer.in_features, layer.out_features, has_bias, quant_type="nf4")
            new.load_state_dict(layer.state_dict())
            model.set_submodule(name, new.to(layer.weight.device))


def for_transformers():
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


PARAMS_4BIT = SubclassInfo(
    "Params4bit",
    convert=to_4_bits,
    to_dense=lambda weight: dequantize_4bit(weight.data, weight.quant_state),
    quantization_config=for_transformers,
)
