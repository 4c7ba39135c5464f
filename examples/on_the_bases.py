"""One class on each base: `subclass-lab check examples/on_the_bases.py`."""

import torch

from subclass_lab.bases import AnnotatedTensor, EncodedTensor, ForwardingTensor


class Int8(EncodedTensor):
    independent_rows = True

    @staticmethod
    def encode(dense):
        scales = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return {"codes": (dense / scales).round().to(torch.int8), "scales": scales}

    @staticmethod
    def decode(codes, scales):
        return codes * scales


class Measured(ForwardingTensor):
    unit: str = "m"


class Audio(AnnotatedTensor):
    rate: int = 16000
