"""Operators, writes and training on another device, and between two."""

from collections.abc import Iterable
from typing import Any

import torch

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.signals import (
    Attempt,
    Inconclusive,
    Raised,
    Skip,
    Violation,
    expect,
    refusable,
    refusal,
    settle,
    undoubted,
)
from subclass_lab.checks.devices import places
from subclass_lab.checks.devices.places import DIRECTION, expect_on, made_on
from subclass_lab.oracle.programs import Twins, error_in, lines, operands, run
from subclass_lab.oracle.tolerance import SEVERAL_STEPS
from subclass_lab.oracle.twins import expect_agreement
from subclass_lab.subject.forms import Make
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.traits import why_no_dense_twin
from subclass_lab.subject.workloads import workload
from subclass_lab.subject.writes import holder
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param, check

_OPERATIONS = {
    "pointwise": """
        x * 2
        x + y
        x * p
        p - x
        x.relu()
        x > 0
        torch.where(p > 0, x, y)
        x * torch.tensor(2.0, device="cpu")
    """,
    "reduce": """
        x.sum()
        x.mean(0)
        x.max(0)
        x.softmax(-1)
        x.norm()
    """,
    "product": """
        x @ m
        p.t() @ x
        F.linear(p, x)
        F.linear(p, x, p @ v)
        F.embedding(torch.tensor([1, 0], device=x.device), x)
    """,
    "view": """
        x.t()
        x[1:]
        x[0]
        x[[1, 0]]
        x[p > 0]
        x.view(-1)
        x.chunk(2)
        x.t().contiguous()
        x.detach()
    """,
    "copy": """
        x.clone()
        x.to(torch.bfloat16)
        torch.cat([x, y])
        torch.stack([x, y])
        x.tolist()
        torch.zeros_like(x)
        x.new_zeros(x.shape)
        x.new_ones(2, 3)
    """,
    "write": """
        x.mul_(2)
        x.add_(p)
        x.copy_(y)
        x.copy_(p)
        x.zero_()
        x[0] = 1
        p.copy_(x)
    """,
    "device_argument": """
        torch.zeros_like(x, device={here})
        x.new_zeros(x.shape, device={here})
    """,
}
_UNCOMPARED = lines("""
    F.dropout(x)
    torch.rand_like(x)
    x.normal_()
    repr(x)
""")


@InScripts.LEFT_OUT
def _sound_here(subject: Subject, programs: Iterable[str], backward: bool = False) -> list[str]:
    """Those that are right on the subject's own device. The other areas report the rest."""
    return undoubted({program: _doubt_here(subject, program, backward) for program in programs})


def _doubt_here(subject: Subject, program: str, backward: bool) -> Skip | None:
    try:
        with probing():
            if why_no_dense_twin(subject) or program in _UNCOMPARED:
                run(program, operands(subject, program))
            else:
                Twins(subject, backward=backward).expect([program])
    except Skip as reason:
        return reason
    except Violation:
        return Skip("it is wrong on its own device already")
    except (Exception, Raised):
        return Skip("it refuses this on its own device too")
    return None


def _expect_right_there(subject: Subject, programs: list[str], make: Make) -> None:
    """The results, and every part of them, are where a plain tensor's would be."""
    compared = [program for program in programs if program not in _UNCOMPARED]
    attempts: list[Attempt] = []
    misplacing = places.unless_left_behind(subject, Fault.MISPLACES)
    for program in programs:
        variables = operands(subject, program, make)
        try:
            with torch.no_grad():
                result = run(program, variables)
        except Exception as error:
            attempts.append((program, refusal(error, program)))
            continue
        attempts.append((f"the place of {program}", None))
        for tensor in dispatch.tensors_in([result, variables["x"]]):
            what = f"in `{program}`, a {type(tensor).__name__}"
            expect_on(subject, tensor, tensor.device, what, misplacing)
    settle(attempts)
    if compared and not why_no_dense_twin(subject):
        Twins(subject, make, context=torch.no_grad).expect(compared)


@check(params=(DIRECTION,), level="optional")
def empty_like_takes_a_device(subject: Subject, direction: str) -> None:
    """``empty_like(x, device=...)`` is wholly on that device.

    Why: offloading makes its buffers so, and ``Module.to_empty`` its weights.
    Fix: pass ``device`` on to every tensor that you allocate.
    """
    start, there = places.ends(subject, direction, needs_values=False)
    buffer = torch.empty_like(made_on(subject, start), device=there)
    cause = places.unless_left_behind(subject, Fault.MISPLACES)
    expect_on(subject, buffer, there, "torch.empty_like(x, device=there)", cause)


@check(level="optional")
def factory_follows_its_input(subject: Subject) -> None:
    """From an input on another device, the factory builds an equal instance there.

    Why: a table or a constant that is made on the CPU stops a model that is built on the GPU.
    Fix: make every tensor in the constructor with ``device=dense.device``.
    """
    there = places.second_device(subject)
    seed_torch(0)
    x = places.built_on(subject, there)
    expect_on(subject, x, there, "the new instance", Fault.MISPLACES)
    got, due = subject.read(x).cpu(), subject.read(subject.make()).cpu()
    expect_agreement(subject, got, due, "its value", None, SEVERAL_STEPS)


@check(
    params=(Param("family", {**_OPERATIONS, "random": "\n".join(_UNCOMPARED)}),), level="optional"
)
def computes_there(subject: Subject, family: str) -> None:
    """What works on one device works on another, and makes no tensor anywhere else.

    Why: a constant, an index or noise that is made on the CPU passes every test without a GPU.
    Fix: make tensors inside a handler with ``new_zeros``, ``zeros_like`` or ``device=``.
    """
    there = places.second_device(subject)
    programs = _sound_here(subject, lines(family.format(here=repr(str(subject.device)))))
    _expect_right_there(subject, programs, lambda variant: made_on(subject, there, variant))


_CACHED = lines("""
    x * 2
    x.sum()
    x @ m
    F.linear(p, x)
    x.t().contiguous()
    x[0]
""")


@check(params=(Param.of("via", "tensor", "module"),), level="optional")
def computes_after_a_move(subject: Subject, via: str) -> None:
    """An instance that has been used, and is then moved, computes on its new device.

    Why: a decoded copy or a table that the first call cached stays where that call ran.
    Fix: drop or move caches in a move, and key a shared one by device.
    """
    there = places.second_device(subject)
    places.require_moves(subject)
    programs = _sound_here(subject, _CACHED)
    left_behind = places.left_by_a_module(subject) if via == "module" else Fault.LEFT_BEHIND

    def used_then_moved(variant: int) -> Any:
        x = subject.make(variant=variant)
        x = subject.parameter(x, False) if via == "module" else x
        for program in programs:
            error_in(program, operands(subject, program, lambda _: x))
        result: Any = holder(w=x).to(there).w if via == "module" else x.to(there)
        expect_on(subject, result, there, "after the move, it", left_behind)
        return result

    _expect_right_there(subject, programs, used_then_moved)


_ACROSS = {
    "instance": "x.copy_({y}); x.copy_({y}, non_blocking=True)",
    "plain": "x.copy_({p})",
    "into_plain": "q = {p}; q.copy_(x); q",
    "load_state_dict": "holder(w=x).load_state_dict(dict(w={y})); None",
}


@check(params=(DIRECTION, Param("source", _ACROSS)), level="optional")
def copy_across_lands(subject: Subject, direction: str, source: str) -> None:
    """``copy_`` takes a source on another device, and leaves each tensor where it is.

    Why: that is how a checkpoint from the CPU gets into a model on the GPU, and a weight back out.
    Fix: copy each part into the memory that the instance has; do not adopt the source's.
    """
    start, there = places.ends(subject, direction)
    places.require_moves(subject)
    _sound_here(subject, [source.format(y="y", p="p.clone()")])
    program = source.format(y=f"y.to({str(start)!r})", p=f"p.to({str(start)!r})")
    _expect_right_there(subject, [program], lambda variant: made_on(subject, there, variant))


_GRADIENTS = lines("""
    {x} * {p}
    F.linear({p}, {x})
    {x}.sum() * {p}
""")


@check(params=(Param.of("leaf", "there", "here"),), level="optional")
def gradients_follow(subject: Subject, leaf: str) -> None:
    """Gradients are right on another device, and flow back through a move.

    Why: in a pipeline or with offloading, the leaf is on one device and the loss on another.
    Fix: let autograd see the move, and make the tensors of ``backward`` on the gradient's device.
    """
    there = places.second_device(subject)
    places.require_moves(subject)
    sound = _sound_here(subject, [line.format(x="x", p="p") for line in _GRADIENTS], True)
    if leaf == "there":
        Twins(subject, lambda variant: made_on(subject, there, variant), True).expect(sound)
    else:
        x, p = (f"{name}.to({str(there)!r})" for name in "xp")
        programs = [t.format(x=x, p=p) for t in _GRADIENTS if t.format(x="x", p="p") in sound]
        Twins(subject, backward=True).expect(programs)


def _two_steps(subject: Subject, first: torch.device, second: torch.device) -> tuple[Any, Any]:
    """The second with a new optimizer, which has loaded the state of the first."""
    work, state = workload(subject), None
    module: Any = holder(w=subject.parameter(made_on(subject, first), True))
    for device in (first, second):
        module.zero_grad()
        module.to(device)
        expect_on(
            subject,
            module.w,
            device,
            "after module.to(device), the weight",
            places.left_by_a_module(subject),
        )
        optimizer = torch.optim.Adam(module.parameters(), lr=0.5, eps=0.01, foreach=False)
        if state:
            optimizer.load_state_dict(state)
        work.forward(module.w, work.inputs()[1].to(device)).sum().backward()
        optimizer.step()
        state = optimizer.state_dict()
    return module.w, optimizer.state[module.w]


@check(params=(DIRECTION,), level="optional")
def optimizer_state_follows(subject: Subject, direction: str) -> None:
    """Training goes on after a move: gradient and optimizer state are on the weight's device.

    Why: a run is resumed on another device by loading the optimizer's state, which moves it.
    Fix: honour ``device`` in ``zeros_like`` and ``to``, also beside a ``dtype``.
    """
    start, there = places.ends(subject, direction)
    subject.require_leaf()
    places.require_moves(subject)
    with refusable():
        due, _ = _two_steps(subject, subject.device, subject.device)
    weight, state = _two_steps(subject, start, there)
    if weight.grad is None or due.grad is None:
        expect(due.grad is None, "after the move it gets no gradient", Fault.GRAPH_CUT)
        raise Inconclusive("it gets no gradient; see autograd.gradients")
    for name, tensor in {
        "weight": weight,
        "gradient": weight.grad,
        "mean": state["exp_avg"],
    }.items():
        expect_on(subject, tensor, there, f"the {name}", Fault.MISPLACES)
    got, wanted = subject.read(weight).cpu(), subject.read(due).cpu()
    expect_agreement(subject, got, wanted, "the weight after two steps", None, SEVERAL_STEPS)
