"""References: a well-written class of each family, on its base.

A cell that the control fails and the reference passes is a trap: torch's default is wrong, and the
author can mend it.
"""

import torch
from torch import Tensor

from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor
from subclass_lab.info import SubclassInfo
from subclass_lab.reducers import ReducibleMixin


class WrapperReference(ForwardingTensor):
    label: str = "reference"


class FunctionReference(AnnotatedTensor):
    label: str = "reference"


class EncodedReference(EncodedTensor):
    label: str = "reference"

    @staticmethod
    def encode(dense: Tensor) -> dict[str, Tensor]:
        scales = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return {"codes": (dense / scales).round().to(torch.int8), "scales": scales}

    @staticmethod
    def decode(codes: Tensor, scales: Tensor) -> Tensor:
        return codes * scales


class ParameterReference(ReducibleMixin, torch.nn.Parameter):
    pass


# By the name of a base, or of a family that has none.
INFOS = {
    "ForwardingTensor": SubclassInfo("wrapper reference", from_dense=WrapperReference),
    "AnnotatedTensor": SubclassInfo("function reference", from_dense=FunctionReference),
    "EncodedTensor": SubclassInfo("encoded reference", None, False, from_dense=EncodedReference),
    "Parameter": SubclassInfo(
        "Parameter reference",
        None,
        False,
        from_dense=lambda dense: ParameterReference(dense, False),
    ),
}
