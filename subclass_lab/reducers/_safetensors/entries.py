"""Lay the memory of tensors out as entries, each byte once and without copying it."""

import itertools
import math
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import torch

from subclass_lab._torch import files, shell
from subclass_lab.reducers._safetensors.nodes import Node, extent

# Those that safetensors has a name for. Any other is stored as bytes.
_NAMES = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
_NAMES += "complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
_NAMES += "float4_e2m1fn_x2"
_DTYPES = {getattr(torch, name): name for name in _NAMES.split() if hasattr(torch, name)}


def _is_an_entry(dtype: torch.dtype, size: tuple[int, ...]) -> bool:
    """Safetensors counts the two numbers in a byte of float4 along the last axis."""
    return dtype in _DTYPES and bool(size or not _DTYPES[dtype].endswith("_x2"))


class StoredBytes(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    address: int
    length: int
    owner: object  # keeps that memory alive


class Window(NamedTuple):
    """A tensor's part of a storage, in bytes, and the node that is to say where it went."""

    start: int
    end: int
    storage: torch.UntypedStorage
    described: shell.Shell
    node: Node
    name: str
    is_top: bool  # a value of the state dict itself, which other readers will look for

    @property
    def is_plain(self) -> bool:
        """Whether its bytes, as they lie, are an entry of its shape."""
        size, stride, _, dtype, _, _, _, bits, _ = self.described
        return not bits and _is_an_entry(dtype, size) and stride == _row_major(size, stride)


def _row_major(size: tuple[int, ...], stride: tuple[int, ...]) -> tuple[int, ...]:
    """Contiguous strides; where a size is 1 or the tensor is empty, any will do."""
    steps, step = list(stride), 1
    for dim in reversed(range(len(size) * (0 not in size))):
        if size[dim] > 1:
            steps[dim], step = step, step * size[dim]
    return tuple(steps)


class Layout:
    """``reserved`` are the state dict's own keys, which no inner tensor may take."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved = set(reserved)
        self._windows: dict[int, list[Window]] = {}
        self._entries: dict[str, StoredBytes] = {}

    def add(
        self,
        storage: torch.UntypedStorage,
        described: shell.Shell,
        node: Node,
        name: str,
        is_top: bool,
    ) -> None:
        """Raises ValueError if the storage has been freed, as FSDP does."""
        size, stride, offset, dtype = described[:4]
        start = offset * dtype.itemsize if 0 not in size else 0
        end = start + extent(size, stride) * dtype.itemsize
        if end > storage.nbytes():
            raise ValueError("its storage is smaller than its shape")
        window = Window(start, end, storage, described, node, name, is_top)
        self._windows.setdefault(files.storage_identity(storage), []).append(window)

    def entries(self, pinned: Container[int]) -> dict[str, StoredBytes]:
        """Also completes each node. Those whose ids are ``pinned`` keep their offsets."""
        for windows in self._windows.values():
            for start, group in _overlapping(windows, pinned):
                self._place(start, group)
        return self._entries

    def _place(self, start: int, group: list[Window]) -> None:
        end = max(w.end for w in group)
        whole = [w for w in group if (w.start, w.end) == (start, end) and w.is_plain]
        main = max(whole or group, key=lambda window: window.is_top)
        dtype = main.described.dtype
        is_alone = len(group) == 1 and main.is_top and main.start == start
        if not whole and is_alone and _is_an_entry(dtype, main.described.size):
            self._place_a_copy(main)
            return
        if any(start % window.described.dtype.itemsize for window in group):
            whole, start = [], start - start % max(w.described.dtype.itemsize for w in group)
        if whole:
            name = self._enter(main, main.name, dtype, main.described.size, start, end)
        else:
            is_uniform = dtype in _DTYPES and all(w.described.dtype is dtype for w in group)
            dtype = dtype if is_uniform else torch.uint8
            shape = ((end - start) // dtype.itemsize,)
            name = self._enter(main, f"{main.name}#memory", dtype, shape, start, end)
        for window in group:
            size, stride, _, its_dtype, _, _, _, bits, _ = window.described
            window.node["entry"] = name
            if not whole or window is not main or 0 in size or 1 in size:
                offset = (window.start - start) // its_dtype.itemsize
                window.node.update(stride=stride, offset=offset, bits=bits)

    def _place_a_copy(self, window: Window) -> None:
        """In row-major order, under its own name. Strides that leave no gap come back."""
        size, stride, _, dtype = window.described[:4]
        value = shell.make_plain(window.storage, window.described)
        if (
            extent(size, stride) == math.prod(size)
            and torch.empty_like(value, device="meta").stride() == stride
        ):
            window.node["restride"] = stride
        value = value.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        copy = window._replace(storage=value.untyped_storage())
        window.node["entry"] = self._enter(copy, window.name, dtype, size, 0, value.nbytes)

    def _enter(
        self,
        window: Window,
        wanted: str,
        dtype: torch.dtype,
        shape: tuple[int, ...],
        start: int,
        end: int,
    ) -> str:
        memory = window.storage
        if window.described.device.type != "cpu":
            memory, start, end = (
                shell.byte_tensor(memory)[start:end].cpu().untyped_storage(),
                0,
                end - start,
            )
        name = wanted = wanted.encode(errors="replace").decode()
        is_its_key = window.is_top and wanted == window.name
        numbers = itertools.count(len(self._entries))
        while (
            name in self._entries
            or name == "__metadata__"
            or (name in self._reserved and not is_its_key)
        ):
            name, is_its_key = f"{wanted}#{next(numbers)}", False
        address = memory.data_ptr() + start if end > start else 1  # it is not read, but must be set
        self._entries[name] = StoredBytes(_DTYPES[dtype], shape, address, end - start, memory)
        return name


def _overlapping(
    windows: list[Window], pinned: Container[int]
) -> Iterator[tuple[int, list[Window]]]:
    """Each group, after the byte from which it is stored."""
    group: list[Window] = []
    first = end = 0
    starts = [(0 if id(window.node) in pinned else window.start, window) for window in windows]
    for start, window in sorted(starts, key=lambda pair: pair[0]):
        if window.start == window.end:
            yield window.start, [window]
            continue
        if group and start >= end:
            yield first, group
            group = []
        first = first if group else start
        group.append(window)
        end = max(end, window.end)
    if group:
        yield first, group
