"""Find out how to build and read a subclass, from as little as its class."""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from subclass_lab import snapshot
from subclass_lab._script_forms import InScripts
from subclass_lab._torch import distributed, shell
from subclass_lab._torch.shell import ShellKind

Reader = Callable[[Any], Tensor]

SHAPES = ((4, 6), (4,), (32, 64), (2, 6), (4, 4), (5, 4), (3, 4, 5), (1, 3, 4, 5), (256,))
DTYPES = (torch.float32, torch.int64, torch.bfloat16, torch.float16, torch.uint8, torch.bool)
# For a `convert`, which may pass over small layers, or refuse them.
LAYER_SHAPES = ((32, 64), (128, 128), (256, 256), (512, 512), (1024, 1024))
LAYER_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_FACTORY_NAMES = ("from_dense", "from_tensor", "from_float", "from_hp", "quantize")
_FACTORY_VERB = re.compile("(from|to|of|wrap|make|create|build|pack|encode|compress)(_|$)")
ZEROS_THEN_COPY = ".zeros(dense.shape).copy_(dense)"
READER_NAMES = ("to_dense", "dequantize", "as_tensor", "full_tensor")
# The other readers, as reports name them.
OWN_STORAGE, COPYING = "its own storage", "plain.copy_(x)"
NO_VALUES = "nothing, as it holds no values"
ADDITION, INNER = "plain + x", "its inner tensor "


def dense_values(shape: tuple[int, ...], dtype: torch.dtype, seed: int) -> Tensor:
    """Distinct values of both signs, and one zero, so that a mix-up or a dropped entry shows."""
    generator = torch.Generator().manual_seed(seed % 2**63)
    noise = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
    values = noise + noise.sign() / 4
    if dtype.is_complex:
        values = torch.complex(values, values.flip(list(range(values.dim()))))
    elif dtype is torch.bool:
        values = values > 0
    elif not dtype.is_floating_point:
        values = (values.abs() * 4).clamp(max=LARGEST_INTEGER)
    if values.numel() > 2:
        values.view(-1)[1] = 0
    return values.to(dtype)


def factories(cls: type) -> Iterator[tuple[str, Callable[[Tensor], Any]]]:
    """The ways in which ``cls`` may take a plain tensor."""
    yield f"{cls.__name__}(dense)", cls
    for name in _factory_names(cls):
        if takes_one_argument(method := getattr(cls, name)):
            yield f"{cls.__name__}.{name}(dense)", method
    if _is_classmethod(cls, "zeros"):
        yield cls.__name__ + ZEROS_THEN_COPY, ZerosThenCopy(cls)


@dataclass(frozen=True)
class ZerosThenCopy:
    """The factory of a class that is made empty and then filled, as optimizer state is."""

    cls: Any

    def __call__(self, dense: Tensor) -> Any:
        return self.cls.zeros(dense.shape).copy_(dense)


def _is_classmethod(cls: type, name: str) -> bool:
    member = inspect.getattr_static(cls, name, None)
    return isinstance(member, classmethod | staticmethod) and not hasattr(Tensor, name)


def _factory_names(cls: type) -> Iterator[str]:
    others = (name for name in dir(cls) if _FACTORY_VERB.match(name))
    names = dict.fromkeys([*_FACTORY_NAMES, *others])
    return (name for name in names if _is_classmethod(cls, name))


def likeliest_call(cls: type, spelled: str) -> str:
    """A call of the class's factory, with ``...`` for each argument that only its author knows."""
    named = [name for name in _factory_names(cls) if _required(getattr(cls, name))]
    named.sort(key=lambda name: name not in _FACTORY_NAMES and len(_required(getattr(cls, name))))
    if named:
        spelled, needed = f"{spelled}.{named[0]}", _required(getattr(cls, named[0]))
    else:
        needed = max((_required(getattr(cls, n))[1:] for n in ("__new__", "__init__")), key=len)
    return f"{spelled}({', '.join(['dense', *(f'{name}=...' for name in needed[1:])])})"


def _required(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    variable = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [p.name for p in parameters if p.default is p.empty and p.kind not in variable]


def takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def readers(instance: Tensor) -> Iterator[tuple[str, Reader]]:
    """The ways that may give the value of ``instance``, best first."""
    cls = type(instance)
    for name in READER_NAMES:
        # Every tensor inherits to_dense and dequantize, so only an override counts.
        if getattr(cls, name, None) not in (None, getattr(Tensor, name, None)):
            yield f".{name}()", lambda x, name=name: getattr(x, name)()  # type: ignore[misc]
    has_storage = shell.kind_of(instance) in (ShellKind.STORAGE, ShellKind.COMPOUND)
    copying = [(COPYING, _copied_into_plain)] * _copies_into_plain(instance)
    if has_storage and may_forward(instance):
        yield from copying
    if has_storage:
        yield OWN_STORAGE, _own_storage
    yield from copying
    yield ADDITION, lambda x: _plain_like(x, 0) + x
    if shell.has_dispatch(cls):
        for path, inner in snapshot.tensors_with_memory(instance).items():
            if path and (inner.shape, inner.dtype) == (instance.shape, instance.dtype):
                yield INNER + path, functools.partial(_inner_tensor, path)


def may_forward(instance: Tensor) -> bool:
    """Whether an attribute holds its value too. Its own storage may then be a stale shell."""
    memory = snapshot.tensors_with_memory(instance)
    values = {path: shell.plain_alias(tensor) for path, tensor in memory.items()}
    own = values.pop("", None)
    return own is not None and any(identical(own, value) for value in values.values())


def _own_storage(instance: Tensor) -> Tensor:
    return shell.plain_alias(instance).to_dense()


def _plain_like(instance: Tensor, fill: int) -> Tensor:
    return torch.full(instance.shape, fill, dtype=instance.dtype, device=instance.device)


def _copied_into_plain(instance: Tensor, fill: int = 0) -> Tensor:
    plain = _plain_like(instance, fill)
    plain.copy_(instance)  # not its result, which the class may have wrapped
    return plain


def _copies_into_plain(instance: Tensor) -> bool:
    try:
        with torch.no_grad():
            return identical(_copied_into_plain(instance, 0), _copied_into_plain(instance, 1))
    except Exception:
        return False


def _inner_tensor(path: str, instance: Tensor) -> Tensor:
    inner = next(part for found, part in snapshot.walk(instance) if found == path)
    return shell.plain_alias(inner)


def read_with(reader: Reader, instance: Tensor) -> Tensor:
    """The value, in memory of its own and outside autograd."""
    with torch.no_grad():
        value = distributed.arrived(reader(instance))
    if type(value) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"the reader returned a {type(value).__name__}, not a plain tensor")
    value = value.detach().to_dense()
    is_large = not value.is_nested and value.numel() >= LARGE and not value.is_meta
    if not is_large or snapshot.shared_memory(value, instance):
        value = value.clone()
    return value.resolve_conj().resolve_neg()


def working_readers(instance: Tensor) -> Iterator[tuple[str, Reader, Tensor]]:
    """A value of another shape comes last: the ``to_dense`` of an edge list is its matrix."""
    reshaping = []
    for name, reader in readers(instance):
        try:
            value = read_with(reader, instance)
            keeps_shape = value.shape == instance.shape
        except Exception:
            continue
        if keeps_shape and not value.is_meta:
            yield name, reader, value
        elif not value.is_meta:
            reshaping.append((name, reader, value))
    yield from reshaping


def holds_no_values(instance: Tensor) -> bool:
    """Whether it only stands for a tensor: its storage is on the meta device, and none reads it."""
    has_storage = shell.kind_of(instance) is not ShellKind.COMPOUND
    is_hollow = has_storage and shell.storage_of(instance).device.type == "meta"
    return is_hollow and not instance.is_meta and not any(working_readers(instance))


def choose_reader(instance: Tensor, dense: Tensor | None) -> tuple[str, Reader] | None:
    """The class's own reader, or else the first that gives back the input, or else the first."""
    fallback = None
    for name, reader, value in working_readers(instance):
        is_own = name.startswith(".") and (not fallback or value.shape == instance.shape)
        if is_own or dense is None or relative_error(value, dense) < LOSSY_LIMIT:
            return name, reader
        fallback = fallback or (name, reader)
    return fallback


LARGEST_INTEGER = 8  # of the inputs, which are small and positive so as to pass for indices
LARGE = 2**20  # elements, from which each copy of a value counts
LOSSY_LIMIT = 0.35  # int4 and fp4 stay below it; unrelated values do not


@InScripts.LEFT_OUT
def relative_error(value: Tensor, dense: Tensor) -> float:
    if value.shape != dense.shape or not dense.numel():
        return float("inf")
    wide = torch.complex128 if value.is_complex() or dense.is_complex() else torch.float64
    pairs = ([t.to(wide) for t in pair] for pair in stretches(value, dense))
    errors, peaks = torch.tensor(
        [[(a - b).abs().max(), b.abs().max()] for a, b in pairs], dtype=torch.float64
    ).T
    return (errors.max() / peaks.max().clamp(min=1e-30)).item()


def stretches(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Their elements side by side on the CPU, few enough at a time to stay in the cache."""
    return zip(*(t.cpu().reshape(-1).split(LARGE // 8) for t in tensors), strict=True)


def identical(first: Tensor, second: Tensor) -> bool:
    """Equal in shape, dtype and every element; NaN equals NaN."""
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    first, second = comparable(first), comparable(second.to(first.device))
    return torch.equal(first, second) or all(
        ((a == b) | ((a != a) & (b != b))).all() for a, b in stretches(first, second)
    )


def comparable(tensor: Tensor) -> Tensor:
    """Torch has no comparison for complex32."""
    return tensor.to(torch.complex64) if tensor.dtype is torch.complex32 else tensor


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
