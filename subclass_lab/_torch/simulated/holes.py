"""What the simulated device cannot do. A cell that needs it is skipped, and nobody is blamed."""

from collections.abc import Callable
from typing import NoReturn

from subclass_lab.vocabulary.areas import SIMULATED

# From C++ code that picks a kernel by itself, past the dispatcher.
_NO_KERNEL = f"DispatchStub: missing kernel for {SIMULATED}"


class NotSimulated(NotImplementedError):
    def __str__(self) -> str:
        return f"the simulated device has no {self.args[0]}"


def lacking(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotSimulated(what)

    return refuse


def hole_behind(error: BaseException | None) -> str | None:
    """Torch and the class may have raised errors of their own about it."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, NotSimulated):
            return str(error)
        if type(error) is RuntimeError and _NO_KERNEL in str(error):
            return str(NotSimulated("kernel for one of the operators"))
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return None
