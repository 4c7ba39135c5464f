"""A sound int8 weight with a table of handlers and options, written as quantization libraries do."""

import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing

from subclass_lab import SubclassInfo

aten = torch.ops.aten


def require(holds):
    if not holds:
        raise NotImplementedError("not for these arguments")


class Tabled(torch.Tensor):
    """Sound: a matrix of codes, with a scale and perhaps a shift for each row."""

    def __new__(cls, codes, scale, shift=None, rounds_inputs=False, turned=False):
        shape = codes.shape[::-1] if turned else codes.shape
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=scale.dtype)

    def __init__(self, codes, scale, shift=None, rounds_inputs=False, turned=False):
        self.codes, self.scale, self.shift = codes, scale, shift
        self.rounds_inputs, self.turned = rounds_inputs, turned

    @classmethod
    def from_dense(cls, dense, shifted=False, rounds_inputs=False):
        if dense.dim() != 2 or not dense.is_floating_point():
            raise ValueError("only a matrix of floats")
        shift = dense.detach().mean(1, keepdim=True) if shifted else None
        centred = dense.detach() - shift if shifted else dense.detach()
        scale = centred.abs().amax(1, keepdim=True).clamp(min=1e-6) / 127
        codes = (centred / scale).round().clamp(-127, 127).to(torch.int8)
        return cls(codes, scale, shift, rounds_inputs)

    def dequantize(self):
        value = self.codes * self.scale
        if self.shift is not None:
            value = value + self.shift
        return value.t() if self.turned else value

    def with_parts(self, change, **flags):
        parts = [None if x is None else change(x) for x in (self.codes, self.scale, self.shift)]
        flags = {"rounds_inputs": self.rounds_inputs, "turned": self.turned} | flags
        return type(self)(*parts, **flags)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in cls.functions:
            return cls.functions[func](*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func not in cls.operators:
            raise NotImplementedError(f"{func} has no handler")
        result = cls.operators[func](*args, **(kwargs or {}))
        if func.is_view:
            return return_and_correct_aliasing(func, args, kwargs or {}, result)
        return result


def dense(x):
    return x.dequantize() if isinstance(x, Tabled) else x


def linear(input, weight, bias=None):
    input = dense(input)
    if isinstance(weight, Tabled) and weight.rounds_inputs and input.numel():
        step = input.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
        input = (input / step).round() * step
    return F.linear(input, dense(weight), dense(bias))


def rows(x, dim=0, start=None, end=None, step=1):
    require(dim % 2 == 0 and not x.turned)
    return x.with_parts(lambda part: part[start:end:step])


def cat(tensors, dim=0):
    return torch.cat([dense(x) for x in tensors], dim)


def copy_(target, source, non_blocking=False):
    if not isinstance(target, Tabled):
        return target.copy_(dense(source))
    require(not target.turned and not target._is_view())
    values = dense(source).to(target.dtype).expand(target.shape)
    new = Tabled.from_dense(values, target.shift is not None)
    for name in ("codes", "scale", "shift")[: 2 if new.shift is None else 3]:
        getattr(target, name).copy_(getattr(new, name))
    return target


Tabled.functions = {F.linear: linear}
Tabled.operators = {
    aten.detach.default: lambda x: x.with_parts(torch.detach),
    aten.t.default: lambda x: x.with_parts(torch.detach, turned=not x.turned),
    aten.slice.Tensor: rows,
    aten.cat.default: cat,
    aten.copy_.default: copy_,
    aten.embedding.default: lambda weight, *rest: aten.embedding.default(dense(weight), *rest),
}


def with_handler(func, handler):
    """A class decorator for a subclass with one handler of its own."""

    def decorate(cls):
        table = "operators" if isinstance(func, torch._ops.OpOverload) else "functions"
        setattr(cls, table, getattr(cls, table) | {func: handler})
        return cls

    return decorate


def info_of(cls, **more):
    options = {"shifted": [False, True], "rounds_inputs": [False, True]}
    fields = {"from_dense": cls.from_dense, "options": options, "closed_under_ops": False}
    return SubclassInfo(cls.__name__, **fields | more)


INFO = info_of(Tabled)
