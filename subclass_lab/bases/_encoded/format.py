"""Calling a class's ``encode`` and ``decode``, and saying what is wrong with them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from subclass_lab._torch import operators

Parts = dict[str, Tensor]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OF_THE_VALUE = ("shape", "dtype")  # a decode may ask for these


@dataclass(frozen=True)
class Format:
    """A class's two functions, with the fields that they take."""

    cls: Any
    settings: dict[str, Any]

    @classmethod
    def of(cls, owner: Any, fields: Mapping[str, Any]) -> "Format":
        return cls(owner, {name: fields[name] for name in owner._setting_names})

    def encode(self, dense: Tensor, dtype: torch.dtype | None = None) -> Parts:
        """``dtype`` is that of the instance, if ``dense`` is more precise."""
        cls = self.cls
        dense = dense.to(cls.encodes_in(dtype or dense.dtype)).contiguous()
        parts = cls.encode(dense, **self._wanted_by(cls.encode, self._settings_on(dense.device)))
        if not isinstance(parts, Mapping) or not parts:
            raise TypeError(
                f"{cls.__name__}.encode must return a dict of tensors, got {parts!r:.80}"
            )
        for name, part in parts.items():
            if not isinstance(part, Tensor):
                raise TypeError(
                    f"{cls.__name__}.encode must return tensors, but {name!r} is a "
                    f"{type(part).__name__}. decode may take `shape`, `dtype` and any field instead"
                )
        # A write must not get to the input, or to a codebook that all instances were given.
        return {n: part.clone(memory_format=torch.contiguous_format) for n, part in parts.items()}

    def decode(self, parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Contiguous. It may be one of the parts, so it must not be written to."""
        cls, first = self.cls, next(iter(parts.values()))
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=first.device)
        offered = {**self._settings_on(first.device), "shape": torch.Size(shape), "dtype": dtype}
        dense = cls.decode(**parts, **self._wanted_by(cls.decode, offered))
        if not isinstance(dense, Tensor) or dense.shape != tuple(shape):
            got = f"the shape {tuple(dense.shape)}" if isinstance(dense, Tensor) else repr(dense)
            raise ValueError(
                f"{cls.__name__}.decode gave {got:.80} for a tensor of the shape {tuple(shape)}; "
                "it may take an argument named `shape`"
            )
        return dense.to(dtype).contiguous()

    def encode_or_refuse(self, dense: Tensor) -> Parts:
        parts = self.encode(dense)
        require_decodable(self.cls, list(parts))
        if operators.has_values(dense):
            with contextlib.suppress(NotImplementedError):  # it may decode only on a GPU
                self.require_held(dense, self.decode(parts, dense.shape, dense.dtype))
        return parts

    def require_held(self, dense: Tensor, stored: Tensor) -> None:
        """One infinity, or a scale that overflows, would turn all that shares it into NaN."""
        if dense.is_meta or not (dense.is_floating_point() or dense.is_complex()):
            return
        is_real, name = operators.has_values(dense), self.cls.__name__
        if dense.dtype.itemsize == 1:  # float8 has few kernels
            dense, stored = dense.float(), stored.float()
        if is_real and (dense.sum() + stored.sum()).isfinite():
            return
        is_nan = dense.isnan()
        is_held = ((stored == dense) | (is_nan & stored.isnan())).where(
            ~dense.isfinite(), stored.isfinite()
        )
        if not is_real:
            operators.assert_when_run(is_held.all(), f"a {name} cannot hold this value")
        elif not is_held.all() and dense.isfinite().all():
            raise ValueError(f"a {name} cannot hold this value: it decodes to NaN or infinity")
        elif not is_held.all():
            raise ValueError(f"a {name} cannot hold NaN or infinity")

    def _settings_on(self, device: torch.device) -> dict[str, Any]:
        """A field does not follow an instance to meta, where it would be lost."""
        given = self.settings.items()
        return {name: one.to(device) if isinstance(one, Tensor) else one for name, one in given}

    @staticmethod
    def _wanted_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: offered[name] for name in parameters_of(function) if name in offered}


def bits_of(tensor: Tensor) -> Tensor:
    """For comparing, so that NaN equals NaN and -0.0 differs from 0.0."""
    return tensor.view(_INTEGERS[tensor.dtype.itemsize]) if tensor.is_floating_point() else tensor


@functools.cache
def parameters_of(function: Callable[..., Any]) -> tuple[str, ...]:
    named = inspect.signature(function).parameters.values()
    return tuple(one.name for one in named if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL))


def setting_names(cls: Any) -> tuple[str, ...]:
    """The fields that belong to the format."""
    taken = parameters_of(cls.encode)[1:] + parameters_of(cls.decode)
    names = tuple(name for name in cls._field_names if name in taken)
    for name in (name for name in names if cls._fields[name].axis is not None):
        raise TypeError(
            f"encode and decode see the whole array, so they cannot take {cls.__name__}.{name}, "
            "which follows the axis of a view; return it from encode as a part"
        )
    return names


def usual_part_names(cls: Any) -> tuple[str, ...]:
    others = (*_OF_THE_VALUE, *cls._field_names)
    return tuple(name for name in parameters_of(cls.decode) if name not in others)


def required_part_names(cls: Any) -> list[str]:
    parameters = inspect.signature(cls.decode).parameters
    return [n for n in cls._part_names if parameters[n].default is inspect.Parameter.empty]


def takes_any_part(cls: Any) -> bool:
    parameters = inspect.signature(cls.decode).parameters.values()
    return any(one.kind is one.VAR_KEYWORD for one in parameters)


def require_decodable(cls: Any, names: Sequence[str]) -> None:
    for name in names:
        if name in (*_OF_THE_VALUE, *cls._field_names, "residue", "frame"):
            raise TypeError(f"{cls.__name__}.encode names a part {name!r}, which is taken")
    if set(names) == set(cls._part_names):
        return
    offered = [n for n in parameters_of(cls.decode) if n not in usual_part_names(cls)]
    try:
        inspect.signature(cls.decode).bind(**dict.fromkeys([*names, *offered]))
    except TypeError as error:
        given = f"the parts {', '.join(names)} that encode returns"
        raise TypeError(f"{cls.__name__}.decode does not take {given}: {error}") from None


@functools.cache
def attribute_for(part: str) -> str:
    """``values`` and ``data`` are good names for parts, but Tensor has them."""
    return f"{part}_part" if hasattr(Tensor, part) or part == "parts" else part
