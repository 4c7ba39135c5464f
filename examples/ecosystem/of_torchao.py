"""torchao's weights, each by the recipe that its users follow."""

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchao import quantization
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.float8.inference import Float8MMConfig
from torchao.prototype._nf4tensor_api import nf4_weight_only
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.prototype.safetensors import safetensors_support
from torchao.quantization import Float8Tensor, Int8Tensor, MappingType, PerGroup, PerRow, PerTensor
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs as Float8Inputs
from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs as Int8Inputs

from subclass_lab import SubclassInfo


def save(model, path):
    tensors, metadata = safetensors_support.flatten_tensor_state_dict(model.state_dict())
    save_file(tensors, path, metadata)


def load(model, path):
    with safe_open(path, "pt") as file:
        state, _ = safetensors_support.unflatten_tensor_state_dict(load_file(path), file.metadata())
    model.load_state_dict(state, assign=True)


def for_inference(name, config):
    def for_transformers():
        from transformers import TorchAoConfig

        return TorchAoConfig(config())

    return SubclassInfo(
        name,
        convert=lambda model: quantization.quantize_(model, config()),
        quantization_config=for_transformers,
        save=save,
        load=load,
    )


INT8 = for_inference("Int8Tensor", quantization.Int8WeightOnlyConfig)
FLOAT8 = for_inference("Float8Tensor", quantization.Float8WeightOnlyConfig)
NF4 = SubclassInfo(
    "NF4Tensor",
    convert=lambda model: quantization.quantize_(model, nf4_weight_only()),
    to_dense=lambda weight: weight.get_original_weight(),
)
INT8_TRAINING = SubclassInfo(
    "Int8QuantizedTrainingLinearWeight",
    convert=lambda model: quantization.quantize_(model, int8_weight_only_quantized_training()),
)
FLOAT8_TRAINING = SubclassInfo(
    "WeightWithDynamicFloat8CastTensor",
    convert=lambda model: convert_to_float8_training(
        model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    ),
    to_dense=lambda weight: weight._tensor,
    closed_under_ops=False,
)
MX = SubclassInfo(
    "MXTensor", from_dense=lambda dense: MXTensor.to_mx(dense, torch.float8_e4m3fn, block_size=32)
)

# Int8 and float8 in all that a CPU can run. A scale that is given must fit the granularity, so the
# factory refuses some of these combinations.
ONE, STEP = torch.ones(1, 1), torch.full((1, 1), 0.125)
INT8_OPTIONS = SubclassInfo("Int8Tensor, configured", from_dense=Int8Tensor.from_hp, options={
    "granularity": [PerRow(), PerTensor(), PerGroup(32)],
    "mapping_type": [MappingType.SYMMETRIC, MappingType.ASYMMETRIC],
    "act_quant_kwargs": [None, Int8Inputs(PerRow()), Int8Inputs(PerRow(), MappingType.ASYMMETRIC)],
    "reduce_range": [False, True],
    "scale": [None, STEP],
    "act_pre_scale": [None, ONE[0]],
    "act_quant_zero_point": [None, 0 * ONE.char()],
    "act_quant_scale": [None, STEP],
})  # fmt: skip
FLOAT8_OPTIONS = SubclassInfo("Float8Tensor, configured", from_dense=Float8Tensor.from_hp, options={
    "granularity": [PerRow(), PerTensor()],
    "mm_config": [Float8MMConfig()],
    "act_quant_kwargs": [None, Float8Inputs()],
})  # fmt: skip
