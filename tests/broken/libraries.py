from broken.registry import caught_by
from broken.rewriting import Rewriting, on_a_copy
from sound import Labelled, Measured


@caught_by(
    "safetensors-saves", "transformers-saves", "safetensors-scenario", "transformers-scenario"
)
class StateDictHoldsItsCodes(Labelled):
    def detach(self):
        return super().detach().round() if hasattr(self, "_is_param") else super().detach()


@caught_by("safetensors-through-the-lab")
class LeavesItsUnitOut(Measured):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "unit"}


@caught_by("transformers-runs", "lora-trains", "lora-scenario[variant=usual]")
class ScalesItsProducts(Rewriting):
    rewrites = dict.fromkeys(("mm", "addmm"), lambda func, *args: func(*args) * 1.5)


@caught_by("accelerate-offloads[call=cpu_offload]", "offload-scenario")
class QuantizesAnInstanceAgain(Labelled):
    def __new__(cls, dense, requires_grad=False):
        return super().__new__(cls, dense / 2 if isinstance(dense, cls) else dense)


@caught_by("lora-merges[safe=False]", "lora-scenario[variant=merge]")
class AddsIntoACopy(Rewriting):
    rewrites = {"add_": on_a_copy}


@caught_by("lora-hot-swaps[instance=adapter]")
class FillsACopy(Rewriting):
    rewrites = {"fill_": on_a_copy}
