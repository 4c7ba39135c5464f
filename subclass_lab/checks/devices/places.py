"""Where an instance and its parts are."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import simulated
from subclass_lab.cell.signals import Inconclusive, NotRun, Skip, Violation, may_refuse, refusable
from subclass_lab.oracle.values import mismatch
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.subject.specimen import VARIANT_SEED
from subclass_lab.subject.traits import trait
from subclass_lab.vocabulary.causes import Cause, Fault
from subclass_lab.vocabulary.checks import Param

CPU = torch.device("cpu")
DIRECTION = Param.of("direction", "out", "back")


@InScripts.LEFT_OUT
def second_device(subject: Subject, needs_values: bool = True) -> torch.device:
    """Where none can be simulated, ``meta`` still shows whether every part moves."""
    if subject.info.ranks:
        raise Skip("its ranks decide which device it is on")
    if not subject.has_values:
        raise Skip("it holds no values")
    if subject.device.type != "cpu":
        return CPU
    if not (reason := simulated.why_impossible()):
        return simulated.simulated_device()
    if needs_values:
        raise NotRun(reason)
    return torch.device("meta")


def built_on(subject: Subject, device: torch.device, variant: int = 0) -> Any:
    """By its own factory, from an input on that device."""
    recipe = subject.recipe._replace(seed=subject.recipe.seed + VARIANT_SEED * variant)
    subject.require_a_factory()
    return recipe.build(recipe.dense().to(device))


def as_it_comes_on(subject: Subject, device: torch.device) -> Any:
    """A live instance has no factory to say what belongs there, only a move."""
    return subject.make().to(device) if subject.is_live else built_on(subject, device)


@trait
def kept_on_the_cpu(subject: Subject) -> frozenset[str]:
    """Parts that its factory leaves there, and that its value does without, such as an affine."""
    with may_refuse():
        there = second_device(subject, needs_values=False)
        x = subject.make() if there == CPU else as_it_comes_on(subject, there)
        if x.is_meta or not subject.read(x).is_cpu:
            parts = snapshot.tensors_with_memory(x).items()
            left = frozenset(path for path, part in parts if part.is_cpu)
            # If nothing has moved, reading has only copied the value across.
            if snapshot.tensors_with_memory(subject.make()).keys() - left:
                return left
    return frozenset()


@InScripts.LEFT_OUT
def _exempt(subject: Subject) -> frozenset[str]:
    return kept_on_the_cpu(subject)


def expect_on(
    subject: Subject, x: Tensor, device: torch.device, what: str, cause: Cause | Fault
) -> None:
    """It ends the check, since an instance that is on two devices cannot be read."""
    if x.device.type != device.type:
        raise Violation(f"{what} reports {x.device}, not {device}", cause)
    exempt = _exempt(subject)
    for path, part in _parts_with_values(subject, x).items():
        is_exempt = path in exempt and part.is_cpu
        if not is_exempt and part.device.type != device.type:
            raise Violation(
                f"{what} reports {device}, but its {path} is on {part.device}", cause, path
            )


@InScripts.FINDS_PARTS
def _parts_with_values(subject: Subject, x: Tensor) -> dict[str, Tensor]:
    """And those on ``meta`` that hold values in a new instance."""
    parts = snapshot.walk(x, subject.info.ignore)
    on_meta = {path: part for path, part in parts if type(part) is Tensor and part.is_meta}
    held = snapshot.tensors_with_memory(subject.make()) if on_meta else {}
    emptied = {path: part for path, part in on_meta.items() if path in held}
    return snapshot.tensors_with_memory(x, subject.info.ignore) | emptied


@InScripts.LEFT_OUT
def _is_wholly_on(subject: Subject, x: Tensor, device: torch.device) -> bool:
    with contextlib.suppress(Violation), probing():
        expect_on(subject, x, device, "", Fault.LEFT_BEHIND)
        return True
    return False


@trait
def fault_of_a_move(subject: Subject) -> Fault | None:
    """What is wrong with the plainest one."""
    with may_refuse():
        there, x = second_device(subject), subject.make()
        result = x.to(there)
        if not _is_wholly_on(subject, x, subject.device):
            return Fault.MOVES_THE_ORIGINAL
        if not _is_wholly_on(subject, result, there):
            return Fault.LEFT_BEHIND
        if mismatch(subject.read(result).cpu(), subject.read(x).cpu()):
            return Fault.MOVE_CHANGES
    return None


@InScripts.LEFT_OUT
def require_moves(subject: Subject) -> None:
    """For a check that takes them for granted."""
    there = second_device(subject)
    if fault := fault_of_a_move(subject):
        raise Inconclusive(f"{fault.value}; see devices.move-takes-everything")
    with refusable():
        subject.make().to(there)


@InScripts.LEFT_OUT
def unless_left_behind(subject: Subject, cause: Fault) -> Fault:
    """A part that a move forgets is forgotten by other operators too."""
    return Fault.LEFT_BEHIND if fault_of_a_move(subject) is Fault.LEFT_BEHIND else cause


@InScripts.LEFT_OUT
def left_by_a_module(subject: Subject) -> Fault:
    """If a tensor moves whole, the part was lost when the module assigned that to ``.data``."""
    return fault_of_a_move(subject) or Fault.DATA_SETTER


def made_on(subject: Subject, device: torch.device, variant: int = 0) -> Any:
    """An instance there, by whichever way works."""
    if device.type == subject.device.type:
        return subject.make(variant=variant)
    if _builds_there(subject):
        return built_on(subject, device, variant)
    require_moves(subject)
    x = subject.make(variant=variant).to(device)
    if not isinstance(x, subject.cls):
        raise Inconclusive(f"neither its factory nor a move gives an instance on {device}")
    return x


@InScripts.LEFT_OUT
def _builds_there(subject: Subject) -> bool:
    there = second_device(subject)
    with may_refuse(), probing():
        x = built_on(subject, there)
        return type(x) is subject.cls and _is_wholly_on(subject, x, there)
    return False


@InScripts.LEFT_OUT
def ends(subject: Subject, direction: str, needs_values: bool = True) -> tuple[Any, Any]:
    """Where a move starts, and where it goes. "out" is away from the CPU."""
    there = second_device(subject, needs_values or direction == "back")
    accelerator = subject.device if there == CPU else there
    return (CPU, accelerator) if direction == "out" else (accelerator, CPU)
