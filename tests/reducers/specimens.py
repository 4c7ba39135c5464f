"""Classes for the reducer tests. The golden files name this module: do not rename or move it."""

import io
import pickle
import threading

import torch
from torch.utils._pytree import tree_map_only

from subclass_lab import reducers
from subclass_lab._torch import dispatch, shell


class Shell(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data, **flags):
        geometry = {"strides": data.stride(), "storage_offset": data.storage_offset()}
        wrapper = cls._make_wrapper_subclass(
            cls, data.shape, dtype=data.dtype, device=data.device, **geometry, **flags
        )
        shell.set_bits(wrapper, {"conj": data.is_conj(), "neg": data.is_neg()})
        return wrapper

    def __init__(self, data, **flags):
        self.held = data

    def __repr__(self):
        return f"{type(self).__name__}({self.held!r})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if dispatch.is_query(func):
            return dispatch.answer_query(func, args[0].held, *args[1:])
        args, kwargs = tree_map_only(Shell, lambda x: x.held, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


class Slotted(Shell):
    __slots__ = ("__private", "held")


class Mixed(reducers.ReducibleMixin, Shell):
    pass


class Locked(Shell):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


class Dense(torch.Tensor):
    pass


class MixedDense(reducers.ReducibleMixin, torch.Tensor):
    pass


class Versioned(Dense):
    def __getstate__(self):
        return 2, dict(vars(self)), "padding"

    def __setstate__(self, state):
        vars(self).update(state[1])


class Weight(torch.nn.Parameter):
    def __new__(cls, data, required):
        raise AssertionError("a copy must not call the constructor")


def instance(cls, data, requires_grad=False, **flags):
    if issubclass(cls, Shell):
        return cls(data, requires_grad=requires_grad, **flags)
    return torch.Tensor._make_subclass(cls, data, requires_grad)


def saved(obj, save=reducers.save, **options):
    stream = io.BytesIO()
    save(obj, stream, **options)
    stream.seek(0)
    return stream


def out_of_band(obj):
    buffers = []
    data = reducers.dumps(obj, 5, buffer_callback=buffers.append)
    return reducers.loads(data, buffers=[bytes(buffer) for buffer in buffers])


DEEP = {
    "pickle": lambda obj: reducers.loads(reducers.dumps(obj)),
    "pickle0": lambda obj: reducers.loads(reducers.dumps(obj, 0)),
    "pickle5": lambda obj: reducers.loads(reducers.dumps(obj, 5)),
    "out_of_band": out_of_band,
    "save": lambda obj: reducers.load(saved(obj), weights_only=False),
    "legacy": lambda obj: reducers.load(
        saved(obj, _use_new_zipfile_serialization=False), weights_only=False
    ),
    "forking": lambda obj: pickle.loads(reducers.ForkingPickler.dumps(obj)),
    "deepcopy": reducers.deepcopy,
}
TRANSPORTS = {**DEEP, "copy": reducers.copy}
