"""The things that users do with a class, and the cells that tell whether they can. No torch."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from subclass_lab.vocabulary.cells import matches
from subclass_lab.vocabulary.roles import DATA, FROZEN, ROLES, TRAINED, WEIGHTS

Globs = tuple[str, ...]
READINESS = "readiness"  # the selector of every cell that is named here


class Workflow(NamedTuple):
    """Users call stock torch, so no cell with the reducer layer counts.

    Attributes:
        roles: those that meet it.
        as_a_weight, as_data: the scenario that decides it, for each kind of role.
        stand_in: cells on bare instances, which decide where no scenario applies or was run.
        variants: by name, the cells that can add a caveat.
        of_bare_weights: more variants, unless the class brings modules of its own.
        own_route: the field of an info without which the stock route is tried.
    """

    roles: tuple[str, ...]
    as_a_weight: Globs = ()
    as_data: Globs = ()
    stand_in: Globs = ()
    variants: Mapping[str, str] = {}
    of_bare_weights: Mapping[str, str] = {}
    own_route: str = "convert"

    def globs(self) -> Iterator[str]:
        yield from (*self.as_a_weight, *self.as_data, *self.stand_in)
        yield from (*self.variants.values(), *self.of_bare_weights.values())


def _decided_by(check: str, roles: tuple[str, ...], variants: Mapping[str, str]) -> Workflow:
    """``variants`` has the labels of that check's other cells."""
    cells = {name: f"{check}[variant={label}]" for name, label in variants.items()}
    return Workflow(roles, (f"{check}[variant=usual]",), variants=cells)


def _also_as_data(workflow: Workflow, *as_data: str) -> Workflow:
    usual = (glob.replace("=usual]", "=as_data]") for glob in workflow.as_a_weight)
    return workflow._replace(as_data=as_data or tuple(usual))


_ALLOWLIST = "without an allowlist"
_SAVING = "serialization.save-round-trip[as_param=False,*reducer=torch]"
_BACKWARD = {"a gradient that passes it": "backward"}

WORKFLOWS: dict[str, Workflow] = {
    "checkpoint": _decided_by(
        "module.checkpoint-scenario",
        ROLES,
        {_ALLOWLIST: "no_allowlist", "without assign=True": "copy", "with assign=True": "assign"},
    )._replace(
        as_data=(_SAVING,),
        stand_in=(_SAVING, "module.load-state-dict[as_param=False,mode=copy,source=file]"),
        of_bare_weights={
            "a plain checkpoint": "module.load-state-dict[*mode=copy,source=plain]",
            "keeping its attributes": "serialization.save-round-trip[*reducer=torch]",
            "with map_location": "devices.map-location[*reducer=torch]",
        },
    ),
    "dataloader": Workflow(
        (DATA,),
        as_data=(
            "serialization.dataloader-worker[as_param=False,reducer=torch]",
            "training.batching-keeps-values",
        ),
        variants={"samples that differ in a number": "training.batching-mixes-no-quantities"},
    ),
    "offload": Workflow(
        WEIGHTS,
        ("libraries.offload-scenario",),
        stand_in=("devices.move-takes-everything", "devices.computes-after-a-move"),
        of_bare_weights={
            "a move with a cast": "devices.move-with-a-cast",
            "Module.to": "devices.module-moves[*future=default]",
            "there and back": "devices.there-and-back",
            "copy_ across devices": "devices.copy-across-lands",
            "pinned memory": "devices.pins",
            "empty_like on another device": "devices.empty-like-*",
            "gradients across devices": "devices.gradients-follow",
            "assigning .data": "module.data-assignment[pair=instance,via=data]",
        },
    ),
    "training": _also_as_data(
        _decided_by(
            "training.training-scenario",
            (TRAINED, DATA),
            {"AdamW": "adamw", "the _foreach optimizer": "foreach"},
        )
    )._replace(
        stand_in=("parameter.optimizer-moves-the-value[optimizer=adam]",),
        of_bare_weights={
            "a small learning rate": "training.learns-at-a-small-rate",
            "other optimizers": "parameter.optimizer-moves-the-value",
            "clipping": "training.clipping[by=norm]",
            "accumulating gradients": "training.accumulation",
            "resuming": "training.resumes",
            "a long run's memory": "training.memory-stays-flat",
        },
    ),
    "inference": _also_as_data(
        Workflow(
            ROLES,
            (
                "module.inference-scenario[variant=usual]",
                "compile.inference-scenario[variant=usual]",
            ),
            variants={"an empty batch": "module.inference-scenario[variant=empty]"},
        )
    ),
    "amp": _also_as_data(_decided_by("training.amp-scenario", ROLES, _BACKWARD))._replace(
        stand_in=("interop.autocast",),
        of_bare_weights={
            "the dtype of its results": "interop.autocast",
            "a gradient scaler": "training.mixed-precision",
        },
    ),
    "compile": _also_as_data(
        _decided_by("compile.compile-scenario", ROLES, _BACKWARD | {"fullgraph=True": "fullgraph"})
    )._replace(stand_in=("compile.forward[backend=aot_eager,fullgraph=False]",)),
    "export": _also_as_data(_decided_by("compile.export-scenario", ROLES, {}))._replace(
        stand_in=("compile.export",)
    ),
    "ddp": _decided_by(
        "distributed.ddp-scenario",
        WEIGHTS,
        {"ranks that start apart": "apart", "init_sync=False": "unsynced"},
    )._replace(stand_in=("distributed.ddp-keeps-replicas-equal",)),
    "fsdp2": _decided_by(
        "distributed.fsdp2-scenario",
        WEIGHTS,
        {
            "uneven shards": "uneven",
            "mixed precision": "mixed_precision",
            "the _foreach optimizer": "foreach",
        },
    )._replace(
        stand_in=(
            "distributed.fsdp-keeps-the-class[shards=even]",
            "distributed.fsdp-trains[shards=even]",
        ),
        of_bare_weights={"an empty shard": "distributed.fsdp-*[shards=empty]"},
    ),
    "tensor-parallel": Workflow(
        WEIGHTS,
        ("distributed.tensor-parallel-scenario",),
        stand_in=("distributed.parallel-linear",),
    ),
    "dcp": _decided_by(
        "distributed.dcp-scenario", WEIGHTS, {_ALLOWLIST: "no_allowlist", "sharded": "sharded"}
    )._replace(
        stand_in=("distributed.checkpoint-loads[route=whole_to_whole]",),
        of_bare_weights={
            "another number of ranks": "distributed.checkpoint-loads[route=shards_to_*]",
            "a plain checkpoint": "distributed.checkpoint-loads[route=plain_*]",
        },
    ),
    "shard-loading": Workflow((FROZEN,), ("module.shard-loading-scenario",), own_route=""),
    "safetensors": Workflow(
        WEIGHTS,
        ("libraries.safetensors-scenario",),
        stand_in=("libraries.safetensors-saves",),
        own_route="save",
    ),
    "transformers": Workflow(
        WEIGHTS,
        ("libraries.transformers-scenario",),
        stand_in=("libraries.transformers-runs", "libraries.transformers-saves"),
        own_route="quantization_config",
    ),
    "lora": _decided_by(
        "libraries.lora-scenario", WEIGHTS, {"merging the adapter": "merge"}
    )._replace(
        stand_in=("libraries.lora-trains",),
        of_bare_weights={"swapping the adapter": "libraries.lora-hot-swaps[instance=base]"},
        own_route="quantization_config",
    ),
}
_EVERY_GLOB = tuple(dict.fromkeys(glob for one in WORKFLOWS.values() for glob in one.globs()))


def is_in_a_workflow(cell_id: str) -> bool:
    return any(matches(glob, cell_id) for glob in _EVERY_GLOB)


def plainer_check(check: str) -> str:
    """For a scenario, the check on bare instances that would show the same mistake."""
    for one in WORKFLOWS.values():
        if one.stand_in and any(glob.partition("[")[0] == check for glob in one.as_a_weight):
            return one.stand_in[-1].partition("[")[0]
    return check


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
