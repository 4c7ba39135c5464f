"""torchao's quantized weights."""

import torch
from torch.nn import functional as F
from torchao.float8 import LinearMMConfig
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
from torchao.float8.inference import Float8MMConfig
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight
from torchao.quantization import Float8Tensor, Int8Tensor, MappingType, PerGroup, PerRow, PerTensor
from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs as Float8Inputs
from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs as Int8Inputs
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import NF4Tensor

from subclass_lab import SubclassInfo


def linear(weight):
    return F.linear(torch.ones(2, weight.shape[-1], dtype=weight.dtype), weight)


INT8 = SubclassInfo(
    "Int8Tensor", from_dense=lambda dense: Int8Tensor.from_hp(dense, PerRow()), use=linear
)
FLOAT8 = SubclassInfo("Float8Tensor", from_dense=Float8Tensor.from_hp, use=linear)

# The same two in all that a CPU can run. A scale that is given must fit the granularity, so the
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
MX = SubclassInfo(
    "MXTensor", from_dense=lambda dense: MXTensor.to_mx(dense, torch.float8_e4m3fn, block_size=32)
)
NF4 = SubclassInfo(
    "NF4Tensor",
    from_dense=lambda dense: NF4Tensor.from_tensor(dense, block_size=32, scaler_block_size=8),
    to_dense=NF4Tensor.get_original_weight,
    use=linear,
)

INT8_TRAINING = SubclassInfo(
    "Int8QuantizedTrainingLinearWeight",
    from_dense=Int8QuantizedTrainingLinearWeight.from_float,
    autograd="leaf",
)
FLOAT8_TRAINING = SubclassInfo(
    "WeightWithDynamicFloat8CastTensor",
    from_dense=lambda dense: WeightWithDynamicFloat8CastTensor(
        dense, LinearMMConfig(), torch.float8_e4m3fn
    ),
    to_dense=lambda x: x._tensor,
    closed_under_ops=False,
)
