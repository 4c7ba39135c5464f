"""The ways to write to a tensor."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from subclass_lab._script_forms import InScripts, script_form_of
from subclass_lab._torch import modules, shell
from subclass_lab.cell.ledger import current_ledger
from subclass_lab.cell.signals import Inconclusive, Raised, Refused, Skip, may_refuse, refusal
from subclass_lab.subject.inference import LARGEST_INTEGER, identical, is_inexact
from subclass_lab.subject.instances import Subject, probing
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.checks import Param

# Writes to its first argument. The second is another tensor of the same type and shape.
Write = Callable[[Any, Any], object]


def holder(**tensors: Tensor) -> torch.nn.Module:
    """A module with these parameters and buffers."""
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.nn.Parameter):
            module.register_parameter(name, tensor)
        else:
            module.register_buffer(name, tensor)
    return module


FUTURE = Param.of("future", "default", "overwrite", "swap")


def set_future(flag: str) -> None:
    """How a module converts its tensors. It is put back after the cell."""
    torch.__future__.set_overwrite_module_params_on_conversion(flag == "overwrite")
    torch.__future__.set_swap_module_params_on_conversion(flag == "swap")


def _set_item(x: Any, other: Any) -> None:
    x[0] = 0


def _assign_data(x: Any, other: Any) -> None:
    x.data = other


def _step(x: Any, other: Any) -> None:
    x.grad = other.detach()
    torch.optim.SGD([x], lr=0.5).step()
    x.grad = None


WRITES: dict[str, Write] = {
    "copy_": lambda x, other: x.copy_(other),
    "mul_": lambda x, other: x.mul_(2),
    "add_": lambda x, other: x.add_(other),
    "zero_": lambda x, other: x.zero_(),
    "setitem": _set_item,
    "out": lambda x, other: torch.add(other, other, out=x),
    "foreach": lambda x, other: modules.multiply_as_a_list(x, 2),
    "view": lambda x, other: x[:1].mul_(2),
    "detached": lambda x, other: x.detach().mul_(2),
    "data": lambda x, other: x.data.mul_(2),
    "assign_data": _assign_data,
    "load_state_dict": lambda x, other: holder(w=x).load_state_dict({"w": other}),
    "optimizer": _step,
}
WRITE = Param.of("write", *WRITES)
NOT_WRITABLE = (Refused, Skip)


def require_views(subject: Subject) -> None:
    """For what holds only of true aliases. That a write through one lands is checked regardless."""
    if not subject.info.views:
        raise Skip("its format cannot alias (views=False)")


def leaves_the_inputs_range(value: Tensor) -> bool:
    return not is_inexact(value) and bool((value > LARGEST_INTEGER).any())


def overwrite(subject: Subject, instance: Tensor) -> None:
    """Change the value of ``instance`` through the class's own operations."""
    before = subject.read(instance)
    refusals: list[Raised] = []
    # Integers may be indices, which doubling would put out of range.
    for name in ("mul_", "copy_", "zero_") if is_inexact(before) else ("copy_", "zero_", "mul_"):
        try:
            with torch.no_grad():
                WRITES[name](instance, subject.make(variant=2))
        except Exception as error:
            refusals.append(refusal(error))
        if not identical(subject.read(instance), before):
            return
    raise refusals[0] if refusals else Inconclusive("no write to it lands")


@contextlib.contextmanager
def scribbled(tensor: Tensor) -> Iterator[None]:
    """Flip the bytes under a tensor for a while. It needs no help from the class."""
    memory = shell.byte_tensor(shell.storage_of(tensor))
    ledger = current_ledger() or SimpleNamespace(asks_the_invariant=False)
    asked, ledger.asks_the_invariant = ledger.asks_the_invariant, True  # it is we who break it
    memory.bitwise_not_()
    try:
        yield
    finally:
        memory.bitwise_not_()
        ledger.asks_the_invariant = asked


@script_form_of(scribbled)
@contextlib.contextmanager
def _scribbled(tensor: Tensor) -> Iterator[None]:
    saved = shell.byte_tensor(tensor.untyped_storage()).clone()
    tensor.untyped_storage().fill_(1)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        shell.byte_tensor(tensor.untyped_storage()).copy_(saved)


@InScripts.LEFT_OUT
def conversion_fault(subject: Subject, dtype: torch.dtype) -> Fault:
    """If ``to`` gives the right plain tensor, what goes wrong is ``Module.to`` assigning it."""
    with may_refuse(), probing():
        cast = subject.make().to(dtype)
        if shell.has_dispatch(subject.cls) and type(cast) is Tensor and cast.dtype is dtype:
            return Fault.DATA_SETTER
    return Fault.DTYPE_NOT_CONVERTED
