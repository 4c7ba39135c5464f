"""The value of any tensor that a program uses."""

import torch
from torch import Tensor

from subclass_lab.cell.signals import Skip
from subclass_lab.subject import inference
from subclass_lab.zoo import subclass_db


class Readers:
    """Finds a way to read each class, once."""

    def __init__(self) -> None:
        self.found: dict[type, tuple[str, inference.Reader]] = {}

    def read(self, tensor: Tensor) -> Tensor:
        cls = type(tensor)
        if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            raise Skip("an operand is on meta, ragged or quantized by torch")
        if cls in (Tensor, torch.nn.Parameter):
            return tensor.detach().to_dense().clone().resolve_conj().resolve_neg()
        try:
            if cls not in self.found:
                self.found[cls] = _reader_for(tensor)
            return inference.read_with(self.found[cls][1], tensor)
        except Exception:
            raise Skip(f"the lab finds no way to read a {cls.__name__}") from None


def _reader_for(tensor: Tensor) -> tuple[str, inference.Reader]:
    info = subclass_db.get(type(tensor))
    if info and info.to_dense:
        return "the to_dense of its info", info.to_dense
    name, reader, _ = next(inference.working_readers(tensor))
    return name, reader
