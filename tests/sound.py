"""Sound subclasses with metadata, one of each family. The broken ones change one thing in them."""

import torch

from hand_written import HandWritten
from subclass_lab._torch import dispatch


def require_agreement(func, operands, name):
    """Tensors that are added or joined must say the same of themselves."""
    if func.__name__.partition(".")[0] in ("add", "cat", "stack"):
        first, *others = [label for x in operands if (label := getattr(x, name, None))] or [None]
        if any(other != first for other in others):
            raise ValueError(f"the operands differ in {name}")


class Measured(HandWritten):
    """A traceable wrapper with a unit, and a list of tags."""

    require_agreement = staticmethod(require_agreement)

    def __init__(self, inner, requires_grad=False):
        super().__init__(inner)
        self.unit, self.tags = "kg", ["raw"]

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        operands = [x for x in dispatch.tree_leaves((args, kwargs)) if isinstance(x, cls)]
        cls.require_agreement(func, operands, "unit")
        result = super().__torch_dispatch__(func, types, args, kwargs)
        for tensor in dispatch.tree_leaves(result):
            if isinstance(tensor, cls) and not any(tensor is x for x in operands):
                tensor.inherit(operands[0], func)
        return result

    def inherit(self, source, func):
        self.unit, self.tags = source.unit, list(source.tags)

    def __tensor_flatten__(self):
        return ["wrapped"], (self.unit, tuple(self.tags))

    @classmethod
    def __tensor_unflatten__(cls, parts, context, size, stride):
        tensor = cls(parts["wrapped"])
        tensor.unit, tensor.tags = context[0], list(context[1])
        return tensor


class Sized(Measured):
    dispatch_flags = {"dispatch_sizes_strides_policy": "sizes"}


class Labelled(torch.Tensor):
    """Real storage, a ``__torch_function__``, and a dict of labels."""

    labels = None

    def __new__(cls, dense, requires_grad=False):
        return torch.Tensor._make_subclass(cls, dense, requires_grad)

    def __init__(self, dense, requires_grad=False):
        self.labels = {"organ": "liver"}

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        operands = [x for x in dispatch.tree_leaves((args, kwargs)) if isinstance(x, cls)]
        require_agreement(func, operands, "labels")
        result = cls.call(func, types, args, kwargs or {})
        for tensor in dispatch.tree_leaves(result):
            is_new = isinstance(tensor, cls) and not any(tensor is x for x in operands)
            if is_new and operands and operands[0].labels and func is not torch.Tensor.__deepcopy__:
                tensor.labels = dict(operands[0].labels)
        return result

    @classmethod
    def call(cls, func, types, args, kwargs):
        return super().__torch_function__(func, types, args, kwargs)

    def new_empty(self, *args, **kwargs):
        empty = super().new_empty(*args, **kwargs).as_subclass(type(self))
        empty.labels = self.labels and dict(self.labels)
        return empty


class Grouped(torch.nn.Parameter):
    def __new__(cls, data, requires_grad=False):
        parameter = super().__new__(cls, data, requires_grad)
        parameter.group = "no_decay"
        return parameter


SOUND = [Measured, Sized, Labelled, Grouped]
