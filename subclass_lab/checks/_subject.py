"""The subject of a check: how to make instances, and how to read them."""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from subclass_lab._torch import dispatch
from subclass_lab.checks import _inference as inference
from subclass_lab.checks._signals import Skip, refusable, summarize
from subclass_lab.info import SubclassInfo
from subclass_lab.snapshot import Snapshot, take


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**63)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed % 2**63)


class Recipe(NamedTuple):
    """A factory, and an input that it accepts. Equal recipes build equal instances."""

    info: SubclassInfo
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    seed: int

    def dense(self) -> Tensor:
        return inference.dense_values(self.shape, self.dtype, self.seed).to(self.device)

    def build(self, dense: Tensor | None = None) -> Any:
        with torch.random.fork_rng(devices=[]):
            seed_everything(self.seed)  # for a factory that draws its own values
            if self.info.from_dense:
                return self.info.from_dense(self.dense() if dense is None else dense)
            assert self.info.create_fn
            if self.device.type == "cpu":
                return self.info.create_fn(self.shape)
            with self.device:
                return self.info.create_fn(self.shape)


class Subject:
    def __init__(self, recipe: Recipe, reader: inference.Reader, notes: list[str]) -> None:
        self.recipe, self.notes = recipe, notes
        self._reader = reader
        # Builds this subject again in another process, once that has imported it.
        self.importer: Callable[[], Callable[[], Subject]] | None = None
        instance = recipe.build()
        self.cls: type[Tensor] = type(instance)
        value = self.read(instance)
        self.shape, self.dtype = tuple(value.shape), value.dtype
        self.encoding_error = (
            inference.relative_error(value, recipe.dense())
            if self.info.from_dense
            else float("inf")
        )

    @property
    def info(self) -> SubclassInfo:
        return self.recipe.info

    @property
    def device(self) -> torch.device:
        return self.recipe.device

    @property
    def is_lossy(self) -> bool:
        return 1e-6 < self.encoding_error < inference.LOSSY_LIMIT

    @property
    def autograd(self) -> str:
        if self.info.autograd:
            return self.info.autograd
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return "none"
        return "frozen" if self.is_lossy else "leaf"

    @property
    def trains(self) -> bool:
        return self.autograd == "leaf"

    def make(self, *, as_param: bool = False, requires_grad: bool = False, variant: int = 0) -> Any:
        """A new instance. Each ``variant`` has other values."""
        instance = self.recipe._replace(seed=self.recipe.seed + 7919 * variant).build()
        if as_param:
            return self.parameter(instance, self.trains)
        if requires_grad:
            if not self.trains:
                raise Skip(f"it is no autograd leaf (autograd={self.autograd!r})")
            with refusable():
                instance.requires_grad_()
        return instance

    def parameter(self, instance: Tensor, requires_grad: bool) -> Any:
        if issubclass(self.cls, torch.nn.Parameter):
            return instance.requires_grad_(requires_grad)  # it is one already
        return torch.nn.Parameter(instance, requires_grad)

    def wrap(self, dense: Tensor) -> Any:
        """An instance built from ``dense``. Skips the cell if the class takes no such input."""
        info = self.info
        listed = not info.shapes or tuple(dense.shape) in info.shapes
        if not listed or (info.dtypes and dense.dtype not in info.dtypes):
            raise Skip("its info does not list such an input")
        if not info.from_dense:
            raise Skip("create_fn takes only a shape; from_dense would allow other inputs")
        return self._tried(lambda: self.recipe.build(dense))

    def make_shaped(self, shape: tuple[int, ...]) -> Any:
        if self.info.shapes and shape not in self.info.shapes:
            raise Skip("its info does not list such an input")
        return self._tried(self.recipe._replace(shape=shape).build)

    def _tried(self, build: Callable[[], Any]) -> Any:
        try:
            instance = build()
            self.read(instance)
        except Exception as error:
            raise Skip(f"it takes no such input ({summarize(error)[:80]})") from None
        if type(instance) is not self.cls:
            raise Skip(f"for such an input its factory returns a {type(instance).__name__}")
        return instance

    def plain(self, shape: tuple[int, ...] | None = None, variant: int = 0) -> Tensor:
        """A plain operand, by default of the shape of the subject's value."""
        shape = self.shape if shape is None else shape
        seed = self.recipe.seed + 104_729 + variant
        return inference.dense_values(shape, self.dtype, seed).to(self.device)

    def read(self, tensor: Tensor) -> Tensor:
        """The value of an instance, or of any tensor that an operation returned."""
        if isinstance(tensor, self.cls) and self.cls is not Tensor:
            return inference.read_with(self._reader, tensor)
        if type(tensor) in (Tensor, torch.nn.Parameter):
            return inference.read_with(lambda plain: plain, tensor)
        for _, _, value in inference.working_readers(tensor):
            return value
        raise Skip(f"a result of type {type(tensor).__name__} cannot be read")

    def read_all(self, result: Any) -> Any:
        return dispatch.tree_map_only(Tensor, self.read, result)

    def observe(self, instance: Tensor) -> dict[str, Any]:
        """What a user sees of an instance: its value, and the result of its own operation."""
        seen = {"the value": self.read(instance)}
        if self.info.use:
            with torch.no_grad():
                seen["the result of use"] = self.read_all(self.info.use(instance))
        return seen

    def snapshot(self, obj: Any) -> Snapshot:
        return take(obj, self.info.ignore)

    @functools.cached_property
    def fresh(self) -> Snapshot:
        return self.snapshot(self.make())
