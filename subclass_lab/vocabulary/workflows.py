"""The things that users do with a class, each as a set of cells. No torch."""

import difflib
from collections.abc import Iterable

from subclass_lab.vocabulary.cells import matches

# Users call stock torch, so cells with the reducer layer do not count.
WORKFLOWS: dict[str, tuple[str, ...]] = {
    "checkpoint": (
        "serialization.save-round-trip[*reducer=torch]",
        "serialization.weights-only[*reducer=torch]",
        "module.state-dict",
        "module.load-state-dict[*=copy,*",
        "module.checkpoint-loads-from-a-file-too",
    ),
    "dataloader": ("serialization.dataloader-worker[*reducer=torch]", "training.batching-*"),
    "offload": (
        "devices.move-takes-everything",
        "devices.move-with-a-cast",
        "devices.module-moves[*future=default]",
        "devices.there-and-back",
        "devices.copy-across-lands",
        "devices.computes-after-a-move",
    ),
    "training": (
        "parameter.optimizer-moves-the-value",
        "autograd.gradients",
        "autograd.accumulates",
        "training.loss-falls",
        "training.learns-at-a-small-rate",
        "training.clipping[by=norm]",
        "training.accumulation",
        "training.resumes",
        "training.memory-stays-flat",
    ),
    "amp": ("interop.autocast", "training.mixed-precision"),
    "compile": ("compile.forward[backend=aot_eager,*", "compile.backward[backend=aot_eager]"),
    "export": ("compile.export",),
    "ddp": ("distributed.ddp-*",),
    "fsdp2": ("distributed.fsdp-*[shards=*]",),
    "tensor-parallel": ("distributed.parallel-linear", "distributed.dtensor-distributes"),
    "dcp": ("distributed.checkpoint-loads",),
    "safetensors": ("libraries.safetensors-saves",),
    "transformers": ("libraries.transformers-*",),
    "lora": (
        "libraries.lora-trains",
        "libraries.lora-merges[safe=False]",
        "libraries.lora-hot-swaps[instance=base]",
    ),
}
# These need a library, so they count only if they ran.
IF_RUN = {"offload": ("libraries.accelerate-offloads",)}
# A refusal in these blocks no workflow, but a silently wrong result spoils it. The cells on several
# ranks compare with the same class in one process, and would not show it.
_A_STEP = ("autograd.gradients[*family=matmul]", "parameter.optimizer-moves-the-value[*=sgd]")
RESTS_ON = {
    "ddp": _A_STEP,
    "fsdp2": _A_STEP,
    "tensor-parallel": _A_STEP[:1],
    "checkpoint": ("devices.map-location[*reducer=torch]",),
    "offload": (
        "devices.pins",
        "devices.empty-like-*",
        "devices.gradients-follow",
        "module.data-assignment[pair=instance,via=data]",
    ),
}
# A workflow is not shown to work by its other cells alone.
DECISIVE = {"training": "parameter.optimizer-moves-the-value"}


def is_in_a_workflow(cell_id: str) -> bool:
    return any(matches(glob, cell_id) for globs in WORKFLOWS.values() for glob in globs)


def spoils_a_workflow(cell_id: str) -> bool:
    """Whether a wrong result in it does."""
    rests_on_it = any(matches(glob, cell_id) for globs in RESTS_ON.values() for glob in globs)
    return rests_on_it or is_in_a_workflow(cell_id)


def workflows_named(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Commas separate them too. Raises ValueError."""
    texts = [names] if isinstance(names, str) else names or ()
    found = [
        name.strip().lower() for text in texts for name in str(text).split(",") if name.strip()
    ]
    for name in (name for name in found if name not in WORKFLOWS):
        [nearest] = difflib.get_close_matches(name, WORKFLOWS, n=1, cutoff=0)
        known = f"The workflows are {', '.join(WORKFLOWS)}."
        raise ValueError(f"no workflow is named {name!r}; did you mean {nearest!r}? {known}")
    return tuple(dict.fromkeys(found))
