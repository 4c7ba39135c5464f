"""A wrapper with a mistake. Find it with `subclass-lab check examples/units.py`."""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only


class UnitTensor(torch.Tensor):
    def __new__(cls, values, unit="m"):
        return cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), None, values.dtype,
            device=values.device,
        )  # fmt: skip

    def __init__(self, values, unit="m"):
        self.magnitudes, self.unit = values, unit

    def __getstate__(self):
        return {**self.__dict__, "unit": None}  # the mistake

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        bare_args, bare_kwargs = tree_map_only(cls, lambda x: x.magnitudes, (args, kwargs or {}))
        result = tree_map_only(torch.Tensor, cls, func(*bare_args, **bare_kwargs))
        return return_and_correct_aliasing(func, args, kwargs or {}, result)
