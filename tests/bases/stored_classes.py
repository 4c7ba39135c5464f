"""The classes in `golden/`, whose files the release 47ab250 wrote from `instances()`."""

import torch

from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor


class Weight(EncodedTensor):
    unit: str = "m"
    encode = staticmethod(lambda x: {"values": (x - 1).round(), "low": x.new_ones(())})
    decode = staticmethod(lambda values, low: values + low)


class Measured(ForwardingTensor):
    unit: str = "m"


class Audio(AnnotatedTensor):
    unit: str = "m"


def instances():
    dense = torch.arange(8.0).view(4, 2)
    weight = Weight(dense, unit="km").add_(0.25)
    weight.note = "mine"
    others = {"measured": Measured(dense, unit="km")[1:], "audio": Audio(dense, True, unit="km")}
    return {"weight": weight, "rows": weight[1:3], **others}
