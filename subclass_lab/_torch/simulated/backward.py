"""Let an exception out of a backward pass, where it would abort the process.

On the way out, the engine's stream guard asks the backend for its type, in a destructor. That
calls Python while the exception is pending, which fails. So the guard takes the exception, and it
is raised again once the engine has returned.
"""

import threading
from typing import Any

import torch
from torch.autograd import Variable

_taken = threading.local()


def device_guard() -> Any:
    kind = torch._C._autograd.DeviceType.PrivateUse1

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self) -> Any:
            try:
                threading.get_ident()  # a call of C code notices a pending exception
            except SystemError as noticed:
                _taken.error = noticed.__cause__
            return kind

    return Guard()


class _Engine:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._engine.run_backward(*args, **kwargs)
        except SystemError:
            if (error := vars(_taken).pop("error", None)) is None:
                raise
        raise error


def install() -> None:
    Variable._execution_engine = _Engine(Variable._execution_engine)  # type: ignore[assignment]
