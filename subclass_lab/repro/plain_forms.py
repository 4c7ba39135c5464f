"""The lab's careful helpers, as a person would write them. These are followed in their place.

A helper reads past a class's overrides, or undoes what it did. A script has no need to.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._torch import compiler, dispatch, shell
from subclass_lab.checks import _twins, _writes, compile, copy, parameter
from subclass_lab.checks._subject import Subject, seed_torch
from subclass_lab.zoo.controls import WrapperControl

PLAIN_FORMS: dict[Any, Callable[..., Any]] = {}


def _instead_of(helper: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda form: PLAIN_FORMS.setdefault(helper, form)


@_instead_of(seed_torch)
def manual_seed(seed: int) -> None:
    torch.manual_seed(seed)


@_instead_of(shell.storage_of)
def storage_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage()


@_instead_of(shell.attributes_of)
def attributes_of(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if "_capsule" not in name}


@_instead_of(shell.flags_of)
def queries_answered_in_python(tensor: Tensor) -> list[str]:
    asked = []

    class Queries(dispatch.TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            asked.append(str(func))
            return type(tensor).__torch_dispatch__(func, types, args, kwargs or {})

    with Queries():
        _ = tensor.size(), tensor.stride(), tensor.device, tensor.layout
    return sorted(set(asked))


@_instead_of(dispatch.Recorder)
class Watcher(dispatch.TorchDispatchMode):
    def __init__(self, on_result: Any = lambda func, result: None) -> None:
        super().__init__()
        self.operators: list[Any] = []
        self.on_result = on_result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.append(func)
        result = func(*args, **(kwargs or {}))
        self.on_result(func, result)
        return result


@_instead_of(WrapperControl)
class Wrapper(Tensor):
    __torch_function__ = dispatch.disabled_torch_function

    def __new__(cls, inner: Tensor) -> Any:
        geometry = inner.shape, inner.stride(), inner.storage_offset()
        return cls._make_wrapper_subclass(cls, *geometry, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner: Tensor) -> None:
        self.wrapped = inner

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        bare = dispatch.tree_map_only(cls, lambda x: x.wrapped, (args, kwargs or {}))
        result = dispatch.tree_map_only(Tensor, cls, func(*bare[0], **bare[1]))
        return dispatch.return_and_correct_aliasing(func, args, kwargs or {}, result)


@_instead_of(snapshot.tensors_with_memory)
def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    return {name: part for name, part in vars(tensor).items() if isinstance(part, Tensor)}


@_instead_of(copy._uses_all)
def uses_all(tensor: Tensor, clones: list[list[Tensor]]) -> bool:
    used = {part.data_ptr() for part in inner_tensors(tensor).values()}
    return all(used & {part.data_ptr() for part in parts} for parts in clones if parts)


@_instead_of(parameter._hook_handles)
def hook_handles(tensor: Tensor, ignore: Any) -> list[str]:
    return [name for name, value in vars(tensor).items() if "RemovableHandle" in repr(value)]


@_instead_of(shell.to_dlpack)
def to_dlpack(tensor: Tensor) -> Any:
    return torch.to_dlpack(tensor)  # type: ignore[attr-defined]


@_instead_of(dispatch.share_storage)
def share_storage(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


@_instead_of(compiler.run_optimizer_in_backward)
def run_optimizer_in_backward(weight: Any) -> None:
    from torch.distributed.optim import _apply_optimizer_in_backward  # type: ignore[attr-defined]

    _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 0.5})


@_instead_of(compile._Compiler.__call__)
def compiled(self: Any, function: Any, **options: Any) -> Any:
    self.graphs += 1
    return torch.compile(function, backend=self.name, **options)


@_instead_of(_writes.scribbled)
@contextlib.contextmanager
def scribbled(tensor: Tensor) -> Iterator[None]:
    saved = shell.byte_tensor(tensor.untyped_storage()).clone()
    tensor.untyped_storage().fill_(1)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        shell.byte_tensor(tensor.untyped_storage()).copy_(saved)


@_instead_of(_twins.twin_of)
def twin_of(subject: Subject, instance: Tensor) -> Tensor:
    return subject.read(instance) if instance.is_contiguous() else _strided_twin(subject, instance)


def _strided_twin(subject: Subject, instance: Tensor) -> Tensor:
    return _twins.strided_like(subject.read(instance), instance)
