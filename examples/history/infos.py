"""The classes named in bugs.toml, each described without regard to its bugs.

Only one library is on the path in a run, so each is imported when it is first needed.
"""

from pkgutil import resolve_name

import torch
import torch.nn.functional as F

from subclass_lab import SubclassInfo

META = SubclassInfo(
    "meta_tensor",
    from_dense=lambda dense: resolve_name("monai.data:MetaTensor")(
        dense, affine=torch.tensor([2.0, 3.0, 4.0, 1.0]).diag(), meta={"patient": "a"}
    ),
    to_dense=lambda image: image.as_tensor(),
    shapes=[(2, 4, 4, 4), (2, 4, 4)],
    use=lambda image: image.pixdim,
)

LIE = SubclassInfo(
    "lie_tensor",
    from_dense=lambda dense: resolve_name("pypose:SO3")(F.normalize(dense, dim=-1)),
    to_dense=lambda rotation: rotation.tensor(),
    shapes=[(3, 4), (2, 3, 4), (4,)],
    dtypes=[torch.float32, torch.float64],
    use=lambda rotation: rotation.Act(torch.ones(3, dtype=rotation.dtype)),
)

EDGES = SubclassInfo(
    "edge_index",
    from_dense=lambda dense, **kw: resolve_name("torch_geometric:EdgeIndex")(dense.abs(), **kw),
    to_dense=lambda edges: edges.as_tensor(),
    shapes=[(2, 6)],
    dtypes=[torch.int64, torch.int32],
    options={"sparse_size": [(None, None), (16, 16)]},
    use=lambda edges: edges.sort_by("row", stable=True).values.as_tensor(),
)

INT8_PARAMS = SubclassInfo(
    "int8_params",
    from_dense=lambda dense: resolve_name("bitsandbytes.nn:Int8Params")(
        dense, requires_grad=False
    ).to("cpu"),
    shapes=[(32, 64)],
    dtypes=[torch.float16, torch.float32],
    use=lambda w: resolve_name("bitsandbytes.functional:int8_vectorwise_dequant")(w.data, w.SCB),
)


def _quanto(dense, qtype="qint8", axis=0):
    quanto = resolve_name("optimum.quanto")
    qtype = getattr(quanto, qtype)
    return quanto.quantize_weight(dense, qtype, axis, quanto.AbsmaxOptimizer()(dense, qtype, axis))


QBYTES = SubclassInfo(
    "weight_qbytes",
    from_dense=_quanto,
    to_dense=lambda w: w.dequantize(),
    shapes=[(32, 64)],
    dtypes=[torch.float32, torch.bfloat16],
    options={"qtype": ["qint8", "qfloat8_e4m3fn"]},
    use=lambda w: F.linear(torch.ones(2, 64, dtype=w.dtype), w),
)


def _activation_quantized(dense):
    ao = resolve_name("torchao.quantization")
    layer = torch.nn.Linear(*reversed(dense.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(dense, requires_grad=False)
    ao.quantize_(layer, ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False))
    return layer.weight.detach()


ACTIVATION_QUANTIZED = SubclassInfo(
    "linear_activation_quantized",
    from_dense=_activation_quantized,
    to_dense=lambda w: w.original_weight_tensor.dequantize(),
    shapes=[(32, 64)],
    dtypes=[torch.float32, torch.bfloat16],
    use=lambda w: F.linear(torch.ones(2, 64, dtype=w.dtype), w),
)

OPTIM_8BIT = SubclassInfo(
    "optim_state_8bit",
    from_dense=lambda dense, **kw: (
        resolve_name("torchao.optim.subclass_8bit:OptimState8bit").zeros(dense.shape, **kw)
    ).copy_(dense),
    to_dense=lambda state: state.dequantize(),
    shapes=[(16, 64), (512,)],
    dtypes=[torch.float32],
    options={"block_size": [256, 64]},
)


def _nf4(dense, block_size=64, scaler_block_size=8):
    return resolve_name("torchao.dtypes:to_nf4")(dense, block_size, scaler_block_size)


NF4 = SubclassInfo(
    "nf4",
    from_dense=_nf4,
    to_dense=lambda w: w.get_original_weight(),
    shapes=[(32, 64)],
    dtypes=[torch.bfloat16, torch.float32],
    options={"block_size": [64, 32], "scaler_block_size": [8, 2]},
    use=lambda w: F.linear(torch.ones(2, 64, dtype=w.dtype), w),
)
