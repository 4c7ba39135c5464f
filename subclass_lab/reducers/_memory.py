"""Allocate and copy storages."""

import ctypes
import mmap
import sys
from typing import Any

import torch

from subclass_lab._torch import files

_LARGE = 4 * 2**20
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def allocate(size: int) -> torch.UntypedStorage:
    """CPU memory that is about to be overwritten whole."""
    storage = torch.UntypedStorage(size, device="cpu")
    if _madvise is not None and size >= _LARGE:
        # Page faults take longer than the copy itself, and huge pages have 512 times fewer.
        skipped = -storage.data_ptr() % mmap.PAGESIZE
        start, length = storage.data_ptr() + skipped, size - skipped
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return storage


def deep_copy(storage: torch.UntypedStorage, memo: dict[Any, Any]) -> torch.UntypedStorage:
    """Copies each storage once, also counting the copies that stock code makes with ``memo``."""
    copies, key = files.copied_storages(memo), files.storage_identity(storage)
    if key not in copies:
        on_cpu = storage.device.type == "cpu"
        copies[key] = allocate(storage.nbytes()).copy_(storage) if on_cpu else storage.clone()
    return copies[key]
