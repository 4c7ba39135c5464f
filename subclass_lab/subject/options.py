"""What a factory's signature says about the ways to call it."""

import contextlib
import enum
import functools
import inspect
import re
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from subclass_lab.vocabulary.profiles import DEFAULT, ConfigurationLabel

_DIMENSIONS = ("dim", "axis")
# Torch's own keywords, which the checks vary by themselves.
_OF_TORCH = ("requires_grad", "pin_memory", "device", "dtype", "layout", "memory_format")
_MOST_VALUES, _LONGEST_LABEL = 6, 60


def defaults_of(factory: Callable[..., Any]) -> dict[str, Any]:
    """Of the keywords that the user has left open."""
    return {name: parameter.default for name, parameter in _open_parameters(factory).items()}


def inferred_options(factory: Callable[..., Any]) -> dict[str, tuple[Any, ...]]:
    """Bools, enums, literals and a dimension, each with its default first."""
    options = {}
    for name, parameter in _open_parameters(factory).items():
        values = [parameter.default]
        for value in _values_of(parameter):
            if not any(is_same(value, other) for other in values):
                values.append(value)
        if values[1:]:
            options[name] = tuple(values[:_MOST_VALUES])
    return options


def is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and (first == second) is True)


def labels_of(
    keywords: Mapping[str, Any], options: Mapping[str, Sequence[Any]]
) -> ConfigurationLabel:
    shown = {name: f"{name}={_shown(value, options[name])}" for name, value in keywords.items()}
    unusual = tuple(shown[name] for name in shown if keywords[name] is not options[name][0])
    return ConfigurationLabel(", ".join(shown.values()), ", ".join(unusual) or DEFAULT)


def _shown(value: Any, values: Sequence[Any]) -> str:
    """By its position, where its text is long or does not tell it from the others."""
    text = _text(value)
    if len(text) <= _LONGEST_LABEL and [*map(_text, values)].count(text) == 1:
        return text
    position = next(n for n, other in enumerate(values) if other is value)
    return f"<{type(value).__name__}, value {position + 1}>"


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, Tensor):
        return f"<tensor {list(value.shape)}>"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+|\s+(?=\s)|\n", "", repr(value))


def _open_parameters(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    fixed = factory.keywords if isinstance(factory, functools.partial) else {}
    parameters: list[inspect.Parameter] = []
    for evaluates in (False, True):
        # A builtin has no signature, and an annotation may be any text.
        with contextlib.suppress(Exception):
            parameters = list(inspect.signature(factory, eval_str=evaluates).parameters.values())
    return {
        one.name: one
        for one in parameters[1:]
        if one.default is not one.empty and one.kind is not one.POSITIONAL_ONLY
        if one.name not in (*fixed, *_OF_TORCH) and not one.name.startswith("_")
    }


def _values_of(parameter: inspect.Parameter) -> Iterator[Any]:
    if parameter.name in _DIMENSIONS and type(parameter.default) in (int, type(None)):
        yield from (0, -1)
    yield from members_of(type(parameter.default))
    yield from members_of(parameter.annotation)


def members_of(annotation: Any) -> Iterator[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is bool:
        yield from (False, True)
    elif isinstance(annotation, enum.EnumType):
        yield from annotation
    elif origin is Literal:
        yield from arguments
    elif origin in (typing.Union, type(int | str)):
        for argument in arguments:
            yield from members_of(argument)
