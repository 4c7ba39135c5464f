"""References: a well-written class of each family.

A cell that the control fails and the reference passes is a trap: torch's default is wrong, and the
author can mend it.
"""

import torch

from subclass_lab.info import SubclassInfo
from subclass_lab.reducers import ReducibleMixin
from subclass_lab.zoo.forwarding import TraceableForwardingTensor
from subclass_lab.zoo.non_wrapper import NonWrapperTensor


class WrapperReference(ReducibleMixin, TraceableForwardingTensor):
    pass


class ParameterReference(ReducibleMixin, torch.nn.Parameter):
    pass


_WRAPPER = SubclassInfo("wrapper reference", from_dense=WrapperReference)
INFOS = {
    "wrapper": _WRAPPER,
    "traceable wrapper": _WRAPPER,
    "__torch_function__": SubclassInfo("function reference", from_dense=NonWrapperTensor),
    "Parameter": SubclassInfo(
        "Parameter reference",
        None,
        False,
        from_dense=lambda dense: ParameterReference(dense, False),
    ),
}
