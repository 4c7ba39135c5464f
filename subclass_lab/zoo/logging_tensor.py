"""Shows: a wrapper with ``__slots__`` that records the ATen calls it sees.

Trade-off: a compiled graph would run none of its Python, so it is not traceable.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

from torch import Tensor

from subclass_lab.bases import ForwardingTensor

# Not thread-local: the backward pass may run on another thread.
_logs: list[list[str]] = []
_logs_lock = threading.Lock()


class LoggingTensor(ForwardingTensor):
    __slots__ = ("wrapped",)
    traceable = False

    def __new__(cls, inner: Tensor, requires_grad: bool = False) -> Self:
        return super().__new__(cls, inner, requires_grad)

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
    def compute(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not _logs:
            return func(*args, **kwargs)
        # Described before the call, which may reshape an argument.
        shown = [*map(_show, args), *(f"{name}={_show(value)}" for name, value in kwargs.items())]
        result = func(*args, **kwargs)
        for log in tuple(_logs):
            log.append(f"{func}({', '.join(shown)}) -> {_show(result)}")
        return result


def _show(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list | tuple):
        members = ", ".join(map(_show, value))
        return f"[{members}]" if isinstance(value, list) else f"({members})"
    return repr(value)
