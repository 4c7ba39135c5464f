"""The subject of a check: how to make instances, and how to read them."""

import contextlib
import functools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from subclass_lab._script_forms import InScripts
from subclass_lab._torch import dispatch, own_stream, randomness, shell
from subclass_lab._torch.randomness import seed_torch
from subclass_lab.cell.ledger import current_ledger, writing_to
from subclass_lab.cell.signals import Inconclusive, Repeated, Skip, may_refuse, refusable
from subclass_lab.cell.thrown import summarize
from subclass_lab.info import SubclassInfo
from subclass_lab.snapshot import Snapshot, take
from subclass_lab.subject import inference, options
from subclass_lab.subject.agreement import as_on_rank_0
from subclass_lab.subject.specimen import NEEDS_A_FACTORY, VARIANT_SEED
from subclass_lab.vocabulary.causes import Fault
from subclass_lab.vocabulary.pairing import Combination
from subclass_lab.vocabulary.profiles import ConfigurationLabel

Shape = tuple[int, ...]
PLAIN_SEED = 104_729  # keeps the values of plain operands apart from those of instances


def seed_everything(seed: int) -> None:
    if not own_stream.current():
        random.seed(seed)
        np.random.seed(seed % 2**32)
    seed_torch(seed % 2**63)


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """For what the lab asks on the side. The cell under way neither shapes it nor notices it."""
    with randomness.restoring(), writing_to(None):
        seed_torch(0)
        with torch.inference_mode(False), torch.enable_grad():
            yield


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def is_ignored(info: SubclassInfo, method: str) -> bool:
    return method in (path.removeprefix(".") for path in info.ignore)


class Recipe(NamedTuple):
    """A factory, and an input that it accepts. Equal recipes build equal instances."""

    info: SubclassInfo
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    seed: int
    combination: Combination = ()

    @property
    def keywords(self) -> dict[str, Any]:
        given = (self.info.options or {}).items()
        positions = self.combination or (0,) * len(given)
        return {name: values[n] for (name, values), n in zip(given, positions, strict=True)}

    @property
    def label(self) -> ConfigurationLabel:
        return options.labels_of(self.keywords, self.info.options or {})

    @property
    def factory(self) -> Callable[[Any], Any]:
        """``from_dense`` or ``create_fn``, with its options."""
        factory: Any = self.info.from_dense or self.info.create_fn
        if not self.info.options:
            return factory
        # A factory may pop from a dict that it is given.
        given = {
            k: v.copy() if type(v) in (dict, list, set) else v for k, v in self.keywords.items()
        }
        return functools.partial(factory, **given)

    def dense(self) -> Tensor:
        return inference.dense_values(self.shape, self.dtype, self.seed).to(self.device)

    def build(self, dense: Tensor | None = None) -> Any:
        instance = self.call_factory(dense)
        # A Parameter subclass requires grad by default; the checks ask for that when they want it.
        if isinstance(instance, Tensor) and shell.raw_property(instance, "is_leaf"):
            shell.set_raw_property(instance, "requires_grad", False)
        return instance

    def call_factory(self, dense: Tensor | None) -> Any:
        if dense is not None and self.info.from_dense:
            return self.factory(dense)
        with randomness.restoring():
            seed_everything(self.seed)  # for a factory that draws its own values
            if self.info.from_dense:
                return self.factory(self.dense())
            if self.device.type == "cpu":
                return self.factory(self.shape)
            with self.device:
                return self.factory(self.shape)


class Subject:
    """The class under test. docs/authoring.md lists the members that are public."""

    def __init__(
        self, recipe: Recipe, reader: inference.Reader, reader_name: str, notes: list[str]
    ) -> None:
        self.recipe, self.notes = recipe, notes
        self._reader, self.reader_name = reader, reader_name  # no name for the info's own
        # Builds this subject again in another process, once that has imported it.
        self.importer: Callable[[], Callable[[], Subject]] | None = None
        self.thorough = False
        self.slips: list[Recipe] = []  # of options that the factory trips over
        self.invariant: Callable[[Any], object] | None = None
        self.on_reading: Callable[[Tensor], None] | None = None
        self.configurations = [self]  # of one class, the default first
        self.factory_label = ""  # how a bare class was built
        self.is_live = False  # its instances are copies of a specimen
        self.new_layer: Callable[[], Any] | None = None  # a copy of a live model's own module
        self.assumed_error = 0.0  # of a lossy format whose rounding cannot be measured
        self._readable: set[tuple[Any, ...]] = set()
        self._errors: dict[torch.dtype, float] = {}
        instance = recipe.build()
        self.cls: type[Tensor] = type(instance)
        self.is_ragged = bool(instance.is_nested)
        self.has_values = reader_name != inference.NO_VALUES
        value = self.read(instance) if self.has_values else instance
        self.shape, self.dtype = tuple(value.shape), value.dtype
        self.is_blank = self.has_values and not (value != 0).any()
        self.misreports = not self.is_ragged and (instance.shape, instance.dtype) != (
            self.shape,
            self.dtype,
        )
        self.encoding_error = float("inf")
        if self.info.from_dense and self.has_values:
            self.encoding_error = inference.relative_error(value, recipe.dense())

    def like(self, recipe: Recipe) -> "Subject":
        """The same class, built in another way."""
        other = Subject(recipe, self._reader, self.reader_name, [])
        other.is_live, other.assumed_error = self.is_live, self.assumed_error
        other.new_layer = self.new_layer
        return other

    def configured(self, number: int) -> "Subject":
        """A control has just one configuration, which stands for any."""
        return self.configurations[number if number < len(self.configurations) else 0]

    @property
    def info(self) -> SubclassInfo:
        return self.recipe.info

    @property
    def device(self) -> torch.device:
        return self.recipe.device

    @property
    def is_lossy(self) -> bool:
        return bool(self.assumed_error) or 1e-6 < self.encoding_error < inference.LOSSY_LIMIT

    @InScripts.LEFT_OUT
    def rounding_error(self, dtype: torch.dtype) -> float:
        """How far encoding moves a value of this dtype, relative to the largest element."""
        if dtype not in self._errors:
            self._errors[dtype] = 0.0
            for measure in (self._error_of_factory, self._error_of_copy):
                with may_refuse(), probing(), torch.no_grad():
                    if (error := measure(dtype, 0)) < inference.LOSSY_LIMIT:
                        # One small input may happen to round well.
                        tries = 6 if error and math.prod(self.shape) < inference.LARGE else 1
                        more = [measure(dtype, variant) for variant in range(1, tries)]
                        self._errors[dtype] = min(max([error, *more]), inference.LOSSY_LIMIT)
                        break
        return self._errors[dtype] or self.assumed_error

    def _error_of_factory(self, dtype: torch.dtype, variant: int) -> float:
        dense = self.recipe._replace(dtype=dtype, seed=self.recipe.seed + variant).dense()
        return inference.relative_error(self.read(self.wrap(dense.clone())), dense)

    def _error_of_copy(self, dtype: torch.dtype, variant: int) -> float:
        dense = self.plain(variant=variant)
        return inference.relative_error(self.read(self.make().copy_(dense)), dense)

    def require_leaf(self) -> None:
        if not self.trains:
            raise Skip(f"it is not an autograd leaf (autograd={self.autograd!r})")

    @property
    def autograd(self) -> str:
        if self.info.autograd:
            return self.info.autograd
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return "none"
        return "frozen" if self.is_lossy and not self._takes_a_step else "leaf"

    @functools.cached_property
    def _takes_a_step(self) -> bool:
        """Whether it gets a gradient, and a step by that gradient moves it."""
        for loss in (lambda x: x * self.plain(), lambda x: F.linear(self.plain(), x)):
            with may_refuse(), probing():
                x = self.parameter(self.recipe.build(), True)
                before = self.read(x)
                loss(x).sum().backward()
                with torch.no_grad():
                    x.add_(x.grad, alpha=-0.5)
                return not inference.identical(self.read(x), before)
        return False

    @property
    def trains(self) -> bool:
        return self.autograd == "leaf"

    def make(self, *, as_param: bool = False, requires_grad: bool = False, variant: int = 0) -> Any:
        """A new instance. Each ``variant`` has other values."""
        instance = self.recipe._replace(seed=self.recipe.seed + VARIANT_SEED * variant).build()
        if requires_grad:
            self.require_leaf()
        if as_param:
            return self.parameter(instance, self.trains)
        if requires_grad:
            with refusable():
                instance.requires_grad_()
        return instance

    def make_other(self) -> Any:
        """An instance that a cell can tell from the usual one."""
        if not self._varies and self.is_live:
            raise Inconclusive("it needs a factory: no write gives this instance other values")
        if not self._varies:
            raise Inconclusive(
                "its factory gives the same values every time, so a mix-up would not show"
            )
        return self.make(variant=1)

    @functools.cached_property
    def _varies(self) -> bool:
        with probing():
            return not inference.identical(*(self.read(self.make(variant=n)) for n in (0, 1)))

    @functools.cached_property
    def can_be_a_parameter(self) -> bool:
        with may_refuse(), probing():
            if not issubclass(self.cls, torch.nn.Parameter):
                torch.nn.Parameter(self.make(), False)
            return True
        return False

    def parameter(self, instance: Tensor, requires_grad: bool) -> Any:
        if issubclass(self.cls, torch.nn.Parameter):
            return instance.requires_grad_(requires_grad)  # it is one already
        try:
            return torch.nn.Parameter(instance, requires_grad)
        except Exception:
            if self.can_be_a_parameter:
                raise
        raise Repeated(Fault.NO_PARAMETER)

    def wrap(self, dense: Tensor) -> Any:
        """An instance built from ``dense``. Skips the cell if the class takes no such input."""
        info = self.info
        listed = not info.shapes or tuple(dense.shape) in info.shapes
        if not listed or (info.dtypes and dense.dtype not in info.dtypes):
            raise self.unlisted_input()
        if not info.from_dense:
            self.require_a_factory()
        return self._tried(lambda: self.recipe.build(dense))

    def unlisted_input(self) -> Skip:
        return Skip(NEEDS_A_FACTORY if self.is_live else "its info does not list such an input")

    @InScripts.SETTLED
    def require_a_factory(self) -> None:
        """One that builds an instance of any tensor that the class takes."""
        if self.is_live:
            raise Skip(NEEDS_A_FACTORY)
        if not self.info.from_dense:
            raise Skip("create_fn takes only a shape; from_dense would allow other inputs")

    def make_shaped(self, shape: tuple[int, ...]) -> Any:
        if self.info.shapes and shape not in self.info.shapes:
            raise self.unlisted_input()
        return self._tried(self.recipe._replace(shape=shape).build)

    def make_variant(self, shape: Shape, variant: int) -> Any:
        recipe = self.recipe._replace(shape=shape, seed=self.recipe.seed + VARIANT_SEED * variant)
        return recipe.build()

    def _tried(self, build: Callable[[], Any]) -> Any:
        try:
            instance = build()
            kind = instance.shape, instance.dtype, instance.is_meta
            if kind not in self._readable and not instance.is_meta and self.has_values:
                self.read(instance)
                self._readable.add(kind)
        except Exception as error:
            raise Skip(f"it takes no such input ({summarize(error)[:80]})") from None
        if type(instance) is not self.cls:
            raise Skip(f"for such an input its factory returns a {type(instance).__name__}")
        return instance

    def plain(self, shape: Shape | None = None, variant: int = 0, dtype: Any = None) -> Tensor:
        """A plain operand, by default of the shape of the subject's value."""
        shape = self.shape if shape is None else shape
        seed = self.recipe.seed + PLAIN_SEED + variant
        return inference.dense_values(shape, dtype or self.dtype, seed).to(self.device)

    def read(self, tensor: Tensor) -> Tensor:
        """The value of an instance, or of any tensor that an operation returned."""
        value = self._read_here(tensor)
        return as_on_rank_0(value) if self.info.ranks and not value.is_meta else value

    def _read_here(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, self.cls) and self.cls is not Tensor:
            if not self.has_values:
                raise Skip("it holds no values")
            _note_comparison()
            value = inference.read_with(self._reader, tensor)
            if self.on_reading:
                self.on_reading(tensor)
            return value
        if type(tensor) in (Tensor, torch.nn.Parameter):
            return inference.read_with(lambda plain: plain, tensor)
        for _, _, value in inference.working_readers(tensor):
            return value
        raise Inconclusive(f"a result of type {type(tensor).__name__} cannot be read")

    def read_all(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            return self.read(result)
        if self.info.ranks:
            result = dispatch.tree_map_only((int, float), as_on_rank_0, result)
        return dispatch.map_tensors(self.read, result)

    def observe(self, instance: Tensor, with_use: bool = True) -> dict[str, Any]:
        """What a user sees of an instance: its value, and the result of its own operation."""
        if instance.is_meta or not self.has_values:
            return {}
        seen = {"the value": self.read(instance)}
        if self.info.use and with_use:
            seed_torch(0)
            with torch.no_grad():
                seen["the result of use"] = self.read_all(self.info.use(instance))
        return seen

    @InScripts.LEFT_OUT
    def can_use(self, instance: Tensor) -> bool:
        """Whether ``use`` works on it. If not, it says nothing about a copy."""
        with may_refuse(), torch.no_grad():
            if self.info.use:
                self.read_all(self.info.use(instance))
                return True
        return False

    def snapshot(self, obj: Any) -> Snapshot:
        _note_comparison()
        return take(obj, self.info.ignore)

    @functools.cached_property
    def fresh(self) -> Snapshot:
        with probing():
            return self.snapshot(self.make())


@InScripts.LEFT_OUT
def _note_comparison() -> None:
    if ledger := current_ledger():
        ledger.has_compared = True
