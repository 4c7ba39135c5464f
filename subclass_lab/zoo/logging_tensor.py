"""A wrapper with ``__slots__`` that records the ATen calls it sees."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.reducers import ReducibleMixin
from subclass_lab.zoo.forwarding import ForwardingTensor

# Not thread-local: the backward pass may run on another thread.
_logs: list[list[str]] = []
_logs_lock = threading.Lock()


class LoggingTensor(ReducibleMixin, ForwardingTensor):
    __slots__ = ("wrapped",)

    @classmethod
    @contextlib.contextmanager
    def capture(cls) -> Iterator[list[str]]:
        """Collect a line a call, such as ``aten.mul.Tensor(float32[2], 3) -> float32[2]``."""
        log: list[str] = []
        with _logs_lock:
            _logs.append(log)
        try:
            yield log
        finally:
            with _logs_lock:
                _logs[:] = [other for other in _logs if other is not log]

    @classmethod
    def compute(cls, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _logs:
            return func(*args, **kwargs)
        # Described before the call, which may reshape an argument.
        shown = [*map(_show, args), *(f"{name}={_show(value)}" for name, value in kwargs.items())]
        result = func(*args, **kwargs)
        for log in tuple(_logs):
            log.append(f"{func}({', '.join(shown)}) -> {_show(result)}")
        return result


class _Shape(str):
    __repr__ = str.__str__


def _show(value: Any) -> str:
    def shape(tensor: Tensor) -> _Shape:
        return _Shape(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}")

    return repr(dispatch.tree_map_only(Tensor, shape, value))
