"""``torch.save`` and ``torch.load`` with the layer."""

import contextlib
import functools
import os
import pickle
import types
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import files
from subclass_lab.reducers._errors import TruncatedError
from subclass_lab.reducers._graph import ATOMS
from subclass_lab.reducers._pickling import ReducesTensors
from subclass_lab.user_files.atomic import replacing

_NEVER_PERSISTENT = ATOMS | {tuple, dict, list, types.FunctionType, Tensor, type(Tensor)}
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def save(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Like ``torch.save``. An existing file is not touched until the new one is complete."""
    is_path = isinstance(f, str | os.PathLike)
    with replacing(Path(f)) if is_path else contextlib.nullcontext(f) as destination:
        options = pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record
        torch.save(obj, destination, _with_layer(pickle_module), *options)


class _ForTorchSave(ReducesTensors):
    def __init_subclass__(cls) -> None:
        # torch.save derives a class from ours, whose persistent_id is asked about every number
        # and tuple, three calls deep. That would be a third of the time.
        if torchs := vars(cls).get("persistent_id"):

            def persistent_id(self: Any, obj: Any) -> Any:
                return None if type(obj) in _NEVER_PERSISTENT else torchs(self, obj)

            cls.persistent_id = persistent_id  # type: ignore[attr-defined]


@functools.cache
def _with_layer(pickle_module: Any) -> Any:
    pickler = type("Pickler", (_ForTorchSave, pickle_module.Pickler), {})
    return types.SimpleNamespace(__name__=__name__, Pickler=pickler, dump=pickle_module.dump)


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Like ``torch.load``, and as safe by default. Any form of map_location moves wrappers too."""
    start = f.tell() if hasattr(f, "seekable") and f.seekable() else None
    map_location = _for_wrappers_too(map_location)
    try:
        with files.wrapper_locations(map_location):
            options: Any = {"weights_only": weights_only, "mmap": mmap, **pickle_load_args}
            return torch.load(f, map_location, pickle_module, **options)
    except Exception as error:
        if _is_truncated(f, start, error):
            name = os.fspath(f) if isinstance(f, str | os.PathLike) else "the file"
            raise TruncatedError(
                f"{name} is truncated: it ends before its last record. "
                "Its save or its download did not finish."
            ) from error
        raise


def _for_wrappers_too(map_location: Any) -> Any:
    if isinstance(map_location, dict):
        # Torch looks a storage's location up by its name, and a wrapper's by its torch.device.
        by_device = {}
        for name, destination in map_location.items():
            with contextlib.suppress(RuntimeError, TypeError):
                by_device[torch.device(name)] = destination
        return {**by_device, **map_location}
    return _recording_moves(map_location) if callable(map_location) else map_location


def _recording_moves(move: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
    """A wrapper is rebuilt after its inner tensors, so it can follow where they went."""
    moves: dict[torch.device, torch.device] = {}

    def move_and_record(storage: Any, location: str) -> Any:
        moved = move(storage, location)
        with contextlib.suppress(RuntimeError):  # a custom location tag
            origin = torch.device(location)
            moves[origin] = origin if moved is None else moved.device
        files.set_wrapper_locations(moves)
        return moved

    return move_and_record


def _is_truncated(f: Any, start: int | None, error: Exception) -> bool:
    if start is not None:
        f.seek(start)
        return _ends_early(f, error)
    if isinstance(f, str | os.PathLike) and os.path.isfile(f) and os.access(f, os.R_OK):
        with open(f, "rb") as stream:
            return _ends_early(stream, error)
    return False


def _ends_early(stream: Any, error: Exception) -> bool:
    start = stream.tell()
    head = stream.read(len(_LEGACY_MAGIC))
    if _ZIP_MAGIC.startswith(head[: len(_ZIP_MAGIC)]):
        return not zipfile.is_zipfile(stream)  # the directory comes last
    if not _LEGACY_MAGIC.startswith(head):
        return False
    stream.seek(start)
    return "unexpected EOF" in str(error) or not _has_all_legacy_pickles(stream)


def _has_all_legacy_pickles(stream: Any) -> bool:
    import pickletools  # needed on this error path only

    try:
        for _ in ("magic number", "version", "system", "object", "storage keys"):
            for _ in pickletools.genops(stream):  # parses, and runs nothing
                pass
    except ValueError:
        return False
    return True
