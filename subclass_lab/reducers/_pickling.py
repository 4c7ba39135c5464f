"""Picklers that reduce tensors with the layer."""

import copyreg
import io
import operator
import pickle
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import reduction
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import files, shell
from subclass_lab._torch.shell import ShellKind
from subclass_lab.reducers import rebuild_v1
from subclass_lab.reducers._errors import TruncatedError, naming_the_culprit
from subclass_lab.reducers._reduce import Call, PickleReducer, Rewritten, TensorReducer
from subclass_lab.reducers._state import reduces_itself


class ReducesTensors:
    """Mixed into a pickler class. It leaves storages to that class."""

    _reducer_class = TensorReducer

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tensors = self._reducer_class()
        self._reduced: dict[int, Tensor] = {}
        self._registered: Mapping[type, Any] = copyreg.dispatch_table

    def dump(self, obj: Any) -> None:
        self._registered = getattr(self, "dispatch_table", copyreg.dispatch_table)
        self._tensors.start_again()
        with naming_the_culprit(obj, "pickled", _try_pickling):
            super().dump(obj)  # type: ignore[misc]

    def clear_memo(self) -> None:
        super().clear_memo()  # type: ignore[misc]
        self._tensors = self._reducer_class()
        self._reduced.clear()

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if not issubclass(cls, Tensor):
            inherited = getattr(super(), "reducer_override", None)
            return inherited(obj) if inherited else NotImplemented
        if self._registered.get(cls) not in (None, files.reduce_for_other_process):
            return NotImplemented
        if ordinary := shell.ordinary_parts(obj):
            return tuple(self._tensors.over_storage(*ordinary))
        if reduces_itself(cls) or (kind := shell.kind_of(obj)) is ShellKind.INTERNAL:
            return NotImplemented
        # Pickle asks about an object twice only when it meets it inside its own reduction.
        if id(obj) in self._reduced:
            return self._tensors.reduce_cyclic(obj, kind)
        self._reduced[id(obj)] = obj
        return self._tensors.reduce(obj, kind)


class Pickler(ReducesTensors, pickle.Pickler):
    """Like ``pickle.Pickler``. Views stay shared, and protocol 5 can send memory out of band."""

    _reducer_class = PickleReducer

    def __init__(
        self,
        file: Any,
        protocol: int | None = None,
        fix_imports: bool = True,
        buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
    ) -> None:
        super().__init__(file, protocol, fix_imports=fix_imports, buffer_callback=buffer_callback)
        protocol = pickle.DEFAULT_PROTOCOL if protocol is None else protocol
        self._has_buffers = protocol < 0 or protocol >= 5

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is torch.TypedStorage:
            return files.rebuild_typed_storage, (files.untyped_storage(obj), obj.dtype)
        if cls is Rewritten:
            cls, obj = torch.UntypedStorage, obj.storage
        if cls is torch.UntypedStorage and obj.device.type != "meta":
            memory = shell.storage_bytes(obj.cpu())
            data = pickle.PickleBuffer(memory) if self._has_buffers else bytes(memory)
            return rebuild_v1.storage, (data, str(obj.device))
        return super().reducer_override(obj)


class ForkingPickler(ReducesTensors, reduction.ForkingPickler):
    """Like multiprocessing's: the receiving process shares the sender's memory."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is torch.UntypedStorage and obj.is_cuda:
            return share_through_tensor(obj)
        if cls is Tensor and not obj.is_leaf:
            return NotImplemented  # torch refuses, since autograd cannot cross processes
        return super().reducer_override(obj)


def share_through_tensor(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    """Torch makes CUDA IPC handles for tensors only, so the storage travels inside one."""
    carrier = Call(*files.reduce_for_other_process(shell.byte_tensor(storage)))
    return operator.methodcaller("untyped_storage"), (carrier,)


def dumps(
    obj: Any,
    protocol: int | None = None,
    *,
    fix_imports: bool = True,
    buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None,
) -> bytes:
    """Like ``pickle.dumps``."""
    stream = io.BytesIO()
    Pickler(stream, protocol, fix_imports, buffer_callback).dump(obj)
    return stream.getvalue()


def loads(
    data: Any,
    /,
    *,
    fix_imports: bool = True,
    encoding: str = "ASCII",
    errors: str = "strict",
    buffers: Iterable[Any] | None = None,
) -> Any:
    """``pickle.loads``. A pickle can run any code, so give it trusted input only."""
    try:
        return pickle.loads(
            data, fix_imports=fix_imports, encoding=encoding, errors=errors, buffers=buffers
        )
    except (EOFError, pickle.UnpicklingError) as error:
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise TruncatedError("the pickle is truncated: its last record is missing") from error
        raise


def _try_pickling(obj: object, ancestors: list[object]) -> None:
    above = {id(ancestor) for ancestor in ancestors}

    class Probe(ReducesTensors, pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return 0 if id(part) in above or torch.is_storage(part) else None

    pickle.Pickler.dump(Probe(io.BytesIO()), obj)  # not Probe.dump, which would search again
