"""Calls of a class's own methods, from their signatures. Only trying one shows whether it fits."""

import contextlib
import enum
import inspect
import itertools
import typing
from collections.abc import Iterator
from typing import Any

from subclass_lab.driving.choices import Scene, Shape
from subclass_lab.driving.composing import spelled_as_an_operator
from subclass_lab.subject import options
from subclass_lab.subject.own_methods import USE, OwnMethod
from subclass_lab.vocabulary.driven import DrivenCall, Member

Value = Member | str
_MOST_COMBINATIONS = 48
_ROWS = 5  # of a batch that is not as long as the instance
_DIMENSIONS = ("dim", "axis")
_COUNTS = ("index", "start", "length", "size", "n", "k", "count", "steps")
_NUMBERS = ("alpha", "eps", "factor", "scale", "t")
_LISTS = {"list", "List", "Sequence", "Iterable"}
_TEXTS = ("key", "name", "prefix", "label")


class Supplier:
    """``other_shape`` is that of the tensor that the instance stands for, if there is one."""

    def __init__(
        self, method: OwnMethod, x: Member, scene: Scene, cls: type, other_shape: Shape
    ) -> None:
        self._method, self._x, self._scene = method, x, scene
        self._cls, self._other_shape = cls, other_shape
        self._parameters = _parameters_of(method)
        self.required = [one for one in self._parameters if one.default is one.empty]
        self.optional = [one for one in self._parameters if one.default is not one.empty]

    def with_the_required(self) -> Iterator[dict[str, Value]]:
        """The usual ones first."""
        every = [self.values_of(one) for one in self.required]
        positions = sorted(
            itertools.islice(itertools.product(*(range(len(v)) for v in every)), 4096), key=sum
        )
        for chosen in positions[:_MOST_COMBINATIONS]:
            yield {one.name: v[n] for one, v, n in zip(self.required, every, chosen, strict=True)}

    def is_well_defined(self, parameter: inspect.Parameter) -> bool:
        """Whether each value that it is given is one that its author must expect."""
        is_listed = (
            bool(list(options.members_of(parameter.annotation))) or type(parameter.default) is bool
        )
        return is_listed or parameter.name in _DIMENSIONS

    def values_of(self, parameter: inspect.Parameter) -> list[Value]:
        name, written = (
            parameter.name,
            str(parameter.annotation) * (parameter.annotation is not parameter.empty),
        )
        written += f" {type(parameter.default).__name__}" * (
            parameter.default is not parameter.empty
        )
        members = [
            *options.members_of(parameter.annotation),
            *options.members_of(type(parameter.default)),
        ]
        if members:
            return list(dict.fromkeys(map(_spelled, members)))
        if "dtype" in name or "dtype" in written:
            return [
                "torch.float64",
                "torch.float16",
                *["np.float32", "'float32'"] * (_words(written) <= {"NoneType"}),
            ]
        if "layout" in written:
            return ["torch.sparse_coo", "torch.sparse_csr", "torch.sparse_csc", "torch.strided"]
        if "device" in name:
            return [repr(self._scene.device)]
        if name.rstrip("012") in _DIMENSIONS:
            count = len(self._scene.shape)
            return [str(dim) for dim in (0, 1, -1, -2) if -count <= dim < count]
        if "int" in _words(written) or (not written and name in _COUNTS):
            return ["2", "1", "0", "12"]
        if "float" in _words(written) or (not written and name in _NUMBERS):
            return ["0.5"]
        if "str" in _words(written) and "Tensor" not in written:
            return ["'key'"] * (name in _TEXTS)
        is_open = _words(written) <= {"NoneType"} and parameter.default is parameter.empty
        instance = [self._x._replace(variant=1)] * (
            is_open or self._cls.__name__ in written or "Self" in written
        )
        is_plain = is_open or bool({"Tensor", "ndarray"} & _words(written))
        is_a_list = is_open or not _LISTS.isdisjoint(_words(written))
        several = ["[{x}, {x}.clone()]"] * (is_a_list and (name.endswith("s") or name == "batch"))
        return [*(self._tensors() if is_plain else ()), *instance, *several]

    def _tensors(self) -> list[str]:
        scene, shape = self._scene, self._scene.shape or (1,)
        dtype = scene.dtype if "float" in scene.dtype else "torch.float32"
        widths = dict.fromkeys([shape[-1], 3, shape[-1] - 1, 2, 1])
        shapes: list[Shape] = [(size, 3) for size in self._other_shape[::-1]]
        shapes += [(*shape[:-1], width) for width in widths if width and len(shape) > 1]
        shapes += [(_ROWS, width) for width in widths if width] + [shape[-1:], shape[:1]]
        return [scene.values(one, 2, dtype) for one in dict.fromkeys(shapes)]

    def call(self, given: dict[str, Value]) -> DrivenCall:
        operands: dict[str, Value] = {"x": self._x}
        words = []
        for parameter in (one for one in self._parameters if one.name in given):
            value, name = given[parameter.name], parameter.name
            if isinstance(value, Member) or value.startswith("values("):
                operand = f"{name}_" if name in ("x", "values", "call", "read") else name
                operands[operand], value = value, f"{{{operand}}}"
            is_by_position = (
                parameter.default is parameter.empty
                and parameter.kind is not parameter.KEYWORD_ONLY
            )
            words.append(value if is_by_position else f"{name}={value}")
        return DrivenCall(
            self._template(words),
            tuple(operands.items()),
            handler=self._method.name,
            is_its_own=True,
        )

    def _template(self, words: list[str]) -> str:
        name, kind, _ = self._method
        if kind == USE:
            return f"use[{name.partition('.')[2]!r}]({{x}})" if "." in name else "use({x})"
        receiver = "type({x})" if kind == "classmethod" else "{x}"
        called = f"{receiver}.{name}" + f"({', '.join(words)})" * (kind != "property")
        return spelled_as_an_operator(name, "{x}", words) or called


def _parameters_of(method: OwnMethod) -> list[inspect.Parameter]:
    if method.function is None:
        return []
    parameters, hints = list(inspect.signature(method.function).parameters.values()), {}
    with contextlib.suppress(Exception):  # an annotation may be any text
        hints = typing.get_type_hints(method.function)
    has_a_receiver = method.kind != "classmethod" or [p.name for p in parameters[:1]] == ["cls"]
    return [
        one.replace(annotation=hints.get(one.name, one.annotation))
        for one in parameters[has_a_receiver:]
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    ]


def _words(text: str) -> set[str]:
    return set("".join(letter if letter.isalnum() else " " for letter in text).split())


def _spelled(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"resolve_name('{type(value).__module__}:{type(value).__qualname__}.{value.name}')"
    return repr(value)
