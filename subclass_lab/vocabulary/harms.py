"""What decides how much a finding hurts, apart from its symptom. No torch."""

from collections.abc import Iterable, Sequence
from typing import Literal

from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.cells import matches
from subclass_lab.vocabulary.roles import DATA, FROZEN, TRAINED

Harm = Literal["high", "low"]
FAIL_ON = ("any", "high", "own")

# The values are right, or within the format's own error, or few programs get that far.
OF_A_CONTRACT = {Fault.NAMES_LOST, Fault.REDEFINES, Fault.IMPRECISE, Fault.NOT_PINNED}
OF_A_CONTRACT |= {Fault.IN_PLACE_VIEW}
_CONTRACTS = (
    "aliasing.view-shares-outer-storage",
    "aliasing.in-place-returns-self",
    "aliasing.own-value-changes-nothing",
    "copy.deepcopy-cycle",
    "distributed.ddp-leaves-frozen-weights",
    "autograd.grad-is-one-object",
    "autograd.version-counter",
    "compile.no-needless-recompile",
    "compile.one-graph-for-many-sizes",
    "interop.ignores-global-defaults",
    "interop.unknown-subclass-is-reached",
    "ops.overrides-take-every-keyword",
    "ops.refuses-mistakes",
    "ops.stores-no-idle-bytes",
    "parameter.does-not-spread",
)
# Few programs make these calls, so an exception there stops few.
_UNUSUAL = (
    "*.unusual-input",
    "*cycle*",
    "*self-reference*",
    "autograd.forward-mode",
    "hooks.func-*",
    "interop.meets-a-sibling",
    "interop.vmap",
    "metadata.child-classes-stay-instances",
    "ops.empty-operands",
    "ops.*-shapes",
    "ops.opinfo",
    "parameter.lazy-module",
    "*view=as_strided*",
)
_OF_TRAINING = ("parameter.optimizer-*", "parameter.*-init", "training.learns-*", "training.loss-*")
_OF_WEIGHTS = ("parameter.*", "module.*", "distributed.*", "libraries.*", *_OF_TRAINING)
_NEVER_MET = {
    FROZEN: (
        *_OF_TRAINING,
        "*.dataloader-*",
        "training.batching-*",
        "aliasing.in-place-view",
    ),
    TRAINED: ("*.dataloader-*", "training.batching-*"),
    DATA: _OF_WEIGHTS,
}
# Few models do without these; the products come first.
PRODUCTS = ("linear", "matmul", "addmm", "mm", "bmm", "embedding", "conv2d")
EVERYDAY = (*PRODUCTS, "add", "sub", "mul", "div", "sum", "mean", "cat", "stack", "layer_norm")


def _is_among(globs: Iterable[str], cell_id: str) -> bool:
    return any(matches(glob, cell_id) for glob in globs)


def is_of_a_contract(cell_id: str) -> bool:
    return _is_among(_CONTRACTS, cell_id)


def asks_for_a_cast(cell_id: str) -> bool:
    return matches("*view=to,*", cell_id)


def is_unusual(cell_id: str) -> bool:
    operator = cell_id.partition("[op=")[2].removesuffix("]").rpartition(".")[2]
    return _is_among(_UNUSUAL, cell_id) and operator not in EVERYDAY


def is_met(cell_id: str, roles: Sequence[str]) -> bool:
    return "as_data" in cell_id or not all(_is_among(_NEVER_MET[one], cell_id) for one in roles)


def fail_on_named(names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Commas separate them too. "any" is the default, and so is left out. Raises ValueError."""
    texts = [names] if isinstance(names, str) else names or ()
    found = [name.strip().lower() for text in texts for name in str(text).split(",")]
    for name in (name for name in found if name not in (*FAIL_ON, "low")):
        raise ValueError(f"fail-on takes any, high, own or high,own; got {name!r}")
    return tuple(name for name in FAIL_ON[1:] if name in found)
