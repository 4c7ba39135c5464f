"""What a live model lends to the workflows: its kind of linear layer, and its quantizer."""

import copy
import pickle
from typing import Any

import torch
from torch import nn

from subclass_lab.cell.signals import may_refuse
from subclass_lab.subject.replicas import pickled, replica

_OF_A_LINEAR_LAYER = ("in_features", "out_features", "bias")
_OF_ACCELERATE = ("_hf_hook", "_old_forward")


def own_layer(model: nn.Module, weight_name: str) -> nn.Module | None:
    """A copy of the layer with that weight. None if it is stock, no linear layer, or stays here."""
    path, _, name = weight_name.rpartition(".")
    layer = model.get_submodule(path)
    has_hooks = any(value for key, value in vars(layer).items() if key.endswith("_hooks"))
    is_linear = name == "weight" and all(hasattr(layer, key) for key in _OF_A_LINEAR_LAYER)
    if not is_linear or (type(layer) is nn.Linear and not has_hooks):
        return None
    with may_refuse():
        bare = copy.copy(layer)
        # Offloading and printing patch methods onto a layer, which lead back to the whole model.
        for key in [key for key in vars(bare) if hasattr(nn.Module, key) or key in _OF_ACCELERATE]:
            if key != "training":
                delattr(bare, key)
        own = replica(bare).train()
        pickle.loads(pickled(own)[0])
        return own
    return None


def weight_behind(layer: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The matrix that a linear layer multiplies by."""
    rows = torch.eye(layer.in_features + 1, layer.in_features, dtype=dtype, device=device)
    was_training = layer.training
    with torch.no_grad():
        outputs = layer.train()(rows)  # in eval mode, a layer may repack its weight
    layer.train(was_training)
    return (outputs[:-1] - outputs[-1]).t().contiguous()


def quantizers_config(model: Any) -> bytes | None:
    """That of a transformers model, pickled."""
    with may_refuse():
        return pickle.dumps(model.hf_quantizer.quantization_config)
    return None
