"""The subclasses that ship with torch."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.masked import masked_tensor
from torch.testing._internal import common_subclass
from torch.testing._internal.two_tensor import TwoTensor

from subclass_lab import SubclassInfo

TWO = SubclassInfo(
    "TwoTensor", from_dense=lambda dense: TwoTensor(dense, dense.clone()), to_dense=lambda x: x.a
)


def every_other_masked(dense):
    positions = torch.arange(dense.numel(), device=dense.device).view(dense.shape)
    return masked_tensor(dense, positions % 2 == 0)


MASKED = SubclassInfo(
    "MaskedTensor", from_dense=every_other_masked, to_dense=lambda x: x.to_tensor(0)
)


def in_two_sequences(dense):
    offsets = torch.tensor([0, len(dense) // 4, len(dense)], device=dense.device)
    return torch.nested.nested_tensor_from_jagged(dense, offsets)


JAGGED = SubclassInfo(
    "NestedTensor",
    from_dense=in_two_sequences,
    to_dense=lambda x: x.values(),
    # Each tensor of offsets gets a symbol of its own for the ragged size.
    ignore=["_size", "_strides", "_metadata_cache"],
)


MODE = FakeTensorMode()  # operands must share one
FAKE = SubclassInfo("FakeTensor", from_dense=MODE.from_tensor, ignore=["fake_mode"])

SPARSE = SubclassInfo(
    "SparseTensor",
    from_dense=common_subclass.SparseTensor.from_dense,
    to_dense=lambda x: x.sparse_to_dense(),
)
DIAGONAL = SubclassInfo(
    "DiagTensorBelow",
    closed_under_ops=False,
    from_dense=common_subclass.DiagTensorBelow,
    to_dense=lambda x: torch.diag(x.diag),
    shapes=[(4,)],
)
