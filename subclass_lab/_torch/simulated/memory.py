"""Storages of the simulated device. Each points at a CPU storage, which it keeps as ``host``.

The backend has no allocator, so every method of a storage that would call one is replaced.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from subclass_lab._torch import shell
from subclass_lab._torch.simulated.holes import NotSimulated, lacking
from subclass_lab.vocabulary.areas import SIMULATED

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_base: Any = torch._C.StorageBase
_C: Any = torch._C


def is_simulated(obj: Any) -> bool:
    """For a tensor, a storage or a device."""
    return getattr(obj, "device", obj).type == SIMULATED


def storage_over(host: UntypedStorage) -> Any:
    device = torch.device(SIMULATED, 0)
    storage = _C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host
    return storage


def host_of(storage: Any) -> UntypedStorage:
    if hasattr(storage, "host"):
        return storage.host
    if storage.nbytes():  # a wrapper's
        raise RuntimeError("an illegal memory access: a kernel was given a tensor with no memory")
    storage.host = UntypedStorage(0, device="cpu")
    return storage.host


def caught_up(storage: Any) -> Any:
    """The storage, once it points where its host does after a resize."""
    host = storage.host
    if (storage.data_ptr(), storage.nbytes()) == (host.data_ptr(), host.nbytes()):
        return storage
    if not hasattr(storage, "_swap_data_ptr_"):
        return storage_over(host)  # earlier views keep the old size, and still see every write
    # Torch swaps only between equal sizes, or with an empty storage.
    storage._swap_data_ptr_(storage_over(UntypedStorage(0, device="cpu")))
    storage._swap_data_ptr_(storage_over(host))
    return storage


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor on the same memory."""
    host: Any = _blank(tensor.dtype).detach()
    host.set_(host_of(tensor.untyped_storage()), *_geometry(tensor))
    return _with_the_bits_of(tensor, host)


def on_device(storage: Any, host: Tensor) -> Tensor:
    tensor = _C._acc.create_empty_tensor((0,), host.dtype)
    point(tensor, storage, host)
    return _with_the_bits_of(host, tensor)


def point(tensor: Tensor, storage: Any, like: Tensor) -> None:
    if _geometry(tensor) != _geometry(like) or tensor.untyped_storage() is not storage:
        _SET.redispatch(CPU_KERNEL, tensor, storage, *_geometry(like))


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _with_the_bits_of(source: Tensor, tensor: Tensor) -> Tensor:
    shell.set_bits(tensor, {"conj": source.is_conj(), "neg": source.is_neg()})
    return tensor


@functools.cache
def _blank(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu")


def install() -> None:
    UntypedStorage.__new__ = _new  # type: ignore[method-assign, assignment]
    _replace("new", lambda storage: storage_over(UntypedStorage(0, device="cpu")))
    _replace("resize_", _resize)
    _replace("__getitem__", _item)
    for name in ("_write_file", "_set_from_file", "_byteswap"):
        _replace(name, functools.partial(_through_host, name))
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        _replace(name, lacking("memory that another process can open"))


def _new(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    if device is not None and is_simulated(torch.device(device)):
        return storage_over(_base.__new__(cls, *args, **kwargs))
    return _base.__new__(cls, *args, **kwargs, **{} if device is None else {"device": device})


def _replace(name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(UntypedStorage, name)

    def method(storage: Any, *args: Any) -> Any:
        return (ours if hasattr(storage, "host") else stock)(storage, *args)

    setattr(UntypedStorage, name, method)


def _resize(storage: Any, size: int) -> Any:
    if not hasattr(storage, "_swap_data_ptr_"):
        raise NotSimulated("storages that can be resized, on this torch")
    storage.host.resize_(size)
    return caught_up(storage)


def _item(storage: Any, index: Any) -> Any:
    found = storage.host[index]
    return storage_over(found) if isinstance(index, slice) else found


def _through_host(name: str, storage: Any, *args: Any) -> Any:
    result = getattr(storage.host, name)(*args)
    return storage if result is storage.host else result
