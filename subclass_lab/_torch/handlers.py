"""Standing between torch and the handlers of every subclass.

A mode would do that too, but it changes the program: plain tensors lose their fast paths and so
some last bits, ``torch.compile`` gives up, other threads are missed, and each operator is slower.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from subclass_lab._torch import dispatch

DISPATCH, FUNCTION = "__torch_dispatch__", "__torch_function__"
_TORCHS_OWN = ("torch._subclasses", "torch.nn.parameter", "torch.fx", "torch._functorch")
_MISSING = object()
_allows_hooks = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
with torch.inference_mode(False):
    _USUAL_KEYS = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )

# It gets the handler's name, the class, the operator, its arguments, and the call to make.
OnCall = Callable[[str, type, Any, Any, Any, Callable[[], Any]], Any]


class Interposer:
    """While it is entered, each call of a handler goes through ``on_call``."""

    def __init__(self, on_call: OnCall) -> None:
        self._on_call = on_call
        self._replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original, and ours

    def __enter__(self) -> None:
        built: set[type] = set()
        make_wrapper = dispatch.make_wrapper_subclass

        def on_new_class(cls: type, **options: Any) -> None:
            super(Tensor, cls).__init_subclass__(**options)  # type: ignore[arg-type, misc]
            self.cover(cls)

        def on_new_wrapper(cls: type, *args: Any, **options: Any) -> Any:
            if cls not in built:  # its handler may have been assigned after the class statement
                built.add(cls)
                self.cover(cls)
            return make_wrapper(cls, *args, **options)  # type: ignore[type-var]

        self._replace(Tensor, "__init_subclass__", classmethod(on_new_class))
        self._replace(Tensor, "_make_wrapper_subclass", staticmethod(on_new_wrapper))
        self._replace(dispatch, "make_wrapper_subclass", on_new_wrapper)  # which the bases call
        self.cover_all()

    def __exit__(self, *error: object) -> None:
        for (owner, name), (original, ours) in self._replaced.items():
            if vars(owner).get(name) is ours:
                delattr(owner, name) if original is _MISSING else setattr(owner, name, original)
        self._replaced.clear()

    def cover_all(self) -> None:
        pending: list[type] = [Tensor]
        while pending:
            children: list[type] = type.__subclasses__(pending.pop())
            pending += children
            for cls in children:
                self.cover(cls)

    def cover(self, cls: type) -> None:
        if not self._replaced or cls.__module__.startswith(_TORCHS_OWN):
            return
        for name in (DISPATCH, FUNCTION):
            owner = next(base for base in cls.__mro__ if name in vars(base))
            member = vars(owner)[name]
            is_ours = self._replaced.get((owner, name), (None, None))[1] is member
            if not is_ours and isinstance(getattr(member, "__func__", member), FunctionType):
                self._replace(owner, name, self._around(name, member))

    def _replace(self, owner: Any, name: str, ours: Any) -> None:
        self._replaced[owner, name] = vars(owner).get(name, _MISSING), ours
        setattr(owner, name, ours)

    def _around(self, name: str, member: Any) -> Any:
        original, on_call = getattr(member, "__func__", member), self._on_call
        start = 0 if isinstance(member, staticmethod) else 1

        @functools.wraps(original)
        def handler(*given: Any, **named: Any) -> Any:
            if is_compiling() or named or len(given) < start + 3:
                return original(*given, **named)
            func, args = given[start], given[start + 2]
            kwargs = given[start + 3] if len(given) > start + 3 else None
            owner = given[0] if start else given[1][0]  # the first of its types
            cls = owner if isinstance(owner, type) else type(owner)
            return on_call(name, cls, func, args, kwargs or {}, functools.partial(original, *given))

        return handler if isinstance(member, FunctionType) else type(member)(handler)


def is_being_traced() -> bool:
    """Whether tensors stand for others now, or the lab's own code would be compiled."""
    keys = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))
    return (
        any(mode is not None for mode in modes)
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() not in (None, False)
        or torch._C._functorch.peek_interpreter_stack() is not None
        or not _allows_hooks()  # as under func.grad
        or torch._C._is_tracing()
    )


def graphs_compiled() -> int:
    dynamo = vars(torch).get("_dynamo")  # without importing it
    return dynamo.utils.counters["stats"]["unique_graphs"] if dynamo else 0


@contextlib.contextmanager
def as_at_the_top_level() -> Iterator[None]:
    """Inside a handler, autograd and other dispatch keys are off. No mode or hook sees the body."""
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS),
        dispatch.without_dispatch_modes(),
        dispatch.with_subclass_functions(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
        torch.no_grad(),
    ):
        yield
