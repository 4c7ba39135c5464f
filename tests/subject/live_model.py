"""A model whose weights cannot be built from their class."""

import torch
from torch import nn

from broken.serialization import ForgetsTags
from formats import Coded
from sound import Measured


def holding(*weights):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in weights))
    for layer, weight in zip(model, weights, strict=True):
        layer.weight = nn.Parameter(weight, False)
    return model


class Sealed(Coded):
    """It takes no write."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(func)
        return super().__torch_dispatch__(func, types, args, kwargs)


MODEL = holding(Measured(torch.randn(4, 8)), ForgetsTags(torch.randn(4, 8)))
PLAIN = nn.Linear(2, 2)
