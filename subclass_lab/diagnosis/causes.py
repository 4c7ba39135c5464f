"""The conditions and the answers that are too long for their row of the table."""

import dataclasses

from subclass_lab.cell.location import function_of, is_labs, user_frame, within_its_package
from subclass_lab.diagnosis.problem import Problem
from subclass_lab.vocabulary.causes import (
    GATHER_HOOKS,
    OF_GEOMETRY,
    PROTOCOLS,
    WRONG_WRITES,
    Aspect,
    Cause,
    Fault,
)
from subclass_lab.vocabulary.outcomes import Frame, Outcome, inconclusive
from subclass_lab.vocabulary.workflows import plainer_check

# What a protocol method of the class's own accounts for, if one ran.
_OF_ROUND_TRIPS = {
    *(Fault.CHECK, Fault.RAISES, Fault.RECURSES, Fault.ROUND_TRIP_LOSES, Fault.OPERATION_DROPS),
    *(Fault.RESETS, Fault.CHANGES_INPUT, Fault.SHARES_STATE, Fault.COPY_IS_ORIGINAL),
    *(Fault.IDENTITY_LOST, Fault.CYCLE_BROKEN, Fault.VIEWS_SEPARATE, Fault.DATA_SETTER),
    Fault.ACCIDENT,
}


def the_check(p: Problem) -> Cause:
    return Cause(Fault.CHECK, plainer_check(p.cell.check))


def where_it_stopped(p: Problem) -> Cause:
    stack = p.seen.stack
    elsewhere = stack and not is_labs(stack[0].file) and within_its_package(stack[0].file)
    fault = Fault.CRASHES if p.seen.ending == "crash" else Fault.HANGS
    fault = p.seen.cause.fault if p.seen.cause else fault
    return Cause(fault, where=p.function or elsewhere or p.cell.check)


def is_about_a_plain_clone(p: Problem) -> bool:
    """Torch copies a wrapper with ``clone``, and raises if that loses the type."""
    is_copying = p.seen.stack and p.seen.stack[0].function == "__deepcopy__"
    return bool(is_copying and p.seen.manner in (None, "stated") and p.trace("clone_is_plain"))


def only_meets_its_packing(p: Problem) -> bool:
    """A round trip or a move that leaves a packed class its bare bytes has lost the value."""
    is_a_loss = p.seen.cause and p.seen.cause.fault in (Fault.ROUND_TRIP_LOSES, Fault.MOVE_CHANGES)
    return p.profile.misreports and p.seen.aspect in OF_GEOMETRY and not (p.seen.path or is_a_loss)


def keeps_only_its_bytes(p: Problem) -> bool:
    """Torch copies, loads and sends the storage of a packed class, and not what unpacks it."""
    is_of_the_value = p.seen.aspect in (*OF_GEOMETRY, Aspect.ELEMENTS) and not p.seen.path
    return p.profile.misreports and p.is_the_classes and is_of_the_value


def is_a_slip_of_the_check(p: Problem) -> bool:
    """Torch's C++ code raises the other slips too, and a line of torch code is no check's own."""
    is_pythons = p.seen.symptom.exception not in ("IndexError", "ValueError")
    return p.seen.manner == "unclaimed" and is_pythons and p.seen.stack[0].function != "<module>"


def the_machine(p: Problem) -> Outcome:
    return inconclusive(f"{Fault.TORCH_FAILS.value} ({p.seen.message})", Fault.TORCH_FAILS)


def follows_the_labs_cycle(p: Problem) -> bool:
    """A cycle that a round trip's check ties makes sound code recurse, too."""
    return p.sign.fault is Fault.RECURSES and p.cell.reducer is not None


def as_the_control_meets_it(p: Problem) -> Cause:
    """That is the same for every subject, so a fault of torch is one finding in a whole run."""
    assert p.witness
    profile = p.profile._replace(class_files=(), misreports=False)
    reruns = p.reruns._replace(trace=lambda question: None)
    sign = dataclasses.replace(p, seen=p.witness.outcome, profile=profile, reruns=reruns).sign
    return (
        Cause(Fault.RAISES, p.witness.outcome.symptom.gist)
        if sign.fault is Fault.ACCIDENT
        else sign
    )


def the_faulty_call(p: Problem) -> Outcome:
    """Operators share a cause if one handler serves them, or a fallback that is wrong."""
    call = p.faulty_call
    assert call
    if call.is_a_lookup_by_key:
        return Outcome("skip", "it looks rows up by key, not by position")
    if call.fault:
        cause = Cause(call.fault)
    elif call.served_by == "wrong fallback":
        cause = WRONG_WRITES if call.is_write else Cause(Fault.WRONG_FALLBACK, "results")
    elif call.line is None:
        cause = Cause(Fault.WRONG_OPERATOR, call.family)
    elif call.served_by == "handler":
        cause = Cause(Fault.WRONG_HANDLER, where=function_of(call.line))
    else:
        branch = f"{within_its_package(call.line.file)}:{call.line.line}"
        cause = Cause(Fault.WRONG_HANDLER, where=branch)
    message = f"{p.seen.message}; underneath, {call.operator} {call.symptom}"
    # The line that was seen only meets the mix, or is only that of the handler that was called.
    stack = () if p.seen.mixes_devices or (p.seen.call and call.line) else p.seen.stack
    stack = stack or tuple(filter(None, [call.line]))
    found = p.because(cause, message=message, operator=call.operator, stack=stack)
    return p.repeats(cause.fault) or found


def the_redefinition(p: Problem) -> Outcome:
    assert p.redefinition
    family, is_declared = p.redefinition
    if is_declared:
        return Outcome("skip", f"it uses `{family}`, which is declared to have another meaning")
    return p.because(Cause(Fault.REDEFINES), message=f"{p.seen.message}; it overrides `{family}`")


def the_faulty_override(p: Problem) -> Outcome:
    line = p.faulty_override
    assert line
    return p.because(Cause(Fault.OWN_METHOD, line.function), stack=(line,))


def _line(p: Problem) -> Frame | None:
    """A line that misses an attribute only notices the loss."""
    is_lost = p.sign.fault is Fault.OPERATION_DROPS
    return None if is_lost else user_frame(p.seen.stack, p.profile.class_files)


def is_inside_its_protocol(p: Problem) -> bool:
    if p.cell.source or not (names := p.method_names):
        return False
    # Torch refuses what the method asks of it, whichever handler passed that on.
    is_torchs = not p.is_raised_by_the_class and p.sign.fault is not Fault.ACCIDENT
    if is_torchs and any(frame.function in names for frame in p.own_frames):
        return True
    is_elsewhere = (line := _line(p)) and line in p.own_frames and line.function not in names
    is_promised = bool(p.cell.ranks) and p.is_ruled_out
    return p.sign.fault in _OF_ROUND_TRIPS and (is_promised or not is_elsewhere)


def the_protocol(p: Problem) -> Outcome:
    """Cells that fail through one method share a cause, and point at that method."""
    name = p.method_names[0]
    fault = (PROTOCOLS | GATHER_HOOKS).get(name)
    cause = Cause(fault) if fault else Cause(Fault.OWN_METHOD, name)
    return p.because(cause, stack=p.seen.stack if _line(p) else p.methods[:1])
