"""A small quantization library: a weight, its own layer, and its own way through a file."""

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from formats import Coded, Nibbles
from subclass_lab import SubclassInfo


class CodedLinear(nn.Linear):
    """It decodes the weight, which takes no views, and so fits no stock layer."""

    def forward(self, x):
        return F.linear(self.rounded(x), self.weight.dequantize(), self.bias)

    def rounded(self, x):
        return x


class RoundsItsInput(CodedLinear):
    step = 1 / 8

    def rounded(self, x):
        return x + ((x / self.step).round() * self.step - x).detach()


class RoundsTooCoarsely(RoundsItsInput):
    step = 1.5


class ShrinksItsInput(CodedLinear):
    def rounded(self, x):
        return x * 0.92


class RefusesAutocast(CodedLinear):
    def forward(self, x):
        if torch.is_autocast_enabled("cpu"):
            raise NotImplementedError("no autocast in this layer")
        return super().forward(x)


class ReloadsOffTheGrid(CodedLinear):
    drift = 0.25

    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.weight.unit.mul_(1 + self.drift)


class ReloadsAlmostExactly(ReloadsOffTheGrid):
    drift = 0.004


class ScalesItsInput(CodedLinear):
    """Its weight is four times too small, and it makes up for that."""

    def rounded(self, x):
        return 4 * x


class RefusesNarrowInput(CodedLinear):
    def rounded(self, x):
        if x.dtype is not torch.float32:
            raise NotImplementedError("float32 only")
        return x


class KeepsItsDecodedWeight(CodedLinear):
    def forward(self, x):
        return F.linear(x, vars(self).setdefault("decoded", self.weight.dequantize()), self.bias)


def smooth(model):
    converter(ScalesItsInput, lambda weight: Coded(weight / 4))(model)


def only_without_a_bias(model):
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.bias is None:
            quantize(layer)


def converter(layer_class=CodedLinear, cls=Coded, least=0):
    def convert(model):
        for layer in model.modules():
            if type(layer) is nn.Linear and min(layer.weight.shape) >= least:
                layer.__class__ = layer_class
                layer.weight = nn.Parameter(cls(layer.weight), requires_grad=False)

    return convert


quantize = converter()


def save(model, path):
    state = model.state_dict().items()
    save_file({k: x.dequantize() if isinstance(x, Coded) else x for k, x in state}, path)


def load(model, path):
    model.load_state_dict(load_file(path))


def info_with(layer_class, cls=Coded):
    return SubclassInfo(layer_class.__name__, convert=converter(layer_class, cls))


CODED = SubclassInfo("coded", convert=quantize, save=save, load=load)
SHRINKS, NO_AUTOCAST = info_with(ShrinksItsInput), info_with(RefusesAutocast)
OFF_THE_GRID = info_with(ReloadsOffTheGrid, Nibbles)


class Bytes(nn.Parameter):
    """Packed: it reports a column of bytes, and its layer keeps what unpacks them."""

    def __new__(cls, data, requires_grad=False, state=None):
        packed = torch.Tensor._make_subclass(cls, data, False)
        packed.state = state
        return packed

    @classmethod
    def of(cls, dense):
        unit = dense.detach().abs().max() / 127
        codes = (dense.detach() / unit).round().to(torch.int8).reshape(-1, 1)
        return cls(codes, state=(float(unit), dense.shape))

    def unpacked(self):
        return (self.data * self.state[0]).reshape(self.state[1])


BYTES = SubclassInfo("bytes", from_dense=Bytes.of, to_dense=Bytes.unpacked)


class BytesLinear(nn.Linear):
    def __init__(self, size):
        super().__init__(64, 32)
        self.weight = Bytes.of(self.weight * size)

    def forward(self, x):
        return F.linear(x, self.weight.unpacked(), self.bias)
