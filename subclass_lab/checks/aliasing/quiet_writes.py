"""Writes that must change nothing, and writes that no schema declares."""

import torch

from subclass_lab.cell.signals import Attempt, Refused, Skip, pass_over, settle
from subclass_lab.oracle.programs import Twins, error_in, lines
from subclass_lab.oracle.values import expect_close
from subclass_lab.subject.instances import Subject
from subclass_lab.subject.traits import require_dense_twin, require_writes
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check

_NO_CHANGE = {
    "itself": "x.copy_(x) \n x.copy_(x.clone()) \n x.data = x.data \n x[:1] = x[:1]",
    "its_value": "x.copy_(p) \n x.mul_(1) \n x.add_(p * 0) \n x[:1] = p[:1]",
    "converted": """
        x.data = x.to(x.dtype).to(x.device)
        x.copy_(x.to(x.dtype, copy=True).to(x.dtype, copy=True))
        x.copy_(x.contiguous().to(x.device, copy=True))
        x.copy_(holder(w=x).to(x.dtype).to(x.device).w)
    """,
}


@check(params=(Param("written", _NO_CHANGE),), level="optional")
def own_value_changes_nothing(subject: Subject, written: str) -> None:
    """Writing an instance's own value back into it, or converting it twice, changes nothing.

    Why: loading, syncing and merging all do so, and a weight that moves each time drifts away.
    Fix: let a decoded value encode to the same again, and copy stored tensors as they are.
    """
    require_dense_twin(subject)
    require_writes(subject)
    attempts: list[Attempt] = []
    for program in lines(written):
        x = subject.make()
        value = subject.read(x)
        if error_in(program, {"x": value.clone(), "p": value.clone()}):
            attempts.append((program, Skip("a plain tensor refuses this too")))
            continue
        with torch.no_grad():
            error = error_in(program, {"x": x, "p": value.clone()})
        if error:
            pass_over(error, program)
            attempts.append((program, Refused(error, program)))
            continue
        attempts.append((program, None))
        what = f"x, after `{program}`" + ", with p its own value" * (
            "p" in program.replace("copy", "")
        )
        expect_close(
            subject.read(x), value, what, Fault.ENCODES_AGAIN if subject.is_lossy else None
        )
    settle(attempts)


@check(level="optional")
def running_statistics_land(subject: Subject) -> None:
    """Batch and instance norm update running statistics that are instances.

    Why: their schemas do not mark that write, so a handler that goes by the schema loses it.
    Fix: treat ``running_mean`` and ``running_var`` as written, or raise.
    """
    statistics = "mean, var = x[0].clone(), y[0].abs(); "
    Twins(subject, context=torch.no_grad).expect(
        [
            statistics + "F.batch_norm(p, mean, var, training=True, momentum=0.9); mean, var",
            statistics + "F.instance_norm(p.t()[None], mean, var, momentum=0.9); mean, var",
        ]
    )
