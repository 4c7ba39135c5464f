"""The areas of checks and their limits."""

from typing import NamedTuple


class Conduct(NamedTuple):
    """How the runner treats a check's cells. A check starts from that of its area.

    Attributes:
        compiles: they run under ``torch.compile``, where nothing can be traced, and where torch
            says "not supported" too.
        may_copy: they may run the class's own copying and pickling.
        pickles_elsewhere: some of that pickling happens in another process.
        needs_the_graph: a class that cuts the autograd graph fails them all.
        meets_lazy_bits: they make conjugate and negative views.
        may_simulate: they may need the simulated device, which no process can drop again.
        repeats_as_on_cuda: a class that names CUDA may hide a fault from a cell that passes.
        libraries: their imports, for a fork server apart, since libraries may change torch.
        is_preloaded: ``runner/worker/preload.py`` has a step for their slow start.
        makes_up_calls: they search for calls, in every configuration, and print their scripts.
            Some are of the class's own methods, so they never run in the caller's process.
        easier: the parameter and label of a cell that gets a control as far as any input would.
        is_scenario: they run a workflow on a model, and their script is a copy of the check.
        only_prepares: they call what the compiler would, without it, so their lines count as run.
    """

    compiles: bool = False
    may_copy: bool = True
    pickles_elsewhere: bool = False
    needs_the_graph: bool = False
    meets_lazy_bits: bool = False
    may_simulate: bool = False
    repeats_as_on_cuda: bool = False
    libraries: tuple[str, ...] = ()
    is_preloaded: bool = False
    makes_up_calls: bool = False
    easier: tuple[str, str] | None = None
    is_scenario: bool = False
    only_prepares: bool = False


_LIBRARIES = ("transformers.models.llama.modeling_llama", "peft", "accelerate")
# In the order of running and of reports.
CONDUCTS = {
    "serialization": Conduct(pickles_elsewhere=True),
    "copy": Conduct(),
    "cache": Conduct(),
    "parameter": Conduct(),
    "module": Conduct(),
    "autograd": Conduct(needs_the_graph=True),
    "hooks": Conduct(),
    "aliasing": Conduct(),
    "metadata": Conduct(meets_lazy_bits=True),
    "interop": Conduct(),
    "compile": Conduct(compiles=True, may_copy=False, is_preloaded=True),
    "ops": Conduct(may_copy=False, meets_lazy_bits=True, is_preloaded=True),
    "devices": Conduct(may_simulate=True, repeats_as_on_cuda=True),
    "distributed": Conduct(is_preloaded=True),
    "training": Conduct(),
    "libraries": Conduct(may_simulate=True, libraries=_LIBRARIES),
    "handlers": Conduct(may_copy=False, makes_up_calls=True),
    "methods": Conduct(may_copy=False, makes_up_calls=True),
}
AREAS = tuple(CONDUCTS)
SWEEP = "ops.opinfo"  # the one check whose cells take seconds to list
OF_EACH_HANDLER = "handlers.agrees-with-plain"
# The checks whose cells vary with the subject, and the parameter that tells those apart.
VARYING = {OF_EACH_HANDLER: "handler", "methods.behaves-alike": "method"}

# For a baseline with no [catalogue], which tells what else was added after it was written.
AFTER_THE_FIRST_RELEASE = (
    "devices.*",
    "distributed.*",
    "training.*",
    "libraries.*",
    "handlers.*",
    "methods.*",
    "*-scenario",
    "interop.numpy-*",
    "metadata.conversions-can-be-repeated",
    "metadata.joins-ignore-the-order",
    "metadata.*-keep-the-same",
    "ops.wider-copies-lose-no-bits",
    "parameter.shards-keep-their-state",
    "aliasing.own-value-changes-nothing",
    "aliasing.running-statistics-land",
    "compile.one-graph-for-many-sizes",
    "interop.meets-a-sibling",
    "metadata.constructor-*",
    "metadata.differing-*",
    "metadata.factory-uses-its-bits",
    "metadata.factory-ignores-the-default-dtype",
    "parameter.requiring-grad-breaks-nothing",
    "aliasing.declared-rows-are-independent",
    "metadata.rows-keep-their-entries",
    "metadata.*-stay-instances",
    "metadata.named-results-keep-the-class",
    "autograd.grad-is-one-object",
    "autograd.tensor-hooks[hook=module]",
    "module.marked-as-a-buffer",
    "*.torch-*",
    "module.load-state-dict*mode=assign_by_swap*",
    "metadata.later-instances-leave-it-alone",
    "metadata.pickling-adds-no-attribute",
    "metadata.results-work-as-new-ones",
    "metadata.views-keep-their-labels",
    "ops.loops-over-no-rows",
    "ops.stores-no-idle-bytes",
    "module.weak-references-block-nothing",
    "ops.*-shapes",
    "ops.empty-operands",
    "ops.dimensions-in-any-order",
    "ops.rows-by-tensor",
    "ops.views-feed-every-consumer",
    "ops.overrides-*",
    "ops.writes-round-without-bias",
    "compile.*backend=eager*",
    "metadata.edited-state-survives[through=flatten]",
)
SIMULATED = "sim"  # the name of the second device that the lab simulates on the CPU
MOST_RANKS = 16
BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl", SIMULATED: f"cpu:gloo,{SIMULATED}:gloo"}
# The interface that keeps ranks off the network, by system. Windows has none that gloo can name.
LOOPBACKS = {"linux": "lo", "darwin": "lo0"}


def conduct_of(area: str) -> Conduct:
    return CONDUCTS.get(area, Conduct())


def problem_with_ranks(ranks: object) -> str | None:
    if ranks is None or (type(ranks) is int and 1 <= ranks <= MOST_RANKS):
        return None
    is_number = isinstance(ranks, int | float) and abs(ranks) < float("inf")
    nearest = min(max(round(ranks), 1), MOST_RANKS) if is_number else 2  # type: ignore[call-overload]
    return f"ranks must be a whole number from 1 to {MOST_RANKS}; did you mean {nearest}?"
