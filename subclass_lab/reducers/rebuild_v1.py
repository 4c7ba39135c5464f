"""Stored format, version 1: the functions of ours that pickles and files may name.

Import paths and arguments here are permanent; a change of format gets a new module. The functions
in ``ALLOWLISTED`` can be called by any file under ``weights_only=True``, so they trust no argument.
"""

from pickle import UnpicklingError
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import dispatch, files, shell
from subclass_lab.reducers import _memory
from subclass_lab.reducers._state import checks_its_state, set_state

__all__: list[str] = []

_FLAG_VALUES = {
    shell.POLICY: ("sizes", "strides"),
    "dispatch_device": (True,),
    "dispatch_layout": (True,),
}
_BIT_VALUES = {"conj": (True,), "neg": (True,)}
_ALIGNMENT = 16  # of complex128, the widest element


def wrapper(
    cls: type[Tensor],
    dtype: torch.dtype,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    offset: int,
    layout: torch.layout,
    device: torch.device,
    requires_grad: bool,
    bits: shell.Flags,
    flags: shell.Flags,
) -> Tensor:
    """A wrapper subclass that has dispatch flags, or a conjugate or negative bit."""
    _check_class(cls, flags)
    _require(shell.has_dispatch(cls), "a wrapper class needs __torch_dispatch__", cls)
    check_geometry(dtype, size, stride, offset, requires_grad, bits)
    _require(isinstance(layout, torch.layout), "layout must be a torch.layout", layout)
    _require(isinstance(device, torch.device), "device must be a torch.device", device)
    device = torch.device(files.restore_location(device))
    described = shell.Shell(size, stride, offset, dtype, device, layout, requires_grad, bits, flags)
    return shell.make_wrapper(cls, described)


def subclass(cls: type[Tensor], data: Tensor, requires_grad: bool, flags: shell.Flags) -> Tensor:
    """A leaf of type ``cls`` on the memory of the plain tensor ``data``."""
    _check_class(cls, flags)
    _require(type(data) is Tensor, "data must be a plain tensor", type(data))
    _require(type(requires_grad) is bool, "requires_grad must be a bool", requires_grad)
    return shell.make_subclass(cls, data, requires_grad, flags)


def meta_tensor(
    dtype: torch.dtype,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    offset: int,
    requires_grad: bool,
    bits: shell.Flags,
) -> Tensor:
    """A meta tensor that has a storage offset, or a conjugate or negative bit."""
    check_geometry(dtype, size, stride, offset, requires_grad, bits)
    empty = torch.UntypedStorage(0, device="meta")  # set_ grows it to fit
    described = shell.Shell(
        size, stride, offset, dtype, empty.device, torch.strided, requires_grad, bits, {}
    )
    return shell.make_plain(empty, described).requires_grad_(requires_grad)


def storage(data: Any, device: str) -> torch.UntypedStorage:
    """Memory in a pickle. A writable out-of-band buffer is adopted; anything else is copied."""
    view = memoryview(data).cast("B")
    rebuilt = None
    # In-band data arrives as bytes or a bytearray. An adopted storage cannot be resized.
    if not isinstance(data, bytes | bytearray) and len(view) and not view.readonly:
        rebuilt = torch.frombuffer(view, dtype=torch.uint8).untyped_storage()
    if rebuilt is None or rebuilt.data_ptr() % _ALIGNMENT:
        rebuilt = _memory.allocate(len(view))
        shell.storage_bytes(rebuilt)[:] = view
    if device == "cpu":
        return rebuilt
    return torch.serialization.default_restore_location(rebuilt, device)


def strided(
    memory: torch.UntypedStorage,
    dtype: torch.dtype,
    size: tuple[int, ...],
    stride: tuple[int, ...],
    offset: int,
    bits: shell.Flags | None,
) -> Tensor:
    """A plain tensor in a pickle. Torch's function spends most of its time seeking a fake mode."""
    if dispatch.makes_fake_tensors():  # which cannot stand on real memory
        flat = torch.empty(memory.nbytes() // dtype.itemsize, dtype=dtype, device=memory.device)
        fake = flat.as_strided(size, stride, offset).detach()
        shell.set_bits(fake, bits or {})
        return fake
    described = shell.Shell(
        size, stride, offset, dtype, memory.device, torch.strided, False, bits or {}, {}
    )
    return shell.make_plain(memory, described)


def state(tensor: Tensor, saved: Any) -> None:
    """Restore the state of a tensor that its own attributes refer back to."""
    if checks_its_state(type(tensor)):
        tensor.__setstate__(saved)
    else:
        set_state(tensor, saved)


def _require(holds: bool, rule: str, got: object) -> None:
    if not holds:
        raise UnpicklingError(f"invalid tensor record: {rule}, got {got!r:.80}")


def _check_options(name: str, options: Any, allowed: dict[str, Any]) -> None:
    valid = type(options) is dict and all(
        type(value) in (str, bool) and value in allowed.get(key, ())
        for key, value in options.items()
    )
    _require(valid, f"{name} must be a dict within {allowed}", options)


def _check_class(cls: Any, flags: Any) -> None:
    _require(isinstance(cls, type) and issubclass(cls, Tensor), "expected a Tensor class", cls)
    _check_options("flags", flags, _FLAG_VALUES)
    _require(not flags or shell.has_dispatch(cls), "dispatch flags need __torch_dispatch__", cls)


def check_geometry(
    dtype: Any, size: Any, stride: Any, offset: Any, requires_grad: Any, bits: Any
) -> None:
    _require(isinstance(dtype, torch.dtype), "dtype must be a torch.dtype", dtype)
    for name, numbers in (("size", size), ("stride", stride), ("offset", (offset,))):
        valid = type(numbers) is tuple and all(type(n) is int and 0 <= n < 2**63 for n in numbers)
        _require(valid, f"{name} must hold non-negative integers", numbers)
    _require(len(size) == len(stride), "size and stride must be equally long", (size, stride))
    _require(type(requires_grad) is bool, "requires_grad must be a bool", requires_grad)
    _check_options("bits", bits, _BIT_VALUES)
    _require("conj" not in bits or dtype.is_complex, "conj needs a complex dtype", dtype)


ALLOWLISTED: list[Any] = [wrapper, subclass, meta_tensor]
torch.serialization.add_safe_globals(ALLOWLISTED)
