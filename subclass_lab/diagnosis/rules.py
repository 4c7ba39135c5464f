"""The table. Four questions are asked of a problem, and the first row that applies answers each.

A row is a condition, and an answer or a function that gives it. The cell is run again only when a
row asks its ``Problem`` something, so no rerun happens unless the table gets that far.
"""

from subclass_lab.diagnosis import advice, causes
from subclass_lab.diagnosis.problem import Rules
from subclass_lab.vocabulary.causes import TYPE_LOST, Aspect, Cause, Fault
from subclass_lab.vocabulary.profiles import BREAKS_GRAPHS

_OF_THE_HOOKS = (
    Fault.SHORT_PARTS,
    Fault.GATHERED_DTYPE,
    Fault.GATHERED_IS_KEPT,
    Fault.RELEASED_TOO_EARLY,
)

RULES = Rules(
    # What does it look like? What raises, crashes or hangs in one function is one mistake.
    sign=(
        (lambda p: p.seen.has_stopped, causes.where_it_stopped),
        (lambda p: p.seen.aspect is Aspect.PRECISION, Cause(Fault.IMPRECISE)),
        (causes.only_meets_its_packing, Cause(Fault.MISREPORTS)),
        (lambda p: p.seen.cause, lambda p: p.seen.cause),  # the check has said
        (lambda p: not p.seen.gist or p.seen.manner == "forbidden", causes.the_check),
        (
            lambda p: p.seen.manner == "declined" and p.seen.operator,
            lambda p: Cause(Fault.LACKS_OPERATOR, p.seen.operator),
        ),
        (lambda p: p.seen.mixes_devices, lambda p: Cause(Fault.MIXES_DEVICES, where=p.function)),
        (lambda p: p.seen.lacks, lambda p: Cause(Fault.OPERATION_DROPS, where=f".{p.seen.lacks}")),
        (lambda p: p.seen.symptom.exception == "RecursionError", Cause(Fault.RECURSES)),
        (lambda p: p.seen.manner == "accident", lambda p: Cause(Fault.ACCIDENT, where=p.function)),
        (causes.is_about_a_plain_clone, TYPE_LOST),
        (lambda p: p.is_raised_by_the_class, lambda p: Cause(Fault.RAISES, where=p.function)),
        (True, lambda p: Cause(Fault.RAISES, p.seen.gist)),
    ),
    # Whose is it, and how bad? An answer that is no status says how the lab itself broke.
    status=(
        (lambda p: p.needs_float64, "skip"),
        (lambda p: p.seen.ending == "refused", "unsupported"),  # while the scene was being set
        # Under the compiler, torch declines too, so there the control is asked first.
        (lambda p: p.is_declined and not p.cell.conduct.compiles, "unsupported"),
        (
            lambda p: p.witness and p.seen.manner == p.witness.outcome.manner == "unclaimed",
            "the check itself raised",
        ),
        (lambda p: p.witness and p.stops_plain_tensors, "skip"),
        (lambda p: p.witness and p.is_a_trap_to_mend, "fail"),
        (lambda p: p.witness, "upstream"),
        (lambda p: p.is_the_layers, "the lab's reducer fails its own control"),
        (lambda p: p.seen.has_stopped, "fail"),
        (lambda p: p.seen.manner == "accident" and not causes.follows_the_labs_cycle(p), "fail"),
        # Torch may raise only because an earlier operator has handed it the wrong shape.
        (lambda p: p.cell.ranks and p.may_refuse and p.faulty_call, "fail"),
        (lambda p: p.is_declined, "unsupported"),
        (lambda p: p.may_refuse and causes.is_a_slip_of_the_check(p), "the check itself raised"),
        (
            lambda p: p.may_refuse and p.cell.level == "optional" and not p.is_ruled_out,
            "unsupported",
        ),
        (lambda p: p.cell.level == "advisory" or p.sign.fault is Fault.IMPRECISE, "warn"),
        (True, "fail"),
    ),
    # Which mistake is behind it? Cells with equal causes are one finding.
    cause=(
        (lambda p: p.status == "skip", causes.the_machine),
        (
            lambda p: p.is_torchs and BREAKS_GRAPHS in p.control_flags and p.is_avoidable,
            Cause(Fault.GRAPH_BREAK),
        ),
        (lambda p: p.is_torchs and p.lacks_only_the_bits, Cause(Fault.LAZY_BITS)),
        (lambda p: p.is_torchs, causes.as_the_control_meets_it),
        (lambda p: p.repeats(p.sign.fault), lambda p: p.repeats(p.sign.fault)),
        (lambda p: p.redefinition, causes.the_redefinition),
        (lambda p: p.is_the_classes and p.drops_its_keywords, Cause(Fault.KEYWORDS_DROPPED)),
        (lambda p: p.cuts_the_graph, Cause(Fault.GRAPH_CUT)),
        (lambda p: p.is_the_classes and p.faulty_call, causes.the_faulty_call),
        (lambda p: p.faulty_override, causes.the_faulty_override),
        (lambda p: p.sign.fault in _OF_THE_HOOKS, lambda p: p.because(p.sign, stack=p.methods[:1])),
        (causes.is_inside_its_protocol, causes.the_protocol),
        (causes.keeps_only_its_bytes, Cause(Fault.MISREPORTS)),
        (True, lambda p: p.sign),
    ),
    # What is the author to do? The mixin is offered only if the cell passes with it.
    fix=(
        (
            lambda p: p.cause.fault in advice.OF_TORCH,
            lambda p: advice.OF_TORCH[p.cause.fault],
        ),
        (lambda p: p.is_torchs and p.passes_with_the_mixin, advice.MIXIN),
        (lambda p: p.is_torchs and p.passes_with("lab"), advice.LAYER),
        (lambda p: p.is_torchs and p.cell.workaround, lambda p: p.cell.workaround),
        # The check's fix is for a mistake, so it helps only if some class can pass at all.
        (lambda p: p.is_torchs and not p.is_avoidable, None),
        (
            lambda p: p.is_torchs,
            lambda p: advice.of_check(p.cell, p.profile.has_dispatch),
        ),
        # Trying the mixin after a crash or a hang would be slow. An override comes before it.
        (
            lambda p: not (p.seen.has_stopped or p.methods) and p.passes_with_the_mixin,
            lambda p: f"{p.usual_fix} Or {advice.MIXIN}" if p.usual_fix else advice.MIXIN,
        ),
        (True, lambda p: p.usual_fix),
    ),
)
