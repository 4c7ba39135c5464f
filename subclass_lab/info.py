"""How to build and read one subclass."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from subclass_lab.results import Kind
from subclass_lab.vocabulary.areas import problem_with_ranks
from subclass_lab.vocabulary.pairing import MOST_CONFIGURATIONS, are_too_many
from subclass_lab.vocabulary.roles import ROLES
from subclass_lab.vocabulary.symbols import NAME_OF_SYMBOL

if TYPE_CHECKING:
    import torch

__all__ = ["SubclassInfo"]

_AUTOGRAD = ("leaf", "frozen", "none")


class _NamedUses(dict[str, Callable[[Any], Any]]):
    def __call__(self, instance: Any) -> dict[str, Any]:
        return {name: use(instance) for name, use in self.items()}


@dataclass(frozen=True)
class _OnRandomValues:
    from_dense: Callable[[torch.Tensor], torch.Tensor]
    dtype: torch.dtype | None

    def __call__(self, shape: int | Sequence[int]) -> torch.Tensor:
        import torch  # an info can be made without it

        dense = torch.randn(shape)
        is_whole = self.dtype and not (self.dtype.is_floating_point or self.dtype.is_complex)
        return self.from_dense((dense.abs() * 4 if is_whole else dense).to(self.dtype))


def weight_after(convert: Callable[..., Any], dense: Any, **options: Any) -> Any:
    """The instance that converting one linear layer with this weight gives."""
    import torch

    layer = torch.nn.Linear(dense.shape[-1], len(dense), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(dense.detach().clone())
    model = torch.nn.Sequential(layer)
    returned = convert(model, **options)
    for module in (returned if isinstance(returned, torch.nn.Module) else model).modules():
        for held in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
            is_plain = type(held) in (torch.Tensor, torch.nn.Parameter)
            if isinstance(held, torch.Tensor) and not is_plain:
                vars(held).pop("_is_param", None)
                return held
    raise ValueError("it leaves no subclass of torch.Tensor in the model")


@dataclass(frozen=True)
class _ByConverting:
    __wrapped__: Callable[..., Any]  # under this name, it lends its signature

    def __call__(self, dense: torch.Tensor, **options: Any) -> torch.Tensor:
        return weight_after(self.__wrapped__, dense, **options)


@dataclass(frozen=True, eq=False)
class SubclassInfo:
    """What the lab must know about a subclass. Give one of create_fn, from_dense and convert.

    Attributes:
        name: the subject's name in reports.
        create_fn: builds an instance from a shape. By default, ``from_dense`` on random values.
        closed_under_ops: False if operations return plain tensors by design.
        from_dense: builds an instance from a plain tensor.
        to_dense: reads an instance as a plain tensor. By default the lab finds a way.
        shapes: the factory inputs that the class accepts. By default the lab probes.
        dtypes: likewise.
        use: the class's own operation, or a dict of named ones. They are compared before and after
            round trips and writes, and held to what its methods are.
        rtol: relative tolerance, for a class whose results are re-encoded lossily.
        atol: absolute tolerance, likewise.
        ignore: state paths, such as ``"_spec.mesh"``, that may differ between equal instances;
            and the names of methods that are never to be called.
        views: False for a format that cannot alias. A write through a view may then raise, but
            must not vanish.
        expected_failures: ``{id glob: reason}`` for known failures, or ``(kind, reason)`` to
            accept that kind alone. A crash or a hang is accepted only by its kind.
        autograd: ``"leaf"``, ``"frozen"`` (gradients only flow past it) or ``"none"``.
        setup: runs once per worker, outside the time limit.
        masked: whether a mask takes elements out of its value. This and the next three are
            inferred by default.
        keyed: whether ``x[i]`` looks up a key, and not a position.
        has_values: False if it only stands for a tensor, as a fake one does.
        has_dense_twin: False if its operations are not those of a plain tensor of its value.
        ranks: for a class that is itself distributed. Its cells run in this many processes, which
            have joined the default process group before ``setup`` runs.
        options: keywords of the factory, each with its values, the default first. Without it,
            the lab varies what it can read from the factory's signature.
        invariant: raises for an inconsistent instance. By default, the class's ``validate``.
        redefines: the operators, such as ``"add"``, that it gives another meaning on purpose.
        convert: takes a model of linear layers, and changes it in place or returns another. The
            workflows then run on the converted modules.
        quantization_config: gives what transformers needs to load a model with this class.
        save: ``save(model, path)`` writes a safetensors file in the library's own way.
        load: ``load(model, path)`` reads it into a converted model, or returns another.
        role: ``"frozen weight"``, ``"trained weight"``, ``"data"``, or a list of them. By default
            it is inferred.
    """

    name: str
    create_fn: Callable[..., torch.Tensor] | None = None
    closed_under_ops: bool = True
    _: KW_ONLY
    from_dense: Callable[..., torch.Tensor] | None = None
    to_dense: Callable[[Any], torch.Tensor] | None = None
    shapes: Sequence[Sequence[int]] | None = None
    dtypes: Sequence[torch.dtype] | None = None
    use: Any = None
    rtol: float | None = None
    atol: float | None = None
    ignore: Sequence[str] = ()
    views: bool = True
    expected_failures: Mapping[str, str | tuple[str, str]] = field(default_factory=dict)
    autograd: Literal["leaf", "frozen", "none"] | None = None
    setup: Callable[[], object] | None = None
    masked: bool | None = None
    keyed: bool | None = None
    has_values: bool | None = None
    has_dense_twin: bool | None = None
    ranks: int | None = None
    options: Mapping[str, Sequence[Any]] | None = None
    invariant: Callable[[Any], object] | None = None
    redefines: Sequence[str] = ()
    convert: Callable[..., Any] | None = None
    quantization_config: Callable[[], Any] | None = None
    save: Callable[[Any, str], object] | None = None
    load: Callable[[Any, str], object] | None = None
    role: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._require("name", isinstance(self.name, str), "a string")
        self._require("name", bool(self.name.strip()), "more than blanks", ValueError)
        self._settle_the_factory()
        self._settle_the_workflows()
        if isinstance(self.use, Mapping):
            is_named = all(isinstance(n, str) and re.fullmatch(r"[\w-]+", n) for n in self.use)
            expected = "callable, or a dict of callables whose keys are words"
            self._require("use", is_named and all(map(callable, self.use.values())), expected)
            object.__setattr__(self, "use", _NamedUses(self.use) if self.use else None)
        for name in ("create_fn", "from_dense", "to_dense", "use", "setup", "invariant"):
            value = getattr(self, name)
            self._require(name, value is None or callable(value), "callable")
        for name in ("closed_under_ops", "views"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("masked", "keyed", "has_values", "has_dense_twin"):
            self._require(name, isinstance(getattr(self, name), bool | None), "True or False")
        for name in ("rtol", "atol"):
            if (value := getattr(self, name)) is not None:
                self._require(name, isinstance(value, int | float), "a number")
                self._require(name, 0 <= value < math.inf, "finite and at least 0", ValueError)
        if problem := problem_with_ranks(self.ranks):
            raise ValueError(f"SubclassInfo: got ranks={self.ranks!r}, but {problem}")
        known = self.autograd is None or self.autograd in _AUTOGRAD
        self._require("autograd", known, f"one of {_AUTOGRAD}", ValueError)

        self._freeze("shapes", _is_shape, "a list of shapes, such as [(32, 64)]")
        self._freeze("dtypes", _is_dtype, "a list of dtypes, such as [torch.float32]")
        self._freeze("ignore", _is_text, 'a list of state paths, such as ["_spec.mesh"]')
        self._freeze("redefines", _is_text, 'a list of operators, such as ["add", "mul"]')
        object.__setattr__(
            self, "redefines", tuple(NAME_OF_SYMBOL.get(n, n.strip("_")) for n in self.redefines)
        )
        self._freeze_options()
        if self.from_dense:
            usual = {name: values[0] for name, values in (self.options or {}).items()}
            factory = functools.partial(self.from_dense, **usual) if usual else self.from_dense
            derived = _OnRandomValues(factory, self.dtypes[0] if self.dtypes else None)
            object.__setattr__(self, "create_fn", derived)
        reasons = self.expected_failures
        valid = isinstance(reasons, Mapping) and all(map(_is_text, reasons))
        valid = valid and all(map(_is_reason, reasons.values()))
        expected = (
            f"a dict of {{id glob: reason}}, or (kind, reason) with a kind in {get_args(Kind)}"
        )
        self._require("expected_failures", valid, expected)
        object.__setattr__(self, "expected_failures", dict(reasons))

    def _settle_the_factory(self) -> None:
        factories = {name: getattr(self, name) for name in ("create_fn", "from_dense", "convert")}
        derived = _OnRandomValues | _ByConverting  # which dataclasses.replace hands back
        given = [n for n, f in factories.items() if f is not None and not isinstance(f, derived)]
        if given[1:] or all(factory is None for factory in factories.values()):
            raise ValueError(
                f"SubclassInfo {self.name!r} needs exactly one of create_fn (shape to instance), "
                "from_dense (plain tensor to instance) and convert (model to converted model); "
                f"got {' and '.join(given) or 'none'}"
            )
        if self.convert is not None:
            self._require("convert", callable(self.convert), "callable")
            object.__setattr__(self, "from_dense", _ByConverting(self.convert))

    def _settle_the_workflows(self) -> None:
        for name in ("save", "load", "quantization_config"):
            value = getattr(self, name)
            expected = "a function that gives the config" if "config" in name else "callable"
            self._require(name, value is None or callable(value), expected)
        if (self.save is None) != (self.load is None):
            has, lacks = ("save", "load") if self.save else ("load", "save")
            raise ValueError(f"SubclassInfo {self.name!r} has {has} without {lacks}; give both")
        if self.role is not None:
            is_several = isinstance(self.role, list | tuple | set | frozenset)
            roles = list(self.role) if is_several else [self.role]
            is_known = bool(roles) and all(role in ROLES for role in roles)
            self._require("role", is_known, f"one of {ROLES}, or a list of them", ValueError)
            object.__setattr__(self, "role", tuple(role for role in ROLES if role in roles))

    def _require(self, name: str, holds: bool, expected: str, error: Any = TypeError) -> None:
        if not holds:
            raise error(f"SubclassInfo: {name} must be {expected}, got {getattr(self, name)!r}")

    def _freeze_options(self) -> None:
        if self.options is None:
            return
        is_a_dict = isinstance(self.options, Mapping) and all(map(_is_text, self.options))
        self._require("options", is_a_dict, 'a dict such as {"group_size": [32, 16]}')
        frozen, start = {}, f"SubclassInfo {self.name!r}: the option"
        for name, values in self.options.items():
            if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
                raise TypeError(f"{start} {name!r} needs a list of values, got {values!r}")
            is_unordered = isinstance(values, set | frozenset)
            if is_unordered or not (listed := tuple(values)):
                what = "a set, which has no first value" if is_unordered else "no values"
                raise ValueError(f"{start} {name!r} has {what}; list them, the default first")
            if problem := _problem_with_keyword(self.from_dense or self.create_fn, name):
                raise ValueError(f"{start} {name!r} is no keyword of its factory: {problem}")
            frozen[name] = listed
        if are_too_many([len(values) for values in frozen.values()]):
            longest = sorted(frozen, key=lambda name: -len(frozen[name]))[:2]
            counts = " and ".join(f"{name} ({len(frozen[name])} values)" for name in longest)
            raise ValueError(
                f"{start}s take more than {MOST_CONFIGURATIONS} configurations to pair. List "
                f"fewer values of {counts}, or split them between several infos"
            )
        object.__setattr__(self, "options", frozen)

    def _freeze(self, name: str, is_item: Callable[[Any], bool], expected: str) -> None:
        value = getattr(self, name)
        optional = name not in ("ignore", "redefines")
        if value is None and optional:
            return
        self._require(name, isinstance(value, Iterable) and not isinstance(value, str), expected)
        items = tuple(value)
        self._require(name, all(map(is_item, items)), expected)
        self._require(name, bool(items) or not optional, expected, ValueError)
        object.__setattr__(self, name, tuple(map(tuple, items)) if name == "shapes" else items)


def _problem_with_keyword(factory: Any, name: str) -> str | None:
    with contextlib.suppress(ValueError):  # a builtin has no signature
        signature = inspect.signature(factory)
        try:
            signature.bind_partial(None, **{name: None})
        except TypeError:
            return f"after its input, that takes {', '.join([*signature.parameters][1:]) or 'none'}"
    return None


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(n, int) and n >= 0 for n in value)


def _is_dtype(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip(". "))


def _is_reason(value: Any) -> bool:
    if isinstance(value, tuple) and len(value) == 2:
        return value[0] in get_args(Kind) and _is_text(value[1])
    return _is_text(value)
