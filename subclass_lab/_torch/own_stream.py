"""Random numbers for one thread's side work. The default generators belong to all threads."""

import functools
import threading
from typing import Any, Self

import torch

from subclass_lab._torch import dispatch, operators, shell

_FILLS = {"rand_like": "uniform_", "randn_like": "normal_"}  # older torches give them no generator
_entered = threading.local()


def current() -> "OwnStream | None":
    return getattr(_entered, "stream", None)


class OwnStream(dispatch.OfOneThread):
    """Gives a generator of its own to each operator that would draw from the default one."""

    def __init__(self) -> None:
        super().__init__()
        self.seed, self.generators = 0, dict[torch.device, torch.Generator]()
        self._outer: list[OwnStream | None] = []

    def __enter__(self) -> Self:
        self._outer.append(current())
        _entered.stream = self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _entered.stream = self._outer.pop()
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if dispatch.is_query(func) and shell.has_dispatch(type(args[0])):
            return type(args[0]).__torch_dispatch__(func, types, args, kwargs)
        if any(map(shell.has_dispatch, types)):
            return NotImplemented  # its handler then runs, with this mode still on
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        tensors = dispatch.tensors_in(args)
        device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
        is_given = any(isinstance(one, torch.Generator) for one in (*args, *kwargs.values()))
        if is_given or device.type not in ("cpu", "cuda", "mps", "xpu"):
            return func(*args, **kwargs)
        if device not in self.generators:
            self.generators[device] = torch.Generator(device).manual_seed(self.seed)
        own = {"generator": self.generators[device]}
        if fill := _FILLS.get(func.overloadpacket.__name__):
            return getattr(torch.empty_like(*args, **kwargs), fill)(**own)
        overload = _taking_a_generator(func)
        return overload(*args, **kwargs | own) if overload else func(*args, **kwargs)


@functools.cache
def _taking_a_generator(func: Any) -> Any:
    def others(overload: Any) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [(one.name, str(one.type)) for one in arguments if one.name != "generator"]

    overloads = func, *operators.overloads_of(func.overloadpacket)
    taking = (one for one in overloads if len(others(one)) < len(one._schema.arguments))
    return next((one for one in taking if others(one) == others(func)), None)
