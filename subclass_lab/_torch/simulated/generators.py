"""The simulated device draws from generators of its own, as a GPU does."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from subclass_lab.vocabulary.areas import SIMULATED

_Stock: Any = torch._C.Generator
# A kernel is handed a new Python object for the same generator.
_OURS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class SimulatedGenerator(_Stock):
    """To C++ it is the CPU's, which is where the kernels run."""

    def __init__(self) -> None:
        _OURS[self._cdata] = self

    @property
    def device(self) -> torch.device:
        return torch.device(SIMULATED, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return SimulatedGenerator, (), super().__reduce__()[2]


DEFAULT = SimulatedGenerator()


class _LikeStock(type(_Stock)):  # type: ignore[misc]
    def __instancecheck__(cls, obj: object) -> bool:
        return isinstance(obj, _Stock)


class _GeneratorOfAnyDevice(_Stock, metaclass=_LikeStock):
    """Stands for ``torch.Generator``, which would ask the backend's C++ side."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return SimulatedGenerator() if torch.device(device).type == SIMULATED else _Stock(device)


def install() -> None:
    DEFAULT.manual_seed(torch.initial_seed())
    torch.Generator = _GeneratorOfAnyDevice  # type: ignore[misc, assignment]


def require_its_own(generator: Any) -> None:
    if generator._cdata not in _OURS:
        raise RuntimeError(
            f"Expected a {SIMULATED!r} device type for generator "
            f"but found {generator.device.type!r}"
        )


@contextlib.contextmanager
def drawing_from_the_default() -> Iterator[None]:
    """Many random kernels take no generator, so the CPU's is lent the device's state."""
    host = torch.default_generator
    kept = host.get_state()
    host.set_state(DEFAULT.get_state())
    try:
        yield
    finally:
        DEFAULT.set_state(host.get_state())
        host.set_state(kept)
