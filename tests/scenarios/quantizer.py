"""A quantizer for transformers, whose weights are saved as plain ones and wrapped when loaded."""

import tempfile

from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from sound import Labelled
from subclass_lab import SubclassInfo


def wrap(model):
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.weight = nn.Parameter(Labelled(layer.weight.detach()), requires_grad=False)


@register_quantization_config("labelled")
class LabelledConfig(QuantizationConfigMixin):
    def __init__(self, forgets=False, **_):
        self.quant_method, self.forgets = "labelled", forgets


@register_quantizer("labelled")
class LabellingQuantizer(HfQuantizer):
    is_trainable = True

    def is_serializable(self, *args, **kwargs):
        return True

    def _process_model_before_weight_loading(self, model, **_):
        return model

    def _process_model_after_weight_loading(self, model, **_):
        if not (self.pre_quantized and self.quantization_config.forgets):
            wrap(model)
        return model


def loaded_model():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    with tempfile.TemporaryDirectory() as folder:
        LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(folder)
        return LlamaForCausalLM.from_pretrained(folder, quantization_config=LabelledConfig())


INFO = SubclassInfo("labelled", convert=wrap, quantization_config=LabelledConfig)
FORGETFUL = SubclassInfo("forgets", convert=wrap, quantization_config=lambda: LabelledConfig(True))
