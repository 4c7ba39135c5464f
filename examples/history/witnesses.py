"""One function for each bug in bugs.toml. It raises on the old release and returns on the fixed.

Run one with `python witnesses.py ID`, with that release on the path.
"""

import copy
import sys

import torch
import torch.nn.functional as F


def monai_affine_dtype():
    from monai.data import MetaTensor

    image = MetaTensor(torch.zeros(1, 2, 2))
    image.affine = [[1.0, 0.0, 1000.00001], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    offset = image.affine[0, 2].item()
    assert offset == 1000.00001, f"the offset became {offset}, in {image.affine.dtype}"


def monai_pending_affine():
    from monai.data import MetaTensor

    image = MetaTensor(torch.zeros(1, 2, 2, 2))
    for zoom in (2.0, 3.0):
        image.push_pending_operation({"lazy_affine": torch.tensor([zoom, 1, 1, 1]).diag()})
    total = image.peek_pending_affine()[0, 0].item()
    assert total == 6, f"zooms of 2 and 3 gave {total}"


def monai_batch_tensor_index():
    from monai.data import MetaTensor, list_data_collate

    batch = list_data_collate([MetaTensor(torch.full((1, 2, 2), float(i))) for i in range(3)])
    assert batch[torch.tensor([2, 0])][:, 0, 0, 0].tolist() == [2, 0]


def monai_index_empty_batch():
    from monai.data import MetaTensor, list_data_collate

    empty = list_data_collate([MetaTensor(torch.zeros(1, 2, 2)) for _ in range(3)])[:0]
    assert empty[:1].shape == (0, 1, 2, 2)


def pypose_cumops_order():
    import pypose as pp

    torch.manual_seed(0)
    x = pp.randn_SO3(2)
    last = x.cumops(0, lambda a, b: a @ b)[1]
    assert torch.allclose(last.tensor(), (x[0] @ x[1]).tensor()), "the operands were swapped"


def pypose_new_empty_keywords():
    import pypose as pp

    assert pp.identity_SO3(2).new_empty((3, 4), dtype=torch.float64).dtype == torch.float64


def pypose_new_empty_dtype():
    import pypose as pp

    x = pp.identity_SO3(2, dtype=torch.float64)
    assert x.new_empty((3, 4)).dtype == torch.float64, "new_empty forgot the dtype"
    assert copy.deepcopy(x).dtype == torch.float64


def pyg_tolist():
    from torch_geometric import EdgeIndex

    edges = EdgeIndex([[0, 1], [1, 2]])
    assert edges.tolist() == edges.numpy().tolist() == [[0, 1], [1, 2]]


def _int8_params():
    from bitsandbytes.nn import Int8Params

    torch.manual_seed(0)
    return Int8Params(torch.randn(4, 64), requires_grad=False).to("cpu")


def bnb_int8_moved_twice():
    weight = _int8_params()
    scales = weight.SCB.clone()
    moved = weight.to("cpu")
    assert torch.equal(moved.SCB, scales), f"the scales became {moved.SCB}"


def bnb_int8_scales_stay():
    moved = _int8_params().to("meta")
    devices = moved.CB.device.type, moved.SCB.device.type
    assert devices == ("meta", "meta"), f"CB and SCB are on {devices}"


def quanto_linear_strided():
    from optimum.quanto import qint8, quantize_weight

    torch.manual_seed(0)
    dense = torch.randn(8, 16)
    weight = quantize_weight(dense, qint8, 0, dense.abs().amax(1, keepdim=True) / 127)
    x = torch.randn(2, 3, 16).transpose(0, 1)
    expected = F.linear(x.contiguous(), weight)
    torch.testing.assert_close(F.linear(x, weight), expected)


def _activation_quantized():
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 64, bias=False)
    quantize_(layer, Int8DynamicActivationInt8WeightConfig())
    assert type(layer.weight).__name__ == "LinearActivationQuantizedTensor"
    return layer.weight


def ao_activation_empty_batch():
    assert F.linear(torch.ones(0, 64), _activation_quantized()).shape == (0, 64)


def ao_optim_default_dtype():
    from torchao.optim.subclass_8bit import OptimState8bit

    values = torch.linspace(-1, 1, 256)
    expected = OptimState8bit.zeros((256,)).copy_(values).dequantize()
    torch.set_default_dtype(torch.bfloat16)
    try:
        state = OptimState8bit.zeros((256,))
    finally:
        torch.set_default_dtype(torch.float32)
    assert state.qmap.dtype == torch.float32, f"the code table is {state.qmap.dtype}"
    torch.testing.assert_close(state.copy_(values).dequantize().float(), expected)


def ao_nf4_view_as():
    from torchao.dtypes import to_nf4

    weight = torch.nn.Parameter(to_nf4(torch.randn(16, 32), 32, 2))
    assert weight.view_as(weight).shape == weight.shape


def ao_activation_keywords():
    weight, x, bias = _activation_quantized(), torch.ones(2, 64), torch.ones(64)
    expected = F.linear(x, weight, bias)
    assert torch.allclose(F.linear(x, weight, bias=bias), expected), "the bias was dropped"


if __name__ == "__main__":
    globals()[sys.argv[1]]()
